#pragma once

#include <ATen/core/Tensor.h>

#include <optional>

#include "kernels/gemm.h"

namespace tile {

// out = activation(a @ b + bias), as torch.ops.tile.gemm, below autograd. `out` has the product's shape and any
// floating-point type and strides; it overlaps neither itself nor an input.
void gemm_into(const at::Tensor& out, const at::Tensor& a, const at::Tensor& b,
               const std::optional<at::Tensor>& bias = std::nullopt, Activation activation = Activation::None);

}  // namespace tile
