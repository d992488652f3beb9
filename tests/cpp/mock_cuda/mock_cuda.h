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

CUcontext context_of(Gpu gpu);

}  // namespace mock_cuda
