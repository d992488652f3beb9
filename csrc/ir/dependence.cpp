#include "ir/dependence.h"

#include "ir/walk.h"

namespace tile {

Dependence::Dependence(const Block& block, IsSource is_source) : is_source_(std::move(is_source)) {
  walk(block, [&](const Stmt& stmt) {
    const auto* let = stmt.as<Let>();
    const auto* loop = stmt.as<For>();
    if ((let != nullptr || loop != nullptr) && of(stmt)) {
      variables_.insert((let != nullptr ? let->variable : loop->variable).get());
    }
  });
}

bool Dependence::of(const Expr& expr) const {
  return contains(expr, [&](const Expr& node) { return variables_.contains(node.get()) || is_source_(node); });
}

bool Dependence::of(const Stmt& stmt) const {
  bool depends = false;
  for_each_expr(stmt, [&](const Expr& expr) { depends = depends || of(expr); });
  return depends;
}

bool varies_by_thread(const Expr& node) {
  if (node->op == Op::Load) return node->buffer->scope == Scope::Local || node->buffer->scope == Scope::Fragment;
  return node->op == Op::ThreadIndex || node->op == Op::WaveIndex || node->op == Op::Elected;
}

}  // namespace tile
