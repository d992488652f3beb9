// Interval and divisibility analysis, one node at a time.
#pragma once

#include "ir/expr.h"

namespace tile {

constexpr bool is_index_type(Type type) { return type == Scalar::I32 || type == Scalar::I64; }

// All that the type alone says.
Bounds bounds_of(Scalar scalar);

// From those of the node's operands. The constant zero is a multiple of 0, the identity of gcd.
Bounds derive_bounds(const ExprNode& node);

}  // namespace tile
