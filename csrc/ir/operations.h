// What each operation takes.
#pragma once

#include "ir/expr.h"

namespace tile {

constexpr bool is_hardware_index(Op op) { return op >= Op::ThreadIndex && op <= Op::Elected; }
constexpr bool is_comparison(Op op) { return op >= Op::Equal && op <= Op::LessEqual; }

// How many operands an operation from Cast on takes. Concat takes any number from this one up.
size_t arity(Op op);
// Whether `apply` takes operands of this type.
bool accepts(Op op, Scalar scalar);

}  // namespace tile
