// Users' kernels, as torch_tile._executor.Launcher.
#include "ops/python/launcher.h"

#include <pybind11/stl.h>
#include <torch/csrc/Stream.h>
#include <torch/csrc/autograd/python_variable.h>
#include <torch/csrc/utils/pybind.h>
#include <torch/csrc/utils/python_symnode.h>

#include <algorithm>

#include "ir/text.h"
#include "ops/launch.h"
#include "ops/python/fast_call.h"
#include "ops/user_kernel.h"
#include "passes/fast_math.h"

namespace tile {
namespace {

using Arguments = c10::SmallVector<Argument, 16>;

[[noreturn]] void wrong_type(const Signature& signature, std::string_view name, py::handle object,
                             std::string_view expected) {
  PyErr_Clear();
  throw py::type_error(format("{}: {} must be {}, not {}", signature.name(), name, expected,
                              std::string_view(Py_TYPE(object.ptr())->tp_name)));
}

// Nothing if the object is of another kind.
std::optional<c10::Scalar> to_number(py::handle object, c10::ScalarType dtype) {
  PyObject* const raw = object.ptr();
  if (!PyLong_Check(raw) && !PyFloat_Check(raw)) {
    if (THPVariable_Check(raw)) return std::nullopt;
    if (c10::isIntegralType(dtype, true) && torch::is_symint(object)) return object.cast<c10::SymInt>();
  }
  if (c10::isFloatingType(dtype)) {
    const double real = PyFloat_AsDouble(raw);
    return PyErr_Occurred() != nullptr ? std::nullopt : std::optional<c10::Scalar>(real);
  }
  const auto integer = py::reinterpret_steal<py::object>(PyNumber_Index(raw));
  if (!integer) return std::nullopt;
  const c10::Scalar value = dtype == c10::kUInt64 ? c10::Scalar(uint64_t{PyLong_AsUnsignedLongLong(integer.ptr())})
                                                  : c10::Scalar(int64_t{PyLong_AsLongLong(integer.ptr())});
  return PyErr_Occurred() != nullptr ? std::nullopt : std::optional(value);
}

Argument to_argument(const Signature& signature, const Parameter& parameter, py::handle object) {
  if (parameter.kind == Parameter::Kind::Number) {
    const c10::ScalarType dtype = parameter.dtypes.front();
    if (const std::optional<c10::Scalar> number = to_number(object, dtype)) return {.number = *number};
    wrong_type(signature, parameter.name, object, format("a number that fits {}", c10::getDtypeNames(dtype).first));
  }
  if (THPVariable_Check(object.ptr())) return {.tensor = &THPVariable_Unpack(object.ptr())};
  if (!object.is_none()) wrong_type(signature, parameter.name, object, "a tensor");
  return {};
}

// The tensors are borrowed from `inputs`.
Arguments to_arguments(const UserKernel& kernel, const py::tuple& inputs) {
  const Signature& signature = kernel.signature();
  const std::vector<Parameter>& parameters = signature.parameters();
  const auto is_input = [&](size_t i) { return !std::ranges::contains(kernel.outputs(), i); };
  if (inputs.size() + kernel.outputs().size() != parameters.size()) {
    std::string names;
    for (size_t i = 0; i < parameters.size(); ++i) {
      if (is_input(i)) names += (names.empty() ? "" : ", ") + parameters[i].name;
    }
    throw py::type_error(format("{} takes {} arguments ({}), but {} were given", signature.name(),
                                parameters.size() - kernel.outputs().size(), names, inputs.size()));
  }
  Arguments arguments(parameters.size());
  for (size_t i = 0, next = 0; i < parameters.size(); ++i) {
    if (is_input(i)) arguments[i] = to_argument(signature, parameters[i], PyTuple_GET_ITEM(inputs.ptr(), next++));
  }
  return arguments;
}

std::optional<c10::Stream> to_stream(const Signature& signature, py::handle object) {
  if (object.is_none()) return std::nullopt;
  if (!THPStream_Check(object.ptr())) wrong_type(signature, "stream", object, "a torch stream or its handle");
  const auto& stream = *reinterpret_cast<const THPStream*>(object.ptr());
  return c10::Stream::unpack3(stream.stream_id, static_cast<c10::DeviceIndex>(stream.device_index),
                              static_cast<c10::DeviceType>(stream.device_type));
}

py::object wrap(const at::TensorBase& tensor) { return py::reinterpret_steal<py::object>(THPVariable_Wrap(tensor)); }

// Takes the inputs, the stream and skip_check. Returns None, the one output, or a list of them.
py::object call(py::handle capsule, FastArguments given) {
  const auto& kernel = **py::reinterpret_borrow<py::capsule>(capsule).get_pointer<std::shared_ptr<UserKernel>>();
  const auto inputs = py::tuple(py::reinterpret_borrow<py::object>(given[0]));
  const Arguments arguments = to_arguments(kernel, inputs);
  const CallOptions options = {to_stream(kernel.signature(), given[1]),
                               py::bool_(py::reinterpret_borrow<py::object>(given[2]))};
  UserKernel::Outputs outputs;
  try {
    const py::gil_scoped_release without_lock;
    outputs = kernel.call(arguments, options);
  } catch (const c10::Error&) {
    torch::translate_exception_to_python(std::current_exception());
    throw py::error_already_set();
  }
  if (outputs.empty()) return py::none();
  if (outputs.size() == 1) return wrap(outputs.front());
  py::list list;
  for (const at::TensorBase& output : outputs) list.append(wrap(output));
  return list;
}

py::object make_caller(const std::shared_ptr<UserKernel>& kernel) {
  const py::capsule owner(new std::shared_ptr(kernel),
                          [](void* held) { delete static_cast<std::shared_ptr<UserKernel>*>(held); });
  return fast_function<call>("call", owner);
}

// The sizes and strides of these parameters, given the inputs or some of them.
auto layouts(const UserKernel& kernel, const std::vector<size_t>& parameters, const py::tuple& inputs,
             const std::map<std::string, int64_t>& sizes) {
  const Signature& signature = kernel.signature();
  const Signature::Values values = signature.solve(to_arguments(kernel, inputs), sizes);
  std::vector<std::pair<std::vector<c10::SymInt>, std::vector<c10::SymInt>>> result;
  for (const size_t parameter : parameters) {
    TensorLayout layout = signature.layout_of(parameter, values);
    result.emplace_back(std::move(layout.sizes), std::move(layout.strides));
  }
  return result;
}

// Each kernel's assembly, image and assembler's report.
py::list binaries(const UserKernel& kernel, const std::optional<std::string>& chip) {
  std::vector<Binary> compiled;
  {
    const py::gil_scoped_release without_lock;
    compiled = kernel.binaries(chip ? gpu_target(*chip) : device_for(kernel.default_place()).target());
  }
  py::list result;
  for (const Binary& binary : compiled) {
    result.append(py::make_tuple(binary.assembly, py::bytes(binary.image), binary.log));
  }
  return result;
}

std::shared_ptr<UserKernel> make_kernel(std::string name, std::vector<Parameter> parameters, std::string_view declared,
                                        std::string_view text, std::vector<size_t> outputs,
                                        std::optional<c10::Device> target, bool fast_math) {
  Program program = parse_program(text);
  if (fast_math) use_fast_math(program);
  return std::make_shared<UserKernel>(Signature(std::move(name), std::move(parameters), parse_program(declared)),
                                      std::move(program), std::move(outputs),
                                      target ? std::optional(target->type()) : std::nullopt);
}

}  // namespace

void bind_launcher(py::module_& module) {
  py::enum_<Parameter::Kind>(module, "Kind")
      .value("NUMBER", Parameter::Kind::Number)
      .value("TENSOR", Parameter::Kind::Tensor)
      .value("POINTER", Parameter::Kind::Pointer);
  py::class_<Parameter>(module, "Parameter")
      .def(py::init<std::string, Parameter::Kind, std::vector<c10::ScalarType>, int64_t, bool>());
  py::class_<UserKernel, std::shared_ptr<UserKernel>>(module, "Launcher")
      .def(py::init(&make_kernel))
      .def("caller", &make_caller)
      .def("writes", &UserKernel::writes)
      .def("layouts", &layouts)
      .def("binaries", &binaries)
      .def("default_device", &UserKernel::default_place)
      .def("compile", &UserKernel::compile, py::call_guard<py::gil_scoped_release>());
}

}  // namespace tile
