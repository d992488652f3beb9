#include "ops/rows.h"

#include <torch/library.h>

#include "ops/checks.h"
#include "ops/torch_context.h"

namespace tile {
namespace {

using at::Tensor;
using OptionalTensor = std::optional<Tensor>;

bool is_autocast(const Tensor& x) {
  const c10::DispatchKey key = x.is_cuda() ? c10::DispatchKey::AutocastCUDA : c10::DispatchKey::AutocastCPU;
  return !c10::impl::tls_is_dispatch_key_excluded(key);
}

// Autocast gives these operators' namesakes a float32 result on a GPU, and losses one anywhere.
c10::ScalarType result_dtype(const Tensor& x, bool is_loss = false) {
  return (is_loss || x.is_cuda()) && is_autocast(x) ? statistics_dtype(x.scalar_type()) : x.scalar_type();
}

bool have_equal_sizes(c10::SymIntArrayRef a, c10::SymIntArrayRef b) { return std::ranges::equal(a, b, expect_equal); }

void check_parameters(const char* op, const OptionalTensor& weight, const OptionalTensor& bias,
                      c10::SymIntArrayRef sizes) {
  for (const auto& [name, tensor] : {std::pair("weight", &weight), {"bias", &bias}}) {
    TORCH_CHECK(!*tensor || !(*tensor)->defined() || have_equal_sizes((*tensor)->sym_sizes(), sizes), op, ": ", name,
                " is ", (*tensor)->sym_sizes(), ", but must be ", sizes, ".");
  }
}

Tensor normalize(const Tensor& x, const OptionalTensor& weight, const OptionalTensor& bias, size_t dims, bool centres,
                 double epsilon, c10::ScalarType dtype) {
  static const c10::OperatorHandle op = private_operator("tile::_normalize");
  return call_boxed(op, {x, weight, bias, static_cast<int64_t>(dims), centres, epsilon, dtype})[0].toTensor();
}

void check_normalized_shape(const char* op, const Tensor& x, c10::SymIntArrayRef shape) {
  const c10::SymIntArrayRef sizes = x.sym_sizes();
  TORCH_CHECK(!shape.empty() && shape.size() <= sizes.size() &&
                  have_equal_sizes(sizes.slice(sizes.size() - shape.size()), shape),
              op, ": input is ", sizes, " and normalized_shape is ", shape,
              ", but that must be one or more of the input's last sizes.");
}

Tensor rms_norm(const Tensor& x, c10::SymIntArrayRef shape, const OptionalTensor& weight,
                std::optional<double> epsilon) {
  check_normalized_shape("tile::rms_norm", x, shape);
  check_parameters("tile::rms_norm", weight, {}, shape);
  const double least =
      x.scalar_type() == at::kDouble ? std::numeric_limits<double>::epsilon() : std::numeric_limits<float>::epsilon();
  return normalize(x, weight, {}, shape.size(), false, epsilon.value_or(least), x.scalar_type());
}

Tensor layer_norm(const Tensor& x, c10::SymIntArrayRef shape, const OptionalTensor& weight, const OptionalTensor& bias,
                  double epsilon) {
  check_normalized_shape("tile::layer_norm", x, shape);
  check_parameters("tile::layer_norm", weight, bias, shape);
  return normalize(x, weight, bias, shape.size(), true, epsilon, result_dtype(x));
}

Tensor group_norm(const Tensor& x, int64_t groups, const OptionalTensor& weight, const OptionalTensor& bias,
                  double epsilon) {
  TORCH_CHECK(x.dim() >= 2, "tile::group_norm: input is ", x.sym_sizes(), ", but must be (batch, channels, ...).");
  const c10::SymInt channels = x.sym_size(1);
  TORCH_CHECK(groups > 0 && expect_equal(channels % groups, 0), "tile::group_norm: num_groups is ", groups,
              ", but must be positive and divide the input's ", channels, " channels.");
  check_parameters("tile::group_norm", weight, bias, channels);
  c10::SymDimVector sizes = {groups, channels / groups};
  const Tensor grouped = x.unflatten_symint(1, sizes);
  sizes.resize(x.dim(), 1);
  const auto along = [&](const OptionalTensor& each) {
    return each && each->defined() ? each->view_symint(sizes) : each;
  };
  return normalize(grouped, along(weight), along(bias), x.dim() - 1, true, epsilon, result_dtype(x)).flatten(1, 2);
}

Tensor softmax(const Tensor& x, int64_t dim, std::optional<c10::ScalarType> dtype) {
  static const c10::OperatorHandle op = private_operator("tile::_softmax");
  const c10::ScalarType result = dtype.value_or(result_dtype(x));
  const bool only_widens = x.is_floating_point() && result == statistics_dtype(x.scalar_type());
  const int64_t from_end = c10::maybe_wrap_dim(dim, x.dim()) - std::max<int64_t>(x.dim(), 1);
  return call_boxed(op, {only_widens ? x : x.to(result), from_end, result})[0].toTensor();
}

LossReduction checked_options(const char* op, std::string_view reduction, double smoothing) {
  TORCH_CHECK(smoothing >= 0 && smoothing <= 1, op, ": label_smoothing is ", smoothing, ", but must be from 0 to 1.");
  if (reduction == "none") return LossReduction::None;
  if (reduction == "mean") return LossReduction::Mean;
  TORCH_CHECK(reduction == "sum", op, ": reduction is '", reduction, "', but must be 'none', 'mean' or 'sum'.");
  return LossReduction::Sum;
}

Tensor call_loss(const c10::OperatorHandle& op, torch::jit::Stack stack, const Tensor& target, int64_t ignored,
                 LossReduction reduction, double smoothing, c10::ScalarType dtype) {
  stack.insert(stack.end(), {ignored, static_cast<int64_t>(reduction), smoothing, dtype});
  Tensor loss = call_boxed(op, std::move(stack))[0].toTensor();
  const bool is_mean_of_nothing =
      reduction == LossReduction::Mean && TORCH_GUARD_OR_FALSE(target.sym_numel().sym_eq(0));
  return is_mean_of_nothing ? loss.div(0) : loss;
}

Tensor cross_entropy(const Tensor& x, const Tensor& target, const OptionalTensor& weight, int64_t ignored,
                     std::string_view reduction, double smoothing) {
  static const c10::OperatorHandle op = private_operator("tile::_cross_entropy");
  return call_loss(op, {x, target, weight}, target, ignored,
                   checked_options("tile::cross_entropy", reduction, smoothing), smoothing, result_dtype(x, true));
}

Tensor linear_cross_entropy(const Tensor& x, const Tensor& weight, const Tensor& target, const OptionalTensor& bias,
                            int64_t ignored, std::string_view name, double smoothing) {
  static const c10::OperatorHandle op = private_operator("tile::_linear_cross_entropy");
  const LossReduction reduction = checked_options("tile::linear_cross_entropy", name, smoothing);
  TORCH_CHECK(x.dim() > 0 && have_equal_sizes(x.sym_sizes().slice(0, x.dim() - 1), target.sym_sizes()),
              "tile::linear_cross_entropy: input is ", x.sym_sizes(), " and target is ", target.sym_sizes(),
              ", but there must be one target for each row of the input.");
  const auto lowered = [&](const Tensor& each) {
    return is_autocast(x) ? autocast_lowered(each, x.device().type()) : each;
  };
  const Tensor targets = target.reshape_symint({target.sym_numel()});
  const Tensor rows = lowered(x).reshape_symint({target.sym_numel(), x.sym_size(-1)});
  const Tensor loss = call_loss(op, {rows, lowered(weight), lowered(bias.value_or(Tensor())), targets}, target, ignored,
                                reduction, smoothing, result_dtype(x, true));
  return reduction == LossReduction::None ? loss.view_symint(target.sym_sizes()) : loss;
}

template <auto kOperator>
void define(torch::Library& library, const std::string& name, const std::string& parameters) {
  library.def((name + "(Tensor input, " + parameters + ") -> Tensor").c_str(), {at::Tag::pt2_compliant_tag});
  for (const auto key :
       {c10::DispatchKey::CompositeImplicitAutograd, c10::DispatchKey::FuncTorchBatchedDecomposition}) {
    library.impl(name.c_str(), key, TORCH_FN(kOperator));
  }
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(tile, library) {
  const std::string affine = "Tensor? weight=None, Tensor? bias=None, float eps=1e-05";
  const std::string options = "int ignore_index=-100, str reduction='mean', float label_smoothing=0.0";
  define<rms_norm>(library, "rms_norm", "SymInt[] normalized_shape, Tensor? weight=None, float? eps=None");
  define<layer_norm>(library, "layer_norm", "SymInt[] normalized_shape, " + affine);
  define<group_norm>(library, "group_norm", "int num_groups, " + affine);
  define<softmax>(library, "softmax", "int dim=-1, ScalarType? dtype=None");
  define<cross_entropy>(library, "cross_entropy", "Tensor target, Tensor? weight=None, *, " + options);
  define<linear_cross_entropy>(library, "linear_cross_entropy",
                               "Tensor weight, Tensor target, Tensor? bias=None, *, " + options);
}

}  // namespace tile
