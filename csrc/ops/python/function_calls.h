#pragma once

#include <pybind11/pybind11.h>

namespace tile {

void bind_function_calls(pybind11::module_& module);

}  // namespace tile
