#include "ir/walk.h"
#include "passes/memory_access.h"
#include "passes/passes.h"

namespace tile {

void guard_bounds(Kernel& kernel, const Target& /*target*/) {
  transform(kernel.body, [](const Expr& node) {
    if (node->op != Op::Load || node->buffer->scope != Scope::Global) return node;
    const Exprs indices(node->args.begin() + 1, node->args.end());
    return load(node->buffer, indices, node->args[0] && in_bounds(node->buffer, indices), node->type.lanes);
  });
  walk(kernel.body, [](Stmt& stmt) {
    if (auto* store = stmt.as<Store>()) store->mask = store->mask && in_bounds(store->buffer, store->indices);
  });
}

}  // namespace tile
