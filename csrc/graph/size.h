// Sizes, strides and offsets as polynomials in a graph's symbols. Unlike expressions, they can be divided by each other
// and compared without knowing the symbols, which is how views are seen through under dynamic shapes.
#pragma once

#include <optional>
#include <vector>

#include "ir/expr.h"

namespace tile::graph {

class Size {
 public:
  Size(int64_t value = 0);
  // Any part that is no sum or product, such as a quotient, counts as a further symbol.
  static Size of(const Expr& expr);

  std::optional<int64_t> constant() const;
  Expr expr() const;
  // Whether it is provably not negative.
  bool is_natural() const;
  // The quotient, if the division is exact for all values of the symbols.
  std::optional<Size> over(const Size& divisor) const;

  bool operator==(const Size& other) const;
  friend Size operator+(const Size& a, const Size& b);
  friend Size operator*(const Size& a, const Size& b);
  friend Size operator-(const Size& a, const Size& b) { return a + b * -1; }

 private:
  struct Monomial {
    int64_t coefficient = 0;
    Exprs factors;  // sorted
  };

  void add(const Monomial& term);

  std::vector<Monomial> terms_;  // highest degree first, and none is zero
};

using Sizes = std::vector<Size>;

Size product_of(const Sizes& sizes);

}  // namespace tile::graph
