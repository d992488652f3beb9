// The module torch_tile._executor: builds a graph, and calls its executor without going through the dispatcher.
#include <pybind11/functional.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>
#include <torch/csrc/Device.h>
#include <torch/csrc/Dtype.h>
#include <torch/csrc/Layout.h>
#include <torch/csrc/MemoryFormat.h>
#include <torch/csrc/autograd/python_variable.h>

#include "ops/executor.h"
#include "ops/launch.h"
#include "ops/python/function_calls.h"
#include "ops/python/launcher.h"
#include "support/error.h"

namespace tile {
namespace {

using graph::Argument;
using graph::ValueId;

// A Python object that may be dropped by a thread without the interpreter's lock.
struct PythonObject final : torch::CustomClassHolder {
  explicit PythonObject(py::handle object) : handle(object.inc_ref()) {}
  ~PythonObject() override {
    const PyGILState_STATE state = PyGILState_Ensure();
    Py_DECREF(handle.ptr());
    PyGILState_Release(state);
  }

  py::handle handle;
};

c10::IValue from_python(py::handle object) {
  if (THPVariable_Check(object.ptr())) return THPVariable_Unpack(object.ptr());
  if (object.is_none()) return {};
  if (py::isinstance<py::bool_>(object)) return object.cast<bool>();
  if (py::isinstance<py::int_>(object)) return object.cast<int64_t>();
  if (py::isinstance<py::float_>(object)) return object.cast<double>();
  return c10::IValue::make_capsule(c10::make_intrusive<PythonObject>(object));
}

py::object to_python(const c10::IValue& value) {
  if (value.isTensor()) return py::reinterpret_steal<py::object>(THPVariable_Wrap(value.toTensor()));
  if (value.isNone()) return py::none();
  if (value.isBool()) return py::bool_(value.toBool());
  if (value.isInt()) return py::int_(value.toInt());
  if (value.isDouble()) return py::float_(value.toDouble());
  if (!value.isCapsule()) fail("a compiled graph cannot hand a {} to Python", value.tagKind());
  return py::reinterpret_borrow<py::object>(static_cast<const PythonObject&>(*value.toCapsule()).handle);
}

Stack from_python_list(const py::list& objects) {
  Stack values;
  values.reserve(objects.size());
  for (const py::handle object : objects) values.push_back(from_python(object));
  return values;
}

py::list to_python_list(const Stack& values) {
  py::list objects(values.size());
  for (size_t i = 0; i < values.size(); ++i) objects[i] = to_python(values[i]);
  return objects;
}

template <class Wrapper>
const Wrapper& unwrap(py::handle object) {
  return *reinterpret_cast<const Wrapper*>(object.ptr());
}

std::vector<Argument> to_arguments(py::handle objects);

Argument to_argument(py::handle object) {
  PyObject* const raw = object.ptr();
  if (object.is_none()) return {};
  if (py::isinstance<py::bool_>(object)) return {object.cast<bool>()};
  if (py::isinstance<py::int_>(object)) return {object.cast<int64_t>()};
  if (py::isinstance<py::float_>(object)) return {object.cast<double>()};
  if (py::isinstance<py::str>(object)) return {object.cast<std::string>()};
  if (py::isinstance<ValueId>(object)) return {object.cast<ValueId>()};
  if (py::isinstance<Expr>(object)) return {object.cast<Expr>()};
  if (THPDevice_Check(raw)) return {unwrap<THPDevice>(object).device.str()};
  if (THPDtype_Check(raw)) return {static_cast<int64_t>(unwrap<THPDtype>(object).scalar_type)};
  if (THPLayout_Check(raw)) return {static_cast<int64_t>(unwrap<THPLayout>(object).layout)};
  if (THPMemoryFormat_Check(raw)) return {static_cast<int64_t>(unwrap<THPMemoryFormat>(object).memory_format)};
  return {to_arguments(object)};
}

std::vector<Argument> to_arguments(py::handle objects) {
  std::vector<Argument> arguments;
  for (const py::handle object : objects) arguments.push_back(to_argument(object));
  return arguments;
}

std::optional<Scalar> to_scalar(py::handle dtype) {
  const auto scalar = THPDtype_Check(dtype.ptr()) ? scalar_for(unwrap<THPDtype>(dtype).scalar_type) : std::nullopt;
  // Our conversions to 8-bit floats saturate, and PyTorch's need not.
  return scalar && is_float8(*scalar) ? std::nullopt : scalar;
}

Expr to_size(py::handle size) {
  return py::isinstance<py::int_>(size) ? constant(Scalar::I64, size.cast<int64_t>()) : size.cast<Expr>();
}

Exprs to_sizes(py::handle sizes) {
  Exprs result;
  for (const py::handle size : sizes) result.push_back(to_size(size));
  return result;
}

struct GraphBuilder {
  ValueId add_value() { return graph.add_value({}); }
  void add_input(ValueId value) { graph.inputs.push_back(value); }
  Expr add_symbol(ValueId value, std::optional<int> dim, int64_t hint, std::optional<int64_t> least) {
    return graph.add_symbol(value, dim, hint, least);
  }
  void set_number(ValueId value, py::handle dtype) { graph.values.at(value.index).number = to_scalar(dtype); }

  void set_tensor(ValueId value, py::handle dtype, std::string device, py::handle sizes, py::handle strides,
                  py::handle offset) {
    graph.values.at(value.index).tensor = {to_scalar(dtype), std::move(device), to_sizes(sizes),
                                           strides.is_none() ? std::nullopt : std::optional(to_sizes(strides)),
                                           offset.is_none() ? std::nullopt : std::optional(to_size(offset))};
  }

  void add_node(std::string op, py::handle arguments, graph::ValueIds results, graph::Effect effect,
                py::handle promoted, py::handle callback) {
    graph.nodes.push_back({std::move(op), to_arguments(arguments), std::move(results), effect, to_scalar(promoted)});
    if (callback.is_none()) return;
    graph.nodes.back().callback = static_cast<int>(callbacks.size());
    callbacks.emplace_back([function = c10::make_intrusive<PythonObject>(callback)](Stack& stack) {
      const py::gil_scoped_acquire with_lock;
      stack = from_python_list(function->handle(to_python_list(stack)));
    });
  }

  std::unique_ptr<Executor> finish(py::handle outputs, bool deterministic, bool replays, bool is_tuned) {
    graph.outputs = to_arguments(outputs);
    graph.deterministic = deterministic;
    return std::make_unique<Executor>(std::exchange(graph, {}), std::exchange(callbacks, {}),
                                      ExecutorOptions{replays, is_tuned});
  }

  graph::Graph graph;
  std::vector<Callback> callbacks;
};

// Empties `arguments`, so that the executor holds the last reference to a saved activation.
py::list run(const Executor& executor, const py::list& arguments) {
  Stack stack = from_python_list(arguments);
  if (PyList_SetSlice(arguments.ptr(), 0, PY_SSIZE_T_MAX, nullptr) != 0) throw py::error_already_set();

  torch::PyWarningHandler warnings;
  try {
    const py::gil_scoped_release without_lock;
    stack = executor.run(std::move(stack));
  } catch (const c10::Error&) {
    warnings.set_in_exception();
    torch::translate_exception_to_python(std::current_exception());
    throw py::error_already_set();
  } catch (...) {
    warnings.set_in_exception();
    throw;
  }
  return to_python_list(stack);
}

// For each step: its kernel's name or None, its operators, the reason for a fallback, and whether it only makes views.
py::list describe(const Executor& executor) {
  py::list steps;
  for (const StepSummary& step : executor.summary())
    steps.append(py::make_tuple(step.kernel, step.ops, step.reason, step.is_view));
  return steps;
}

Expr combine_sizes(const std::string& name, py::handle a, py::handle b) {
  const std::optional<Op> op = op_named(name);
  if (!op) fail("there is no operation named {}", name);
  return apply(*op, {to_size(a), to_size(b)});
}

}  // namespace
}  // namespace tile

PYBIND11_MODULE(_executor, module) {
  using namespace tile;
  bind_launcher(module);
  bind_function_calls(module);
  py::enum_<graph::Effect>(module, "Effect")
      .value("NONE", graph::Effect::None)
      .value("VIEW", graph::Effect::View)
      .value("MUTATION", graph::Effect::Mutation);
  const py::class_<ValueId> value(module, "Value");
  // The standard library's own complaints, such as std::out_of_range, are our mistakes too.
  py::register_local_exception<std::logic_error>(module, "InternalError", PyExc_RuntimeError);
  py::register_local_exception_translator([](std::exception_ptr thrown) {
    try {
      std::rethrow_exception(std::move(thrown));
    } catch (const std::bad_optional_access& error) {
      throw InternalError(error.what());
    } catch (const std::bad_variant_access& error) {
      throw InternalError(error.what());
    }
  });
  py::class_<Expr>(module, "Size").def_static("combine", &combine_sizes);
  py::class_<Executor>(module, "Executor")
      .def("run", &run)
      .def("describe", &describe)
      .def("compile", &Executor::compile, py::call_guard<py::gil_scoped_release>())
      .def("measurements", &Executor::measurements)
      .def("replays", &Executor::replays);
  py::class_<GraphBuilder>(module, "GraphBuilder")
      .def(py::init())
      .def("add_value", &GraphBuilder::add_value)
      .def("add_input", &GraphBuilder::add_input)
      .def("add_symbol", &GraphBuilder::add_symbol)
      .def("set_number", &GraphBuilder::set_number)
      .def("set_tensor", &GraphBuilder::set_tensor)
      .def("add_node", &GraphBuilder::add_node)
      .def("finish", &GraphBuilder::finish);
}
