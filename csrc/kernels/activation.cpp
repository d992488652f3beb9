#include "kernels/activation.h"

#include <numbers>

namespace tile {
namespace {

constexpr double kRootHalf = std::numbers::sqrt2 / 2;
constexpr double kRootTwoOverPi = std::numbers::sqrt2 * std::numbers::inv_sqrtpi;
constexpr double kCubic = 0.044715;

Expr fused(const Expr& a, const Expr& b, const Expr& c) { return apply(Op::Fma, {a, b, c}); }
Expr one_plus_exp_minus(const Expr& x) { return 1 + apply(Op::Exp, {-x}); }
Expr one_plus_erf(const Expr& x) { return 1 + apply(Op::Erf, {x * kRootHalf}); }
Expr tanh_of_cubic(const Expr& x) { return apply(Op::Tanh, {kRootTwoOverPi * fused(kCubic, x * x * x, x)}); }

}  // namespace

Expr activate(Activation activation, const Expr& x) {
  switch (activation) {
    case Activation::None: break;
    case Activation::Relu: return select(x < 0, 0, x);
    case Activation::Gelu: return x * 0.5 * one_plus_erf(x);
    case Activation::GeluTanh: return x * 0.5 * (1 + tanh_of_cubic(x));
    case Activation::Silu: return x / one_plus_exp_minus(x);
  }
  return x;
}

Expr activate_quickly(Activation activation, const Expr& x) {
  // x * sigmoid(y).
  const auto gated = [&](const Expr& y) {
    return apply(Op::FastDiv, {x, 1 + apply(Op::FastExp2, {y * -std::numbers::log2e})});
  };
  if (activation == Activation::Silu) return gated(x);
  if (activation == Activation::GeluTanh)
    return gated(x * fused(x * x, 2 * kRootTwoOverPi * kCubic, 2 * kRootTwoOverPi));
  if (activation != Activation::Gelu) return activate(activation, x);
  // A minimax fit to log2 of the normal distribution's tail, which goes on falling beyond where it fits.
  const Expr size = apply(Op::Abs, {x});
  Expr logarithm = real_constant(Scalar::F32, -3.3482854e-4F);
  for (const double coefficient : {5.993695e-3, -4.8906352e-2, -0.46299848, -1.1499034, -1.0})
    logarithm = fused(logarithm, size, coefficient);
  const Expr tail = apply(Op::FastExp2, {logarithm});
  return x * select(x < 0, tail, 1 - tail);
}

Expr sigmoid(const Expr& x) { return 1 / one_plus_exp_minus(x); }

Expr activation_gradient(Activation activation, const Expr& gradient, const Expr& x) {
  switch (activation) {
    case Activation::None: break;
    case Activation::Relu: return select(x <= 0, 0, gradient);
    case Activation::Gelu: {
      const Expr density = apply(Op::Exp, {-0.5 * x * x}) * (kRootTwoOverPi / 2);
      return gradient * fused(x, density, 0.5 * one_plus_erf(x));
    }
    case Activation::GeluTanh: {
      const Expr tanh = tanh_of_cubic(x);
      const Expr cubic_slope = kRootTwoOverPi * fused(3 * kCubic, x * x, 1);
      return gradient * fused(0.5 * x * fused(-tanh, tanh, 1), cubic_slope, 0.5 * (1 + tanh));
    }
    case Activation::Silu: {
      const Expr gate = sigmoid(x);
      return gradient * gate * fused(x, 1 - gate, 1);
    }
  }
  return gradient;
}

}  // namespace tile
