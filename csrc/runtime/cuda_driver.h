// The part of NVIDIA's driver API that we use. The tests hold these declarations against cuda.h.
#pragma once

#include <array>
#include <cstdint>
#include <string>

#include "runtime/gpu_driver.h"

namespace tile::cuda {

using gpu::Call;
using gpu::Function;
using gpu::Graph;
using gpu::GraphNode;
using gpu::RunnableGraph;
using Context = struct OpaqueContext*;

enum class DeviceAttribute { Multiprocessors = 16, CapabilityMajor = 75, CapabilityMinor = 76 };
enum class FunctionAttribute { MaxDynamicSharedBytes = 8, NonPortableClusterSize = 14 };
enum class LaunchAttributeId { Cooperative = 2, ClusterDimension = 4, ProgrammaticStreamSerialization = 6 };
enum class DataType { U8 = 0, U16 = 1, U32 = 2, U64 = 4, F32 = 7 };
enum class Interleave { None = 0 };
enum class Swizzle { None = 0, Bytes32 = 1, Bytes64 = 2, Bytes128 = 3 };
enum class L2Promotion { Bytes128 = 2 };
enum class OutOfBoundsFill { Zero = 0 };

struct LaunchAttribute {
  LaunchAttributeId id;
  alignas(8) std::array<uint32_t, 16> value;
};

struct LaunchConfig {
  std::array<uint32_t, 3> grid;
  std::array<uint32_t, 3> block;
  uint32_t shared_bytes;
  void* stream;
  const LaunchAttribute* attributes;
  uint32_t attribute_count;
};

struct KernelNode {
  Function function;
  std::array<uint32_t, 3> grid;
  std::array<uint32_t, 3> block;
  uint32_t shared_bytes;
  void** parameters;
  void** extra;
  void* kernel;
  Context context;
};

struct GraphEdge {
  uint8_t from_port;
  uint8_t to_port;
  uint8_t type;
  std::array<uint8_t, 5> reserved;
};

// The later kernel may start once the earlier has released it.
constexpr GraphEdge kProgrammaticEdge = {.from_port = 1, .type = 1};

struct alignas(128) EncodedTensorMap {
  std::array<uint64_t, 16> opaque;
};

struct Driver {
  gpu::ModuleCalls modules;
  Call<int*> get_version;
  Call<int*, int> get_device;
  Call<int*, DeviceAttribute, int> get_device_attribute;
  Call<Context*, int> retain_primary_context;
  Call<Context*> get_current_context;
  Call<Context> set_current_context;
  Call<Function, FunctionAttribute, int> set_function_attribute;
  Call<const LaunchConfig*, Function, void**, void**> launch;
  // Rank, address, extents, strides in bytes from the second dimension on, box, element strides.
  Call<EncodedTensorMap*, DataType, uint32_t, void*, const uint64_t*, const uint64_t*, const uint32_t*, const uint32_t*,
       Interleave, Swizzle, L2Promotion, OutOfBoundsFill>
      encode_tensor_map;
};

// Edges of other kinds than the plain one came with CUDA 12.3.
struct GraphDriver {
  static constexpr int kOldestVersion = 12030;

  gpu::GraphCalls graphs;
  Call<GraphNode*, Graph, const GraphNode*, size_t, const KernelNode*> add_kernel;
  Call<GraphNode, LaunchAttributeId, const void*> set_attribute;
  Call<Graph, const GraphNode*, const GraphNode*, const GraphEdge*, size_t> add_edges;
  Call<RunnableGraph, GraphNode, const KernelNode*> update_kernel;
};

const GraphDriver& graph_driver();

// Opens and initialises the driver on first use, or throws an Error that says why it cannot.
const Driver& driver();
// Any other of its entry points.
gpu::Symbol symbol(const char* name);

// The newest CUDA release that the driver serves, as "13.0".
std::string driver_version();

}  // namespace tile::cuda
