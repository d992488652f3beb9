#include <algorithm>
#include <utility>

#include "ir/dependence.h"
#include "ir/walk.h"
#include "passes/passes.h"
#include "passes/team.h"

namespace tile {
namespace {

bool touches_global_memory(const Stmt& stmt) {
  bool found = false;
  walk(stmt, [&](const Stmt& inner) {
    if (found) return;
    const auto* instruction = inner.as<Instruction>();
    const Opcode opcode = instruction != nullptr ? instruction->opcode : Opcode::Barrier;
    found = opcode == Opcode::BulkLoad || opcode == Opcode::BulkStore || opcode == Opcode::BulkAdd ||
            std::ranges::any_of(own_accesses(inner), [](const Access& a) { return a.buffer->scope == Scope::Global; });
  });
  return found;
}

// The first bulk loads of a statement, as prefetches into the cache. They are harmless while the predecessor runs,
// since its writes go through the same cache, and they start memory streaming before the wait is over.
class Rehearsal {
 public:
  Rehearsal(const Block& scope, const Kernel& kernel)
      : kernel_(kernel), needs_memory_(scope, [](const Expr& node) { return node->op == Op::Load; }) {}

  void add(const Stmt& stmt, Block& out) {
    if (const auto* instruction = stmt.as<Instruction>()) {
      if (instruction->opcode == Opcode::BulkLoad) add_prefetch(*instruction, stmt.where, out);
      return;
    }
    if (stmt.as<Store>() != nullptr || needs_memory_.of(stmt)) return;
    const int64_t before = bytes_;
    Stmt copy = stmt;
    for (Block* child : children(copy)) {
      for (const Stmt& inner : std::exchange(*child, {})) add(inner, *child);
    }
    if (auto* loop = copy.as<For>()) {
      const int64_t per_iteration = bytes_ - before;
      if (per_iteration == 0) return;
      const int64_t iterations = std::max<int64_t>(kPrefetchedBytes / per_iteration, 1);
      loop->end = minimum(loop->end, loop->begin + loop->step * (iterations - 1) + 1);
      bytes_ = before + per_iteration * iterations;
    }
    out.push_back(std::move(copy));
  }

  bool prefetches() const { return bytes_ != 0; }

 private:
  // By each block. More would hold up the real loads, which queue behind these.
  static constexpr int64_t kPrefetchedBytes = int64_t{32} * 1024;

  void add_prefetch(const Instruction& load, Location where, Block& out) {
    constexpr int kFirstCoordinate = 4;
    Exprs inputs = {load.inputs[0]};
    inputs.insert(inputs.end(), load.inputs.begin() + kFirstCoordinate, load.inputs.end());
    if (std::ranges::any_of(inputs, [&](const Expr& input) { return needs_memory_.of(input); })) return;
    const TensorMap& map = kernel_.tensor_maps[inputs[0]->integer];
    bytes_ += element_count(map.box) * byte_size(map.buffer->scalar);
    out.push_back({Instruction{Opcode::BulkPrefetch, {}, inputs}, where});
  }

  const Kernel& kernel_;
  Dependence needs_memory_;
  int64_t bytes_ = 0;
};

// Every thread waits, even one that touches nothing: our successor counts on our predecessor having ended.
void await_predecessor(Block& block, const Kernel& kernel) {
  const auto first = std::ranges::find_if(block, touches_global_memory);
  if (first != block.end() && first->as<Roles>() != nullptr) {
    for (Block* role : children(*first)) await_predecessor(*role, kernel);
    return;
  }
  Builder b(first != block.end() ? first->where : Location());
  if (first != block.end()) {
    Rehearsal rehearsal(block, kernel);
    Block prefetches;
    rehearsal.add(*first, prefetches);
    if (rehearsal.prefetches()) b.append(instantiate(prefetches, {}, {}));
  }
  b.instruction(Opcode::AwaitPredecessor);
  b.instruction(Opcode::ReleaseSuccessor);
  std::ranges::move(b.finish(), std::inserter(block, first));
}

}  // namespace

void overlap_launch(Kernel& kernel, const Target& target) {
  walk_by_team(kernel, target, [&](Stmt& stmt, const Team& team) {
    const auto* instruction = stmt.as<Instruction>();
    if (instruction == nullptr || instruction->opcode != Opcode::GridBarrier) return;
    if (team.threads != kernel.threads)
      fail_at(stmt.where, "every thread must reach a grid barrier. Move it out of the role");
    kernel.cooperative = true;
  });
  if (!target.dependent_launch || kernel.cooperative) return;
  await_predecessor(kernel.body, kernel);
  kernel.overlaps_predecessor = true;
}

}  // namespace tile
