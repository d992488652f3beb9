// Functions that Python calls for every launch. pybind11's dispatch would cost as much as a launch's checks.
#pragma once

#include <pybind11/pybind11.h>

#include <span>

namespace tile {

using FastArguments = std::span<PyObject* const, 3>;

// Makes `Body` a function of three positional arguments, which is also given `self`.
template <pybind11::object (*Body)(pybind11::handle self, FastArguments)>
pybind11::object fast_function(const char* name, pybind11::handle self) {
  const auto entry = +[](PyObject* bound, PyObject* const* arguments, Py_ssize_t count) -> PyObject* {
    try {
      if (count != FastArguments::extent) throw pybind11::type_error("expected three arguments");
      return Body(bound, FastArguments(arguments, count)).release().ptr();
    } catch (...) {
      pybind11::detail::try_translate_exceptions();
      return nullptr;
    }
  };
  static PyMethodDef definition = {name, reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(entry)),
                                   METH_FASTCALL};
  PyObject* const function = PyCFunction_New(&definition, self.ptr());
  if (function == nullptr) throw pybind11::error_already_set();
  return pybind11::reinterpret_steal<pybind11::object>(function);
}

}  // namespace tile
