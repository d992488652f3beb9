// Operators whose only implementation is their lowering rule. A call is a graph of one node, with symbols for its sizes
// and any irregular strides, so one plan serves all calls whose sizes are equal in the same places.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

namespace tile {

// Contiguous. Each of its sizes is 1 or that of some argument.
struct ResultType {
  c10::SymDimVector sizes;
  c10::ScalarType dtype;
};

// Absent for an undefined tensor.
using ResultTypes = std::vector<std::optional<ResultType>>;
using Values = c10::ArrayRef<c10::IValue>;

// Also checks the arguments. It is not asked again while only the sizes change, and equal ones stay equal.
using DescribeResults = ResultTypes (*)(Values arguments);

// The first argument is a tensor. If any is empty, the results are zeros.
void call_rule(const c10::OperatorHandle& op, torch::jit::Stack& stack, DescribeResults describe);
void call_on_meta(const c10::OperatorHandle& op, torch::jit::Stack& stack, DescribeResults describe);

}  // namespace tile
