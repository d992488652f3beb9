// A stand-in for libamdhip64 that records its calls. It is built against AMD's header, so it reads our own declarations
// as the real runtime would.
#pragma once

#include <hip/hip_runtime_api.h>

#include <cstdint>
#include <functional>
#include <vector>

struct ihipModuleSymbol_t {
  int device;
};

struct hipGraphNode {
  hipKernelNodeParams kernel;
  uintptr_t first_parameter = 0;
  std::vector<hipGraphNode_t> earlier;
};

namespace mock_hip {

// The ordinals of its GPUs.
enum Gpu : uint8_t { kMi300x, kMi300a, kRadeon, kGpuCount };

// Sees each launch that the runtime would accept.
extern std::function<hipError_t(const hipKernelNodeParams&, hipStream_t)> on_launch;
// The nodes of the last graph that was launched.
extern std::vector<hipGraphNode_t> launched_nodes;
extern hipStream_t captured_stream;
// Templates and executable graphs that have not been destroyed.
extern int live_graphs;
// The most that any one executable graph has had.
extern int most_updates;

}  // namespace mock_hip
