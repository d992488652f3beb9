// Kernels that no operator reaches yet, as text for torch_tile._testing.
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>

#include "ir/text.h"
#include "kernels/softmax.h"
#include "python/bindings.h"

namespace tile {
namespace {

Scalar float_named(std::string_view name) {
  const std::optional<Scalar> scalar = scalar_named(name);
  if (!scalar || !is_float(*scalar)) fail("'{}' is not f16, bf16, f32 or f64", name);
  return *scalar;
}

}  // namespace

void bind_kernels(nanobind::module_& module) {
  module.def("softmax_program", [](std::string_view element, int64_t columns, int cluster) {
    return print(build_softmax(float_named(element), columns, cluster), {.locations = true});
  });
}

}  // namespace tile
