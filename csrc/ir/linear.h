#pragma once

#include <vector>

#include "ir/expr.h"

namespace tile {

// An i32 or i64 expression as a constant plus constant multiples of other expressions. Every sum is kept in this form,
// with the oldest variables first, so that equal sums are equal nodes and what a loop does not change adds up first.
struct Linear {
  struct Term {
    Expr atom;
    int64_t coefficient = 1;
  };

  Scalar scalar = Scalar::I32;
  std::vector<Term> terms;
  int64_t offset = 0;

  explicit Linear(Scalar scalar) : scalar(scalar) {}
  explicit Linear(const Expr& expr) : scalar(expr->type.scalar) { add(expr, 1); }

  void add(const Expr& expr, int64_t factor);
  Expr to_expr() const;
};

}  // namespace tile
