#include "ir/walk.h"
#include "passes/passes.h"

namespace tile {

void select_async_copies(Kernel& kernel, const Target& target) {
  constexpr int kNarrowestBytes = 4;
  if (!target.async_copy) return;
  walk(kernel.body, [](Stmt& stmt) {
    const auto* store = stmt.as<Store>();
    if (store == nullptr || !store->may_defer || !is_constant(store->mask, 1)) return;
    const Expr& value = store->value;
    if (value->op != Op::Load || value->buffer->scope != Scope::Global || value->type.bytes() < kNarrowestBytes) return;
    const Exprs inputs = {address_of(store->buffer, store->indices), address_of(value->buffer, {value->args[1]}),
                          value->type.bytes(), value->args[0]};
    stmt.node = Instruction{Opcode::CopyAsync, {}, inputs};
  });
}

}  // namespace tile
