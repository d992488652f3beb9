#include "ir/walk.h"
#include "passes/memory_access.h"
#include "passes/passes.h"

namespace tile {

void guard_bounds(Kernel& kernel, const Target& /*target*/) {
  transform(kernel.body, [](const Expr& node) {
    if (node->op != Op::Load || node->buffer->scope != Scope::Global) return node;
    const Exprs indices(node->args.begin() + 1, node->args.end());
    const Expr inside = in_bounds(node->buffer, indices);
    const Expr value = load(node->buffer, indices, node->args[0] && inside, node->type.lanes);
    return node->buffer->outside.defined() ? select(node->args[0] && !inside, node->buffer->outside, value) : value;
  });
  walk(kernel.body, [](Stmt& stmt) {
    if (auto* store = stmt.as<Store>()) store->mask = store->mask && in_bounds(store->buffer, store->indices);
  });
}

}  // namespace tile
