// How the private forms of the row operators behave under autograd and vmap.
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/functorch/PlumbingHelper.h>
#include <ATen/ops/stack.h>
#include <torch/csrc/autograd/autograd_not_implemented_fallback.h>
#include <torch/csrc/autograd/functions/utils.h>
#include <torch/library.h>

#include "ops/rows.h"

namespace tile {
namespace {

using at::Tensor;
using c10::IValue;
using torch::autograd::SavedVariable;
using torch::autograd::variable_list;
using torch::jit::Stack;

// Only an operator's first result has a gradient.
struct Derivative {
  const char* op;
  size_t inputs;  // how many of the first arguments have gradients. If several, the last arguments say which are wanted
  size_t grad_position;
  // The arguments of `op`, but for the gradient and what is wanted.
  Stack (*saved)(Values arguments, Values results);
};

Stack joined(Values first, Values second) {
  Stack stack = first.vec();
  stack.append_range(second);
  return stack;
}

constexpr Derivative kNormalize = {"tile::_normalize_backward", 3, 0, [](Values arguments, Values results) {
                                     return joined(arguments.slice(0, 4), results.slice(1));
                                   }};
constexpr Derivative kSoftmax = {"tile::_softmax_backward", 1, 0, [](Values arguments, Values results) {
                                   return Stack{results[0], arguments[1], arguments[0].toTensor().scalar_type()};
                                 }};
constexpr Derivative kCrossEntropy = {"tile::_cross_entropy_backward", 1, 6, [](Values arguments, Values results) {
                                        const Tensor& x = arguments[0].toTensor();
                                        Stack stack = joined(arguments.slice(0, 6), results.slice(1));
                                        torch::jit::push(stack, 0, x.sym_size(x.dim() > 1 ? 1 : 0));
                                        return stack;
                                      }};
constexpr Derivative kLinear = {"tile::_linear_cross_entropy_backward", 3, 7, [](Values arguments, Values results) {
                                  return joined(arguments.slice(0, 7), results.slice(1));
                                }};

class RowBackward final : public torch::autograd::TraceableFunction {
 public:
  RowBackward(const Derivative& derivative, const c10::OperatorHandle& op, const variable_list& inputs)
      : derivative_(derivative), op_(op) {
    set_next_edges(torch::autograd::collect_next_edges(inputs));
  }

  void save(Stack arguments, const Tensor& output) {
    arguments_ = std::move(arguments);
    for (size_t position = 0; position < arguments_.size(); ++position) {
      if (!arguments_[position].isTensor()) continue;
      const Tensor tensor = std::exchange(arguments_[position], {}).toTensor();
      tensors_.emplace_back(position, SavedVariable(tensor, tensor.is_same(output)));
    }
  }

  std::string name() const override { return "TileRowBackward"; }

  void release_variables() override {
    const std::scoped_lock lock(mutex_);
    for (auto& [position, tensor] : tensors_) tensor.reset_data();
  }

 private:
  variable_list apply(variable_list&& grads) override {
    const std::scoped_lock lock(mutex_);
    if (!grads[0].defined()) return variable_list(derivative_.inputs);
    Stack stack = arguments_;
    for (const auto& [position, tensor] : tensors_) stack[position] = tensor.unpack(shared_from_this());
    stack.emplace(stack.begin() + static_cast<int>(derivative_.grad_position), std::move(grads[0]));
    for (size_t i = 0; derivative_.inputs > 1 && i < derivative_.inputs; ++i)
      stack.emplace_back(task_should_compute_output(i));
    variable_list results;
    for (const IValue& result : call_boxed(op_, std::move(stack))) results.push_back(tensor_in(result));
    return results;
  }

  const Derivative& derivative_;
  c10::OperatorHandle op_;
  Stack arguments_;  // without their tensors
  std::vector<std::pair<size_t, SavedVariable>> tensors_;
};

template <const Derivative& kDerivative>
void run_autograd(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
  const Values given = torch::jit::last(*stack, op.schema().arguments().size());
  bool needs_grad = false;
  for (size_t position = 0; position < given.size(); ++position) {
    if (!given[position].isTensor() || !given[position].toTensor().defined()) continue;
    const Tensor& tensor = given[position].toTensor();
    TORCH_CHECK_NOT_IMPLEMENTED(!tensor._fw_grad(0).defined(), op.schema().name(),
                                " has no forward-mode derivative. Use reverse mode, or its namesake in PyTorch.");
    const bool is_wanted = torch::autograd::compute_requires_grad(tensor);
    TORCH_CHECK_NOT_IMPLEMENTED(!is_wanted || position < kDerivative.inputs,
                                "tile::cross_entropy: ", op.schema().arguments()[position].name(),
                                " has no gradient. Detach it.");
    needs_grad |= is_wanted;
  }
  const Stack arguments = needs_grad ? given.vec() : Stack();
  {
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    op.redispatchBoxed(keys & c10::after_autograd_keyset, stack);
  }
  if (!needs_grad) return;
  static const c10::OperatorHandle backward = private_operator(kDerivative.op);
  variable_list inputs;
  for (size_t i = 0; i < kDerivative.inputs; ++i) inputs.push_back(tensor_in(arguments[i]));
  const Values results = torch::jit::last(*stack, op.schema().returns().size());
  const std::shared_ptr<RowBackward> node(new RowBackward(kDerivative, backward, inputs), torch::autograd::deleteNode);
  torch::autograd::set_history(results[0].toTensor(), node);
  node->save(kDerivative.saved(arguments, results), results[0].toTensor());
}

// Norms and softmax count dimensions from the end and broadcast the rest, so with `kJoins` the mapped dimension simply
// goes in front of every tensor's. Losses run once for each sample.
template <bool kJoins>
void run_mapped(const c10::OperatorHandle& op, Stack* stack) {
  const auto layer = at::functorch::maybeCurrentDynamicLayer();
  TORCH_CHECK(layer, op.schema().name(), ": an argument has escaped from the function that vmap was mapping.");
  const int64_t level = layer->layerId();
  const auto is_mapped = [&](const IValue& x) {
    return x.isTensor() && x.toTensor().defined() && at::functorch::isBatchedAtLevel(x.toTensor(), level);
  };
  const c10::impl::ExcludeDispatchKeyGuard below_vmap(c10::DispatchKey::FuncTorchBatched);
  if (std::ranges::none_of(torch::jit::last(*stack, op.schema().arguments().size()), is_mapped))
    return op.callBoxed(stack);

  Stack arguments = torch::jit::pop(*stack, op.schema().arguments().size());
  const int64_t rank = std::max<int64_t>(arguments[0].toTensor().dim(), 1) + 1;
  const bool are_numbers = arguments[0].toTensor().dim() == 0;
  for (IValue& argument : arguments) {
    if (!argument.isTensor() || !argument.toTensor().defined()) continue;
    const auto [value, dim] = at::functorch::unwrapTensorAtLevel(argument.toTensor(), level);
    Tensor tensor = dim ? value.movedim(*dim, 0) : value.unsqueeze(0);
    while (kJoins && tensor.dim() < rank) tensor = tensor.unsqueeze(1);
    c10::SymDimVector sizes(tensor.sym_sizes());
    sizes[0] = layer->batchSize();
    argument = tensor.expand_symint(sizes);
  }
  const auto give = [&](const Tensor& result) {
    stack->emplace_back(result.defined() ? at::functorch::makeBatched(result, 0, level) : result);
  };
  if (kJoins) {
    for (const IValue& result : call_boxed(op, std::move(arguments)))
      give(are_numbers ? result.toTensor().squeeze(1) : tensor_in(result));
    return;
  }
  TORCH_CHECK_NOT_IMPLEMENTED(layer->batchSize() > 0, op.schema().name(), ": vmap needs at least one sample.");
  std::vector<std::vector<Tensor>> parts(op.schema().returns().size());
  for (int64_t index = 0; index < layer->batchSize(); ++index) {
    Stack sample = arguments;
    for (IValue& argument : sample) {
      if (argument.isTensor() && argument.toTensor().defined()) argument = argument.toTensor().select(0, index);
    }
    sample = call_boxed(op, std::move(sample));
    for (size_t i = 0; i < parts.size(); ++i) parts[i].push_back(tensor_in(sample[i]));
  }
  for (const std::vector<Tensor>& part : parts) give(part[0].defined() ? at::stack(part) : Tensor());
}

template <const Derivative& kDerivative, bool kJoins>
void define(torch::Library& library, const std::string& name) {
  using c10::DispatchKey;
  using torch::CppFunction;
  const std::string backward = name + "_backward";
  library.impl(name.c_str(), DispatchKey::Autograd, CppFunction::makeFromBoxedFunction<&run_autograd<kDerivative>>());
  library.impl(backward.c_str(), DispatchKey::Autograd, torch::autograd::autogradNotImplementedFallback());
  for (const std::string& each : {name, backward}) {
    library.impl(each.c_str(), DispatchKey::FuncTorchBatched,
                 CppFunction::makeFromBoxedFunction<&run_mapped<kJoins>>());
  }
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(tile, library) {
  define<kNormalize, true>(library, "_normalize");
  define<kSoftmax, true>(library, "_softmax");
  define<kCrossEntropy, false>(library, "_cross_entropy");
  define<kLinear, false>(library, "_linear_cross_entropy");
}

}  // namespace tile
