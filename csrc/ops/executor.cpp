#include "ops/executor.h"

#include <ATen/ScalarOps.h>
#include <ATen/core/dispatch/Dispatcher.h>

#include "support/error.h"

namespace tile {
namespace {

using Frame = Executor::Frame;
using graph::Argument;

// A value as a parameter of this type takes it, with the conversions that calls from Python get.
c10::IValue coerce(c10::IValue value, const c10::Type& type) {
  switch (type.kind()) {
    case c10::TypeKind::TensorType: {
      if (value.isNone()) return at::Tensor();
      if (!value.isScalar()) return value;
      at::Tensor wrapped = c10::scalar_to_tensor(value.toScalar());
      wrapped.unsafeGetTensorImpl()->set_wrapped_number(true);
      return wrapped;
    }
    case c10::TypeKind::FloatType: return value.toScalar().toDouble();
    case c10::TypeKind::IntType: return value.toScalar().toLong();
    case c10::TypeKind::BoolType: return value.toScalar().toBool();
    case c10::TypeKind::DeviceObjType: return c10::Device(value.toStringRef());
    default: return value;
  }
}

// A number where the schema has a list stands for `length` copies.
c10::IValue build_argument(const Argument& argument, const c10::Type& type, int length, Frame& frame) {
  if (const auto* optional = type.castRaw<c10::OptionalType>()) {
    const auto* id = argument.as<graph::ValueId>();
    if (argument.is_none() || (id != nullptr && frame[*id].isNone())) return {};
    return build_argument(argument, *optional->getElementType(), length, frame);
  }
  const auto* list_type = type.castRaw<c10::ListType>();
  if (list_type == nullptr) return coerce(frame.read(argument), type);

  const c10::TypePtr& element_type = list_type->getElementType();
  c10::impl::GenericList list(element_type);
  if (const auto* elements = argument.as<Argument::List>()) {
    list.reserve(elements->size());
    for (const Argument& element : *elements) list.push_back(build_argument(element, *element_type, 1, frame));
  } else {
    list.resize(length, build_argument(argument, *element_type, 1, frame));
  }
  return list;
}

// Takes the step's results off the stack.
void define_results(const graph::Step& step, Frame& frame) {
  size_t count = 0;
  const auto define = [&](c10::IValue value) {
    if (count < step.results.size()) frame.define(step.results[count], std::move(value));
    ++count;
  };
  for (c10::IValue& result : frame.stack) {
    if (!result.isList()) {
      define(std::move(result));
      continue;
    }
    for (const c10::IValue& element : result.toListRef()) define(element);
  }
  frame.stack.clear();
  if (count != step.results.size()) {
    fail("{} gave {} results, but {} when it was traced. Check its fake kernel.", step.nodes.front().op, count,
         step.results.size());
  }
}

c10::OperatorHandle find_operator(const std::string& op) {
  const size_t first_dot = op.find('.');
  const size_t last_dot = op.rfind('.');
  const std::string name = op.substr(0, first_dot) + "::" + op.substr(first_dot + 1, last_dot - first_dot - 1);
  const std::string overload = op.substr(last_dot + 1);
  return c10::Dispatcher::singleton().findSchemaOrThrow(name.c_str(), overload == "default" ? "" : overload.c_str());
}

class DispatcherRunner final : public Executor::Runner {
 public:
  DispatcherRunner(const graph::Graph& graph, const graph::Step& step)
      : step_(step), handle_(find_operator(step.nodes.front().op)) {
    ensure(arguments().size() == handle_.schema().arguments().size(), "a node has every argument of its schema");
    Frame no_call{graph};
    for (size_t i = 0; i < arguments().size(); ++i) {
      fixed_.push_back(arguments()[i].is_fixed() ? std::optional(build(i, no_call)) : std::nullopt);
    }
  }

  void run(Frame& frame) const override {
    for (size_t i = 0; i < fixed_.size(); ++i) {
      const std::optional<c10::IValue>& fixed = fixed_[i];
      frame.stack.push_back(fixed ? *fixed : build(i, frame));
    }
    handle_.callBoxed(frame.stack);
    define_results(step_, frame);
  }

 private:
  const std::vector<Argument>& arguments() const { return step_.nodes.front().arguments; }

  c10::IValue build(size_t position, Frame& frame) const {
    const c10::Argument& parameter = handle_.schema().arguments()[position];
    return build_argument(arguments()[position], *parameter.type(), parameter.N().value_or(1), frame);
  }

  const graph::Step& step_;
  c10::OperatorHandle handle_;
  std::vector<std::optional<c10::IValue>> fixed_;
};

class CallbackRunner final : public Executor::Runner {
 public:
  CallbackRunner(const graph::Step& step, Callback callback) : step_(step), callback_(std::move(callback)) {}

  void run(Frame& frame) const override {
    for (const Argument& argument : step_.nodes.front().arguments) frame.stack.push_back(frame.read(argument));
    callback_(frame.stack);
    define_results(step_, frame);
  }

 private:
  const graph::Step& step_;
  Callback callback_;
};

}  // namespace

void Frame::define(graph::ValueId id, c10::IValue value) {
  for (const graph::Binding& binding : graph[id].bindings) {
    symbols[binding.symbol] = binding.dim ? value.toTensor().size(*binding.dim) : value.toInt();
  }
  (*this)[id] = std::move(value);
}

c10::IValue Frame::read(const Argument& argument) {
  if (const auto* id = argument.as<graph::ValueId>()) return (*this)[*id];
  if (const auto* size = argument.as<Expr>()) return evaluate(*size);
  if (const auto* flag = argument.as<bool>()) return *flag;
  if (const auto* integer = argument.as<int64_t>()) return *integer;
  if (const auto* real = argument.as<double>()) return *real;
  if (const auto* text = argument.as<std::string>()) return *text;
  ensure(argument.is_none(), "a list is only given where a schema has one");
  return {};
}

Executor::Executor(graph::Graph graph, std::vector<Callback> callbacks) : plan_(graph::make_plan(std::move(graph))) {
  for (const graph::Step& step : plan_.steps) {
    if (step.as<graph::Fallback>() == nullptr) {
      runners_.push_back(make_kernel_runner(plan_.graph, step));
    } else if (const std::optional<int> callback = step.nodes.front().callback) {
      runners_.push_back(std::make_unique<CallbackRunner>(step, std::move(callbacks.at(*callback))));
    } else {
      runners_.push_back(std::make_unique<DispatcherRunner>(plan_.graph, step));
    }
  }
}

Executor::~Executor() = default;

Stack Executor::run(Stack inputs) const {
  const graph::Graph& graph = plan_.graph;
  if (inputs.size() != graph.inputs.size())
    fail("the graph takes {} inputs, not {}", graph.inputs.size(), inputs.size());
  Frame frame{graph, Stack(graph.values.size()), std::vector<int64_t>(graph.symbols.size())};
  for (size_t i = 0; i < inputs.size(); ++i) frame.define(graph.inputs[i], std::move(inputs[i]));
  for (const graph::ValueId id : plan_.unused_inputs) frame[id] = {};

  for (size_t i = 0; i < runners_.size(); ++i) {
    runners_[i]->run(frame);
    for (const graph::ValueId id : plan_.steps[i].last_uses) frame[id] = {};
  }

  Stack outputs = std::move(inputs);
  outputs.clear();
  for (const Argument& output : graph.outputs) outputs.push_back(frame.read(output));
  return outputs;
}

}  // namespace tile
