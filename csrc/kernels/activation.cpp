#include "kernels/activation.h"

#include <numbers>

namespace tile {

Expr activate(Activation activation, const Expr& x) {
  constexpr double kRootHalf = std::numbers::sqrt2 / 2;
  constexpr double kRootTwoOverPi = std::numbers::sqrt2 * std::numbers::inv_sqrtpi;
  constexpr double kCubic = 0.044715;
  switch (activation) {
    case Activation::None: break;
    case Activation::Relu: return select(x < 0, 0, x);
    case Activation::Gelu: return x * 0.5 * (apply(Op::Erf, {x * kRootHalf}) + 1);
    case Activation::GeluTanh: return x * 0.5 * (apply(Op::Tanh, {(x * x * x * kCubic + x) * kRootTwoOverPi}) + 1);
    case Activation::Silu: return x / (apply(Op::Exp, {-x}) + 1);
  }
  return x;
}

}  // namespace tile
