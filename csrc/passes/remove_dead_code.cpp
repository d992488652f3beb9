#include <algorithm>
#include <unordered_set>

#include "ir/walk.h"
#include "passes/passes.h"

namespace tile {
namespace {

using Variables = std::unordered_set<const ExprNode*>;

bool does_nothing(const Stmt& stmt, const Variables& used) {
  if (const auto* let = stmt.as<Let>()) return !used.contains(let->variable.get());
  if (const auto* store = stmt.as<Store>()) return is_constant(store->mask, 0);
  if (const auto* branch = stmt.as<If>()) return branch->then.empty() && branch->otherwise.empty();
  if (const auto* loop = stmt.as<For>()) return loop->body.empty() || is_constant(loop->begin < loop->end, 0);
  return false;
}

// Backwards, so that `used` holds the variables of all that is kept further on.
void sweep(Block& block, Variables& used) {
  Block kept;
  while (!block.empty()) {
    Stmt stmt = std::move(block.back());
    block.pop_back();
    if (auto* branch = stmt.as<If>(); branch != nullptr && as_integer(branch->condition)) {
      std::ranges::move(is_constant(branch->condition, 0) ? branch->otherwise : branch->then,
                        std::back_inserter(block));
      continue;
    }
    for (Block* child : children(stmt)) sweep(*child, used);
    if (does_nothing(stmt, used)) continue;
    for_each_expr(stmt, [&](Expr& expr) {
      visit(expr, [&](const Expr& node) {
        if (node->op == Op::Variable) used.insert(node.get());
      });
    });
    kept.push_back(std::move(stmt));
  }
  block.assign(std::make_move_iterator(kept.rbegin()), std::make_move_iterator(kept.rend()));
}

}  // namespace

void remove_dead_code(Kernel& kernel, const Target& /*target*/) {
  Variables used;
  sweep(kernel.body, used);
}

}  // namespace tile
