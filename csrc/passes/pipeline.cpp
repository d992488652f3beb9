#include "passes/pipeline.h"

#include "ir/verifier.h"
#include "passes/passes.h"

namespace tile {
namespace {

enum class Blocks : uint8_t { Any, Sequential, Threaded };

struct Pass {
  std::string_view name;
  void (*run)(Kernel&, const Target&);
  Blocks applies_to;
};

constexpr auto kPipeline = std::to_array<Pass>({
    {"settle-origins", settle_origins, Blocks::Any},
    {"resolve-views", resolve_views, Blocks::Any},
    {"lower-jumps", lower_jumps, Blocks::Any},
    {"serialize-tiles", serialize_tiles, Blocks::Sequential},
    {"add-threads", add_threads, Blocks::Threaded},
    {"replicate-fragments", replicate_fragments, Blocks::Threaded},
    {"share-fragments", share_fragments, Blocks::Threaded},
    {"align-loops", align_loops, Blocks::Threaded},
    {"lay-out-shared", lay_out_shared, Blocks::Threaded},
    {"infer-layouts", infer_layouts, Blocks::Threaded},
    {"convert-layouts", convert_layouts, Blocks::Threaded},
    {"count-gemm-waits", count_gemm_waits, Blocks::Threaded},
    {"specialize-warps", specialize_warps, Blocks::Threaded},
    {"pipeline-loops", pipeline_loops, Blocks::Threaded},
    {"stage-stores", stage_stores, Blocks::Threaded},
    {"select-bulk-stores", select_bulk_stores, Blocks::Threaded},
    {"plan-shared-memory", plan_shared_memory, Blocks::Any},
    {"insert-barriers", insert_barriers, Blocks::Threaded},
    {"select-bulk-loads", select_bulk_loads, Blocks::Threaded},
    {"reconcile-roles", reconcile_roles, Blocks::Threaded},
    {"take-turns", take_turns, Blocks::Threaded},
    {"lower-tiles", lower_tiles, Blocks::Threaded},
    {"overlap-launch", overlap_launch, Blocks::Threaded},
    {"lower-roles", lower_roles, Blocks::Threaded},
    {"avoid-bank-conflicts", avoid_bank_conflicts, Blocks::Threaded},
    {"guard-bounds", guard_bounds, Blocks::Any},
    {"flatten-indices", flatten_indices, Blocks::Any},
    {"vectorize", vectorize, Blocks::Any},
    {"unroll-loops", unroll_loops, Blocks::Threaded},
    {"select-async-copies", select_async_copies, Blocks::Threaded},
    {"remove-dead-code", remove_dead_code, Blocks::Any},
    {"collect-parameters", collect_parameters, Blocks::Any},
});

void check_launch(const Kernel& kernel, const Target& target) {
  if (target.is_sequential()) return;
  if (kernel.threads > target.max_threads) {
    fail("{}: {} threads, but a block of {} has at most {}", kernel.name, kernel.threads, target.name,
         target.max_threads);
  }
  if (kernel.cluster > target.max_cluster) {
    fail("{}: a cluster of {} blocks, but {} allows at most {}", kernel.name, kernel.cluster, target.name,
         target.max_cluster);
  }
  for (const Stmt& stmt : kernel.body) {
    const auto* split = stmt.as<Roles>();
    if (split == nullptr) continue;
    for (const Role& role : split->roles) {
      if (role.threads % target.wave_size == 0) continue;
      fail_at(stmt.where, "a role has {} threads, but {} runs them in waves of {}", role.threads, target.name,
              target.wave_size);
    }
  }
}

}  // namespace

Program lower(Program program, const Target& target, FunctionRef<void(std::string_view, const Program&)> after_pass) {
  verify(program, Stage::Tile);
  for (const Kernel& kernel : program.kernels) check_launch(kernel, target);
  const Blocks blocks = target.is_sequential() ? Blocks::Sequential : Blocks::Threaded;
  for (const Pass& pass : kPipeline) {
    if (pass.applies_to != Blocks::Any && pass.applies_to != blocks) continue;
    for (Kernel& kernel : program.kernels) pass.run(kernel, target);
    after_pass(pass.name, program);
  }
  verify(program, Stage::Thread);
  return program;
}

Program lower(Program program, const Target& target) {
  return lower(std::move(program), target, [](std::string_view, const Program&) {});
}

}  // namespace tile
