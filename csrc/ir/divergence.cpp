#include "ir/divergence.h"

#include "ir/dependence.h"
#include "ir/walk.h"

namespace tile {

Divergence::Divergence(const Block& body) {
  // What a loop stores may reach the statements before it.
  for (size_t known = SIZE_MAX; known != varying_.size();) {
    known = varying_.size();
    scan(body, {}, false);
  }
}

bool Divergence::of(const Expr& expr) const {
  return contains(expr, [&](const Expr& node) {
    return node->op == Op::Load ? of(node->buffer) : varies_by_thread(node) || varying_.contains(node.get());
  });
}

Expr Divergence::obstacle(const Stmt& operation) const {
  const auto found = obstacles_.find(&operation);
  return found == obstacles_.end() ? Expr() : found->second;
}

Expr Divergence::varying_operand(const Stmt& stmt) const {
  Expr found;
  for_each_expr(stmt, [&](const Expr& expr) {
    if (!found.defined() && of(expr)) found = expr;
  });
  return found;
}

// `cause` is a condition or loop bound around the block that differs between threads, if there is one.
void Divergence::scan(const Block& block, const Expr& cause, bool in_parallel) {
  for (const Stmt& stmt : block) {
    if (cause.defined() && is_collective(stmt)) obstacles_.emplace(&stmt, cause);
    const Expr operand = varying_operand(stmt);
    if (operand.defined()) {
      if (const auto* let = stmt.as<Let>()) varying_.insert(let->variable.get());
      if (const auto* loop = stmt.as<For>()) varying_.insert(loop->variable.get());
    }
    const auto* store = stmt.as<Store>();
    const auto* instruction = stmt.as<Instruction>();
    const bool answers_each_thread =
        (instruction != nullptr && instruction->opcode != Opcode::Shuffle) || (store != nullptr && store->atomic);
    if (operand.defined() || cause.defined() || in_parallel || answers_each_thread) {
      for (const Access& access : own_accesses(stmt)) {
        const Scope scope = access.buffer->scope;
        const bool is_own = scope == Scope::Local || (scope == Scope::Fragment && store != nullptr && !in_parallel);
        if (access.writes && is_own) varying_.insert(storage(access.buffer));
      }
    }
    // A copy passes on whatever its source holds.
    if (const auto* copy = stmt.as<Copy>();
        copy != nullptr && copy->destination.buffer->scope == Scope::Local && of(copy->source.buffer)) {
      varying_.insert(storage(copy->destination.buffer));
    }
    for (const Block* child : children(stmt)) {
      scan(*child, cause.defined() ? cause : operand, in_parallel || stmt.as<Parallel>() != nullptr);
    }
  }
}

}  // namespace tile
