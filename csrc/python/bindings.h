// Each file of bindings adds its part to the module torch_tile._C.
#pragma once

#include <nanobind/nanobind.h>

namespace tile {

void bind_expressions(nanobind::module_& module);
void bind_kernels(nanobind::module_& module);
void bind_runtime(nanobind::module_& module);
void bind_simulation_error(nanobind::module_& module);
void bind_statements(nanobind::module_& module);

}  // namespace tile
