#include "ir/bounds.h"

#include <algorithm>
#include <bit>
#include <numeric>

#include "support/arithmetic.h"

namespace tile {
namespace {

using Wide = __int128;

constexpr int64_t kLargestMultiple = int64_t{1} << 40;

// Bounds before they are fitted to a type.
struct Exact {
  Wide min;
  Wide max;
  int64_t multiple_of = 1;
};

Exact product(const Bounds& a, const Bounds& b) {
  const auto [min, max] =
      std::minmax({Wide{a.min} * b.min, Wide{a.min} * b.max, Wide{a.max} * b.min, Wide{a.max} * b.max});
  const Wide multiple = Wide{a.multiple_of} * b.multiple_of;
  return {min, max, multiple > kLargestMultiple ? a.multiple_of : static_cast<int64_t>(multiple)};
}

Exact quotient(const Bounds& a, const Bounds& b) {
  const bool exact = b.min == b.max && a.multiple_of % b.min == 0;
  return {std::min(floor_div(a.min, b.min), floor_div(a.min, b.max)),
          std::max(floor_div(a.max, b.min), floor_div(a.max, b.max)), exact ? a.multiple_of / b.min : 1};
}

std::optional<Exact> binary(Op op, const Bounds& a, const Bounds& b) {
  const int64_t common = std::gcd(a.multiple_of, b.multiple_of);
  switch (op) {
    case Op::Add: return Exact{Wide{a.min} + b.min, Wide{a.max} + b.max, common};
    case Op::Sub: return Exact{Wide{a.min} - b.max, Wide{a.max} - b.min, common};
    case Op::Mul: return product(a, b);
    case Op::Min: return Exact{std::min(a.min, b.min), std::min(a.max, b.max), common};
    case Op::Max: return Exact{std::max(a.min, b.min), std::max(a.max, b.max), common};
    case Op::Div:
      if (b.min <= 0) return std::nullopt;
      return quotient(a, b);
    case Op::Mod:
      if (b.min <= 0) return std::nullopt;
      return Exact{0, a.min >= 0 ? std::min(a.max, b.max - 1) : b.max - 1, common};
    case Op::And:
      if (a.min < 0 && b.min < 0) return std::nullopt;
      return Exact{0, std::min(a.min < 0 ? b.max : a.max, b.min < 0 ? a.max : b.max)};
    case Op::Or:
    case Op::Xor:
      if (a.min < 0 || b.min < 0) return std::nullopt;
      return Exact{0, (Wide{1} << std::bit_width(static_cast<uint64_t>(a.max | b.max))) - 1, common & -common};
    default: return std::nullopt;
  }
}

std::optional<Exact> exact_bounds(const ExprNode& node) {
  if (node.op == Op::Load || node.op == Op::AddressOf || node.args.empty()) return std::nullopt;
  const Scalar operand = node.args.back()->type.scalar;
  if (is_float(operand) || operand == Scalar::U64) return std::nullopt;
  const Bounds& last = node.args.back()->bounds;
  if (node.op == Op::Cast) return Exact{last.min, last.max, last.multiple_of};
  if (node.op == Op::Select) {
    const Bounds& then = node.args[1]->bounds;
    return Exact{std::min(then.min, last.min), std::max(then.max, last.max),
                 std::gcd(then.multiple_of, last.multiple_of)};
  }
  return node.args.size() == 2 ? binary(node.op, node.args[0]->bounds, last) : std::nullopt;
}

}  // namespace

Bounds bounds_of(Scalar scalar) {
  if (scalar == Scalar::Bool) return {0, 1};
  if (is_float(scalar) || byte_size(scalar) == 8) return {};
  const int64_t values = int64_t{1} << (8 * byte_size(scalar));
  return is_signed(scalar) ? Bounds{-values / 2, values / 2 - 1} : Bounds{0, values - 1};
}

Bounds derive_bounds(const ExprNode& node) {
  const Scalar scalar = node.type.scalar;
  const Bounds whole = bounds_of(scalar);
  if (is_float(scalar) || scalar == Scalar::U64 || node.type.lanes != 1) return whole;
  if (node.op == Op::Constant) {
    const bool small = node.integer >= -kLargestMultiple && node.integer <= kLargestMultiple;
    return {node.integer, node.integer, small ? std::abs(node.integer) : 1};
  }
  const std::optional<Exact> exact = scalar == Scalar::Bool ? std::nullopt : exact_bounds(node);
  if (!exact) return whole;
  const int64_t multiple = std::max<int64_t>(exact->multiple_of, 1);
  const bool may_wrap = node.is_data && (exact->min < whole.min || exact->max > whole.max);
  if (may_wrap) return {whole.min, whole.max, multiple & -multiple};
  const auto fit = [&](Wide value) { return static_cast<int64_t>(std::clamp<Wide>(value, whole.min, whole.max)); };
  return {fit(exact->min), fit(exact->max), multiple};
}

}  // namespace tile
