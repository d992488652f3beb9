// torch.ops.tile.attention and varlen_attention. attention.cpp turns their arguments into one form with views, which
// autograd sees through. attention_launch.cpp runs that form as the operators _attention_forward and
// _attention_backward, and attention_transforms.cpp holds their rules for autograd and vmap.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/stack.h>

#include <array>
#include <cmath>
#include <optional>

#include "kernels/attention.h"

namespace tile {

// The arguments of _attention_forward, and the first of _attention_backward. Absent tensors are undefined.
struct AttentionCall {
  static constexpr size_t kArguments = 17;

  at::Tensor q;       // [batch, heads, queries, width]
  at::Tensor k;       // [batch, key heads, keys, width]
  at::Tensor v;       // [batch, key heads, keys, value width]
  at::Tensor mask;    // 4-d, and broadcasts to the scores
  at::Tensor slopes;  // [batch or 1, heads]
  at::Tensor sinks;   // [1, heads]
  at::Tensor seed;    // one int64, for dropout
  // For packed sequences, whose batch is 1.
  at::Tensor query_offsets;
  at::Tensor key_offsets;
  c10::SymInt longest_queries = 0;
  c10::SymInt longest_keys = 0;

  std::optional<double> scale;  // by default, 1 / sqrt(width)
  AttentionOptions options;     // but for their scale

  static AttentionCall from(c10::ArrayRef<c10::IValue> arguments);
  torch::jit::Stack to_stack() const;

  template <class Call>
  static auto tensors_of(Call& c) {
    return std::array{&c.q, &c.k, &c.v, &c.mask, &c.slopes, &c.sinks, &c.seed, &c.query_offsets, &c.key_offsets};
  }
  double scale_for(int64_t width) const { return scale.value_or(1 / std::sqrt(std::max<int64_t>(width, 1))); }
  bool has_additive_mask() const { return mask.defined() && mask.is_floating_point(); }
};

struct AttentionResults {
  at::Tensor out;
  at::Tensor lse;
  at::Tensor lse_remainder;  // empty unless the mask is additive
};

// These two go through the dispatcher.
AttentionResults attention_forward(const AttentionCall& call);
// The gradients of q, k, v and the mask, which is empty unless wanted. `grad_lse` may be undefined.
std::array<at::Tensor, 4> attention_backward(const AttentionCall& call, const AttentionResults& results,
                                             const at::Tensor& grad_out, const at::Tensor& grad_lse,
                                             bool wants_mask_gradient);

inline at::Tensor tensor_or_undefined(const c10::IValue& value) {
  return value.isNone() ? at::Tensor() : value.toTensor();
}
inline c10::IValue tensor_or_none(const at::Tensor& tensor) {
  return tensor.defined() ? c10::IValue(tensor) : c10::IValue();
}

}  // namespace tile
