#include <algorithm>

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
    found = opcode == Opcode::BulkLoad || opcode == Opcode::BulkStore ||
            std::ranges::any_of(own_accesses(inner), [](const Access& a) { return a.buffer->scope == Scope::Global; });
  });
  return found;
}

// Every thread waits, even one that touches nothing: our successor counts on our predecessor having ended.
void await_predecessor(Block& block) {
  const auto first = std::ranges::find_if(block, touches_global_memory);
  if (first != block.end() && first->as<Roles>() != nullptr) {
    for (Block* role : children(*first)) await_predecessor(*role);
    return;
  }
  const Location where = first != block.end() ? first->where : Location();
  block.insert(first, {{Instruction{Opcode::AwaitPredecessor}, where}, {Instruction{Opcode::ReleaseSuccessor}, where}});
}

}  // namespace

void overlap_launch(Kernel& kernel, const Target& target) {
  if (!target.dependent_launch) return;
  await_predecessor(kernel.body);
  kernel.overlaps_predecessor = true;
}

}  // namespace tile
