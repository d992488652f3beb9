#pragma once

#include "ir/expr.h"

namespace tile {

// The simplest expression that the rules find for a well-typed node whose operands are already simple.
Expr simplify(ExprNode node);

}  // namespace tile
