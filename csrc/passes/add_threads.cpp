#include <algorithm>

#include "ir/dependence.h"
#include "ir/walk.h"
#include "passes/passes.h"
#include "passes/registers.h"

namespace tile {
namespace {

// Whether what the block does depends on how many threads run it.
bool counts_on_threads(const Block& block, bool in_parallel) {
  return std::ranges::any_of(block, [&](const Stmt& stmt) {
    const auto* store = stmt.as<Store>();
    const auto* loop = stmt.as<Parallel>();
    bool counts = stmt.as<Instruction>() != nullptr || stmt.as<Roles>() != nullptr ||
                  (loop != nullptr && loop->layout) || (store != nullptr && store->atomic && !in_parallel);
    for_each_expr(stmt, [&](const Expr& expr) {
      counts |= contains(expr, [](const Expr& node) { return node->op != Op::Load && varies_by_thread(node); });
    });
    for (const Access& access : own_accesses(stmt))
      counts |= access.buffer->scope == Scope::Fragment && access.buffer->layout;
    return counts || std::ranges::any_of(children(stmt), [&](const Block* child) {
             return counts_on_threads(*child, in_parallel || loop != nullptr);
           });
  });
}

}  // namespace

void add_threads(Kernel& kernel, const Target& target) {
  constexpr int kRegistersBesideFragments = 16;
  const auto room = [&](int threads) {
    const int registers = target.register_budget(threads, kernel.blocks_per_unit) - kRegistersBesideFragments;
    return int64_t{threads} * registers * kRegisterBytes;
  };
  const int64_t needed = peak_fragment_bytes(kernel.body);
  if (needed <= room(kernel.threads) || counts_on_threads(kernel.body, false)) return;
  while (needed > room(kernel.threads) && 2 * kernel.threads <= target.max_threads &&
         room(2 * kernel.threads) > room(kernel.threads)) {
    kernel.threads *= 2;
  }
}

}  // namespace tile
