#include "ir/simplify.h"

#include <algorithm>
#include <functional>
#include <numeric>

#include "ir/bounds.h"
#include "ir/linear.h"
#include "support/arithmetic.h"

namespace tile {
namespace {

using Rewritten = std::optional<Expr>;

Expr combination(const Expr& a, int64_t a_factor, const Expr& b, int64_t b_factor) {
  Linear sum(a->type.scalar);
  sum.add(a, a_factor);
  sum.add(b, b_factor);
  return sum.to_expr();
}

int64_t granularity(const Linear::Term& term) {
  int64_t product = 0;
  return __builtin_mul_overflow(term.coefficient, term.atom->bounds.multiple_of, &product) ? 1 : std::abs(product);
}

// sum = high + low, where high is a multiple of `radix` and 0 <= low < radix: two digits that never carry.
struct Digits {
  Linear high;
  Linear low;
  int64_t radix;
};

std::optional<Digits> split_at(const Linear& sum, int64_t radix) {
  Digits digits{Linear(sum.scalar), Linear(sum.scalar), radix};
  __int128 min = sum.offset;
  __int128 max = sum.offset;
  for (const Linear::Term& term : sum.terms) {
    if (granularity(term) % radix == 0) {
      digits.high.terms.push_back(term);
      continue;
    }
    digits.low.terms.push_back(term);
    const __int128 at_min = static_cast<__int128>(term.atom->bounds.min) * term.coefficient;
    const __int128 at_max = static_cast<__int128>(term.atom->bounds.max) * term.coefficient;
    min += std::min(at_min, at_max);
    max += std::max(at_min, at_max);
    if (max - min >= radix) return std::nullopt;
  }
  digits.high.offset = floor_div(static_cast<int64_t>(min), radix) * radix;
  if (max - digits.high.offset >= radix) return std::nullopt;
  digits.low.offset = sum.offset - digits.high.offset;
  return digits;
}

// The split with the largest radix that divides `modulus` (any, for 0) and leaves something in the low digit.
std::optional<Digits> split(const Linear& sum, int64_t modulus) {
  std::optional<Digits> best;
  int64_t common = modulus;
  const auto consider = [&](int64_t radix) {
    if (radix <= (best ? best->radix : 1)) return;
    std::optional<Digits> digits = split_at(sum, radix);
    if (digits && (!digits->low.terms.empty() || digits->low.offset != 0)) best = std::move(digits);
  };
  std::vector<int64_t> steps;
  steps.reserve(sum.terms.size());
  for (const Linear::Term& term : sum.terms) steps.push_back(granularity(term));
  std::ranges::sort(steps, std::greater());
  for (const int64_t step : steps) {
    common = std::gcd(common, step);
    consider(common);
    consider(std::gcd(modulus, step));
  }
  return best;
}

// Divides a sum and a modulus by what their constants have in common, and returns that factor.
int64_t cancel(Linear& sum, int64_t modulus) {
  int64_t common = std::gcd(modulus, sum.offset);
  for (const Linear::Term& term : sum.terms) common = std::gcd(common, term.coefficient);
  for (Linear::Term& term : sum.terms) term.coefficient /= common;
  sum.offset /= common;
  return common;
}

std::optional<int64_t> constant_divisor(const Expr& expr, Op op) {
  const std::optional<int64_t> divisor = expr->op == op ? as_integer(expr->args[1]) : std::nullopt;
  return divisor > 0 ? divisor : std::nullopt;
}

Rewritten divide(const Expr& a, int64_t divisor) {
  const Scalar scalar = a->type.scalar;
  const int64_t lowest = floor_div(a->bounds.min, divisor);
  if (divisor == 1) return a;
  if (lowest == floor_div(a->bounds.max, divisor)) return constant(scalar, lowest);
  if (a->is_data) return std::nullopt;
  if (const auto inner = constant_divisor(a, Op::Div); inner && *inner <= bounds_of(scalar).max / divisor) {
    return a->args[0] / (*inner * divisor);
  }
  if (const auto period = constant_divisor(a, Op::Mod); period && *period % divisor == 0) {
    return a->args[0] / divisor % (*period / divisor);
  }
  Linear sum(a);
  Linear whole(scalar);
  Linear rest(scalar);
  for (const auto& [atom, coefficient] : sum.terms) {
    const bool divides = coefficient % divisor == 0;
    (divides ? whole : rest).terms.push_back({atom, divides ? coefficient / divisor : coefficient});
  }
  // A negative constant stays, so that a dividend known not to be negative remains so.
  whole.offset = sum.offset > 0 ? sum.offset / divisor : 0;
  rest.offset = sum.offset - whole.offset * divisor;
  if (!whole.terms.empty() || whole.offset != 0) return whole.to_expr() + rest.to_expr() / divisor;
  if (const auto digits = split(sum, divisor)) return digits->high.to_expr() / divisor;
  if (const int64_t common = cancel(sum, divisor); common > 1) return sum.to_expr() / (divisor / common);
  return std::nullopt;
}

Rewritten modulo(const Expr& a, int64_t modulus) {
  const int64_t lowest = floor_div(a->bounds.min, modulus);
  if (a->bounds.multiple_of % modulus == 0) return constant(a->type.scalar, 0);
  // A shift near the type's limit could overflow when it joins the sum's own constant.
  const int64_t room = bounds_of(a->type.scalar).max / 2 / modulus;
  const bool one_period = lowest == floor_div(a->bounds.max, modulus);
  if (one_period && -room <= lowest && lowest <= room) return a - lowest * modulus;
  if (a->is_data) return std::nullopt;
  if (const auto period = constant_divisor(a, Op::Mod); period && *period % modulus == 0) return a->args[0] % modulus;
  Linear sum(a);
  const size_t dropped =
      std::erase_if(sum.terms, [&](const Linear::Term& term) { return granularity(term) % modulus == 0; });
  if (dropped != 0 || sum.offset >= modulus) {
    sum.offset = floor_mod(sum.offset, modulus);
    return sum.to_expr() % modulus;
  }
  if (const auto digits = split(sum, modulus)) return digits->high.to_expr() % modulus + digits->low.to_expr();
  if (const int64_t common = cancel(sum, modulus); common > 1) return sum.to_expr() % (modulus / common) * common;
  return std::nullopt;
}

// a < b + slack
Rewritten compare(const Expr& a, const Expr& b, int64_t slack) {
  if (static_cast<__int128>(a->bounds.max) - slack < b->bounds.min) return Expr(true);
  if (static_cast<__int128>(a->bounds.min) - slack >= b->bounds.max) return Expr(false);
  if (a->is_data || b->is_data) return std::nullopt;
  Linear difference(a);
  difference.add(b, -1);
  difference.offset -= slack;
  const Bounds range = difference.to_expr()->bounds;
  if (range.max < 0 || range.min >= 0) return Expr(range.max < 0);
  // The low digit cannot change the sign, which is what lets the lanes of a vector share one mask.
  const std::optional<Digits> digits = split(difference, 0);
  if (!digits || digits->low.terms.empty()) return std::nullopt;
  Linear left(difference.scalar);
  Linear right(difference.scalar);
  left.offset = digits->high.offset;
  for (const auto& [atom, coefficient] : digits->high.terms) {
    (coefficient > 0 ? left : right).terms.push_back({atom, std::abs(coefficient)});
  }
  return left.to_expr() < right.to_expr();
}

Rewritten multiply(const Expr& a, const Expr& b) {
  if (const auto factor = as_integer(b)) return combination(a, *factor, b, 0);
  if (const auto factor = as_integer(a)) return combination(b, *factor, a, 0);
  // (row + 8) * stride shares row * stride with its neighbours in an unrolled loop.
  if (a->type == Scalar::I64 && !a->is_data && !b->is_data && a->op == Op::Add && as_integer(a->args[1])) {
    return a->args[0] * b + a->args[1] * b;
  }
  return std::nullopt;
}

Rewritten index_rules(Op op, const Expr& a, const Expr& b) {
  const int64_t positive = std::max<int64_t>(as_integer(b).value_or(0), 0);
  switch (op) {
    case Op::Add: return combination(a, 1, b, 1);
    case Op::Sub: return combination(a, 1, b, -1);
    case Op::Mul: return multiply(a, b);
    case Op::Div: return positive != 0 ? divide(a, positive) : std::nullopt;
    case Op::Mod: return positive != 0 ? modulo(a, positive) : std::nullopt;
    case Op::Less: return compare(a, b, 0);
    case Op::LessEqual: return compare(a, b, 1);
    case Op::Min:
    case Op::Max:
      if (is_constant(a <= b, 1)) return op == Op::Min ? a : b;
      if (is_constant(b <= a, 1)) return op == Op::Min ? b : a;
      return std::nullopt;
    case Op::Equal:
    case Op::NotEqual:
      if (same(a, b)) return Expr(op == Op::Equal);
      if (a->bounds.max < b->bounds.min || b->bounds.max < a->bounds.min) return Expr(op == Op::NotEqual);
      return std::nullopt;
    case Op::Xor:
    case Op::Or:
      if (is_constant(a, 0)) return b;
      if (is_constant(b, 0)) return a;
      return std::nullopt;
    default: return std::nullopt;
  }
}

Rewritten logic_rules(Op op, const Expr& a, const Expr& b) {
  if (op != Op::And && op != Op::Or) return std::nullopt;
  const int64_t neutral = op == Op::And ? 1 : 0;
  if (const auto value = as_integer(a)) return *value == neutral ? b : a;
  if (const auto value = as_integer(b)) return *value == neutral ? a : b;
  return same(a, b) ? Rewritten(a) : std::nullopt;
}

Rewritten cast_rules(Type to, const Expr& value) {
  const Scalar from = value->type.scalar;
  if (to == value->type) return value;
  if (value->op == Op::Constant && !is_float(from) && !is_float(to.scalar)) {
    return constant(to.scalar, to == Scalar::Bool ? static_cast<int64_t>(value->integer != 0) : value->integer);
  }
  if (to == Scalar::I32 && value->op == Op::Cast && value->args[0]->type == to && from == Scalar::I64) {
    return value->args[0];
  }
  if (to == Scalar::I64 && from == Scalar::I32 && !value->is_data) {
    const Linear narrow(value);
    Linear wide(Scalar::I64);
    wide.offset = narrow.offset;
    for (const auto& [atom, coefficient] : narrow.terms) {
      wide.add(make_node({.op = Op::Cast, .type = to, .args = {atom}}), coefficient);
    }
    return wide.to_expr();
  }
  // Narrowing to 16 bits is left to the target, which goes through f32 as PyTorch does.
  const bool exact_fold = to == Scalar::F32 || to == Scalar::F64 || from == Scalar::F32;
  if (value->op == Op::Constant && is_float(from) && is_float(to.scalar) && exact_fold) {
    return real_constant(to.scalar, value->real);
  }
  return std::nullopt;
}

Rewritten slice_rules(const ExprNode& node) {
  const Expr& vector = node.args[0];
  if (vector->type == node.type) return vector;
  if (vector->op == Op::Splat) return splat(vector->args[0], node.type.lanes);
  if (vector->op != Op::Concat) return std::nullopt;
  auto first = static_cast<int>(node.integer);
  for (const Expr& part : vector->args) {
    if (first >= 0 && first + node.type.lanes <= part->type.lanes) return slice(part, first, node.type.lanes);
    first -= part->type.lanes;
  }
  return std::nullopt;
}

Rewritten rules(const ExprNode& node) {
  const Exprs& args = node.args;
  switch (node.op) {
    case Op::Cast: return cast_rules(node.type, args[0]);
    case Op::Slice: return slice_rules(node);
    case Op::Load: return is_constant(args[0], 0) ? Rewritten(zero(node.type)) : std::nullopt;
    case Op::Bitcast:
    case Op::Splat:
    case Op::Concat: return args[0]->type == node.type ? Rewritten(args[0]) : std::nullopt;
    case Op::Select:
      if (const auto condition = as_integer(args[0])) return args[*condition != 0 ? 1 : 2];
      return same(args[1], args[2]) ? Rewritten(args[1]) : std::nullopt;
    case Op::Not:
      if (const auto value = as_integer(args[0])) return Expr(*value == 0);
      return args[0]->op == Op::Not ? Rewritten(args[0]->args[0]) : std::nullopt;
    default: break;
  }
  if (node.op < Op::Add || node.op > Op::LessEqual) return std::nullopt;
  const Type type = args[0]->type;
  const std::optional<int64_t> a = as_integer(args[0]);
  const std::optional<int64_t> b = as_integer(args[1]);
  if (a && b) return constant(node.type.scalar, evaluate(node.op, type.scalar, *a, *b));
  if (type == Scalar::Bool) return logic_rules(node.op, args[0], args[1]);
  return is_index_type(type) ? index_rules(node.op, args[0], args[1]) : std::nullopt;
}

}  // namespace

Expr simplify(ExprNode node) {
  Rewritten simpler = rules(node);
  return simpler ? *std::move(simpler) : make_node(std::move(node));
}

}  // namespace tile
