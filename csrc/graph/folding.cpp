// Some tensors follow from their indices alone, yet in a way that no rewriting of expressions sees through. Those that
// are small are simply worked out.
#include <algorithm>

#include "graph/lowering.h"

namespace tile::graph {
namespace {

constexpr int64_t kMostFoldedPoints = int64_t{1} << 16;

bool is_integer_arithmetic(const Nest::Term& term) {
  return (term.kind == Nest::Kind::Compute || term.kind == Nest::Kind::Result) &&
         !contains(term.value, [](const Expr& node) { return is_float(node->type.scalar); });
}

}  // namespace

bool is_all_zeros(const Lowering& l, ValueId id) {
  const int64_t count = l[id].count().constant().value_or(kMostFoldedPoints + 1);
  if (count > kMostFoldedPoints || is_float(l[id].scalar)) return false;
  // Anything deeper than a few casts and differences is unlikely to be constant, and could take long to trace.
  int budget = 64;
  Tracer t(l.lowered(), {{count}}, [&](ValueId other) {
    return l.can_look_through(other) && --budget > 0 ? std::nullopt : std::optional(other);
  });
  t.result(t.read(id, t.unravel(t.all_points(), l[id].sizes)));
  const TracedNest traced = t.finish();
  const Nest& nest = traced.nest;
  if (!std::ranges::all_of(nest.terms, is_integer_arithmetic)) return false;

  std::map<const ExprNode*, int64_t> values;
  for (size_t i = 0; i < nest.parameters.size(); ++i) {
    const auto* size = traced.parameters[i].as<Expr>();
    if (size == nullptr || contains(*size, [](const Expr& node) { return node->op == Op::Variable; })) return false;
    values[nest.parameters[i].get()] = l.graph().evaluate(*size, {});
  }
  const auto value_of = [&](const Expr& expr) {
    return evaluate(expr, [&](const Expr& leaf) { return values.at(leaf.get()); });
  };
  for (int64_t point = 0; point < count; ++point) {
    int64_t rest = point;
    for (const Nest::Axis& axis : nest.axes) {
      values[axis.index.get()] = rest % value_of(axis.extent);
      rest /= value_of(axis.extent);
    }
    for (const Nest::Term& term : nest.terms) {
      const int64_t value = value_of(term.value);
      if (term.kind == Nest::Kind::Result && value != 0) return false;
      values[term.variable.get()] = value;
    }
  }
  return true;
}

}  // namespace tile::graph
