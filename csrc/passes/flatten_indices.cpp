#include "ir/walk.h"
#include "passes/passes.h"

namespace tile {

void flatten_indices(Kernel& kernel, const Target& /*target*/) {
  const auto is_flat = [](const Buffer& buffer) { return buffer->scope == Scope::Local && buffer->rank() == 1; };
  transform(kernel.body, [&](const Expr& node) {
    if (!node->buffer || is_flat(node->buffer)) return node;
    if (node->op == Op::AddressOf) return address_of(node->buffer, {element_offset(node->buffer, node->args)});
    const Expr offset = element_offset(node->buffer, Exprs(node->args.begin() + 1, node->args.end()));
    return load(node->buffer, {offset}, node->args[0], node->type.lanes);
  });
  walk(kernel.body, [&](Stmt& stmt) {
    auto* store = stmt.as<Store>();
    if (store != nullptr && !is_flat(store->buffer)) store->indices = {element_offset(store->buffer, store->indices)};
  });
}

}  // namespace tile
