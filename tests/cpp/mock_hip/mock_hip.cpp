#include "mock_hip.h"

#include <algorithm>
#include <array>
#include <deque>
#include <string_view>
#include <utility>

struct ihipModule_t {
  ihipModuleSymbol_t function;
};

struct ihipGraph {
  std::vector<hipGraphNode_t> nodes;
};

struct hipGraphExec : ihipGraph {
  int updates = 0;
};

namespace mock_hip {
namespace {

struct Chip {
  std::string_view architecture;
  int units;
};

constexpr std::array<Chip, kGpuCount> kChips = {
    {{"gfx942:sramecc+:xnack-", 304}, {"gfx942:sramecc+:xnack+", 228}, {"gfx1100", 48}}};

std::deque<ihipModule_t> modules;
std::deque<ihipGraph> graphs;
std::deque<hipGraphExec> executable_graphs;
std::deque<hipGraphNode> nodes;
thread_local int current = 0;
thread_local hipStreamCaptureMode capture_mode = hipStreamCaptureModeGlobal;
thread_local hipError_t last_error = hipSuccess;

hipError_t require(bool holds, hipError_t otherwise = hipErrorInvalidValue) {
  return holds ? hipSuccess : last_error = otherwise;
}

hipError_t check(const hipKernelNodeParams& kernel) {
  if (static_cast<hipFunction_t>(kernel.func)->device != current) return require(false, hipErrorInvalidDevice);
  return require(kernel.extra == nullptr && kernel.sharedMemBytes == 0 &&
                 std::in_range<uint32_t>(uint64_t{kernel.gridDim.x} * kernel.blockDim.x));
}

hipError_t set_parameters(hipGraphNode_t node, const hipKernelNodeParams& kernel) {
  node->kernel = kernel;
  node->first_parameter = *static_cast<uintptr_t*>(kernel.kernelParams[0]);
  return check(kernel);
}

}  // namespace

std::function<hipError_t(const hipKernelNodeParams&, hipStream_t)> on_launch;
std::vector<hipGraphNode_t> launched_nodes;
hipStream_t captured_stream = nullptr;
int live_graphs = 0;
int most_updates = 0;

// The parameters' names are our own.
// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
extern "C" {

hipError_t hipInit(unsigned flags) { return require(flags == 0); }

hipError_t hipGetLastError() { return std::exchange(last_error, hipSuccess); }

const char* hipGetErrorString(hipError_t error) {
  return error == hipErrorInvalidDevice ? "invalid device ordinal" : "unknown error";
}

hipError_t hipRuntimeGetVersion(int* version) {
  *version = HIP_VERSION;
  return hipSuccess;
}

hipError_t hipGetDeviceProperties(hipDeviceProp_t* properties, int device) {
  *properties = {};
  if (device < kGpuCount) std::ranges::copy(kChips.at(device).architecture, properties->gcnArchName);
  return require(device < kGpuCount, hipErrorInvalidDevice);
}

hipError_t hipDeviceGetAttribute(int* value, hipDeviceAttribute_t attribute, int device) {
  *value = kChips.at(device).units;
  return require(attribute == hipDeviceAttributeMultiprocessorCount);
}

hipError_t hipGetDevice(int* device) {
  *device = current;
  return hipSuccess;
}

hipError_t hipSetDevice(int device) {
  current = device;
  return hipSuccess;
}

hipError_t hipThreadExchangeStreamCaptureMode(hipStreamCaptureMode* mode) {
  std::swap(*mode, capture_mode);
  return hipSuccess;
}

// Behaves as if a graph were always being captured.
hipError_t hipModuleLoadData(hipModule_t* module, const void* image) {
  if (capture_mode != hipStreamCaptureModeRelaxed) return require(false, hipErrorStreamCaptureUnsupported);
  *module = &modules.emplace_back(ihipModule_t{{current}});
  return require(std::string_view(static_cast<const char*>(image), 4) == "\177ELF");
}

hipError_t hipModuleGetFunction(hipFunction_t* function, hipModule_t module, const char* name) {
  *function = &module->function;
  return require(std::string_view(name).starts_with("tile_"));
}

hipError_t hipModuleLaunchKernel(hipFunction_t function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                                 unsigned block_x, unsigned block_y, unsigned block_z, unsigned shared_bytes,
                                 hipStream_t stream, void** parameters, void** extra) {
  const hipKernelNodeParams kernel = {{block_x, block_y, block_z}, extra,      function,
                                      {grid_x, grid_y, grid_z},    parameters, shared_bytes};
  const hipError_t checked = check(kernel);
  const hipError_t result = checked == hipSuccess ? on_launch(kernel, stream) : checked;
  return require(result == hipSuccess, result);
}

hipError_t hipStreamIsCapturing(hipStream_t stream, hipStreamCaptureStatus* status) {
  *status = stream == captured_stream ? hipStreamCaptureStatusActive : hipStreamCaptureStatusNone;
  return hipSuccess;
}

hipError_t hipGraphCreate(hipGraph_t* graph, unsigned flags) {
  *graph = &graphs.emplace_back();
  ++live_graphs;
  return require(flags == 0);
}

hipError_t hipGraphAddKernelNode(hipGraphNode_t* node, hipGraph_t graph, const hipGraphNode_t* earlier, size_t count,
                                 const hipKernelNodeParams* kernel) {
  *node = graph->nodes.emplace_back(&nodes.emplace_back());
  (*node)->earlier.assign(earlier, earlier + count);
  return set_parameters(*node, *kernel);
}

hipError_t hipGraphInstantiateWithFlags(hipGraphExec_t* executable, hipGraph_t graph, unsigned long long flags) {
  *executable = &executable_graphs.emplace_back(hipGraphExec{*graph});
  ++live_graphs;
  return require(flags == 0 && capture_mode == hipStreamCaptureModeRelaxed);
}

hipError_t hipGraphExecKernelNodeSetParams(hipGraphExec_t executable, hipGraphNode_t node,
                                           const hipKernelNodeParams* kernel) {
  most_updates = std::max(most_updates, ++executable->updates);
  return std::ranges::contains(executable->nodes, node) ? set_parameters(node, *kernel) : require(false);
}

hipError_t hipGraphLaunch(hipGraphExec_t executable, hipStream_t /*stream*/) {
  launched_nodes = executable->nodes;
  return hipSuccess;
}

hipError_t hipGraphExecDestroy(hipGraphExec_t /*executable*/) { return require(live_graphs-- > 0); }

hipError_t hipGraphDestroy(hipGraph_t /*graph*/) { return require(live_graphs-- > 0); }

}  // extern "C"
// NOLINTEND(readability-inconsistent-declaration-parameter-name)

}  // namespace mock_hip
