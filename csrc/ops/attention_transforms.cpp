// How attention's two passes behave under autograd and vmap.
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/functorch/PlumbingHelper.h>
#include <ATen/ops/stack.h>
#include <torch/csrc/autograd/autograd_not_implemented_fallback.h>
#include <torch/csrc/autograd/functions/utils.h>
#include <torch/library.h>

#include <limits>

#include "ops/attention.h"

namespace tile {
namespace {

using at::Tensor;
using c10::IValue;
using torch::autograd::SavedVariable;
using torch::autograd::variable_list;
using torch::jit::Stack;

// A sink is a key whose value is zero, so its gradient is that of any other score.
Tensor sink_gradient(const Tensor& sinks, const AttentionResults& results, const Tensor& grad_out,
                     const Tensor& grad_lse) {
  Tensor of_weight = grad_out.to(at::kFloat).mul(results.out).sum(3).neg();
  if (grad_lse.defined()) of_weight = of_weight.add(grad_lse);
  const Tensor is_unused = results.lse.eq(-std::numeric_limits<double>::infinity());
  const Tensor weights = sinks.unsqueeze(2).sub(results.lse).exp();
  return weights.mul(of_weight).masked_fill(is_unused, 0).sum(2).sum(0, true).to(sinks.scalar_type());
}

class AttentionBackward final : public torch::autograd::TraceableFunction {
 public:
  explicit AttentionBackward(AttentionCall call) : call_(std::move(call)) {
    set_next_edges(torch::autograd::collect_next_edges(call_.q, call_.k, call_.v, call_.mask, call_.sinks));
    for (Tensor* tensor : AttentionCall::tensors_of(call_)) saved_.emplace_back(std::exchange(*tensor, {}), false);
  }

  void save(const AttentionResults& results) {
    saved_.emplace_back(results.out, true);
    saved_.emplace_back(results.lse, true);
    saved_.emplace_back(results.lse_remainder, false);
  }

  std::string name() const override { return "TileAttentionBackward"; }

  void release_variables() override {
    const std::scoped_lock lock(mutex_);
    for (SavedVariable& saved : saved_) saved.reset_data();
  }

 private:
  variable_list apply(variable_list&& grads) override {
    const std::scoped_lock lock(mutex_);
    if (!grads[0].defined() && !grads[1].defined()) return variable_list(num_outputs());
    auto next = saved_.begin();
    const auto unpack = [&] { return next++->unpack(shared_from_this()); };
    AttentionCall call = call_;
    for (Tensor* tensor : AttentionCall::tensors_of(call)) *tensor = unpack();
    const AttentionResults results = {unpack(), unpack(), unpack()};

    const Tensor grad_out = grads[0].defined() ? grads[0] : results.out.new_zeros_symint(results.out.sym_sizes());
    const bool wants_mask = task_should_compute_output(3);
    const auto [q, k, v, mask] = attention_backward(call, results, grad_out, grads[1], wants_mask);
    return {q, k, v, wants_mask ? mask : Tensor(),
            task_should_compute_output(4) ? sink_gradient(call.sinks, results, grad_out, grads[1]) : Tensor()};
  }

  AttentionCall call_;  // without its tensors
  std::vector<SavedVariable> saved_;
};

void forward_autograd(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
  AttentionCall call = AttentionCall::from(torch::jit::last(*stack, AttentionCall::kArguments));
  for (const Tensor* tensor : AttentionCall::tensors_of(call)) {
    TORCH_CHECK_NOT_IMPLEMENTED(!tensor->defined() || !tensor->_fw_grad(0).defined(),
                                "tile::attention has no forward-mode derivative. Use reverse mode, or PyTorch's "
                                "attention with its math backend.");
  }
  TORCH_CHECK_NOT_IMPLEMENTED(
      !torch::autograd::compute_requires_grad(call.slopes),
      "tile::attention: alibi_slopes has no gradient. Detach it, or pass the bias as attn_mask.");
  {
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    op.redispatchBoxed(keys & c10::after_autograd_keyset, stack);
  }
  if (!torch::autograd::compute_requires_grad(call.q, call.k, call.v, call.mask, call.sinks)) return;
  const c10::ArrayRef<IValue> returned = torch::jit::last(*stack, 3);
  const AttentionResults results = {returned[0].toTensor(), returned[1].toTensor(), returned[2].toTensor()};
  const std::shared_ptr<AttentionBackward> node(new AttentionBackward(std::move(call)), torch::autograd::deleteNode);
  torch::autograd::set_history(results.out, node);
  torch::autograd::set_history(results.lse, node);
  node->save(results);
}

// One pass under vmap. Every tensor that either pass takes or gives starts with the batch, but for those of one
// dimension and the sinks.
class MappedPass {
 public:
  MappedPass(const c10::OperatorHandle& op, Stack arguments, const at::functorch::DynamicLayer& layer)
      : op_(op), arguments_(std::move(arguments)), level_(layer.layerId()), count_(layer.batchSize()) {}

  Stack run() const {
    const AttentionCall call = AttentionCall::from(arguments_);
    const bool joins_batch = !call.seed.defined() && !call.query_offsets.defined() && !is_mapped(call.sinks);
    const c10::SymInt batch = call.q.sym_size(0);
    const c10::impl::ExcludeDispatchKeyGuard below_vmap(c10::DispatchKey::FuncTorchBatched);
    if (std::ranges::none_of(arguments_, [&](const IValue& x) { return x.isTensor() && is_mapped(x.toTensor()); })) {
      return call_with([](const Tensor& tensor) { return tensor; });
    }
    return joins_batch ? as_one_batch(batch, call.sinks) : one_by_one();
  }

 private:
  bool is_mapped(const Tensor& tensor) const {
    return tensor.defined() && at::functorch::isBatchedAtLevel(tensor, level_);
  }

  // With the mapped dimension first.
  Tensor unwrapped(const Tensor& tensor) const {
    const auto [value, dim] = at::functorch::unwrapTensorAtLevel(tensor, level_);
    return dim ? value.movedim(*dim, 0) : value.unsqueeze(0);
  }

  Stack call_with(c10::function_ref<Tensor(const Tensor&)> replace) const {
    Stack stack = arguments_;
    for (IValue& argument : stack) {
      if (argument.isTensor() && argument.toTensor().defined()) argument = replace(argument.toTensor());
    }
    op_.callBoxed(stack);
    return stack;
  }

  Stack as_one_batch(const c10::SymInt& batch, const Tensor& sinks) const {
    Stack results = call_with([&](const Tensor& tensor) {
      if (tensor.is_same(sinks)) return tensor;
      c10::SymDimVector sizes = {count_, batch};
      sizes.resize(tensor.dim() + 1, -1);
      return unwrapped(tensor).expand_symint(sizes).flatten(0, 1);
    });
    for (IValue& result : results) {
      if (result.toTensor().dim() == 1) continue;
      result = at::functorch::makeBatched(result.toTensor().unflatten_symint(0, {count_, batch}), 0, level_);
    }
    return results;
  }

  Stack one_by_one() const {
    TORCH_CHECK_NOT_IMPLEMENTED(count_ > 0,
                                "tile::attention: with dropout, packed sequences or mapped sinks, vmap "
                                "needs at least one sample.");
    std::vector<std::vector<Tensor>> parts(op_.schema().returns().size());
    for (int64_t i = 0; i < count_; ++i) {
      const Stack sample = call_with([&](const Tensor& t) { return is_mapped(t) ? unwrapped(t).select(0, i) : t; });
      for (size_t result = 0; result < parts.size(); ++result) parts[result].push_back(sample[result].toTensor());
    }
    Stack results;
    for (const std::vector<Tensor>& part : parts) {
      results.emplace_back(at::functorch::makeBatched(at::stack(part), 0, level_));
    }
    return results;
  }

  const c10::OperatorHandle& op_;
  Stack arguments_;
  int64_t level_;
  c10::SymInt count_;
};

void run_mapped(const c10::OperatorHandle& op, Stack* stack) {
  const auto layer = at::functorch::maybeCurrentDynamicLayer();
  TORCH_CHECK(layer, "tile::attention: an argument has escaped from the function that vmap was mapping.");
  Stack results = MappedPass(op, torch::jit::pop(*stack, op.schema().arguments().size()), *layer).run();
  std::ranges::move(results, std::back_inserter(*stack));
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(tile, library) {
  using c10::DispatchKey;
  using torch::CppFunction;
  library.impl("_attention_forward", DispatchKey::Autograd, CppFunction::makeFromBoxedFunction<&forward_autograd>());
  library.impl("_attention_backward", DispatchKey::Autograd, torch::autograd::autogradNotImplementedFallback());
  for (const char* name : {"_attention_forward", "_attention_backward"}) {
    library.impl(name, DispatchKey::FuncTorchBatched, CppFunction::makeFromBoxedFunction<&run_mapped>());
  }
}

}  // namespace tile
