#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

#include "ir/expr.h"

namespace tile {

enum class Activation : uint8_t { None, Relu, Gelu, GeluTanh, Silu };

// As torch.ops.tile.gemm spells it.
constexpr std::optional<Activation> activation_named(std::string_view name) {
  if (name == "none") return Activation::None;
  if (name == "relu") return Activation::Relu;
  if (name == "gelu") return Activation::Gelu;
  if (name == "gelu_tanh") return Activation::GeluTanh;
  if (name == "silu") return Activation::Silu;
  return std::nullopt;
}

// These take f32 or f64. They round step by step as eager PyTorch does, and give its results at infinities and NaN.
Expr activate(Activation activation, const Expr& x);
// The same for an f32 whose result is rounded to 16 bits: within 1e-4 of its size, in half the instructions.
Expr activate_quickly(Activation activation, const Expr& x);
Expr sigmoid(const Expr& x);
// `gradient` times the activation's slope at x.
Expr activation_gradient(Activation activation, const Expr& gradient, const Expr& x);

}  // namespace tile
