// The private forms of the row operators: their schemas, what they accept, and the types of their results.
#include <torch/library.h>

#include "ops/checks.h"
#include "ops/rows.h"

namespace tile {
namespace {

using at::Tensor;

bool is_real(c10::ScalarType dtype) {
  return dtype == at::kHalf || dtype == at::kBFloat16 || dtype == at::kFloat || dtype == at::kDouble;
}

void check_device(const char* op, const char* name, const Tensor& tensor, const Tensor& x) {
  TORCH_CHECK(tensor.device() == x.device(), op, ": input is on ", x.device(), " and ", name, " is on ",
              tensor.device(), ". Move them to one device with .to().");
}

// It may be undefined.
void check_real(const char* op, const char* name, const Tensor& tensor, const Tensor& x) {
  if (!tensor.defined()) return;
  check_device(op, name, tensor, x);
  TORCH_CHECK(is_real(tensor.scalar_type()), op, ": ", name, " is ", dtype_name(tensor.scalar_type()),
              ", but must be float16, bfloat16, float32 or float64.");
}

// For a tensor that only another pass gives.
void check_fits(const char* op, const c10::IValue& value, c10::SymIntArrayRef sizes, const Tensor& x) {
  const Tensor tensor = tensor_in(value);
  check_real(op, "a saved tensor or a gradient", tensor, x);
  TORCH_CHECK(!tensor.defined() || std::ranges::equal(tensor.sym_sizes(), sizes, expect_equal), op, ": a tensor is ",
              tensor.sym_sizes(), ", but must be ", sizes, ".");
}

ResultType like(const Tensor& tensor, std::optional<c10::ScalarType> dtype = std::nullopt) {
  return {c10::SymDimVector(tensor.sym_sizes()), dtype.value_or(tensor.scalar_type())};
}

std::optional<ResultType> gradient_of(const c10::IValue& tensor, const c10::IValue& is_wanted) {
  return is_wanted.toBool() && tensor_in(tensor).defined() ? std::optional(like(tensor.toTensor())) : std::nullopt;
}

// Norms.

constexpr const char* kNorm = "a norm of torch.ops.tile";

// `arguments` starts with x, the weight, the bias and the count of dimensions.
ResultType norm_statistics(Values arguments) {
  const Tensor& x = arguments[0].toTensor();
  check_real(kNorm, "input", x, x);
  for (const auto& [name, position] : {std::pair("weight", 1), {"bias", 2}}) {
    const Tensor parameter = tensor_in(arguments[position]);
    check_real(kNorm, name, parameter, x);
    TORCH_CHECK(!parameter.defined() || broadcasts_to(parameter.sym_sizes(), x.sym_sizes()), kNorm, ": ", name, " is ",
                parameter.sym_sizes(), ", which does not broadcast to the input's ", x.sym_sizes(), ".");
  }
  const int64_t dims = arguments[3].toInt();
  TORCH_CHECK(dims > 0 && dims <= x.dim(), kNorm, ": input is ", x.sym_sizes(), ", which lacks ", dims, " dimensions.");
  ResultType statistics = like(x, statistics_dtype(x.scalar_type()));
  std::fill(statistics.sizes.end() - dims, statistics.sizes.end(), 1);
  return statistics;
}

ResultTypes normalize(Values arguments) {
  const ResultType statistics = norm_statistics(arguments);
  return {like(arguments[0].toTensor(), arguments[6].toScalarType()),
          arguments[4].toBool() ? std::optional(statistics) : std::nullopt, statistics};
}

ResultTypes normalize_backward(Values arguments) {
  const Tensor& x = arguments[1].toTensor();
  const ResultType statistics = norm_statistics(arguments.slice(1));
  check_fits(kNorm, arguments[0], x.sym_sizes(), x);
  for (const int position : {5, 6}) check_fits(kNorm, arguments[position], statistics.sizes, x);
  if (!arguments[2].isNone()) check_fits(kNorm, arguments[3], arguments[2].toTensor().sym_sizes(), x);
  return {gradient_of(arguments[1], arguments[7]), gradient_of(arguments[2], arguments[8]),
          gradient_of(arguments[3], arguments[9])};
}

// Softmax.

// `arguments` are a tensor, the dimension and the result's dtype.
ResultTypes softmax(Values arguments) {
  const Tensor& x = arguments[0].toTensor();
  check_real("tile::softmax", "input", x, x);
  c10::maybe_wrap_dim(arguments[1].toInt(), x.dim());
  return {like(x, arguments[2].toScalarType())};
}

ResultTypes softmax_backward(Values arguments) {
  check_fits("tile::softmax", arguments[0], arguments[1].toTensor().sym_sizes(), arguments[1].toTensor());
  return softmax(arguments.slice(1));
}

// Losses.

void check_classes(const char* op, const Tensor& target, c10::SymIntArrayRef rows, const Tensor& x) {
  check_device(op, "target", target, x);
  TORCH_CHECK(
      target.scalar_type() == at::kLong || target.scalar_type() == at::kInt || target.scalar_type() == at::kByte, op,
      ": target is ", dtype_name(target.scalar_type()), ", but classes must be int64, int32 or uint8.");
  TORCH_CHECK(std::ranges::equal(target.sym_sizes(), rows, expect_equal), op, ": input is ", x.sym_sizes(),
              " and target is ", target.sym_sizes(), ", but must be ", rows, ".");
}

// The loss, each row's greatest logit, the logarithm of its softmax's denominator, and what a mean divides by.
ResultTypes loss_results(const c10::SymDimVector& rows, size_t class_dim, const Tensor& x, const c10::IValue& reduction,
                         c10::ScalarType dtype) {
  const auto kind = static_cast<LossReduction>(reduction.toInt());
  ResultType statistics = {rows, statistics_dtype(x.scalar_type())};
  statistics.sizes.insert(statistics.sizes.begin() + class_dim, 1);
  return {ResultType{kind == LossReduction::None ? rows : c10::SymDimVector(), dtype}, statistics, statistics,
          kind == LossReduction::Mean ? std::optional(ResultType{{}, statistics.dtype}) : std::nullopt};
}

// The gradient of the loss and the forward pass's other results.
void check_saved(const char* op, Values saved, const ResultTypes& results, const Tensor& x) {
  for (size_t i = 0; i < results.size(); ++i) {
    const std::optional<ResultType>& result = results[i];
    TORCH_CHECK(saved[i].isNone() != result.has_value(), op, ": the saved tensors are not the forward pass's.");
    if (result) check_fits(op, saved[i], result->sizes, x);
  }
}

ResultTypes checked_cross_entropy(Values arguments, c10::ScalarType dtype) {
  constexpr const char* kOp = "tile::cross_entropy";
  const Tensor& x = arguments[0].toTensor();
  const Tensor& target = arguments[1].toTensor();
  const Tensor weight = tensor_in(arguments[2]);
  check_real(kOp, "input", x, x);
  check_real(kOp, "weight", weight, x);
  const size_t class_dim = x.dim() > 1 ? 1 : 0;
  TORCH_CHECK(x.dim() > 0 && !TORCH_GUARD_OR_FALSE(x.sym_size(class_dim).sym_eq(0)), kOp, ": input is ", x.sym_sizes(),
              ", but must be (classes) or (batch, classes, ...), with at least one class.");
  TORCH_CHECK(!weight.defined() || (weight.dim() == 1 && expect_equal(weight.sym_size(0), x.sym_size(class_dim))), kOp,
              ": weight is ", weight.sym_sizes(), ", but must have one entry for each of ", x.sym_size(class_dim),
              " classes.");
  c10::SymDimVector rows(x.sym_sizes());
  rows.erase(rows.begin() + class_dim);
  if (target.is_floating_point()) {
    check_real(kOp, "target", target, x);
    TORCH_CHECK(std::ranges::equal(target.sym_sizes(), x.sym_sizes(), expect_equal), kOp, ": input is ", x.sym_sizes(),
                " and target is ", target.sym_sizes(), ", but probabilities must have the input's sizes.");
  } else {
    check_classes(kOp, target, rows, x);
  }
  return loss_results(rows, class_dim, x, arguments[4], dtype);
}

ResultTypes cross_entropy(Values arguments) { return checked_cross_entropy(arguments, arguments[6].toScalarType()); }

ResultTypes cross_entropy_backward(Values arguments) {
  const Tensor& x = arguments[0].toTensor();
  check_saved("tile::cross_entropy", arguments.slice(6), checked_cross_entropy(arguments, x.scalar_type()), x);
  return {like(x)};
}

constexpr const char* kLinear = "tile::linear_cross_entropy";

ResultTypes checked_linear(Values arguments, c10::ScalarType dtype) {
  const Tensor& x = arguments[0].toTensor();
  const Tensor& weight = arguments[1].toTensor();
  const Tensor bias = tensor_in(arguments[2]);
  check_real(kLinear, "input", x, x);
  for (const auto& [name, tensor] : {std::pair("weight", weight), {"bias", bias}}) {
    check_real(kLinear, name, tensor, x);
    TORCH_CHECK(!tensor.defined() || tensor.scalar_type() == x.scalar_type(), kLinear, ": input is ",
                dtype_name(x.scalar_type()), " and ", name, " is ", dtype_name(tensor.scalar_type()),
                ". Convert them to one dtype with .to().");
  }
  TORCH_CHECK(x.dim() == 2 && weight.dim() == 2 && expect_equal(x.sym_size(1), weight.sym_size(1)) &&
                  !TORCH_GUARD_OR_FALSE(weight.sym_size(0).sym_eq(0)),
              kLinear, ": weight is ", weight.sym_sizes(), ", but must be (classes, ", x.sym_size(-1),
              "), with at least one class.");
  TORCH_CHECK(!bias.defined() || (bias.dim() == 1 && expect_equal(bias.sym_size(0), weight.sym_size(0))), kLinear,
              ": bias is ", bias.sym_sizes(), ", but must have one entry for each of ", weight.sym_size(0),
              " classes.");
  const c10::SymDimVector rows = {x.sym_size(0)};
  check_classes(kLinear, arguments[3].toTensor(), rows, x);
  return loss_results(rows, 1, x, arguments[5], dtype);
}

ResultTypes linear(Values arguments) { return checked_linear(arguments, arguments[7].toScalarType()); }

ResultTypes linear_backward(Values arguments) {
  const Tensor& x = arguments[0].toTensor();
  check_saved(kLinear, arguments.slice(7), checked_linear(arguments, x.scalar_type()), x);
  return {gradient_of(arguments[0], arguments[11]), gradient_of(arguments[1], arguments[12]),
          gradient_of(arguments[2], arguments[13])};
}

using BoxedKernel = void (*)(const c10::OperatorHandle&, torch::jit::Stack*);

// Without `kKernel`, the operator is run by its lowering rule.
template <DescribeResults kDescribe, BoxedKernel kKernel>
void run(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  if constexpr (kKernel == nullptr) {
    call_rule(op, *stack, kDescribe);
  } else {
    kDescribe(torch::jit::last(*stack, op.schema().arguments().size()));
    kKernel(op, stack);
  }
}

template <DescribeResults kDescribe>
void run_on_meta(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  call_on_meta(op, *stack, kDescribe);
}

template <DescribeResults kDescribe, BoxedKernel kKernel = nullptr>
void define(torch::Library& library, const std::string& name, const std::string& parameters, int results) {
  std::string returned = "Tensor";
  while (--results > 0) returned += ", Tensor";
  library.def((name + "(" + parameters + ") -> (" + returned + ")").c_str(), {at::Tag::pt2_compliant_tag});
  for (const c10::DispatchKey key : {c10::DispatchKey::CPU, c10::DispatchKey::CUDA}) {
    library.impl(name.c_str(), key, torch::CppFunction::makeFromBoxedFunction<&run<kDescribe, kKernel>>());
  }
  library.impl(name.c_str(), c10::kMeta, torch::CppFunction::makeFromBoxedFunction<&run_on_meta<kDescribe>>());
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(tile, library) {
  const std::string norm = "Tensor x, Tensor? weight, Tensor? bias, int dims, ";
  const std::string wanted = "bool wants_x, bool wants_weight, bool wants_bias";
  define<normalize>(library, "_normalize", norm + "bool centres, float eps, ScalarType dtype", 3);
  define<normalize_backward>(library, "_normalize_backward",
                             "Tensor grad, " + norm + "Tensor? mean, Tensor scale, " + wanted, 3);
  define<softmax>(library, "_softmax", "Tensor x, int dim, ScalarType dtype", 1);
  define<softmax_backward>(library, "_softmax_backward", "Tensor grad, Tensor y, int dim, ScalarType dtype", 1);

  const std::string options = "int ignore_index, int reduction, float smoothing, ";
  const std::string saved = "Tensor grad, Tensor peak, Tensor log_total, Tensor? count, ";
  const std::string loss = "Tensor x, Tensor target, Tensor? weight, " + options;
  define<cross_entropy>(library, "_cross_entropy", loss + "ScalarType dtype", 4);
  define<cross_entropy_backward>(library, "_cross_entropy_backward",
                                 loss + saved + "SymInt first_class, SymInt classes", 1);
  const std::string layer = "Tensor x, Tensor weight, Tensor? bias, Tensor target, " + options;
  define<linear, linear_cross_entropy_forward>(library, "_linear_cross_entropy", layer + "ScalarType dtype", 4);
  define<linear_backward, linear_cross_entropy_backward>(library, "_linear_cross_entropy_backward",
                                                         layer + saved + wanted, 3);
}

}  // namespace tile
