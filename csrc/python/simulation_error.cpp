// A fault is thrown inside an operator and reaches Python through PyTorch's bindings, which turn every exception they
// do not know into a plain RuntimeError. They do know pybind11's carrier for a ready-made Python exception.
#include <pybind11/pybind11.h>

#include "python/bindings.h"
#include "runtime/device.h"

namespace tile {
namespace {

PyObject* simulation_error = nullptr;

[[noreturn]] void throw_as_python_exception(const char* message) {
  const nanobind::gil_scoped_acquire gil;
  PyErr_Format(simulation_error, "%s", message);
  throw pybind11::error_already_set();
}

}  // namespace

void bind_simulation_error(nanobind::module_& module) {
  simulation_error = PyErr_NewExceptionWithDoc(
      "torch_tile.SimulationError",
      "A race, a read of unwritten memory, an access out of bounds, a misused barrier or a deadlock.",
      PyExc_RuntimeError, nullptr);
  module.attr("SimulationError") = nanobind::handle(simulation_error);
  on_simulation_error(throw_as_python_exception);
}

}  // namespace tile
