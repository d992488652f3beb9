// Calls of our own operators from their rules, which pass through autograd, tracing and the rest again.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

namespace tile {

// The operator that has `kKernel`'s signature.
template <auto kKernel>
const auto& dispatched(const char* name) {
  static const auto handle =
      c10::Dispatcher::singleton().findSchemaOrThrow(name, "").typed<std::remove_pointer_t<decltype(kKernel)>>();
  return handle;
}

// torch.ops.tile.gemm.
at::Tensor call_gemm(const at::Tensor& a, const at::Tensor& b, const at::Tensor& bias = {},
                     std::string_view activation = "none", std::optional<c10::ScalarType> out_dtype = std::nullopt);

}  // namespace tile
