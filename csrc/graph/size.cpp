#include "graph/size.h"

#include <algorithm>

namespace tile::graph {
namespace {

bool precedes(const Expr& a, const Expr& b) {
  return std::pair(a->newest_variable, a->hash) < std::pair(b->newest_variable, b->hash);
}

// An order that multiplication keeps, as long division needs.
bool leads(const Exprs& a, const Exprs& b) {
  return a.size() != b.size() ? a.size() > b.size() : std::ranges::lexicographical_compare(a, b, precedes);
}

}  // namespace

Size::Size(int64_t value) {
  if (value != 0) terms_.push_back({value, {}});
}

Size Size::of(const Expr& expr) {
  switch (expr->op) {
    case Op::Constant: return expr->integer;
    case Op::Add: return of(expr->args[0]) + of(expr->args[1]);
    case Op::Sub: return of(expr->args[0]) - of(expr->args[1]);
    case Op::Mul: return of(expr->args[0]) * of(expr->args[1]);
    default: break;
  }
  Size atom;
  atom.terms_.push_back({1, {expr}});
  return atom;
}

std::optional<int64_t> Size::constant() const {
  if (terms_.empty()) return 0;
  return terms_.front().factors.empty() ? std::optional(terms_.front().coefficient) : std::nullopt;
}

Expr Size::expr() const {
  Expr sum = tile::constant(Scalar::I64, 0);
  for (const Monomial& term : terms_) {
    Expr product = tile::constant(Scalar::I64, 1);
    for (const Expr& factor : term.factors) product = product * factor;
    sum = sum + product * tile::constant(Scalar::I64, term.coefficient);
  }
  return sum;
}

bool Size::is_natural() const {
  int64_t least = 0;
  for (const Monomial& term : terms_) {
    if (term.coefficient < 0 && !term.factors.empty()) return false;
    int64_t product = term.coefficient;
    for (const Expr& factor : term.factors) {
      if (factor->bounds.min < 0) return false;
      if (factor->bounds.min == 0) product = 0;
    }
    least += product;
  }
  return least >= 0;
}

std::optional<Size> Size::over(const Size& divisor) const {
  if (divisor.terms_.empty()) return std::nullopt;
  const Monomial& first = divisor.terms_.front();
  Size quotient;
  for (Size rest = *this; !rest.terms_.empty();) {
    const Monomial& top = rest.terms_.front();
    if (top.coefficient % first.coefficient != 0 || !std::ranges::includes(top.factors, first.factors, precedes)) {
      return std::nullopt;
    }
    Size digit = top.coefficient / first.coefficient;
    std::ranges::set_difference(top.factors, first.factors, std::back_inserter(digit.terms_.front().factors), precedes);
    quotient = quotient + digit;
    rest = rest - digit * divisor;
  }
  return quotient;
}

bool Size::operator==(const Size& other) const {
  return std::ranges::equal(terms_, other.terms_, [](const Monomial& a, const Monomial& b) {
    return a.coefficient == b.coefficient && std::ranges::equal(a.factors, b.factors, same);
  });
}

void Size::add(const Monomial& term) {
  const auto place =
      std::ranges::find_if(terms_, [&](const Monomial& own) { return !leads(own.factors, term.factors); });
  if (place == terms_.end() || leads(term.factors, place->factors)) {
    terms_.insert(place, term);
  } else {
    place->coefficient += term.coefficient;
    if (place->coefficient == 0) terms_.erase(place);
  }
}

Size operator+(const Size& a, const Size& b) {
  Size sum = a;
  for (const Size::Monomial& term : b.terms_) sum.add(term);
  return sum;
}

Size operator*(const Size& a, const Size& b) {
  Size product;
  for (const Size::Monomial& left : a.terms_) {
    for (const Size::Monomial& right : b.terms_) {
      Size::Monomial term = {left.coefficient * right.coefficient, {}};
      std::ranges::merge(left.factors, right.factors, std::back_inserter(term.factors), precedes);
      product.add(term);
    }
  }
  return product;
}

Size product_of(const Sizes& sizes) {
  Size product = 1;
  for (const Size& size : sizes) product = product * size;
  return product;
}

}  // namespace tile::graph
