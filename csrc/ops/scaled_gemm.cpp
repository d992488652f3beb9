// torch.ops.tile.scaled_gemm.
#include "kernels/scaled_gemm.h"

#include <ATen/EmptyTensor.h>
#include <torch/csrc/autograd/autograd_not_implemented_fallback.h>
#include <torch/library.h>

#include "ir/text.h"
#include "ops/checks.h"
#include "ops/gemm.h"
#include "ops/launch.h"
#include "ops/launch_cache.h"

namespace tile {
namespace {

using at::Tensor;

constexpr const char* kOp = "tile::scaled_gemm: ";

bool is_float8_dtype(const Tensor& tensor) { return scalar_for(tensor.scalar_type()).transform(is_float8) == true; }

c10::SymInt blocks_in(const c10::SymInt& size) { return (size + kScaleBlock - 1) / kScaleBlock; }

// A scale has its operand's dimensions, each of them whole, in blocks or as 1. That along k is never whole.
void check_scale(const char* name, const Tensor& scale, const Tensor& operand, int64_t k_dim) {
  TORCH_CHECK(scale.scalar_type() == at::kFloat, kOp, name, " is ", dtype_name(scale.scalar_type()),
              ", but must be float32.");
  if (scale.dim() <= 2 && is_one(scale.sym_numel())) return;
  const c10::SymInt outer = operand.sym_size(1 - k_dim);
  const c10::SymInt steps = blocks_in(operand.sym_size(k_dim));
  const auto is = [&](int64_t dim, const c10::SymInt& size) {
    return TORCH_GUARD_OR_FALSE(scale.sym_size(dim).sym_eq(size));
  };
  TORCH_CHECK(scale.dim() == 2 && (is(k_dim, 1) || is(k_dim, steps)) &&
                  (is(1 - k_dim, outer) || is(1 - k_dim, 1) || is(1 - k_dim, blocks_in(outer))),
              kOp, name, " is ", scale.sym_sizes(), ", but for an operand of ", operand.sym_sizes(),
              " it must be one number, or a matrix whose dimension ", 1 - k_dim, " is 1, ", blocks_in(outer), " or ",
              outer, ", and whose dimension ", k_dim, " is 1 or ", steps, ".");
}

void check_arguments(const Tensor& a, const Tensor& b, const Tensor& scale_a, const Tensor& scale_b, const Tensor& bias,
                     c10::ScalarType out_dtype) {
  for (const auto& [name, tensor] :
       {std::pair("a", &a), {"b", &b}, {"scale_a", &scale_a}, {"scale_b", &scale_b}, {"bias", &bias}}) {
    TORCH_CHECK(tensor->defined() || tensor == &bias, kOp, name, " is None, but must be a tensor.");
    TORCH_CHECK(!tensor->defined() || tensor->device() == a.device(), kOp, "a is on ", a.device(), " and ", name,
                " is on ", tensor->device(), ". Move them to one device with .to().");
  }
  const bool are_integers = a.scalar_type() == at::kChar && b.scalar_type() == at::kChar;
  TORCH_CHECK(are_integers || (is_float8_dtype(a) && is_float8_dtype(b)), kOp, "a is ", dtype_name(a.scalar_type()),
              " and b is ", dtype_name(b.scalar_type()), ", but they must both be int8, or both be 8-bit floats.");
  TORCH_CHECK(a.dim() == 2 && b.dim() == 2 && expect_equal(a.sym_size(1), b.sym_size(0)), kOp, "a is ", a.sym_sizes(),
              " and b is ", b.sym_sizes(), ", but they must be (m, k) and (k, n).");
  check_scale("scale_a", scale_a, a, 1);
  check_scale("scale_b", scale_b, b, 0);
  const auto check_float = [](const char* name, c10::ScalarType dtype) {
    TORCH_CHECK(dtype == at::kHalf || dtype == at::kBFloat16 || dtype == at::kFloat, kOp, name, " is ",
                dtype_name(dtype), ", but must be float16, bfloat16 or float32.");
  };
  check_float("out_dtype", out_dtype);
  if (!bias.defined()) return;
  check_float("bias", bias.scalar_type());
  const std::array sizes = {a.sym_size(0), b.sym_size(1)};
  TORCH_CHECK(broadcasts_to(bias.sym_sizes(), sizes), kOp, "bias is ", bias.sym_sizes(),
              ", which does not broadcast to the product's ", c10::SymIntArrayRef(sizes), ".");
}

GemmScales describe(const Tensor& scale, const Tensor& operand, int64_t k_dim) {
  if (scale.numel() == 1) return {};
  const auto stride = [&](int64_t dim) { return scale.size(dim) == 1 ? 0 : scale.stride(dim); };
  return {stride(1 - k_dim), stride(k_dim), scale.size(1 - k_dim) != operand.size(1 - k_dim)};
}

struct LaunchKey {
  const Device* device;
  const GemmConfig* forced;
  ScaledGemmProblem problem;

  bool operator==(const LaunchKey&) const = default;
  size_t hash() const { return c10::get_hash(problem.product.m, problem.product.n, problem.product.k); }
};

Tensor scaled_gemm(const Tensor& a, const Tensor& b, const Tensor& scale_a, const Tensor& scale_b,
                   const std::optional<Tensor>& bias, std::optional<c10::ScalarType> out_dtype, bool use_fast_accum) {
  const c10::ScalarType dtype = out_dtype.value_or(at::kBFloat16);
  check_arguments(a, b, scale_a, scale_b, bias.value_or(Tensor()), dtype);
  if (a.is_meta()) {
    const std::array sizes = {a.sym_size(0), b.sym_size(1)};
    return at::detail::empty_symint_meta(sizes, dtype, c10::kStrided, c10::kMeta, false, std::nullopt);
  }
  check_storage("tile::scaled_gemm: scale_a", scale_a);
  check_storage("tile::scaled_gemm: scale_b", scale_b);
  const Tensor of_a = is_lazy(scale_a) ? scale_a.clone() : scale_a;
  const Tensor of_b = is_lazy(scale_b) ? scale_b.clone() : scale_b;
  Tensor out = allocate_tensor({a.size(0), b.size(1)}, dtype, a.device());
  const auto run = [&](const GemmProblem& product, std::span<void* const> tensors) {
    Device& device = device_for(a.device());
    const ScaledGemmProblem problem = {product, describe(of_a, a, 1), describe(of_b, b, 0), use_fast_accum};
    const auto& launch = cached_launch(LaunchKey{&device, forced_gemm_config(), problem}, [&] {
      const GemmProgram gemm = build_scaled_gemm(problem, std::ref(gemm_config_for), device.target());
      return device.compile(gemm.program).bind(gemm.scalars);
    });
    c10::SmallVector<void*, 6> addresses(tensors.begin(), tensors.end());
    for (const Tensor* scale : {&of_a, &of_b}) addresses.push_back(const_cast<void*>(scale->const_data_ptr()));
    run_on(a.device(), *launch, addresses);
  };
  reduce_to_gemm_problem(out, a, b, bias, Activation::None, run);
  return out;
}

// The configuration and the program that the operator would use on a chip, both as text.
std::tuple<std::string, std::string> plan(const Tensor& a, const Tensor& b, const Tensor& scale_a,
                                          const Tensor& scale_b, std::string_view chip) {
  check_arguments(a, b, scale_a, scale_b, Tensor(), at::kBFloat16);
  std::tuple<std::string, std::string> texts;
  const auto choose = [&](const GemmProblem& problem, const Target& target) {
    const GemmConfig config = gemm_config_for(problem, target);
    std::get<0>(texts) = to_string(config);
    return config;
  };
  const Tensor out = a.new_empty({a.size(0), b.size(1)}, at::kBFloat16);
  reduce_to_gemm_problem(out, a, b, std::nullopt, Activation::None, [&](const GemmProblem& product, auto) {
    const ScaledGemmProblem problem = {product, describe(scale_a, a, 1), describe(scale_b, b, 0)};
    std::get<1>(texts) = print(build_scaled_gemm(problem, choose, gpu_target(chip)).program);
  });
  return texts;
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(_tile_testing, library) {
  library.def("plan_scaled_gemm(Tensor a, Tensor b, Tensor scale_a, Tensor scale_b, str chip) -> (str, str)", &plan);
}

TORCH_LIBRARY_FRAGMENT(tile, library) {
  library.def(
      "scaled_gemm(Tensor a, Tensor b, Tensor scale_a, Tensor scale_b, Tensor? bias=None, ScalarType? out_dtype=None, "
      "*, bool use_fast_accum=False) -> Tensor",
      {at::Tag::pt2_compliant_tag});
  for (const c10::DeviceType place : {c10::kCPU, c10::kCUDA, c10::kMeta}) {
    library.impl("scaled_gemm", place, TORCH_FN(scaled_gemm));
  }
  library.impl("scaled_gemm", c10::DispatchKey::Autograd, torch::autograd::autogradNotImplementedFallback());
}

}  // namespace tile
