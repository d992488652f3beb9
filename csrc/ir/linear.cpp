#include "ir/linear.h"

#include <algorithm>
#include <compare>
#include <tuple>

namespace tile {
namespace {

// An order that does not depend on addresses, so that generated code is the same in every process. Data comes first:
// each partial sum is then data too, and may wrap.
std::strong_ordering compare(const Expr& a, const Expr& b) {
  if (a.get() == b.get()) return std::strong_ordering::equal;
  const auto key = [](const Expr& e) {
    return std::tuple(!e->is_data, e->newest_variable, e->op, e->integer, e->args.size());
  };
  if (const auto order = key(a) <=> key(b); std::is_neq(order)) return order;
  for (size_t i = 0; i < a->args.size(); ++i) {
    if (const auto order = compare(a->args[i], b->args[i]); std::is_neq(order)) return order;
  }
  return std::strong_ordering::equal;
}

Expr node(Op op, const Expr& a, const Expr& b) { return make_node({.op = op, .type = a->type, .args = {a, b}}); }

}  // namespace

void Linear::add(const Expr& expr, int64_t factor) {
  const auto times = [&](int64_t value) { return evaluate(Op::Mul, scalar, value, factor); };
  if (expr->op == Op::Constant) {
    offset = evaluate(Op::Add, scalar, offset, times(expr->integer));
    return;
  }
  // Scaling the terms of a wrapping sum could overflow those that are indices.
  if (expr->op == Op::Add && (!expr->is_data || factor == 1 || factor == -1)) {
    for (const Expr& arg : expr->args) add(arg, factor);
    return;
  }
  if (expr->op == Op::Mul && expr->args[1]->op == Op::Constant) {
    add(expr->args[0], times(expr->args[1]->integer));
    return;
  }
  const auto twin = std::ranges::find_if(terms, [&](const Term& term) { return same(term.atom, expr); });
  if (twin != terms.end()) {
    twin->coefficient = evaluate(Op::Add, scalar, twin->coefficient, factor);
    if (twin->coefficient == 0) terms.erase(twin);
  } else if (factor != 0) {
    auto place = terms.end();
    while (place != terms.begin() && std::is_lt(compare(expr, std::prev(place)->atom))) --place;
    terms.insert(place, {expr, factor});
  }
}

Expr Linear::to_expr() const {
  Expr sum;
  const auto append = [&](const Expr& part) { sum = sum.defined() ? node(Op::Add, sum, part) : part; };
  for (const auto& [atom, coefficient] : terms) {
    append(coefficient == 1 ? atom : node(Op::Mul, atom, constant(scalar, coefficient)));
  }
  if (offset != 0 || terms.empty()) append(constant(scalar, offset));
  return sum;
}

}  // namespace tile
