// Where PyTorch's devices, types, streams, allocator and thread pool meet the runtime's.
#pragma once

#include <ATen/core/TensorBase.h>

#include <optional>
#include <span>
#include <string>

#include "ir/type.h"
#include "runtime/device.h"

namespace tile {

// Where tensors on `place` are computed right now: it follows torch_tile.simulate and PyTorch's thread count. Cheap
// enough for every call, and caches of launches should be keyed on its address.
Device& device_for(c10::Device place);

// For tests and tuning: on every thread, GPUs use only the features of this older chip. Empty restores their own.
void force_lowering(const std::string& chip);

// Runs on the current stream of `place`, with workspaces from its allocator. `launch` must come from device_for(place).
void run_on(c10::Device place, const Launch& launch, std::span<void* const> tensors);

// A contiguous tensor, as at::empty gives, without the trip through the dispatcher.
at::TensorBase allocate_tensor(c10::IntArrayRef sizes, c10::ScalarType dtype, c10::Device place);

// Memory from the same allocator.
c10::DataPtr allocate_bytes(int64_t bytes, c10::Device place);
void* current_stream(c10::Device place);

// Nothing for a type that kernels cannot hold.
std::optional<Scalar> scalar_for(c10::ScalarType dtype);

// PyTorch can keep zeros, and a change of sign, as mere flags. A clone has the values plainly in memory.
inline bool is_lazy(const at::TensorBase& tensor) {
  return tensor.defined() && (tensor.is_neg() || tensor._is_zerotensor());
}

// Throws if the storage has been freed or shrunk under the tensor, as sharded training does between steps.
void check_storage(std::string_view name, const at::TensorBase& tensor);

// The largest power of two, up to 16, that divides the address.
inline int64_t alignment_of(const void* address) {
  const auto bits = reinterpret_cast<uintptr_t>(address) | 16U;
  return static_cast<int64_t>(bits & -bits);
}

}  // namespace tile
