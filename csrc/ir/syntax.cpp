#include "ir/syntax.h"

#include <algorithm>
#include <numeric>

#include "ir/bounds.h"

namespace tile::syntax {

Facts facts_of(const Expr& value) {
  const Bounds& bounds = value->bounds;
  return {value->type, {bounds.min, bounds.max, std::max<int64_t>(bounds.multiple_of, 1)}, value->is_data};
}

Facts facts_of_type(Type type) { return {type, bounds_of(type.scalar), !is_index_type(type)}; }

Facts facts_of_counter(const Expr& begin, const Expr& end, const Expr& step) {
  const int64_t first = begin->bounds.min;
  const int64_t last = end->bounds.max > first ? end->bounds.max - 1 : first;
  const int64_t multiple = std::gcd(begin->bounds.multiple_of, step->bounds.multiple_of);
  return {begin->type, {first, last, std::max<int64_t>(multiple, 1)}, false};
}

Facts facts_of_point(int64_t extent) { return {Scalar::I32, {0, extent - 1, 1}, false}; }

Bounds hardware_bounds(Op op, int64_t threads) {
  if (op == Op::ThreadIndex) return {0, threads - 1, 1};
  return (op == Op::Elected ? elected() : cluster_index())->bounds;
}

}  // namespace tile::syntax
