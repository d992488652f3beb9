// torch.ops.tile.quantized_gemm and dequantize.
#include "kernels/quantized_gemm.h"

#include <ATen/core/LegacyTypeDispatch.h>
#include <torch/csrc/autograd/autograd_not_implemented_fallback.h>

#include "ir/text.h"
#include "ops/attention_pass.h"
#include "ops/backward_node.h"
#include "ops/checks.h"
#include "ops/dispatch.h"
#include "ops/gemm.h"
#include "ops/launch.h"
#include "ops/launch_cache.h"
#include "ops/torch_context.h"

namespace tile {
namespace {

using at::Tensor;
using OptionalTensor = std::optional<Tensor>;
using Addresses = c10::SmallVector<void*, 8>;
using torch::autograd::variable_list;

constexpr const char* kOp = "tile::quantized_gemm: ";
constexpr std::array<std::string_view, 4> kFormats = {"int4", "int8", "fp4", "nf4"};
constexpr int64_t kGroupUnit = 16;

void check_tensor(const char* name, const Tensor& tensor, const Tensor& weight,
                  std::initializer_list<c10::ScalarType> dtypes) {
  TORCH_CHECK(tensor.defined(), kOp, name, " is None, but must be a tensor.");
  TORCH_CHECK(tensor.device() == weight.device(), kOp, "weight is on ", weight.device(), " and ", name, " is on ",
              tensor.device(), ". Move them to one device with .to().");
  if (std::ranges::contains(dtypes, tensor.scalar_type())) return;
  std::string names;
  for (const c10::ScalarType dtype : dtypes) names += (names.empty() ? "" : " or ") + dtype_name(dtype);
  TORCH_CHECK(false, kOp, name, " is ", dtype_name(tensor.scalar_type()), ", but must be ", names, ".");
}

// Keeps the tensor that it describes alive in `held`.
Matrices describe(const char* name, const Tensor& given, std::vector<Tensor>& held) {
  check_storage(std::string(kOp) + name, given);
  const Tensor& tensor = held.emplace_back(is_lazy(given) ? given.clone() : given);
  const int64_t row_stride = tensor.dim() < 2 ? 0 : tensor.stride(-2);
  return {scalar_for(tensor.scalar_type()).value_or(Scalar::U8), 0, row_stride,
          tensor.dim() == 0 ? 0 : tensor.stride(-1), alignment_of(tensor.const_data_ptr())};
}

class Weight {
 public:
  Weight(const Tensor& codes, const Tensor& scales, const OptionalTensor& zeros, std::string_view format,
         std::optional<int64_t> group_size, const c10::SymInt& k)
      : codes_(codes), scales_(scales), zeros_(zeros.value_or(Tensor())), k_(k) {
    const auto* const named = std::ranges::find(kFormats, format);
    TORCH_CHECK(named != kFormats.end(), kOp, "format is '", format, "', but must be 'int4', 'int8', 'fp4' or 'nf4'.");
    format_ = static_cast<WeightFormat>(named - kFormats.begin());
    if (format_ == WeightFormat::Int8) {
      check_tensor("weight", codes, codes, {at::kChar});
    } else {
      check_tensor("weight", codes, codes, {at::kByte, at::kChar, at::kFloat4_e2m1fn_x2});
    }
    const c10::SymInt bytes = format_ == WeightFormat::Int8 ? k : (k + 1) / 2;
    TORCH_CHECK(codes.dim() == 2 && expect_equal(codes.sym_size(1), bytes), kOp, "weight is ", codes.sym_sizes(),
                ", but ", format, " weights for ", k, " inputs must be (outputs, ", bytes, ").");
    check_tensor("scales", scales, codes,
                 {at::kHalf, at::kBFloat16, at::kFloat, at::kFloat8_e4m3fn, at::kFloat8_e8m0fnu});
    TORCH_CHECK(!group_size || (*group_size > 0 && *group_size % kGroupUnit == 0), kOp, "group_size is ",
                group_size.value_or(0), ", but must be a multiple of ", kGroupUnit, ", or None for whole rows.");
    group_ = group_size.value_or(0);
    const std::array sizes = {codes.sym_size(0), group_size ? (k + group_ - 1) / group_ : c10::SymInt(1)};
    for (const auto& [name, tensor] : {std::pair("scales", &scales_), {"zeros", &zeros_}}) {
      TORCH_CHECK(!tensor->defined() || std::ranges::equal(tensor->sym_sizes(), sizes, expect_equal), kOp, name, " is ",
                  tensor->sym_sizes(), ", but must be ", c10::SymIntArrayRef(sizes), " for groups of ",
                  group_size ? c10::SymInt(group_) : k, ".");
    }
    if (!zeros_.defined()) return;
    TORCH_CHECK(format_ <= WeightFormat::Int8, kOp, format, " weights have no zeros.");
    check_tensor("zeros", zeros_, codes, {at::kChar});
  }

  // Adds its tensors to `held`.
  QuantizedWeights describe(std::vector<Tensor>& held) const {
    constexpr int64_t kVector = 16;
    const Matrices rows = tile::describe("weight", codes_, held);
    const int64_t bytes = codes_.size(1);
    if (rows.column_stride != 1 || rows.row_stride == 0 || (rows.row_stride | bytes | rows.alignment) % kVector != 0) {
      Tensor padded = allocate_result({codes_.size(0), round_up(bytes, kVector)}, at::kByte, codes_.device()).zero_();
      padded.narrow(1, 0, bytes).copy_(held.back().view(at::kByte));
      held.back() = std::move(padded);
    }
    QuantizedWeights weights = {format_, codes_.size(0), k_.expect_int(), group_, held.back().stride(0)};
    weights.scales = tile::describe("scales", scales_, held);
    if (zeros_.defined()) weights.zeros = tile::describe("zeros", zeros_, held);
    return weights;
  }

 private:
  const Tensor& codes_;
  const Tensor& scales_;
  Tensor zeros_;
  c10::SymInt k_;
  WeightFormat format_ = WeightFormat::Int4;
  int64_t group_ = 0;
};

struct LaunchKey {
  const Device* device;
  const GemmConfig* forced;
  QuantizedGemmProblem problem;

  bool operator==(const LaunchKey&) const = default;
  size_t hash() const { return c10::get_hash(problem.m, problem.weights.n, problem.weights.k); }
};

template <class Build>
void launch(const QuantizedGemmProblem& problem, const std::vector<Tensor>& tensors, const Build& build) {
  const c10::Device place = tensors.front().device();
  Device& device = device_for(place);
  const auto& bound = cached_launch(LaunchKey{&device, forced_gemm_config(), problem}, [&] {
    const GemmProgram built = build(device.target());
    return device.compile(built.program).bind(built.scalars);
  });
  Addresses addresses;
  for (const Tensor& tensor : tensors) addresses.push_back(const_cast<void*>(tensor.const_data_ptr()));
  run_on(place, *bound, addresses);
}

QuantizedGemmProblem describe_product(const Weight& weight, const Tensor& x, const Tensor& out,
                                      const OptionalTensor& bias, const OptionalTensor& factor,
                                      std::vector<Tensor>& held) {
  QuantizedGemmProblem problem = {.weights = weight.describe(held), .m = out.numel() / out.size(-1)};
  problem.x = describe("x", x.reshape({problem.m, x.size(-1)}), held);
  problem.out = describe("out", out.view({problem.m, out.size(-1)}), held);
  if (bias) problem.bias = describe("bias", *bias, held);
  if (factor) describe("tensor_scale", *factor, held);
  problem.has_factor = factor.has_value();
  return problem;
}

GemmProgram build_product(const QuantizedGemmProblem& problem, const Target& target) {
  const GemmConfig* forced = forced_gemm_config();
  return build_quantized_gemm(problem, forced != nullptr ? *forced : choose_quantized_config(problem, target), target);
}

Tensor quantized_gemm(const Tensor& x, const Tensor& codes, const Tensor& scales, const OptionalTensor& zeros,
                      const OptionalTensor& bias, std::string_view format, std::optional<int64_t> group_size,
                      const OptionalTensor& tensor_scale) {
  check_tensor("x", x, codes.defined() ? codes : x, {at::kHalf, at::kBFloat16, at::kFloat});
  TORCH_CHECK(x.dim() > 0, kOp, "x has no dimensions, but its last must be the inputs.");
  const Weight weight(codes, scales, zeros, format, group_size, x.sym_size(-1));
  if (bias) {
    check_tensor("bias", *bias, codes, {at::kHalf, at::kBFloat16, at::kFloat});
    TORCH_CHECK(bias->dim() == 1 && expect_equal(bias->sym_size(0), codes.sym_size(0)), kOp, "bias is ",
                bias->sym_sizes(), ", but must be [", codes.sym_size(0), "].");
  }
  if (tensor_scale) {
    check_tensor("tensor_scale", *tensor_scale, codes, {at::kFloat});
    TORCH_CHECK(tensor_scale->dim() == 0, kOp, "tensor_scale is ", tensor_scale->sym_sizes(), ", but must be [].");
  }
  c10::SymDimVector sizes(x.sym_sizes());
  sizes.back() = codes.sym_size(0);
  Tensor out = allocate_result(sizes, x.scalar_type(), x.device());
  if (x.is_meta() || out.numel() == 0) return out;
  if (x.size(-1) == 0) return bias ? out.copy_(*bias) : out.zero_();
  std::vector<Tensor> held;
  const QuantizedGemmProblem problem = describe_product(weight, x, out, bias, tensor_scale, held);
  launch(problem, held, [&](const Target& target) { return build_product(problem, target); });
  return out;
}

Tensor dequantize(const Tensor& codes, const Tensor& scales, const OptionalTensor& zeros, c10::SymInt inputs,
                  c10::ScalarType dtype, std::string_view format, std::optional<int64_t> group_size) {
  const Weight weight(codes, scales, zeros, format, group_size, inputs);
  Tensor out = allocate_result({codes.sym_size(0), std::move(inputs)}, dtype, codes.device());
  check_tensor("the result", out, codes, {at::kHalf, at::kBFloat16, at::kFloat});
  if (out.is_meta() || out.numel() == 0) return out;
  std::vector<Tensor> held;
  QuantizedGemmProblem problem = {.weights = weight.describe(held)};
  problem.out = describe("out", out, held);
  launch(problem, held, [&](const Target& target) { return build_dequantize(problem.weights, problem.out, target); });
  return out;
}

// The program that the operator would use on a chip, as text.
std::string plan(const Tensor& x, const Tensor& codes, const Tensor& scales, const OptionalTensor& zeros,
                 std::string_view format, std::optional<int64_t> group_size, std::string_view chip) {
  const Weight weight(codes, scales, zeros, format, group_size, x.size(-1));
  const Tensor out = x.new_empty({x.size(0), codes.size(0)});
  std::vector<Tensor> held;
  return print(build_product(describe_product(weight, x, out, {}, {}, held), gpu_target(chip)).program);
}

Tensor call_quantized_gemm(const auto&... arguments) {
  return dispatched<&quantized_gemm>("tile::quantized_gemm").call(arguments...);
}

class QuantizedBackward final : public BackwardNode<4> {
 public:
  QuantizedBackward(const Saved& weight, c10::SymInt inputs, std::string_view format, std::optional<int64_t> group_size)
      : BackwardNode(weight), inputs_(std::move(inputs)), format_(format), group_size_(group_size) {}

  std::string name() const override { return "TileQuantizedGemmBackward"; }

 private:
  variable_list gradients(const Tensor& grad, const Saved& weight) override {
    variable_list results(2);
    if (task_should_compute_output(1)) results[1] = grad.sum_to_size_symint({grad.sym_size(-1)});
    if (!task_should_compute_output(0)) return results;
    const auto& [codes, scales, zeros, factor] = weight;
    const Tensor weights = dispatched<&dequantize>("tile::dequantize")
                               .call(codes, scales, zeros.defined() ? OptionalTensor(zeros) : std::nullopt, inputs_,
                                     grad.scalar_type(), format_, group_size_);
    results[0] =
        factor.defined() ? call_gemm(grad, weights, {}, "none", at::kFloat).mul(factor) : call_gemm(grad, weights);
    return results;
  }

  c10::SymInt inputs_;
  std::string format_;
  std::optional<int64_t> group_size_;
};

Tensor with_autograd(const Tensor& x, const Tensor& codes, const Tensor& scales, const OptionalTensor& zeros,
                     const OptionalTensor& bias, std::string_view format, std::optional<int64_t> group_size,
                     const OptionalTensor& tensor_scale) {
  using torch::autograd::compute_requires_grad;
  using torch::autograd::isFwGradDefined;
  TORCH_CHECK_NOT_IMPLEMENTED(!compute_requires_grad(codes, scales, tensor_scale), kOp,
                              "a quantised weight and its scales have no gradient. Detach them.");
  TORCH_CHECK_NOT_IMPLEMENTED(std::ranges::none_of(std::array<OptionalTensor, 4>{x, scales, bias, tensor_scale},
                                                   [](const OptionalTensor& each) { return isFwGradDefined(each); }),
                              kOp, "there is no forward-mode derivative.");
  Tensor out = [&] {
    const at::AutoDispatchBelowADInplaceOrView below;
    return call_quantized_gemm(x, codes, scales, zeros, bias, format, group_size, tensor_scale);
  }();
  if (compute_requires_grad(x, bias)) {
    const std::array weight = {codes, scales, zeros.value_or(Tensor()), tensor_scale.value_or(Tensor())};
    attach<QuantizedBackward>(out, torch::autograd::collect_next_edges(x, bias), weight, x.sym_size(-1), format,
                              group_size);
  }
  return out;
}

template <c10::DeviceType kDevice, c10::DispatchKey kKey>
Tensor with_autocast(const Tensor& x, const Tensor& codes, const Tensor& scales, const OptionalTensor& zeros,
                     const OptionalTensor& bias, std::string_view format, std::optional<int64_t> group_size,
                     const OptionalTensor& tensor_scale) {
  const c10::impl::ExcludeDispatchKeyGuard below_autocast(kKey);
  return call_quantized_gemm(autocast_lowered(x, kDevice), codes, scales, zeros, bias, format, group_size,
                             tensor_scale);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(_tile_testing, library) {
  library.def(
      "plan_quantized_gemm(Tensor x, Tensor weight, Tensor scales, Tensor? zeros, str format, int? group_size, "
      "str chip) -> str",
      &plan);
}

TORCH_LIBRARY_FRAGMENT(tile, library) {
  library.def(
      "quantized_gemm(Tensor x, Tensor weight, Tensor scales, Tensor? zeros=None, Tensor? bias=None, "
      "str format='int4', int? group_size=None, Tensor? tensor_scale=None) -> Tensor",
      {at::Tag::pt2_compliant_tag});
  library.def(
      "dequantize(Tensor weight, Tensor scales, Tensor? zeros, SymInt inputs, ScalarType dtype, str format='int4', "
      "int? group_size=None) -> Tensor",
      {at::Tag::pt2_compliant_tag});
  for (const c10::DeviceType place : {c10::kCPU, c10::kCUDA, c10::kMeta}) {
    library.impl("quantized_gemm", place, TORCH_FN(quantized_gemm));
    library.impl("dequantize", place, TORCH_FN(dequantize));
  }
  using enum c10::DispatchKey;
  library.impl("quantized_gemm", Autograd, TORCH_FN(with_autograd));
  library.impl("dequantize", Autograd, torch::autograd::autogradNotImplementedFallback());
  library.impl("quantized_gemm", AutocastCPU, &with_autocast<c10::kCPU, AutocastCPU>);
  library.impl("quantized_gemm", AutocastCUDA, &with_autocast<c10::kCUDA, AutocastCUDA>);
}

}  // namespace tile
