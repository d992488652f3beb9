// The logits exist only in slices, and the backward pass computes them again. The forward pass takes some tokens at a
// time, whose rows it needs whole. The backward pass takes some classes, so that each slice finishes its part of the
// weight's gradient, which is the larger one.
#include <ATen/ops/cat.h>

#include "ops/gemm.h"
#include "ops/rows.h"

namespace tile {
namespace {

using at::Tensor;
using torch::jit::Stack;

// Thinner slices would make the products slow.
constexpr int64_t kGranule = 256;

// How many rows or columns of logits make a slice, if each has `length` of them.
int64_t slice_extent(const Tensor& x, int64_t length) {
  constexpr int64_t kOnHost = int64_t{1} << 22;
  constexpr int64_t kOnGpu = int64_t{1} << 26;
  return std::max<int64_t>((x.is_cpu() ? kOnHost : kOnGpu) / std::max<int64_t>(length, 1) / kGranule, 1) * kGranule;
}

Tensor logits_of(const Tensor& x, const Tensor& weight, const Tensor& bias) {
  Tensor logits = x.new_empty({x.size(0), weight.size(0)});
  gemm_into(logits, x, weight.t(), bias);
  return logits;
}

}  // namespace

void linear_cross_entropy_forward(const c10::OperatorHandle& op, Stack* stack) {
  static const c10::OperatorHandle loss_of = private_operator("tile::_cross_entropy");
  const Stack arguments = torch::jit::pop(*stack, op.schema().arguments().size());
  const Tensor& x = arguments[0].toTensor();
  const Tensor& weight = arguments[1].toTensor();
  const Tensor& target = arguments[3].toTensor();
  const c10::ScalarType wide = statistics_dtype(x.scalar_type());
  std::array<std::vector<Tensor>, 3> pieces;
  const int64_t step = slice_extent(x, weight.size(0));
  for (int64_t first = 0; first == 0 || first < x.size(0); first += step) {
    const Stack results =
        call_boxed(loss_of, {logits_of(x.slice(0, first, first + step), weight, tensor_in(arguments[2])),
                             target.slice(0, first, first + step), c10::IValue(), arguments[4],
                             static_cast<int64_t>(LossReduction::None), arguments[6], wide});
    for (size_t i = 0; i < pieces.size(); ++i) pieces[i].push_back(results[i].toTensor());
  }

  const auto reduction = static_cast<LossReduction>(arguments[5].toInt());
  Tensor loss = at::cat(pieces[0]);
  Tensor count;
  if (reduction != LossReduction::None) loss = loss.sum();
  if (reduction == LossReduction::Mean) {
    count = target.to(at::kLong).ne(arguments[4].toInt()).sum(wide);
    loss = loss.div(count);
  }
  torch::jit::push(*stack, loss.to(arguments[7].toScalarType()), at::cat(pieces[1]), at::cat(pieces[2]), count);
}

void linear_cross_entropy_backward(const c10::OperatorHandle& op, Stack* stack) {
  static const c10::OperatorHandle gradient_of = private_operator("tile::_cross_entropy_backward");
  const Stack arguments = torch::jit::pop(*stack, op.schema().arguments().size());
  const Tensor& x = arguments[0].toTensor();
  const Tensor& weight = arguments[1].toTensor();
  const Tensor bias = tensor_in(arguments[2]);
  const Tensor grad_weight = arguments[12].toBool() ? weight.new_empty(weight.sizes()) : Tensor();
  const Tensor grad_bias = arguments[13].toBool() && bias.defined() ? bias.new_empty(bias.sizes()) : Tensor();
  Tensor grad_x;
  const int64_t classes = weight.size(0);
  const int64_t step = slice_extent(x, x.size(0));
  for (int64_t first = 0; first < classes; first += step) {
    const auto own = [&](const Tensor& tensor) {
      return tensor.defined() ? tensor.slice(0, first, first + step) : tensor;
    };
    Stack call = {logits_of(x, own(weight), own(bias)), arguments[3], c10::IValue()};
    call.insert(call.end(), arguments.begin() + 4, arguments.begin() + 11);
    call.insert(call.end(), {first, classes});
    const Tensor grad_logits = call_boxed(gradient_of, std::move(call))[0].toTensor();
    if (grad_weight.defined()) gemm_into(own(grad_weight), grad_logits.t(), x);
    if (grad_bias.defined()) own(grad_bias).copy_(grad_logits.sum(0));
    if (!arguments[11].toBool()) continue;
    const Tensor sums =
        x.new_empty(x.sizes(), first + step < classes ? statistics_dtype(x.scalar_type()) : x.scalar_type());
    gemm_into(sums, grad_logits, own(weight), grad_x);
    grad_x = sums;
  }
  torch::jit::push(*stack, grad_x, grad_weight, grad_bias);
}

}  // namespace tile
