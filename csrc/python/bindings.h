// Each file of bindings adds its part to the module torch_tile._C.
#pragma once

#include <nanobind/nanobind.h>

namespace tile {}  // namespace tile
