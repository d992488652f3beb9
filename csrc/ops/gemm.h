// torch.ops.tile.gemm. gemm.cpp defines it, gemm_launch.cpp runs it, and gemm_transforms.cpp holds its rules for
// autograd, autocast and vmap.
#pragma once

#include <ATen/core/Tensor.h>

#include <optional>
#include <span>
#include <string_view>

#include "kernels/gemm.h"

namespace tile {

// out = activation(a @ b + bias), as torch.ops.tile.gemm, below autograd. `out` has the product's shape and any
// floating-point type and strides; it overlaps neither itself nor an input.
void gemm_into(const at::Tensor& out, const at::Tensor& a, const at::Tensor& b,
               const std::optional<at::Tensor>& bias = std::nullopt, Activation activation = Activation::None);

// The same up to the launch, which is left to `run`. It gets the addresses of a, b, out and any bias, and is not called
// for an empty product.
void reduce_to_gemm_problem(const at::Tensor& out, const at::Tensor& a, const at::Tensor& b,
                            const std::optional<at::Tensor>& bias, Activation activation,
                            FunctionRef<void(const GemmProblem&, std::span<void* const>)> run);

// The cost model's choice, unless one is forced.
GemmConfig gemm_config_for(const GemmProblem& problem, const Target& target);
// For tests and tuning, on every thread. The text is parse_gemm_config's; nothing restores the cost model.
void force_gemm_config(const std::optional<std::string>& text);
// Null, or one address for each configuration. Caches of launches are keyed on it.
const GemmConfig* forced_gemm_config();

struct GemmResult {
  c10::SymDimVector sizes;
  c10::ScalarType dtype;
};

// Checks the operator's arguments, whose sizes may be symbolic.
GemmResult check_gemm(const at::Tensor& a, const at::Tensor& b, const std::optional<at::Tensor>& bias,
                      std::optional<c10::ScalarType> out_dtype);

Activation checked_activation(std::string_view name);

// torch.matmul takes a vector `a` as one row and a vector `b` as one column, and drops those dimensions again.
struct VectorOperands {
  bool a = false;
  bool b = false;

  VectorOperands(const at::Tensor& left, const at::Tensor& right) : a(left.dim() == 1), b(right.dim() == 1) {}

  at::Tensor left_matrix(const at::Tensor& left) const { return a ? left.unsqueeze(0) : left; }
  at::Tensor right_matrix(const at::Tensor& right) const { return b ? right.unsqueeze(1) : right; }
  // For the product, or anything that broadcasts to it. The result has at least two dimensions.
  at::Tensor product_matrix(at::Tensor product) const;
  at::Tensor drop_from(const at::Tensor& matrix) const;
};

}  // namespace tile
