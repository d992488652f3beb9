#include <algorithm>

#include "passes/parallel_loops.h"
#include "passes/passes.h"
#include "passes/tile_lowering.h"

namespace tile {
namespace {

void lower_wait(const TileLowering& context, const GemmWait& wait) {
  const Exprs results = wait.accumulator ? Exprs{context.registers.whole(wait.accumulator)} : Exprs();
  context.b.instruction(Opcode::WarpgroupWait, {wait.pending}, results);
}

// The copy engine would otherwise fetch each map on its first use, with the whole pipeline waiting.
void prefetch_tensor_maps(Kernel& kernel, const Target& target) {
  if (kernel.tensor_maps.empty()) return;
  const Team everyone = Team::of_block(kernel, target);
  Builder b(kernel.body.front().where);
  b.when(equal(everyone.thread(), everyone.threads - 1), [&] {
    for (size_t map = 0; map < kernel.tensor_maps.size(); ++map) b.instruction(Opcode::PrefetchTensorMap, {map});
  });
  b.append(std::move(kernel.body));
  kernel.body = b.finish();
}

// The fragments that are still named are whole in each thread.
void index_registers(Block& body, RegisterFiles& registers) {
  const auto register_of = [](const Buffer& fragment, Exprs indices) {
    ensure(is_whole_in_each_thread(fragment), "convert-layouts leaves each thread the elements it needs");
    for (Expr& index : indices) index = cast(Scalar::I32, index);
    return fragment->layout->index(Axis::Register, indices);
  };
  transform(body, [&](const Expr& node) {
    if (node->op != Op::Load || node->buffer->scope != Scope::Fragment) return node;
    const Expr index = register_of(node->buffer, Exprs(node->args.begin() + 1, node->args.end()));
    return load(registers.of(node->buffer), {index}, node->args[0], node->type.lanes);
  });
  walk(body, [&](Stmt& stmt) {
    auto* store = stmt.as<Store>();
    if (store == nullptr || store->buffer->scope != Scope::Fragment) return;
    store->indices = {register_of(store->buffer, store->indices)};
    store->buffer = registers.of(store->buffer);
  });
}

}  // namespace

const Buffer& RegisterFiles::of(const Buffer& fragment) {
  Buffer& file = files_[fragment];
  if (!file) file = local_buffer(fragment->name, fragment->scalar, {fragment->layout->size(Axis::Register)});
  return file;
}

Expr RegisterFiles::whole(const Buffer& fragment) {
  return load(of(fragment), {0}, true, static_cast<int>(fragment->layout->size(Axis::Register)));
}

Exprs TileLowering::thread_coordinates(const Layout& layout, const Expr& thread) const {
  return plus(layout.coordinates(Axis::Thread, thread), layout.coordinates(Axis::Block, cluster_rank(kernel.cluster)));
}

Exprs plus(Exprs a, const Exprs& b) {
  for (size_t i = 0; i < a.size(); ++i) a[i] = a[i] + b[i];
  return a;
}

void lower_tiles(Kernel& kernel, const Target& target) {
  RegisterFiles registers;
  rewrite_by_team(kernel, target, [&](Stmt& stmt, Block& out, const Team& team) {
    Builder b(stmt.where);
    const TileLowering context{b, stmt.where, kernel, registers, team, target};
    if (auto* loop = stmt.as<Parallel>()) {
      lower_parallel(context, std::move(*loop));
    } else if (const auto* copy = stmt.as<Copy>()) {
      lower_copy(context, *copy);
    } else if (const auto* gemm = stmt.as<Gemm>()) {
      lower_gemm(context, *gemm);
    } else if (const auto* wait = stmt.as<GemmWait>()) {
      lower_wait(context, *wait);
    } else if (const auto* reduce = stmt.as<Reduce>()) {
      lower_reduce(context, *reduce);
    } else {
      b.append(std::move(stmt));
    }
    std::ranges::move(b.finish(), std::back_inserter(out));
  });
  index_registers(kernel.body, registers);
  prefetch_tensor_maps(kernel, target);
}

}  // namespace tile
