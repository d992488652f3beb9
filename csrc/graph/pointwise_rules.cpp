#include "graph/pointwise_rules.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numbers>
#include <string_view>

#include "ir/bounds.h"
#include "kernels/activation.h"
#include "support/error.h"

namespace tile::graph {
namespace {

Expr call(Op op, const Expr& x) { return apply(op, {x}); }
Expr differs(const Expr& a, const Expr& b) { return apply(Op::NotEqual, {a, b}); }
Expr is_nan(const Element& e, const Expr& x) { return e.is_real() ? differs(x, x) : Expr(false); }
bool is_bool(const Element& e) { return e.common_type() == Scalar::Bool; }

// Eager's GPU kernels for some operators compute in the tensors' own type, where its CPU kernels widen it.
Expr rounded_on_gpu(const Element& e, const Expr& x) { return e.on_cpu() ? x : e.rounded(x); }

// Arithmetic. A GPU takes numbers from the host without rounding them to a 16-bit type; the CPU does so only for a
// second factor or a divisor.

Expr term(const Element& e, int position) {
  return !e.on_cpu() && e.from_host(position) ? e.unrounded(position) : e.operand(position);
}

Expr second_factor(const Element& e) { return e.on_cpu() && e.is_single(1) ? e.unrounded(1) : term(e, 1); }

Expr negate(const Element& e, const Expr& x) { return e.is_real() ? call(Op::Neg, x) : e.number(0) - x; }

// a + alpha * b, or a - alpha * b.
template <int kA, int kB, bool kSubtracts>
Expr add(Element& e) {
  const Expr a = term(e, kA);
  const Expr b = term(e, kB);
  if ((kSubtracts && (e.is_bool(0) || e.is_bool(1))) || (e.is_bool(2) && !is_bool(e))) {
    decline("eager refuses bool here");
  }
  if (e.argument(2).literal() == 1) return is_bool(e) ? a || b : kSubtracts ? a - b : a + b;
  if (is_bool(e) || (e.is_half() && e.on_cpu())) decline("eager rounds alpha unevenly for this dtype");
  const Expr checked = e.in_range(2);
  const Expr alpha = e.is_half() ? e.unrounded(2) : checked;
  const Expr scale = kSubtracts ? negate(e, alpha) : alpha;
  return e.is_real() ? apply(Op::Fma, {b, scale, a}) : a + b * scale;
}

Expr multiply(Element& e) { return is_bool(e) ? e.operand(0) && e.operand(1) : term(e, 0) * second_factor(e); }

Expr divide(Element& e) {
  // A dividend from the host is rounded to the operands' type, even on a GPU.
  if (e.on_cpu() || !e.from_host(1)) return e.operand(0) / second_factor(e);
  const Expr reciprocal = real_constant(Scalar::F64, 1) / convert(Scalar::F64, e.raw(1));
  return e.operand(0) * convert(e.number(1)->type.scalar, reciprocal);
}

Expr is_negative(const Element& e, const Expr& x) { return x < e.number(0); }

Expr divide_integers(Element& e, Op op) {
  const Expr a = e.operand(0);
  const Expr b = e.in_range(1);
  if (e.on_cpu()) e.check(equal(b, e.number(0)), "ZeroDivisionError");
  if (!is_signed(e.common_type())) return apply(op, {a, b});
  // The lowest integer over -1 overflows.
  const Expr flips = equal(b, e.number(-1));
  const Expr result = apply(op, {a, select(flips, e.number(1), b)});
  return op == Op::Div || op == Op::TruncDiv ? select(flips, negate(e, a), result) : result;
}

Expr truncated_remainder(Element& e) {
  return e.is_real() ? apply(Op::Fmod, {e.operand(0), e.operand(1)}) : divide_integers(e, Op::TruncMod);
}

// Whether rounding the quotient down differs from truncating it.
Expr rounds_down(const Element& e, const Expr& remainder, const Expr& divisor) {
  return differs(remainder, e.number(0)) && (is_negative(e, divisor) ^ is_negative(e, remainder));
}

Expr floor_remainder(Element& e) {
  if (!e.is_real()) return divide_integers(e, Op::Mod);
  const Expr remainder = truncated_remainder(e);
  return select(rounds_down(e, remainder, e.operand(1)), remainder + e.operand(1), remainder);
}

// Python's way, which is exact where the rounded quotient would be a whole number.
Expr floor_divide(Element& e) {
  if (!e.is_real()) return divide_integers(e, Op::Div);
  if (e.is_half()) decline("eager rounds this quotient unevenly for this dtype");
  const Expr a = e.operand(0);
  const Expr b = e.operand(1);
  const Expr remainder = apply(Op::Fmod, {a, b});
  const Expr exact = (a - remainder) / b;
  const Expr quotient = select(rounds_down(e, remainder, b), exact - e.number(1), exact);
  const Expr below = call(Op::Floor, quotient);
  const Expr nearest = select(quotient - below > e.number(0.5), below + e.number(1), below);
  return select(equal(b, e.number(0)), a / b,
                select(equal(quotient, e.number(0)), apply(Op::CopySign, {e.number(0), a / b}), nearest));
}

Expr divide_with_mode(Element& e) {
  const auto* mode = e.argument(2).as<std::string>();
  if (mode == nullptr) return divide(e);
  if (*mode == "floor") return floor_divide(e);
  if (e.is_half()) decline("eager rounds this quotient unevenly for this dtype");
  return e.is_real() ? call(Op::Trunc, divide(e)) : divide_integers(e, Op::TruncDiv);
}

// A count beyond the width shifts everything out.
template <Op kOp>
Expr shift(Element& e) {
  const Expr x = e.operand(0);
  const Expr count = e.in_range(1);
  const Expr most = e.number(8 * byte_size(e.common_type()) - 1);
  const Expr is_beyond = is_negative(e, count) || count > most;
  const Expr shifted = apply(kOp, {x, select(is_beyond, most, count)});
  return kOp == Op::ShiftRight && is_signed(e.common_type()) ? shifted : select(is_beyond, e.number(0), shifted);
}

Expr lerp(Element& e) {
  const Expr start = e.operand(0);
  const Expr end = e.operand(1);
  const Expr weight = e.from_host(2) ? e.unrounded(2) : e.operand(2);
  const Expr is_near_start = call(Op::Abs, weight) < e.number(0.5);
  return apply(Op::Fma,
               {select(is_near_start, weight, weight - e.number(1)), end - start, select(is_near_start, start, end)});
}

// a + value * (b op c).
template <Op kOp>
Expr add_scaled(Element& e) {
  const Expr value = e.unrounded(3);
  if (e.on_cpu()) return e.operand(0) + apply(kOp, {value * e.operand(1), e.operand(2)});
  const Expr part = apply(kOp, {e.operand(1), e.operand(2)});
  return e.is_real() ? apply(Op::Fma, {value, part, e.operand(0)}) : e.operand(0) + value * part;
}

Expr power_of_constant(Element& e) {
  Expr x = e.operand(0);
  const std::optional<double> exponent = e.argument(1).literal();
  if (!exponent && !e.is_real()) decline("its exponent changes between calls");
  if (!exponent) return apply(Op::Pow, {x, e.unrounded(1)});
  if (e.is_bool(1)) decline("tracing and eager promote a bool exponent differently");
  // Eager multiplies in the tensor's own type, except for f16 on the CPU.
  const auto square = [&] { return e.on_cpu() && e.common_type() == Scalar::F16 ? x * x : e.rounded(x * x); };
  if (*exponent == 0) return e.number(1);
  if (*exponent == 1) return x;
  if (*exponent == 2) return x * x;
  if (*exponent == 3) return square() * x;
  if (!e.is_real()) decline("integers are raised only to 0, 1, 2 and 3");
  if (e.is_half() && e.on_cpu()) decline("eager rounds this power unevenly for this dtype");
  if (*exponent == 0.5) return call(Op::Sqrt, x);
  if (*exponent == -0.5) return call(Op::Rsqrt, x);
  if (*exponent == -1) return e.number(1) / x;
  if (*exponent == -2) return e.number(1) / square();
  return apply(Op::Pow, {x, e.in_range(1)});
}

Expr absolute(Element& e) {
  const Expr x = e.operand(0);
  return e.is_real() ? call(Op::Abs, x) : select(x < e.number(0), negate(e, x), x);
}

Expr sign(Element& e) {
  const Expr x = e.operand(0);
  const Scalar scalar = x->type.scalar;
  return cast(scalar, x > e.number(0)) - cast(scalar, x < e.number(0));
}

template <Op kOp>
Expr unary(Element& e) {
  return call(kOp, e.operand(0));
}

template <Op kOp>
Expr binary(Element& e) {
  return apply(kOp, {e.operand(0), e.in_range(1)});
}

template <Op kOp>
Expr to_whole_number(Element& e) {
  return e.is_real() ? unary<kOp>(e) : e.operand(0);
}

Expr round_to_decimals(Element& e) {
  const double decimals = e.argument(1).literal().value_or(0);
  if (e.is_half() || !e.argument(1).is_fixed()) decline("eager rounds this power of ten unevenly for this dtype");
  const Expr scale = e.number(std::pow(10, std::abs(decimals)));
  return decimals < 0 ? call(Op::Round, e.operand(0) / scale) * scale : call(Op::Round, e.operand(0) * scale) / scale;
}

Expr angle(Element& e) {
  const Expr x = e.operand(0);
  return select(x < e.number(0), e.number(std::numbers::pi), select(is_nan(e, x), x, e.number(0)));
}

Expr next_after(Element& e) {
  if (e.is_half()) decline("there is no kernel for its operands' dtypes");
  const Expr from = e.operand(0);
  const Expr to = e.operand(1);
  const Scalar whole = e.common_type() == Scalar::F64 ? Scalar::I64 : Scalar::I32;
  const Expr is_outward = equal(from, e.number(0)) || ((from < to) ^ is_negative(e, from));
  const Expr start = select(equal(from, e.number(0)), apply(Op::CopySign, {from, to}), from);
  const Expr bits = bitcast(whole, start) + select(is_outward, constant(whole, 1), constant(whole, -1));
  return select(equal(from, to), to,
                select(is_nan(e, from) || is_nan(e, to), from + to, bitcast(e.common_type(), bits)));
}

// Comparisons and choices.

template <Op kOp, bool kSwapped = false>
Expr compare(Element& e) {
  // Bool has no order in the IR.
  const auto ordered = [&](const Expr& x) { return is_bool(e) ? cast(Scalar::U8, x) : x; };
  const Expr a = ordered(e.operand(0));
  const Expr b = ordered(e.in_range(1));
  return kSwapped ? apply(kOp, {b, a}) : apply(kOp, {a, b});
}

Expr is_infinite(Element& e) {
  return e.is_real() ? equal(absolute(e), e.number(std::numeric_limits<double>::infinity())) : Expr(false);
}

Expr sign_bit(Element& e) {
  if (is_bool(e)) return false;
  return is_negative(e, e.is_real() ? apply(Op::CopySign, {e.number(1), e.operand(0)}) : e.operand(0));
}

template <Op kOp>
Expr logical(Element& e) {
  // Eager converts to the common type first, where a tiny number may become zero.
  return apply(kOp, {convert(Scalar::Bool, e.operand(0)), convert(Scalar::Bool, e.operand(1))});
}

// Min or Max, where a NaN wins. Between zeros of unlike sign the CPU keeps `x`.
Expr extreme(const Element& e, Op op, const Expr& x, const Expr& y) {
  if (!e.is_real()) return apply(op, {x, y});
  if (e.on_cpu()) return select((op == Op::Max ? x < y : y < x) || is_nan(e, y), y, x);
  return select(is_nan(e, x), x, select(is_nan(e, y), y, apply(op, {x, y})));
}

template <Op kOp>
Expr bound(Element& e) {
  return extreme(e, kOp, e.operand(0), e.in_range(1));
}

Expr clamp(Element& e) {
  Expr x = e.operand(0);
  if (!e.argument(1).is_none()) x = extreme(e, Op::Max, x, e.in_range(1));
  if (!e.argument(2).is_none()) x = extreme(e, Op::Min, x, e.in_range(2));
  return x;
}

// Beyond an integer's range, the host gives its lowest value and a GPU the nearest.
Expr to_integer(const Element& e, const Expr& real) {
  const Scalar wide = e.common_type() == Scalar::I64 || e.common_type() == Scalar::U8 ? Scalar::I64 : Scalar::I32;
  const Expr x = convert(std::max(real->type.scalar, Scalar::F32), real);
  const Expr lowest = constant(wide, bounds_of(wide).min);
  const Expr fits = call(Op::Abs, x) < real_constant(x->type.scalar, -static_cast<double>(lowest->integer));
  const Expr none = zero(x->type);
  const Expr nearest = select(x > none, constant(wide, bounds_of(wide).max), select(x < none, lowest, zero(wide)));
  return select(fits, cast(wide, select(fits, x, none)), e.on_cpu() ? lowest : nearest);
}

template <int kPosition>
Expr converted(Element& e) {
  const Expr x = e.raw(kPosition);
  return is_float(x->type.scalar) && is_integer(e.common_type()) ? to_integer(e, x) : x;
}

// `position` is that of the argument pin_memory.
Expr unless_pinned(Element& e, int position, const Expr& value) {
  if (e.argument(position).literal() == 1) decline("its result is in pinned memory");
  return value;
}

template <int kValue, int kPinned>
Expr filled_from(Element& e) {
  return unless_pinned(e, kPinned, e.in_range(kValue));
}

template <int kNumber, int kPinned>
Expr filled_with(Element& e) {
  return unless_pinned(e, kPinned, e.number(kNumber));
}

Expr to_copy(Element& e) {
  if (e.from_host(0)) decline("it moves data between devices");
  return unless_pinned(e, 4, converted<0>(e));
}

// Activations and their gradients.

Activation gelu_kind(const Argument& approximate) {
  return *approximate.as<std::string>() == "tanh" ? Activation::GeluTanh : Activation::Gelu;
}

Expr activated(const Element& e, Activation activation) {
  return e.is_half() ? activate_quickly(activation, e.operand(0)) : activate(activation, e.operand(0));
}

Expr gelu(Element& e) { return activated(e, gelu_kind(e.argument(1))); }

Expr gelu_backward(Element& e) {
  const Expr x = e.operand(1);
  return activation_gradient(gelu_kind(e.argument(2)), e.operand(0), x);
}

Expr silu_backward(Element& e) {
  const Expr x = e.operand(1);
  return activation_gradient(Activation::Silu, e.operand(0), x);
}

Expr sigmoid_backward(Element& e) {
  const auto step = [&](const Expr& x) { return e.common_type() == Scalar::F16 ? e.rounded(x) : rounded_on_gpu(e, x); };
  return step(e.operand(0) * step(e.number(1) - e.operand(1))) * e.operand(1);
}

Expr tanh_backward(Element& e) {
  const Expr y = e.operand(1);
  if (!e.is_half()) return e.operand(0) * apply(Op::Fma, {call(Op::Neg, y), y, e.number(1)});
  return e.operand(0) * rounded_on_gpu(e, e.number(1) - rounded_on_gpu(e, y * y));
}

Expr softplus(Element& e) {
  const Expr scaled = e.operand(0) * e.unrounded(1);
  return select(scaled > e.unrounded(2), e.operand(0), call(Op::Log1p, call(Op::Exp, scaled)) / e.unrounded(1));
}

Expr elu(Element& e) {
  const Expr x = e.operand(0);
  const Expr negative = call(Op::Expm1, x * e.unrounded(3)) * (e.unrounded(1) * e.unrounded(2));
  return select(x > e.number(0), x * e.unrounded(2), negative);
}

Expr leaky_relu(const Element& e, const Expr& x, const Expr& passed, const Expr& slope) {
  return select(x > e.number(0), passed, passed * slope);
}

Expr leaky_relu_backward(Element& e) {
  if (e.argument(3).literal() != 0) decline("eager checks the slope of an in-place activation");
  return leaky_relu(e, e.operand(1), e.operand(0), e.unrounded(2));
}

// The operands that a rule holds for. Tracing does not promote the operands of gradients as eager does.
enum class Domain : uint8_t { Any, Numbers, Floats, TwoLikeFloats, Bits, Integers };

bool includes(Domain domain, const Element& e) {
  const Scalar scalar = e.common_type();
  switch (domain) {
    case Domain::TwoLikeFloats: return is_float(scalar) && e.raw(0)->type == scalar && e.raw(1)->type == scalar;
    case Domain::Numbers: return scalar != Scalar::Bool;
    case Domain::Floats: return is_float(scalar);
    case Domain::Bits: return !is_float(scalar);
    case Domain::Integers: return is_integer(scalar);
    default: return true;
  }
}

struct ElementRule {
  std::string_view op;
  std::string_view overloads;  // separated by spaces
  Domain domain;
  Expr (*compute)(Element&);
};

using enum Domain;

constexpr ElementRule kRules[] = {
    {"aten.add", "Tensor Scalar", Any, add<0, 1, false>},
    {"aten.sub", "Tensor Scalar", Any, add<0, 1, true>},
    {"aten.rsub", "Tensor Scalar", Any, add<1, 0, true>},
    {"aten.mul", "Tensor Scalar", Any, multiply},
    {"aten.div", "Tensor Scalar", Floats, divide},
    {"aten.true_divide", "Tensor Scalar", Floats, divide},
    {"aten.div", "Tensor_mode Scalar_mode", Numbers, divide_with_mode},
    {"aten.floor_divide", "default Scalar", Numbers, floor_divide},
    {"aten.remainder", "Tensor Scalar Scalar_Tensor", Numbers, floor_remainder},
    {"aten.fmod", "Tensor Scalar", Numbers, truncated_remainder},
    {"aten.pow", "Tensor_Scalar", Numbers, power_of_constant},
    {"aten.pow", "Tensor_Tensor Scalar", Floats, binary<Op::Pow>},
    {"aten.atan2", "default", Floats, binary<Op::Atan2>},
    {"aten.copysign", "Tensor Scalar", Floats, binary<Op::CopySign>},
    {"aten.lerp", "Tensor Scalar", Floats, lerp},
    {"aten.addcmul", "default", Numbers, add_scaled<Op::Mul>},
    {"aten.addcdiv", "default", Floats, add_scaled<Op::Div>},
    {"aten.frac", "default", Floats, [](Element& e) { return e.operand(0) - unary<Op::Trunc>(e); }},
    {"aten.neg", "default", Numbers, [](Element& e) { return negate(e, e.operand(0)); }},
    {"aten.abs", "default", Numbers, absolute},
    {"aten.sign", "default", Numbers, sign},
    {"aten.sgn", "default", Numbers, sign},
    {"aten.reciprocal", "default", Floats, [](Element& e) { return e.number(1) / e.operand(0); }},
    {"aten.floor", "default", Numbers, to_whole_number<Op::Floor>},
    {"aten.ceil", "default", Numbers, to_whole_number<Op::Ceil>},
    {"aten.round", "default", Numbers, to_whole_number<Op::Round>},
    {"aten.round", "decimals", Floats, round_to_decimals},
    {"aten.angle", "default", Floats, angle},
    {"aten.nextafter", "default", Floats, next_after},
    {"aten.trunc", "default", Numbers, to_whole_number<Op::Trunc>},
    {"aten.sqrt", "default", Floats, unary<Op::Sqrt>},
    {"aten.rsqrt", "default", Floats, unary<Op::Rsqrt>},
    {"aten.exp", "default", Floats, unary<Op::Exp>},
    {"aten.exp2", "default", Floats, unary<Op::Exp2>},
    {"aten.expm1", "default", Floats, unary<Op::Expm1>},
    {"aten.log", "default", Floats, unary<Op::Log>},
    {"aten.log2", "default", Floats, unary<Op::Log2>},
    {"aten.log1p", "default", Floats, unary<Op::Log1p>},
    {"aten.sin", "default", Floats, unary<Op::Sin>},
    {"aten.cos", "default", Floats, unary<Op::Cos>},
    {"aten.tanh", "default", Floats, unary<Op::Tanh>},
    {"aten.erf", "default", Floats, unary<Op::Erf>},
    {"aten.erfc", "default", Floats, unary<Op::Erfc>},
    {"aten.log10", "default", Floats, unary<Op::Log10>},
    {"aten.tan", "default", Floats, unary<Op::Tan>},
    {"aten.asin", "default", Floats, unary<Op::Asin>},
    {"aten.acos", "default", Floats, unary<Op::Acos>},
    {"aten.atan", "default", Floats, unary<Op::Atan>},
    {"aten.sinh", "default", Floats, unary<Op::Sinh>},
    {"aten.cosh", "default", Floats, unary<Op::Cosh>},
    {"aten.asinh", "default", Floats, unary<Op::Asinh>},
    {"aten.acosh", "default", Floats, unary<Op::Acosh>},
    {"aten.atanh", "default", Floats, unary<Op::Atanh>},

    {"aten.eq", "Tensor Scalar", Any, compare<Op::Equal>},
    {"aten.ne", "Tensor Scalar", Any, compare<Op::NotEqual>},
    {"aten.lt", "Tensor Scalar", Any, compare<Op::Less>},
    {"aten.le", "Tensor Scalar", Any, compare<Op::LessEqual>},
    {"aten.gt", "Tensor Scalar", Any, compare<Op::Less, true>},
    {"aten.ge", "Tensor Scalar", Any, compare<Op::LessEqual, true>},
    {"aten.isnan", "default", Any, [](Element& e) { return is_nan(e, e.operand(0)); }},
    {"aten.isinf", "default", Any, is_infinite},
    {"aten.signbit", "default", Any, sign_bit},
    {"aten.logical_not", "default", Any, [](Element& e) { return !e.truth(0); }},
    {"aten.logical_and", "default", Any, logical<Op::And>},
    {"aten.logical_or", "default", Any, logical<Op::Or>},
    {"aten.logical_xor", "default", Any, logical<Op::Xor>},
    {"aten.bitwise_and", "Tensor Scalar Scalar_Tensor", Bits, binary<Op::And>},
    {"aten.bitwise_or", "Tensor Scalar Scalar_Tensor", Bits, binary<Op::Or>},
    {"aten.bitwise_xor", "Tensor Scalar Scalar_Tensor", Bits, binary<Op::Xor>},
    {"aten.bitwise_left_shift", "Tensor Tensor_Scalar Scalar_Tensor", Integers, shift<Op::ShiftLeft>},
    {"aten.bitwise_right_shift", "Tensor Tensor_Scalar Scalar_Tensor", Integers, shift<Op::ShiftRight>},
    {"aten.__lshift__", "Tensor Scalar", Integers, shift<Op::ShiftLeft>},
    {"aten.__rshift__", "Tensor Scalar", Integers, shift<Op::ShiftRight>},
    {"aten.bitwise_not", "default", Bits,
     [](Element& e) { return is_bool(e) ? !e.operand(0) : negate(e, e.operand(0)) - e.number(1); }},

    {"aten.maximum", "default", Numbers, bound<Op::Max>},
    {"aten.minimum", "default", Numbers, bound<Op::Min>},
    {"aten.fmax", "default", Numbers, binary<Op::Max>},
    {"aten.fmin", "default", Numbers, binary<Op::Min>},
    {"aten.clamp_min", "default Tensor", Numbers, bound<Op::Max>},
    {"aten.clamp_max", "default Tensor", Numbers, bound<Op::Min>},
    {"aten.clamp", "default Tensor", Numbers, clamp},
    {"aten.where", "self", Any, [](Element& e) { return select(e.truth(0), e.operand(1), e.operand(2)); }},
    {"aten.masked_fill", "Scalar Tensor", Any,
     [](Element& e) { return select(e.truth(1), e.in_range(2), e.operand(0)); }},
    {"aten.clone", "default", Any, converted<0>},
    {"aten._to_copy", "default", Any, to_copy},
    {"prims.convert_element_type", "default", Any, converted<0>},
    {"aten.lift_fresh_copy", "default", Any, converted<0>},
    {"aten.copy", "default", Any, converted<1>},
    {"aten.fill", "Scalar Tensor", Any, [](Element& e) { return e.in_range(1); }},
    {"aten.zero", "default", Any, [](Element& e) { return e.number(0); }},
    {"aten.scalar_tensor", "default", Any, filled_from<0, 4>},
    {"aten.full", "default", Any, filled_from<1, 5>},
    {"aten.full_like", "default", Any, filled_from<1, 5>},
    {"aten.new_full", "default", Any, filled_from<2, 6>},
    {"aten.zeros", "default", Any, filled_with<0, 4>},
    {"aten.zeros_like", "default", Any, filled_with<0, 4>},
    {"aten.new_zeros", "default", Any, filled_with<0, 5>},
    {"aten.ones", "default", Any, filled_with<1, 4>},
    {"aten.ones_like", "default", Any, filled_with<1, 4>},
    {"aten.new_ones", "default", Any, filled_with<1, 5>},

    {"aten.relu", "default", Numbers, [](Element& e) { return extreme(e, Op::Max, e.operand(0), e.number(0)); }},
    {"aten.hardtanh", "default", Numbers, clamp},
    {"aten.leaky_relu", "default", Floats,
     [](Element& e) { return leaky_relu(e, e.operand(0), e.operand(0), e.unrounded(1)); }},
    {"aten.sigmoid", "default", Floats, [](Element& e) { return sigmoid(e.operand(0)); }},
    {"aten.silu", "default", Floats, [](Element& e) { return activated(e, Activation::Silu); }},
    {"aten.gelu", "default", Floats, gelu},
    {"aten.softplus", "default", Floats, softplus},
    {"aten.elu", "default", Floats, elu},

    {"aten.threshold_backward", "default", TwoLikeFloats,
     [](Element& e) { return select(e.operand(1) <= e.exact(2), e.number(0), e.operand(0)); }},
    {"aten.leaky_relu_backward", "default", TwoLikeFloats, leaky_relu_backward},
    {"aten.sigmoid_backward", "default", TwoLikeFloats, sigmoid_backward},
    {"aten.tanh_backward", "default", TwoLikeFloats, tanh_backward},
    {"aten.silu_backward", "default", TwoLikeFloats, silu_backward},
    {"aten.gelu_backward", "default", TwoLikeFloats, gelu_backward},
    {"aten.native_dropout_backward", "default", Floats,
     [](Element& e) { return e.operand(0) * e.operand(1) * e.unrounded(2); }},
};

const ElementRule* find_rule(std::string_view name) {
  const auto matches = [&](const ElementRule& rule) { return is_overload(name, rule.op, rule.overloads); };
  const auto* rule = std::ranges::find_if(kRules, matches);
  return rule == std::end(kRules) ? nullptr : rule;
}

// Whether positions, such as arange's, may pass through as index arithmetic, which must not overflow but lets masks be
// decided while compiling.
bool cannot_overflow(const Node& node, Scalar common) {
  constexpr double kSmall = 1 << 30;
  constexpr auto kSafe =
      std::to_array<std::string_view>({"eq", "ne", "lt", "le", "gt", "ge", "where", "clone", "to_copy", "add", "sub"});
  if (common != Scalar::I64 && is_integer(common)) return false;
  const std::string name = short_name(node);
  if ((name == "add" || name == "sub") && node.arguments[2].literal() != 1) return false;
  return std::ranges::contains(kSafe, name) && std::ranges::all_of(node.arguments, [](const Argument& argument) {
           return std::abs(argument.literal().value_or(0)) < kSmall;
         });
}

}  // namespace

bool is_pointwise(const Node& node) { return find_rule(node.op) != nullptr; }

void lower_pointwise(Lowering& l) {
  const ElementRule* rule = find_rule(l.node().op);
  const std::string device = l.result().device;
  const auto stand_in = [&](const Argument& argument) {
    if (!comes_from_host(l.graph(), argument, device)) l.tensor(argument);
    if (const TensorType* type = l.graph().tensor(argument); type != nullptr && !type->scalar) {
      decline("kernels lack one of its dtypes");
    }
    return data_variable("x", l.graph().scalar(argument));
  };
  const auto ignore = [](const Expr&, const char*) {};
  // A dry run declines now what the formula could not later.
  Element trial(l.graph(), l.node(), stand_in, ignore);
  if (!includes(rule->domain, trial)) decline("there is no kernel for its operands' dtypes");
  rule->compute(trial);

  const bool keeps_indices = cannot_overflow(l.node(), trial.common_type());
  l.define(0, [rule, device, keeps_indices, node = l.node_index()](Tracer& t, const Indices& at) {
    const auto read = [&](const Argument& argument) {
      if (comes_from_host(t.graph(), argument, device)) return t.number(argument);
      const Expr x = t.read(*argument.as<ValueId>(), at);
      constexpr int64_t kFarFromOverflow = int64_t{1} << 56;
      return keeps_indices && x->bounds.min > -kFarFromOverflow && x->bounds.max < kFarFromOverflow ? x : as_data(x);
    };
    const auto check = [&](const Expr& fails, const char* message) { t.check(fails, {message}); };
    Element element(t.graph(), t.graph().nodes[node], read, check);
    return rule->compute(element);
  });
}

}  // namespace tile::graph
