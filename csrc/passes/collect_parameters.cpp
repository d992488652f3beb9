#include <algorithm>
#include <unordered_set>

#include "ir/walk.h"
#include "passes/passes.h"

namespace tile {

void collect_parameters(Kernel& kernel, const Target& /*target*/) {
  std::unordered_set<const ExprNode*> known;
  const auto note_buffer = [&](const Buffer& buffer) {
    if (buffer->scope == Scope::Global && !buffer->is_absolute() &&
        std::ranges::find(kernel.pointers, buffer) == kernel.pointers.end()) {
      kernel.pointers.push_back(buffer);
    }
  };
  const auto note = [&](const Expr& node) {
    if (node->buffer) note_buffer(node->buffer);
    if (node->op == Op::Variable && known.insert(node.get()).second) kernel.scalars.push_back(node);
  };
  walk(kernel.body, [&](Stmt& stmt) {
    for_each_expr(stmt, [&](Expr& expr) { visit(expr, note); });
    if (const auto* store = stmt.as<Store>()) note_buffer(store->buffer);
    if (const auto* let = stmt.as<Let>()) known.insert(let->variable.get());
    if (const auto* loop = stmt.as<For>()) known.insert(loop->variable.get());
  });
}

}  // namespace tile
