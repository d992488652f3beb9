// The part of AMD's HIP runtime that we use, as of ROCm 6. The tests hold these declarations against its header.
#pragma once

#include <array>
#include <cstddef>
#include <string>

#include "runtime/gpu_driver.h"

namespace tile::hip {

using gpu::Call;

enum class DeviceAttribute { Multiprocessors = 63 };

struct alignas(8) DeviceProperties {
  std::array<std::byte, 1160> earlier;
  std::array<char, 256> architecture;  // as "gfx942:sramecc+:xnack-"
  std::array<std::byte, 56> later;
};

struct KernelNode {
  std::array<uint32_t, 3> block;
  void** extra;
  gpu::Function function;
  std::array<uint32_t, 3> grid;
  void** parameters;
  uint32_t shared_bytes;
};

struct Driver {
  gpu::ModuleCalls modules;
  gpu::GraphCalls graphs;
  Call<int*> get_version;
  Call<DeviceProperties*, int> get_device_properties;
  Call<int*, DeviceAttribute, int> get_device_attribute;
  Call<int*> get_current_device;
  Call<int> set_current_device;
  // Grid, block, dynamic shared bytes, stream, parameters, extra.
  Call<gpu::Function, uint32_t, uint32_t, uint32_t, uint32_t, uint32_t, uint32_t, uint32_t, void*, void**, void**>
      launch;
  Call<gpu::GraphNode*, gpu::Graph, const gpu::GraphNode*, size_t, const KernelNode*> add_kernel;
  Call<gpu::RunnableGraph, gpu::GraphNode, const KernelNode*> update_kernel;
};

// Opens and initialises the runtime on first use, or throws an Error that says why it cannot.
const Driver& driver();
// Any other of its entry points.
gpu::Symbol symbol(const char* name);

// As "6.3".
std::string runtime_version();

}  // namespace tile::hip
