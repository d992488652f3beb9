#include "ops/rule_call.h"

#include <ATen/EmptyTensor.h>

#include <bit>

#include "ops/executor.h"
#include "ops/launch.h"
#include "runtime/once_map.h"
#include "support/error.h"

namespace tile {
namespace {

using graph::Argument;
using graph::ValueId;
using Key = c10::SmallVector<int64_t, 64>;

bool is_tensor(const c10::IValue& value) { return value.isTensor() && value.toTensor().defined(); }

bool is_size(const c10::Argument& parameter) { return parameter.real_type()->kind() == c10::TypeKind::SymIntType; }

// Whether the plan takes the stride as an input.
bool is_irregular(const at::Tensor& tensor, int64_t dim) {
  return !tensor.is_contiguous() && tensor.size(dim) != 1 && tensor.stride(dim) > 1;
}

// The key of a call's plan, and the plan's inputs.
struct Call {
  Key key;
  Stack inputs;

  Call(const c10::OperatorHandle& op, Values arguments) : key{std::bit_cast<int64_t>(&op.schema())} {
    c10::SmallVector<int64_t, 8> sizes = {1};
    inputs.reserve(arguments.size());
    for (size_t position = 0; position < arguments.size(); ++position) {
      const c10::IValue& argument = arguments[position];
      if (is_tensor(argument)) {
        add_tensor(argument.toTensor(), sizes);
      } else if (argument.isDouble()) {
        key.push_back(std::bit_cast<int64_t>(argument.toDouble()));
      } else if (argument.isInt() && is_size(op.schema().arguments()[position])) {
        inputs.push_back(argument);
      } else {
        key.push_back(argument.isInt() ? argument.toInt() : argument.isBool() ? int64_t{argument.toBool()} : -1);
      }
    }
  }

  void add_tensor(const at::Tensor& tensor, c10::SmallVector<int64_t, 8>& sizes) {
    key.append({tensor.dim(), static_cast<int64_t>(tensor.scalar_type()), static_cast<int64_t>(tensor.device().type()),
                tensor.device().index()});
    for (int64_t dim = 0; dim < tensor.dim(); ++dim) {
      key.push_back(std::ranges::find(sizes, tensor.size(dim)) - sizes.begin());
      if (key.back() == std::ssize(sizes)) sizes.push_back(tensor.size(dim));
      key.push_back(tensor.is_contiguous() ? -1 : std::min<int64_t>(tensor.stride(dim), 2));
      if (is_irregular(tensor, dim)) inputs.emplace_back(tensor.stride(dim));
    }
    inputs.emplace_back(tensor);
  }
};

class GraphWriter {
 public:
  graph::Graph write(const c10::OperatorHandle& op, Values arguments, const ResultTypes& results) {
    const std::string& name = op.schema().name();
    graph::Node node = {format("tile.{}.default", name.substr(name.rfind(':') + 1))};
    for (size_t position = 0; position < arguments.size(); ++position) {
      node.arguments.push_back(argument(arguments[position], is_size(op.schema().arguments()[position])));
    }
    for (const std::optional<ResultType>& result : results) {
      const ValueId id = node.results.emplace_back(graph_.add_value({}));
      if (result) describe(id, C10_AS_INTARRAYREF_SLOW(result->sizes), result->dtype, arguments[0].toTensor().device());
      graph_.outputs.push_back(result ? Argument{id} : Argument());
    }
    graph_.nodes.push_back(std::move(node));
    return std::move(graph_);
  }

 private:
  Expr number(int64_t hint) {
    const ValueId id = graph_.inputs.emplace_back(graph_.add_value({.number = Scalar::I64}));
    return graph_.add_symbol(id, std::nullopt, hint, 0);
  }

  graph::TensorType& describe(ValueId id, c10::IntArrayRef sizes, c10::ScalarType dtype, c10::Device device) {
    graph::TensorType type = {scalar_for(dtype), device.str(), Exprs(sizes.size()), Exprs(sizes.size())};
    Expr stride = constant(Scalar::I64, 1);
    for (int dim = static_cast<int>(sizes.size()); dim-- > 0;) {
      Expr& size = symbols_[sizes[dim]];
      if (!size.defined()) size = graph_.add_symbol(id, dim, sizes[dim], 2);
      type.sizes[dim] = size;
      type.strides.value()[dim] = std::exchange(stride, stride * size);
    }
    return graph_.values[id.index].tensor.emplace(std::move(type));
  }

  Argument argument(const c10::IValue& value, bool is_size) {
    if (value.isDouble()) return {value.toDouble()};
    if (value.isBool()) return {value.toBool()};
    if (value.isInt()) return is_size ? Argument{number(value.toInt())} : Argument{value.toInt()};
    if (!is_tensor(value)) return {};
    const at::Tensor& tensor = value.toTensor();
    Exprs strides;
    for (int64_t dim = 0; dim < tensor.dim(); ++dim) {
      strides.push_back(is_irregular(tensor, dim) ? number(tensor.stride(dim))
                                                  : constant(Scalar::I64, tensor.stride(dim) == 0 ? 0 : 1));
    }
    const ValueId id = graph_.inputs.emplace_back(graph_.add_value({}));
    graph::TensorType& type = describe(id, tensor.sizes(), tensor.scalar_type(), tensor.device());
    if (!tensor.is_contiguous()) type.strides = strides;
    return {id};
  }

  graph::Graph graph_;
  std::map<int64_t, Expr> symbols_ = {{1, constant(Scalar::I64, 1)}};  // by their present values
};

std::unique_ptr<Executor> make_executor(const c10::OperatorHandle& op, Values arguments, DescribeResults describe) {
  auto executor = std::make_unique<Executor>(GraphWriter().write(op, arguments, describe(arguments)),
                                             std::vector<Callback>(), ExecutorOptions{.replays = false});
  for (const StepSummary& step : executor->summary()) {
    if (!step.kernel && !step.is_view) internal_error(format("{} has no kernel: {}", op.schema().name(), step.reason));
  }
  return executor;
}

void replace_arguments(const c10::OperatorHandle& op, Stack& stack, DescribeResults describe,
                       FunctionRef<at::Tensor(const ResultType&)> make) {
  const size_t count = op.schema().arguments().size();
  const ResultTypes results = describe(torch::jit::last(stack, count));
  torch::jit::drop(stack, count);
  for (const std::optional<ResultType>& result : results) stack.emplace_back(result ? make(*result) : at::Tensor());
}

}  // namespace

void call_rule(const c10::OperatorHandle& op, Stack& stack, DescribeResults describe) {
  static OnceMap<Key, Executor> executors;
  const Values arguments = torch::jit::last(stack, op.schema().arguments().size());
  if (std::ranges::any_of(arguments, [](const c10::IValue& x) { return is_tensor(x) && x.toTensor().numel() == 0; })) {
    return replace_arguments(op, stack, describe, [first = arguments[0].toTensor()](const ResultType& type) {
      return first.new_zeros_symint(type.sizes, type.dtype);
    });
  }
  Call call(op, arguments);
  const Executor& executor = executors.get(call.key, [&] { return make_executor(op, arguments, describe); });
  torch::jit::drop(stack, arguments.size());
  for (c10::IValue& result : executor.run(std::move(call.inputs))) {
    stack.push_back(result.isNone() ? c10::IValue(at::Tensor()) : std::move(result));
  }
}

void call_on_meta(const c10::OperatorHandle& op, Stack& stack, DescribeResults describe) {
  replace_arguments(op, stack, describe, [](const ResultType& type) {
    return at::detail::empty_symint_meta(type.sizes, type.dtype, c10::kStrided, c10::kMeta, false, std::nullopt);
  });
}

}  // namespace tile
