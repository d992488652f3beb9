// What operators take from PyTorch's ambient state.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/ops/randint.h>

#include <limits>

// From ATen/autocast_mode.h, which includes all of ATen and takes long to compile.
namespace at::autocast {
TORCH_API ScalarType get_autocast_dtype(DeviceType device_type);
TORCH_API Tensor cached_cast(ScalarType to_type, const Tensor& arg, DeviceType device_type);
}  // namespace at::autocast

namespace tile {

// The tensor in autocast's dtype, if it is of a kind that autocast converts.
inline at::Tensor autocast_lowered(const at::Tensor& tensor, c10::DeviceType device) {
  return at::autocast::cached_cast(at::autocast::get_autocast_dtype(device), tensor, device);
}

// One int64 on the device of `like`, for kernels/random.h. PyTorch's generator draws it there, so it follows
// manual_seed, checkpointing and vmap's rules, and differs on each replay of a captured graph.
inline at::Tensor draw_seed(const at::Tensor& like) {
  return at::randint(std::numeric_limits<int64_t>::max(), {1}, at::device(like.device()).dtype(at::kLong));
}

}  // namespace tile
