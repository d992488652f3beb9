// Norms, softmax and cross-entropy. rows.cpp checks the public operators' arguments and brings them to a few private
// forms, which rows_passes.cpp defines and rows_transforms.cpp differentiates and maps.
#pragma once

#include "ops/rule_call.h"

namespace tile {

enum class LossReduction : uint8_t { None, Mean, Sum };

inline c10::OperatorHandle private_operator(const char* name) {
  return c10::Dispatcher::singleton().findSchemaOrThrow(name, "");
}

// Through the dispatcher. Undefined tensors stand for None.
inline torch::jit::Stack call_boxed(const c10::OperatorHandle& op, torch::jit::Stack stack) {
  for (c10::IValue& argument : stack) {
    if (argument.isTensor() && !argument.toTensor().defined()) argument = c10::IValue();
  }
  op.callBoxed(stack);
  return stack;
}

inline at::Tensor tensor_in(const c10::IValue& value) { return value.isNone() ? at::Tensor() : value.toTensor(); }

inline c10::ScalarType statistics_dtype(c10::ScalarType dtype) { return dtype == at::kDouble ? dtype : at::kFloat; }

// The kernels of _linear_cross_entropy and of its backward pass.
void linear_cross_entropy_forward(const c10::OperatorHandle& op, torch::jit::Stack* stack);
void linear_cross_entropy_backward(const c10::OperatorHandle& op, torch::jit::Stack* stack);

}  // namespace tile
