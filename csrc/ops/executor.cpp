#include "ops/executor.h"

#include <ATen/EmptyTensor.h>
#include <ATen/ScalarOps.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/empty_strided.h>
#include <c10/core/GradMode.h>

#include <algorithm>
#include <future>
#include <thread>

#include "ops/gemm_tuning.h"
#include "ops/launch.h"
#include "ops/segment.h"

namespace tile {
namespace {

using Frame = Executor::Frame;
using graph::Argument;

constexpr unsigned kMostCompilingThreads = 16;

const graph::Node& node_of(const graph::Step& step) { return std::get<graph::Fallback>(step.work).node; }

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
    if (argument.is_none() || (id != nullptr && !frame.graph[*id].tensor && frame[*id].isNone())) return {};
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
    fail("{} gave {} results, but {} when it was traced. Check its fake kernel.", node_of(step).op, count,
         step.results.size());
  }
  for (const graph::ValueId id : step.last_uses) frame[id] = {};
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
  DispatcherRunner(Frame no_call, const graph::Step& step) : step_(step), handle_(find_operator(node_of(step).op)) {
    ensure(arguments().size() == handle_.schema().arguments().size(), "a node has every argument of its schema");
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
  const std::vector<Argument>& arguments() const { return node_of(step_).arguments; }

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
    for (const Argument& argument : node_of(step_).arguments) frame.stack.push_back(frame.read(argument));
    callback_(frame.stack);
    define_results(step_, frame);
  }

 private:
  const graph::Step& step_;
  Callback callback_;
};

Executor::Layout layout_for(const graph::Strided& tensor) {
  Executor::Layout layout = {dtype_for(tensor.scalar), c10::Device(tensor.device), {}, {},
                             tensor.storage,           tensor.offset.expr()};
  for (const graph::Size& size : tensor.sizes) layout.sizes.push_back(size.expr());
  for (const graph::Size& stride : tensor.strides) layout.strides.push_back(stride.expr());
  return layout;
}

// Autograd does not see it as a view, or a compiled function's caller could not change its result in place.
at::Tensor view_of(const at::Tensor& base, c10::IntArrayRef sizes, c10::IntArrayRef strides, int64_t offset) {
  at::Tensor view = at::detail::make_tensor<c10::TensorImpl>(c10::TensorImpl::VIEW, c10::Storage(base.storage()),
                                                             base.key_set(), base.dtype());
  view.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, strides, base.storage_offset() + offset);
  if (!base.is_inference())
    view.unsafeGetTensorImpl()->set_version_counter(base.unsafeGetTensorImpl()->version_counter());
  return view;
}

}  // namespace

c10::ScalarType dtype_for(Scalar scalar) {
  for (int code = 0; code < static_cast<int>(c10::ScalarType::NumOptions); ++code) {
    if (scalar_for(static_cast<c10::ScalarType>(code)) == scalar) return static_cast<c10::ScalarType>(code);
  }
  internal_error("every element type of a graph is one of PyTorch's");
}

void Frame::define(graph::ValueId id, c10::IValue value) {
  for (const graph::Binding& binding : graph[id].bindings) {
    symbols[binding.symbol] = binding.dim ? value.toTensor().size(*binding.dim) : value.toInt();
  }
  (*this)[id] = std::move(value);
}

Extents Frame::evaluate(const Exprs& sizes) const {
  Extents result;
  for (const Expr& size : sizes) result.push_back(evaluate(size));
  return result;
}

bool Frame::is_as_planned(graph::ValueId id, c10::IntArrayRef sizes, c10::IntArrayRef strides) {
  const at::Tensor& tensor = (*this)[id].toTensor();
  const Layout& planned = layout(id);
  TORCH_CHECK(tensor.scalar_type() == planned.dtype && tensor.device() == planned.place && tensor.sizes() == sizes,
              "a tensor was traced with ", planned.dtype, " on ", planned.place, ", but got ", tensor.scalar_type(),
              " on ", tensor.device(), ", with sizes ", sizes, " and ", tensor.sizes(),
              ". Check the fake kernel of the operator that gave it.");
  const c10::IntArrayRef actual = tensor.strides();
  for (size_t dim = 0; dim < sizes.size(); ++dim) {
    if (actual[dim] != strides[dim] && sizes[dim] != 1 && tensor.numel() != 0) return false;
  }
  return !is_lazy(tensor);
}

void Frame::conform(graph::ValueId id) {
  at::Tensor tensor = (*this)[id].toTensor();
  const Extents strides = evaluate(layout(id).strides);
  const Extents sizes(tensor.sizes());
  for (int64_t dim = 0; dim < tensor.dim(); ++dim) {
    if (strides[dim] == 0 && sizes[dim] > 1) tensor = tensor.narrow(dim, 0, 1);
  }
  at::Tensor copy = at::empty_strided(tensor.sizes(), strides, tensor.options()).copy_(tensor);
  (*this)[id] = view_of(copy, sizes, strides, 0);
}

c10::IValue Frame::read(const Argument& argument) {
  if (const auto* id = argument.as<graph::ValueId>()) {
    const std::optional<Layout>& view = executor.layouts_[id->index];
    if (!view || view->storage == *id) return (*this)[*id];
    const Layout& base = layout(view->storage);
    if (!is_as_planned(view->storage, evaluate(base.sizes), evaluate(base.strides))) conform(view->storage);
    const at::Tensor& storage = (*this)[view->storage].toTensor();
    // Only an empty result that stands beside another has a dtype of its own.
    if (view->dtype != base.dtype) return at::Tensor(allocate_tensor(evaluate(view->sizes), view->dtype, view->place));
    return view_of(storage, evaluate(view->sizes), evaluate(view->strides), evaluate(view->offset));
  }
  if (const auto* size = argument.as<Expr>()) return evaluate(*size);
  if (const auto* flag = argument.as<bool>()) return *flag;
  if (const auto* integer = argument.as<int64_t>()) return *integer;
  if (const auto* real = argument.as<double>()) return *real;
  if (const auto* text = argument.as<std::string>()) return *text;
  ensure(argument.is_none(), "a list is only given where a schema has one");
  return {};
}

Executor::Executor(graph::Graph graph, std::vector<Callback> callbacks, const ExecutorOptions& options)
    : plan_(std::make_unique<graph::Plan>(graph::make_plan(std::move(graph)))), options_(options) {
  for (const std::optional<graph::Strided>& tensor : plan_->layouts) {
    layouts_.push_back(tensor ? std::optional(layout_for(*tensor)) : std::nullopt);
  }
  for (const graph::Step& step : plan_->steps) {
    std::ranges::copy_if(step.written, std::back_inserter(written_inputs_), [&](graph::ValueId id) {
      return std::ranges::contains(plan_->graph.inputs, id) && !std::ranges::contains(written_inputs_, id);
    });
  }
  for (auto step = plan_->steps.begin(); step != plan_->steps.end();) {
    if (const auto* first = step->as<graph::KernelCall>()) {
      const auto end = std::find_if(step, plan_->steps.end(), [&](const graph::Step& other) {
        return other.as<graph::KernelCall>() == nullptr || other.as<graph::KernelCall>()->device != first->device;
      });
      runners_.push_back(std::make_unique<Segment>(*this, std::span(std::exchange(step, end), end)));
    } else if (const std::optional<int> callback = node_of(*step).callback) {
      runners_.push_back(std::make_unique<CallbackRunner>(*step++, std::move(callbacks.at(*callback))));
    } else {
      runners_.push_back(std::make_unique<DispatcherRunner>(Frame{*this, plan_->graph}, *step++));
    }
  }
}

Executor::~Executor() = default;

// Compiles the kernels side by side, for what they will most likely meet.
void Executor::compile_ahead(const Frame& frame) const {
  std::vector<std::pair<const graph::Routine*, graph::Situation>> work;
  std::set<const graph::Routine*> seen;
  const auto binds = [&](graph::ValueId id) { return !frame.graph[id].bindings.empty(); };
  for (const graph::Step& step : plan_->steps) {
    if (std::ranges::any_of(step.results, binds)) break;
    const auto* call = step.as<graph::KernelCall>();
    if (call != nullptr && seen.insert(call->routine.get()).second) {
      work.emplace_back(call->routine.get(), Segment::usual_situation(frame, *call));
    }
  }
  std::atomic<size_t> next = 0;
  const auto compile = [&] {
    for (size_t index = next++; index < work.size(); index = next++)
      work[index].first->bind(frame.graph, work[index].second);
  };
  const size_t threads = std::min(std::thread::hardware_concurrency(), kMostCompilingThreads);
  std::vector<std::future<void>> helpers;
  while (helpers.size() + 1 < std::min(threads, work.size()))
    helpers.push_back(std::async(std::launch::async, compile));
  compile();
  for (std::future<void>& helper : helpers) helper.get();
}

void Executor::compile() const { compile_ahead({*this, plan_->graph, {}, plan_->graph.hints}); }

std::vector<std::function<void()>> Executor::measurements() const {
  const Frame traced = {*this, plan_->graph, {}, plan_->graph.hints};
  std::vector<std::function<void()>> found;
  std::set<std::string> seen;
  for (const graph::Step& step : plan_->steps) {
    const auto* call = step.as<graph::KernelCall>();
    if (call == nullptr) continue;
    const graph::Situation situation = Segment::usual_situation(traced, *call);
    const std::optional<GemmProblem> problem = call->routine->product(traced.graph, situation);
    const c10::Device place(call->device);
    if (problem && needs_tuning(*problem, place) &&
        seen.insert(tuning_key(*problem, situation.device->target())).second)
      found.emplace_back([problem = *problem, place] { tune_gemm(problem, place); });
  }
  return found;
}

graph::ValueIds Executor::overlapped_inputs(Frame& frame) const {
  const auto bytes_of = [](const at::Tensor& tensor) {
    return std::pair(
        tensor.storage_offset() * tensor.itemsize(),
        at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.itemsize(), tensor.storage_offset()));
  };
  graph::ValueIds found;
  for (const graph::ValueId id : written_inputs_) {
    const at::Tensor& written = frame[id].toTensor();
    if (written.storage().use_count() == 1) continue;
    for (const graph::ValueId other : plan_->graph.inputs) {
      if (!layouts_[other.index] || !frame[other].isTensor()) continue;
      const at::Tensor& read = frame[other].toTensor();
      if (!read.storage().is_alias_of(written.storage()) || std::ranges::contains(written_inputs_, other)) continue;
      const auto [start, end] = bytes_of(read);
      if (start < bytes_of(written).second && bytes_of(written).first < end) found.push_back(other);
    }
  }
  return found;
}

Stack Executor::run(Stack inputs) const {
  const graph::Graph& graph = plan_->graph;
  if (inputs.size() != graph.inputs.size())
    fail("the graph takes {} inputs, not {}", graph.inputs.size(), inputs.size());
  const c10::NoGradGuard gradients_are_other_graphs;
  Frame frame{*this, graph, Stack(graph.values.size()), Shape(graph.symbols.size())};
  for (size_t i = 0; i < inputs.size(); ++i) frame.define(graph.inputs[i], std::move(inputs[i]));
  for (const graph::ValueId id : plan_->unused_inputs) frame[id] = {};
  const graph::ValueIds overlapped = overlapped_inputs(frame);
  if (!has_run_ && !has_run_.exchange(true)) {
    was_traced_with_overlap_ = !overlapped.empty();
    compile_ahead(frame);
  }
  // Tracing merges the inputs that share elements, but no guard notices those that only do so in a later call.
  if (!was_traced_with_overlap_) {
    for (const graph::ValueId id : overlapped) frame.conform(id);
  }

  for (const std::unique_ptr<Runner>& runner : runners_) runner->run(frame);

  Stack outputs = std::move(inputs);
  outputs.clear();
  for (const Argument& output : graph.outputs) outputs.push_back(frame.read(output));
  return outputs;
}

std::vector<StepSummary> Executor::summary() const {
  std::vector<StepSummary> steps = {{.ops = plan_->views, .is_view = true}};
  for (const graph::Step& step : plan_->steps) {
    if (const auto* fallback = step.as<graph::Fallback>()) {
      steps.push_back({std::nullopt, step.ops, fallback->reason, fallback->node.effect == graph::Effect::View});
    } else {
      steps.push_back({step.as<graph::KernelCall>()->name, step.ops});
    }
  }
  return steps;
}

}  // namespace tile
