// Finds the kernel for a call of a jit function, in the tables that JITFunction and Form keep.
#include "ops/python/function_calls.h"

#include <c10/util/ScopeExit.h>
#include <c10/util/SmallVector.h>
#include <torch/csrc/autograd/python_variable.h>

#include <array>
#include <bit>

#include "ops/python/fast_call.h"
#include "support/error.h"

namespace tile {
namespace {

using Values = c10::SmallVector<PyObject*, 32>;

py::object owned(PyObject* result) {
  if (result == nullptr) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(result);
}

// Python finds an attribute fastest by an interned name.
struct Names {
  PyObject* forms = PyUnicode_InternFromString("_forms");
  PyObject* is_eager = PyUnicode_InternFromString("is_eager");
  PyObject* defaults = PyUnicode_InternFromString("defaults");
  PyObject* inputs = PyUnicode_InternFromString("inputs");
  PyObject* fixed = PyUnicode_InternFromString("static");
  PyObject* known = PyUnicode_InternFromString("known");
  PyObject* launch_options = PyUnicode_InternFromString("launch_options");
  PyObject* launch = PyUnicode_InternFromString("launch");
};

py::object attribute(py::handle object, PyObject* name) { return owned(PyObject_GetAttr(object.ptr(), name)); }

// Null if there is none.
py::object lookup(py::handle dictionary, py::handle key) {
  PyObject* const found = PyDict_GetItemWithError(dictionary.ptr(), key.ptr());
  if (found == nullptr && PyErr_Occurred() != nullptr) throw py::error_already_set();
  return py::reinterpret_borrow<py::object>(found);
}

std::span<PyObject* const> items_of(py::handle tuple) {
  if (!PyTuple_Check(tuple.ptr())) throw py::type_error("expected a tuple");
  return {&PyTuple_GET_ITEM(tuple.ptr(), 0), static_cast<size_t>(PyTuple_GET_SIZE(tuple.ptr()))};
}

py::object as_is(py::handle value) { return py::reinterpret_borrow<py::object>(value); }

py::object key_of(py::handle value);

py::list keys_of_items(py::handle container) {
  if (Py_EnterRecursiveCall(" in a compile-time argument") != 0) throw py::error_already_set();
  const auto leave = c10::make_scope_exit([] { Py_LeaveRecursiveCall(); });
  py::list keys;
  for (const py::handle item : container) keys.append(key_of(item));
  return keys;
}

// Tells apart what Python holds equal but a kernel may not: 1, 1.0 and True, or 0.0 and -0.0.
py::object key_of(py::handle value) {
  PyObject* const raw = value.ptr();
  if (PyLong_CheckExact(raw) || PyUnicode_CheckExact(raw)) return as_is(value);
  const auto with_type = [&](const py::object& key) { return owned(PyTuple_Pack(2, Py_TYPE(raw), key.ptr())); };
  if (PyFloat_Check(raw)) return with_type(py::int_(std::bit_cast<int64_t>(PyFloat_AS_DOUBLE(raw))));
  if (PyList_Check(raw) || PyTuple_Check(raw)) return with_type(py::tuple(keys_of_items(value)));
  if (PyDict_Check(raw)) return with_type(py::tuple(keys_of_items(value.attr("items")())));
  if (PyAnySet_Check(raw)) return with_type(py::frozenset(keys_of_items(value)));
  if (THPVariable_Check(raw) && !THPVariable_Unpack(raw).is_inference()) {
    // A tensor hashes by identity, whatever it holds. With the address first, its own `==` is never asked.
    return py::make_tuple(reinterpret_cast<intptr_t>(raw), THPVariable_Unpack(raw)._version(), value);
  }
  PYBIND11_CONSTINIT static py::gil_safe_call_once_and_store<py::object> expr;
  expr.call_once_and_store_result([] { return py::module_::import("torch_tile._C").attr("Expr"); });
  if (PyObject_TypeCheck(raw, reinterpret_cast<PyTypeObject*>(expr.get_stored().ptr()))) {
    return with_type(value.attr("structural_hash"));
  }
  if (PyObject_Hash(raw) != -1) return with_type(as_is(value));
  if (PyErr_ExceptionMatches(PyExc_TypeError) == 0) throw py::error_already_set();
  PyErr_Clear();
  throw py::type_error(format("a compile-time argument must be hashable, or a list, dict or set, not {}",
                              py::type::handle_of(value).attr("__name__").cast<std::string>()));
}

py::tuple gather(const Values& values, py::handle positions, py::object (*convert)(py::handle)) {
  const std::span<PyObject* const> chosen = items_of(positions);
  py::tuple result(chosen.size());
  for (size_t i = 0; i < chosen.size(); ++i) {
    PyTuple_SET_ITEM(result.ptr(), i, convert(values.at(PyLong_AsSize_t(chosen[i]))).release().ptr());
  }
  return result;
}

// The values of the readings. Null if an input does not have one.
py::object read(py::handle readings, py::handle inputs) {
  const std::span<PyObject* const> wanted = items_of(readings);
  py::tuple result(wanted.size());
  for (size_t i = 0; i < wanted.size(); ++i) {
    enum Field : uint8_t { Name, Input, IsStride, Axis };
    const std::span<PyObject* const> reading = items_of(wanted[i]);
    PyObject* const input = items_of(inputs)[PyLong_AsSize_t(reading[Input])];
    if (!THPVariable_Check(input)) return {};
    const at::TensorBase& tensor = THPVariable_Unpack(input);
    const c10::IntArrayRef numbers = reading[IsStride] == Py_True ? tensor.strides() : tensor.sizes();
    const size_t axis = PyLong_AsSize_t(reading[Axis]);
    if (axis >= numbers.size()) return {};
    PyTuple_SET_ITEM(result.ptr(), i, py::int_(numbers[axis]).release().ptr());
  }
  return result;
}

// A place in Form::known. It does not exist until the function has learnt the readings.
struct Entry {
  py::object kernels;
  py::object key;

  Entry(py::handle known, py::handle fixed, py::handle inputs) {
    const py::object learnt = lookup(known, fixed);
    if (!learnt) return;
    key = read(items_of(learnt)[0], inputs);
    kernels = as_is(items_of(learnt)[1]);
  }

  bool exists() const { return static_cast<bool>(key); }
};

// Takes the function, and the call's `args` and `kwargs`.
py::object call_function(py::handle /*module*/, FastArguments arguments) {
  static const Names names;
  const py::handle function = arguments[0];
  const py::handle args = arguments[1];
  const auto kwargs = py::reinterpret_borrow<py::dict>(arguments[2]);
  Values values(items_of(args).begin(), items_of(args).end());
  const py::int_ positional(values.size());
  const py::tuple keywords(kwargs.size());
  for (size_t i = 0; const auto& [name, value] : kwargs) {
    PyTuple_SET_ITEM(keywords.ptr(), i++, name.inc_ref().ptr());
    values.push_back(value.ptr());
  }
  py::object form = lookup(attribute(function, names.forms), owned(PyTuple_Pack(2, positional.ptr(), keywords.ptr())));
  if (!form) form = function.attr("form")(positional, keywords);
  const py::object defaults = attribute(form, names.defaults);
  values.append(items_of(defaults).begin(), items_of(defaults).end());
  const py::tuple inputs = gather(values, attribute(form, names.inputs), as_is);
  const py::tuple fixed = gather(values, attribute(form, names.fixed), key_of);

  const py::object known = attribute(form, names.known);
  py::object kernel;
  if (const Entry entry(known, fixed, inputs); entry.exists()) kernel = lookup(entry.kernels, entry.key);
  if (!kernel) {
    kernel = function.attr("_learn")(form, fixed, args, kwargs);
    if (const Entry entry(known, fixed, inputs); entry.exists()) entry.kernels[entry.key] = kernel;
  }
  if (attribute(function, names.is_eager).ptr() != Py_True) return kernel;

  std::array launch = {kernel.ptr(), inputs.ptr(), Py_None, Py_False};
  for (const auto& [name, position] : py::dict(attribute(form, names.launch_options))) {
    launch[PyUnicode_CompareWithASCIIString(name.ptr(), "stream") == 0 ? 2 : 3] = values.at(position.cast<size_t>());
  }
  return owned(PyObject_VectorcallMethod(names.launch, launch.data(), launch.size(), nullptr));
}

}  // namespace

void bind_function_calls(py::module_& module) {
  module.def("key_of", &key_of);
  module.attr("call_function") = fast_function<call_function>("call_function", module);
}

}  // namespace tile
