#include "python/bindings.h"

NB_MODULE(_C, module) {
  // A kernel that has become an operator is kept by PyTorch until after Python ends.
  nanobind::set_leak_warnings(false);
  module.attr("torch_release") = TILE_TORCH_RELEASE;
  tile::bind_expressions(module);
  tile::bind_statements(module);
  tile::bind_kernels(module);
  tile::bind_runtime(module);
  tile::bind_simulation_error(module);
}
