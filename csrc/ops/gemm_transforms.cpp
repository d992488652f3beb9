// How torch.ops.tile.gemm behaves under autograd, autocast and vmap. Every rule calls the operator again through the
// dispatcher, so they compose with each other and with themselves.
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/functorch/PlumbingHelper.h>
#include <ATen/ops/gelu_backward.h>
#include <ATen/ops/silu_backward.h>
#include <ATen/ops/threshold_backward.h>
#include <torch/csrc/autograd/functions/utils.h>
#include <torch/library.h>

#include "ops/dispatch.h"
#include "ops/gemm.h"
#include "ops/torch_context.h"

namespace tile {
namespace {

using at::Tensor;
using OptionalTensor = std::optional<Tensor>;
using OptionalDtype = std::optional<c10::ScalarType>;
using torch::autograd::SavedVariable;
using torch::autograd::variable_list;

const auto& gemm_operator() {
  static const auto handle =
      c10::Dispatcher::singleton()
          .findSchemaOrThrow("tile::gemm", "")
          .typed<Tensor(const Tensor&, const Tensor&, const OptionalTensor&, std::string_view, OptionalDtype)>();
  return handle;
}

// The output's sign is enough for ReLU. The others need the activation's input, which was never stored.
bool recomputes_input(Activation activation) {
  return activation != Activation::None && activation != Activation::Relu;
}

// Multiplies `change` by the activation's slope.
Tensor through_activation(const Tensor& change, Activation activation, const Tensor& a, const Tensor& b,
                          const Tensor& bias, const Tensor& out) {
  if (activation == Activation::None) return change;
  if (activation == Activation::Relu) return at::threshold_backward(change, out, 0);
  const Tensor input = call_gemm(a, b, bias, "none", change.scalar_type());
  if (activation == Activation::Gelu) return at::gelu_backward(change, input);
  if (activation == Activation::GeluTanh) return at::gelu_backward(change, input, "tanh");
  // silu_backward has no derivative of its own.
  if (!at::GradMode::is_enabled()) return at::silu_backward(change, input);
  const Tensor gate = input.sigmoid();
  return change.mul(gate).mul(input.mul(gate.neg().add(1)).add(1));
}

// The batch dimensions of `matrices` become more rows.
Tensor stack_rows(const Tensor& matrices) { return matrices.flatten(0, -2); }

class GemmBackward final : public torch::autograd::TraceableFunction {
 public:
  // Keeps only what the wanted gradients read.
  GemmBackward(const Tensor& a, const Tensor& b, const Tensor& bias, Activation activation)
      : activation_(activation),
        vectors_(a, b),
        dtype_(a.scalar_type()),
        a_sizes_(a.sym_sizes()),
        b_sizes_(b.sym_sizes()),
        b_is_transposed_(b.dim() == 2 && TORCH_STATICALLY_KNOWN_TRUE(b.sym_stride(0).sym_eq(1))) {
    set_next_edges(torch::autograd::collect_next_edges(a, b, bias));
    const bool recomputes = recomputes_input(activation);
    if (recomputes || b.requires_grad()) a_ = SavedVariable(a, false);
    if (recomputes || a.requires_grad()) b_ = SavedVariable(b, false);
    if (recomputes) bias_ = SavedVariable(bias, false);
    if (bias.defined()) bias_sizes_ = c10::SymDimVector(bias.sym_sizes());
  }

  void save_output(const Tensor& out) {
    if (activation_ == Activation::Relu) out_ = SavedVariable(out, true);
  }

  std::string name() const override { return "TileGemmBackward"; }

  void release_variables() override {
    const std::scoped_lock lock(mutex_);
    for (SavedVariable* saved : {&a_, &b_, &bias_, &out_}) saved->reset_data();
  }

 private:
  variable_list apply(variable_list&& grads) override {
    const std::scoped_lock lock(mutex_);
    variable_list results(3);
    if (!grads[0].defined()) return results;
    const Tensor a = a_.unpack();
    const Tensor b = b_.unpack();
    const Tensor grad =
        through_activation(grads[0], activation_, a, b, bias_.unpack(), out_.unpack(shared_from_this()));
    if (task_should_compute_output(2)) results[2] = grad.sum_to_size_symint(bias_sizes_);
    const Tensor matrix = vectors_.product_matrix(grad).to(dtype_);
    if (task_should_compute_output(0)) results[0] = left_gradient(matrix, vectors_.right_matrix(b));
    if (task_should_compute_output(1)) results[1] = right_gradient(matrix, vectors_.left_matrix(a));
    return results;
  }

  Tensor left_gradient(const Tensor& grad, const Tensor& b) const {
    return call_gemm(grad, b.mT()).sum_to_size_symint(a_sizes_);
  }

  // A b that all batches share gets one long product, laid out as b is: a weight's gradient then needs no copy.
  Tensor right_gradient(const Tensor& grad, const Tensor& a) const {
    if (b_sizes_.size() > 2) return call_gemm(a.mT(), grad).sum_to_size_symint(b_sizes_);
    if (b_is_transposed_) return call_gemm(stack_rows(grad).t(), stack_rows(a)).t();
    const Tensor matrix = call_gemm(stack_rows(a).t(), stack_rows(grad));
    return vectors_.b ? matrix.squeeze(1) : matrix;
  }

  Activation activation_;
  VectorOperands vectors_;
  c10::ScalarType dtype_;
  c10::SymDimVector a_sizes_;
  c10::SymDimVector b_sizes_;
  c10::SymDimVector bias_sizes_;
  bool b_is_transposed_;
  SavedVariable a_;
  SavedVariable b_;
  SavedVariable bias_;
  SavedVariable out_;
};

// Forward-mode differentiation. PyTorch has only level 0.
Tensor output_tangent(const Tensor& a, const Tensor& b, const Tensor& bias, Activation activation, const Tensor& out) {
  const auto primal = [](const Tensor& tensor) { return tensor.defined() ? tensor._fw_primal(0) : tensor; };
  const c10::ScalarType dtype = out.scalar_type();
  Tensor tangent = bias.defined() ? bias._fw_grad(0) : Tensor();
  if (a._fw_grad(0).defined()) tangent = call_gemm(a._fw_grad(0), primal(b), tangent, "none", dtype);
  if (b._fw_grad(0).defined()) tangent = call_gemm(primal(a), b._fw_grad(0), tangent, "none", dtype);
  tangent = tangent.to(dtype).expand_symint(out.sym_sizes());
  return through_activation(tangent, activation, primal(a), primal(b), primal(bias), out);
}

Tensor gemm_autograd(c10::DispatchKeySet keys, const Tensor& a, const Tensor& b, const OptionalTensor& maybe_bias,
                     std::string_view activation, OptionalDtype out_dtype) {
  Tensor out = [&] {
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    return gemm_operator().redispatch(keys & c10::after_autograd_keyset, a, b, maybe_bias, activation, out_dtype);
  }();
  const Tensor bias = maybe_bias.value_or(Tensor());
  if (torch::autograd::compute_requires_grad(a, b, bias)) {
    const std::shared_ptr<GemmBackward> node(new GemmBackward(a, b, bias, checked_activation(activation)),
                                             torch::autograd::deleteNode);
    torch::autograd::set_history(out, node);
    node->save_output(out);
  }
  const auto has_tangent = [](const Tensor& tensor) { return tensor.defined() && tensor._fw_grad(0).defined(); };
  if (has_tangent(a) || has_tangent(b) || has_tangent(bias)) {
    out._set_fw_grad(output_tangent(a, b, bias, checked_activation(activation), out), 0, /*is_inplace_op=*/false);
  }
  return out;
}

template <c10::DeviceType kDevice, c10::DispatchKey kKey>
Tensor gemm_autocast(const Tensor& a, const Tensor& b, const OptionalTensor& maybe_bias, std::string_view activation,
                     OptionalDtype out_dtype) {
  const c10::impl::ExcludeDispatchKeyGuard below_autocast(kKey);
  const auto lowered = [](const Tensor& tensor) { return autocast_lowered(tensor, kDevice); };
  const Tensor bias = maybe_bias.value_or(Tensor());
  const bool keeps_bias = !bias.defined() || bias.scalar_type() == out_dtype;
  return call_gemm(lowered(a), lowered(b), keeps_bias ? bias : lowered(bias), activation, out_dtype);
}

// The mapped dimension becomes the outermost batch dimension.
Tensor gemm_vmap(const Tensor& a, const Tensor& b, const OptionalTensor& maybe_bias, std::string_view activation,
                 OptionalDtype out_dtype) {
  const auto layer = at::functorch::maybeCurrentDynamicLayer();
  TORCH_CHECK(layer, "tile::gemm: an argument has escaped from the function that vmap was mapping.");
  const int64_t level = layer->layerId();
  const Tensor bias = maybe_bias.value_or(Tensor());
  const auto is_mapped = [&](const Tensor& t) { return t.defined() && at::functorch::isBatchedAtLevel(t, level); };
  if (!is_mapped(a) && !is_mapped(b) && !is_mapped(bias)) {
    const c10::impl::ExcludeDispatchKeyGuard below_vmap(c10::DispatchKey::FuncTorchBatched);
    return call_gemm(a, b, bias, activation, out_dtype);
  }

  check_gemm(a, b, maybe_bias, out_dtype);
  const VectorOperands vectors(a, b);
  const Tensor left = vectors.left_matrix(a);
  const Tensor right = vectors.right_matrix(b);
  const Tensor addend = bias.defined() ? vectors.product_matrix(bias) : bias;
  const int64_t rank = std::max(left.dim(), right.dim()) + 1;
  const auto padded = [&](Tensor tensor, int64_t at) {
    while (tensor.dim() < rank) tensor = tensor.unsqueeze(at);
    return tensor;
  };
  const auto unwrapped = [&](const Tensor& tensor) {
    if (!is_mapped(tensor)) return tensor;
    const auto [value, dim] = at::functorch::unwrapTensorAtLevel(tensor, level);
    return padded(value.movedim(dim.value_or(0), 0), 1);
  };

  const Tensor product = [&] {
    const c10::impl::ExcludeDispatchKeyGuard below_vmap(c10::DispatchKey::FuncTorchBatched);
    Tensor rows = unwrapped(left);
    if (!is_mapped(left) && !is_mapped(right)) {
      // A bias cannot enlarge the product.
      c10::SymDimVector sizes(rank, -1);
      sizes[0] = layer->batchSize();
      rows = padded(rows, 0).expand_symint(sizes);
    }
    return vectors.drop_from(call_gemm(rows, unwrapped(right), unwrapped(addend), activation, out_dtype));
  }();
  return at::functorch::makeBatched(product, 0, level);
}

}  // namespace

Tensor call_gemm(const Tensor& a, const Tensor& b, const Tensor& bias, std::string_view activation,
                 OptionalDtype out_dtype) {
  return gemm_operator().call(a, b, bias.defined() ? OptionalTensor(bias) : std::nullopt, activation, out_dtype);
}

TORCH_LIBRARY_FRAGMENT(tile, library) {
  using c10::DispatchKey;
  library.impl("gemm", DispatchKey::Autograd, TORCH_FN(gemm_autograd));
  library.impl("gemm", DispatchKey::AutocastCPU, &gemm_autocast<c10::kCPU, DispatchKey::AutocastCPU>);
  library.impl("gemm", DispatchKey::AutocastCUDA, &gemm_autocast<c10::kCUDA, DispatchKey::AutocastCUDA>);
  library.impl("gemm", DispatchKey::FuncTorchBatched, TORCH_FN(gemm_vmap));
}

}  // namespace tile
