// A stand-in for libcuda that records its calls. It is built against NVIDIA's cuda.h, so it reads our own declarations
// as the real driver would.
#pragma once

#include <cuda.h>

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

struct CUctx_st {
  int major;
  int minor;
  int multiprocessors;
};

struct CUfunc_st {
  CUcontext context;
  int max_dynamic_shared_bytes = 48 * 1024;
};

struct CUgraphNode_st {
  CUDA_KERNEL_NODE_PARAMS kernel;  // its parameters' values are gone
  std::vector<CUlaunchAttribute> attributes;
  CUgraphNode previous = nullptr;
  CUgraphEdgeData edge = {};
};

namespace mock_cuda {

// The ordinals of its GPUs.
enum Gpu : uint8_t { kHopper, kAmpere, kTuring, kGpuCount };

// What cuTensorMapEncodeTiled leaves in a map.
struct MapFields {
  void* address;
  CUtensorMapDataType type;
  CUtensorMapSwizzle swizzle;
  std::vector<uint64_t> extents;
  std::vector<uint64_t> strides;
  std::vector<uint32_t> box;
};

const MapFields& decode(const void* map);

// Sees each launch that the driver would accept.
extern std::function<CUresult(const CUlaunchConfig&, CUfunction, void** parameters)> on_launch;

// Sees the values that a graph's node is given, at first and on each update.
extern std::function<void(CUgraphNode, void** parameters)> on_node_parameters;
extern std::function<void(const std::vector<CUgraphNode>&, CUstream)> on_graph_launch;
extern CUstream captured_stream;
// Templates and executable graphs that have not been destroyed.
extern int live_graphs;

CUcontext context_of(Gpu gpu);

}  // namespace mock_cuda
