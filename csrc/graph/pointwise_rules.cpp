#include "graph/pointwise_rules.h"

#include <string_view>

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
    return e.decline("eager refuses bool here");
  }
  if (e.argument(2).literal() == 1) return is_bool(e) ? a || b : kSubtracts ? a - b : a + b;
  if (is_bool(e) || (e.is_half() && e.on_cpu())) return e.decline("eager rounds alpha unevenly for this dtype");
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

// A kernel cannot raise as eager does for a divisor of zero, and the IR has no exact remainder of floats.
template <Op kOp>
Expr divide_integers(Element& e) {
  const auto* divisor = e.argument(1).as<int64_t>();
  if (!is_integer(e.common_type()) || divisor == nullptr || *divisor == 0 || *divisor == -1) {
    return e.decline("only integers over a constant are divided with rounding");
  }
  return apply(kOp, {e.operand(0), e.in_range(1)});
}

Expr divide_with_mode(Element& e) {
  const auto* mode = e.argument(2).as<std::string>();
  if (mode == nullptr) return divide(e);
  return *mode == "floor" ? divide_integers<Op::Div>(e) : divide_integers<Op::TruncDiv>(e);
}

Expr power_of_constant(Element& e) {
  Expr x = e.operand(0);
  const std::optional<double> exponent = e.argument(1).literal();
  if (!exponent) return e.decline("its exponent changes between calls");
  if (e.is_bool(1)) return e.decline("tracing and eager promote a bool exponent differently");
  // Eager multiplies in the tensor's own type, except for f16 on the CPU.
  const auto square = [&] { return e.on_cpu() && e.common_type() == Scalar::F16 ? x * x : e.rounded(x * x); };
  if (*exponent == 0) return e.number(1);
  if (*exponent == 1) return x;
  if (*exponent == 2) return x * x;
  if (*exponent == 3) return square() * x;
  if (!e.is_real()) return e.decline("integers are raised only to 0, 1, 2 and 3");
  if (e.is_half() && e.on_cpu()) return e.decline("eager rounds this power unevenly for this dtype");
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

// Comparisons and choices.

template <Op kOp, bool kSwapped = false>
Expr compare(Element& e) {
  // Bool has no order in the IR.
  const auto ordered = [&](const Expr& x) { return is_bool(e) ? cast(Scalar::U8, x) : x; };
  const Expr a = ordered(e.operand(0));
  const Expr b = ordered(e.in_range(1));
  return kSwapped ? apply(kOp, {b, a}) : apply(kOp, {a, b});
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

Expr convert_type(Element& e) {
  if (is_float(e.raw(0)->type.scalar) && is_integer(e.common_type())) {
    return e.decline("what a float beyond the integer's range becomes depends on the device");
  }
  return e.raw(0);
}

// `position` is that of the argument pin_memory.
Expr unless_pinned(Element& e, int position, const Expr& value) {
  return e.argument(position).literal() == 1 ? e.decline("its result is in pinned memory") : value;
}

Expr to_copy(Element& e) {
  return e.from_host(0) ? e.decline("it moves data between devices") : unless_pinned(e, 4, convert_type(e));
}

// Activations and their gradients.

Activation gelu_kind(const Argument& approximate) {
  return *approximate.as<std::string>() == "tanh" ? Activation::GeluTanh : Activation::Gelu;
}

Expr gelu(Element& e) { return activate(gelu_kind(e.argument(1)), e.operand(0)); }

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
  if (e.argument(3).literal() != 0) return e.decline("eager checks the slope of an in-place activation");
  return leaky_relu(e, e.operand(1), e.operand(0), e.unrounded(2));
}

// The operands that a rule holds for. Tracing does not promote the operands of gradients as eager does.
enum class Domain : uint8_t { Any, Numbers, Floats, TwoLikeFloats, Bits };

bool includes(Domain domain, const Element& e) {
  const Scalar scalar = e.common_type();
  switch (domain) {
    case Domain::TwoLikeFloats: return is_float(scalar) && e.raw(0)->type == scalar && e.raw(1)->type == scalar;
    case Domain::Numbers: return scalar != Scalar::Bool;
    case Domain::Floats: return is_float(scalar);
    case Domain::Bits: return !is_float(scalar);
    default: return true;
  }
}

struct Rule {
  std::string_view op;
  std::string_view overloads;  // separated by spaces
  Domain domain;
  Expr (*compute)(Element&);
};

using enum Domain;

constexpr Rule kRules[] = {
    {"aten.add", "Tensor Scalar", Any, add<0, 1, false>},
    {"aten.sub", "Tensor Scalar", Any, add<0, 1, true>},
    {"aten.rsub", "Tensor Scalar", Any, add<1, 0, true>},
    {"aten.mul", "Tensor Scalar", Any, multiply},
    {"aten.div", "Tensor Scalar", Floats, divide},
    {"aten.div", "Tensor_mode Scalar_mode", Numbers, divide_with_mode},
    {"aten.floor_divide", "default Scalar", Numbers, divide_integers<Op::Div>},
    {"aten.remainder", "Tensor Scalar", Numbers, divide_integers<Op::Mod>},
    {"aten.fmod", "Tensor Scalar", Numbers, divide_integers<Op::TruncMod>},
    {"aten.pow", "Tensor_Scalar", Numbers, power_of_constant},
    {"aten.neg", "default", Numbers, [](Element& e) { return negate(e, e.operand(0)); }},
    {"aten.abs", "default", Numbers, absolute},
    {"aten.sign", "default", Numbers, sign},
    {"aten.sgn", "default", Numbers, sign},
    {"aten.reciprocal", "default", Floats, [](Element& e) { return e.number(1) / e.operand(0); }},
    {"aten.floor", "default", Numbers, to_whole_number<Op::Floor>},
    {"aten.ceil", "default", Numbers, to_whole_number<Op::Ceil>},
    {"aten.round", "default", Numbers, to_whole_number<Op::Round>},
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

    {"aten.eq", "Tensor Scalar", Any, compare<Op::Equal>},
    {"aten.ne", "Tensor Scalar", Any, compare<Op::NotEqual>},
    {"aten.lt", "Tensor Scalar", Any, compare<Op::Less>},
    {"aten.le", "Tensor Scalar", Any, compare<Op::LessEqual>},
    {"aten.gt", "Tensor Scalar", Any, compare<Op::Less, true>},
    {"aten.ge", "Tensor Scalar", Any, compare<Op::LessEqual, true>},
    {"aten.isnan", "default", Any, [](Element& e) { return is_nan(e, e.operand(0)); }},
    {"aten.logical_not", "default", Any, [](Element& e) { return !e.truth(0); }},
    {"aten.logical_and", "default", Any, logical<Op::And>},
    {"aten.logical_or", "default", Any, logical<Op::Or>},
    {"aten.logical_xor", "default", Any, logical<Op::Xor>},
    {"aten.bitwise_and", "Tensor Scalar", Bits, binary<Op::And>},
    {"aten.bitwise_or", "Tensor Scalar", Bits, binary<Op::Or>},
    {"aten.bitwise_xor", "Tensor Scalar", Bits, binary<Op::Xor>},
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
    {"aten.masked_fill", "Scalar", Any, [](Element& e) { return select(e.truth(1), e.in_range(2), e.operand(0)); }},
    {"aten.clone", "default", Any, convert_type},
    {"aten._to_copy", "default", Any, to_copy},
    {"prims.convert_element_type", "default", Any, convert_type},
    {"aten.scalar_tensor", "default", Any, [](Element& e) { return unless_pinned(e, 4, e.in_range(0)); }},
    {"aten.full", "default", Any, [](Element& e) { return unless_pinned(e, 5, e.in_range(1)); }},
    {"aten.full_like", "default", Any, [](Element& e) { return unless_pinned(e, 5, e.in_range(1)); }},
    {"aten.zeros_like", "default", Any, [](Element& e) { return unless_pinned(e, 4, e.number(0)); }},
    {"aten.ones_like", "default", Any, [](Element& e) { return unless_pinned(e, 4, e.number(1)); }},

    {"aten.relu", "default", Numbers, [](Element& e) { return extreme(e, Op::Max, e.operand(0), e.number(0)); }},
    {"aten.hardtanh", "default", Floats, clamp},
    {"aten.leaky_relu", "default", Floats,
     [](Element& e) { return leaky_relu(e, e.operand(0), e.operand(0), e.unrounded(1)); }},
    {"aten.sigmoid", "default", Floats, [](Element& e) { return sigmoid(e.operand(0)); }},
    {"aten.silu", "default", Floats, [](Element& e) { return activate(Activation::Silu, e.operand(0)); }},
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

const Rule* find_rule(std::string_view name) {
  const size_t dot = name.rfind('.');
  for (const Rule& rule : kRules) {
    if (rule.op != name.substr(0, dot)) continue;
    if (format(" {} ", rule.overloads).find(format(" {} ", name.substr(dot + 1))) != std::string::npos) return &rule;
  }
  return nullptr;
}

// What must hold of its tensors before a rule is worth trying.
std::optional<std::string> why_not_addressable(const Graph& graph, const Node& node) {
  if (auto reason = why_not_allocatable(graph, node.results.front())) return reason;
  const std::string& device = graph.type(node.results.front()).device;
  for (const ValueId id : values_in(node.arguments)) {
    if (graph[id].number) continue;
    const TensorType* operand = graph.tensor({id});
    if (auto reason = why_not_in_kernel(operand)) return reason;
    if (operand->device != device && !comes_from_host(graph, {id}, device)) {
      return "it moves data between devices";
    }
  }
  return std::nullopt;
}

}  // namespace

std::optional<std::string> why_not_pointwise(const Graph& graph, const Node& node) {
  const Rule* rule = find_rule(node.op);
  if (rule == nullptr) return "there is no kernel for this operator";
  if (auto reason = why_not_addressable(graph, node)) return reason;

  const auto stand_in = [&](const Argument& argument) { return data_variable("x", graph.scalar(argument)); };
  Element element(graph, node, stand_in);
  if (!includes(rule->domain, element)) return "there is no kernel for its operands' dtypes";
  rule->compute(element);
  if (element.reason_declined().empty()) return std::nullopt;
  return element.reason_declined();
}

Expr compute_element(const Graph& graph, const Node& node, Element::Read read) {
  Element element(graph, node, read);
  return convert(graph.scalar(node.results.front()), find_rule(node.op)->compute(element));
}

}  // namespace tile::graph
