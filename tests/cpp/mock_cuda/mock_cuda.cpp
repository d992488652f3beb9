#include "mock_cuda.h"

#include <algorithm>
#include <array>
#include <deque>
#include <string_view>
#include <utility>

struct CUmod_st {
  CUfunc_st function;
};

struct CUgraph_st {
  std::vector<CUgraphNode> nodes;
};

struct CUgraphExec_st : CUgraph_st {};

namespace mock_cuda {
namespace {

std::array<CUctx_st, kGpuCount> gpus = {{{9, 0, 114}, {8, 6, 82}, {7, 5, 40}}};
std::deque<CUmod_st> modules;
std::deque<MapFields> maps;
std::deque<CUgraph_st> graphs;
std::deque<CUgraphExec_st> executable_graphs;
std::deque<CUgraphNode_st> nodes;
thread_local CUcontext current = nullptr;
thread_local CUstreamCaptureMode capture_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;

CUresult require(bool holds) { return holds ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE; }

bool is_aligned(const void* address, uintptr_t bytes) { return reinterpret_cast<uintptr_t>(address) % bytes == 0; }

CUresult set_parameters(CUgraphNode node, const CUDA_KERNEL_NODE_PARAMS& kernel) {
  if (current != kernel.func->context) return CUDA_ERROR_INVALID_CONTEXT;
  node->kernel = kernel;
  on_node_parameters(node, kernel.kernelParams);
  return require(kernel.extra == nullptr && kernel.kern == nullptr && kernel.ctx == nullptr &&
                 std::cmp_less_equal(kernel.sharedMemBytes, kernel.func->max_dynamic_shared_bytes));
}

}  // namespace

std::function<void(CUgraphNode, void**)> on_node_parameters;
std::function<void(const std::vector<CUgraphNode>&, CUstream)> on_graph_launch;
CUstream captured_stream = nullptr;
int live_graphs = 0;
std::function<CUresult(const CUlaunchConfig&, CUfunction, void**)> on_launch;

const MapFields& decode(const void* map) { return maps.at(static_cast<const CUtensorMap*>(map)->opaque[0] - 1); }

CUcontext context_of(Gpu gpu) { return &gpus.at(gpu); }

extern "C" {

CUresult cuInit(unsigned flags) { return require(flags == 0); }

CUresult cuGetErrorString(CUresult error, const char** text) {
  *text = error == CUDA_ERROR_INVALID_DEVICE ? "invalid device ordinal" : nullptr;
  return require(*text != nullptr);
}

CUresult cuDriverGetVersion(int* version) {
  *version = 12080;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  *device = ordinal;
  return ordinal < kGpuCount ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE;
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice device) {
  switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: *value = gpus.at(device).major; return CUDA_SUCCESS;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: *value = gpus.at(device).minor; return CUDA_SUCCESS;
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: *value = gpus.at(device).multiprocessors; return CUDA_SUCCESS;
    default: return CUDA_ERROR_INVALID_VALUE;
  }
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  *context = &gpus.at(device);
  return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext* context) {
  *context = current;
  return CUDA_SUCCESS;
}

CUresult cuCtxSetCurrent(CUcontext context) {
  current = context;
  return CUDA_SUCCESS;
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) {
  std::swap(*mode, capture_mode);
  return CUDA_SUCCESS;
}

// Behaves as if a graph were always being captured.
CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  if (current == nullptr) return CUDA_ERROR_INVALID_CONTEXT;
  if (capture_mode != CU_STREAM_CAPTURE_MODE_RELAXED) return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
  *module = &modules.emplace_back(CUmod_st{{current}});
  return require(std::string_view(static_cast<const char*>(image), 4) == "\177ELF");
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  *function = &module->function;
  return require(*name != '\0');
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) {
  if (attribute != CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES) {
    return require(attribute == CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED);
  }
  function->max_dynamic_shared_bytes = value;
  return require(value <= 227 * 1024);
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction function, void** parameters, void** extra) {
  if (current != function->context) return CUDA_ERROR_INVALID_CONTEXT;
  const bool fits = std::cmp_less_equal(config->sharedMemBytes, function->max_dynamic_shared_bytes);
  if (!fits || extra != nullptr) return CUDA_ERROR_INVALID_VALUE;
  return on_launch(*config, function, parameters);
}

CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus* status) {
  *status = stream == captured_stream ? CU_STREAM_CAPTURE_STATUS_ACTIVE : CU_STREAM_CAPTURE_STATUS_NONE;
  return CUDA_SUCCESS;
}

CUresult cuGraphCreate(CUgraph* graph, unsigned flags) {
  *graph = &graphs.emplace_back();
  ++live_graphs;
  return require(flags == 0);
}

CUresult cuGraphAddKernelNode(CUgraphNode* node, CUgraph graph, const CUgraphNode* /*dependencies*/, size_t count,
                              const CUDA_KERNEL_NODE_PARAMS* kernel) {
  *node = graph->nodes.emplace_back(&nodes.emplace_back());
  return count == 0 ? set_parameters(*node, *kernel) : CUDA_ERROR_NOT_SUPPORTED;
}

// cuda.h has the overlap of kernels as an attribute of launches only. In a graph it is a kind of edge.
CUresult cuGraphKernelNodeSetAttribute(CUgraphNode node, CUkernelNodeAttrID id, const CUkernelNodeAttrValue* value) {
  node->attributes.push_back({.id = id, .value = *value});
  return require(id != CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION);
}

CUresult cuGraphAddDependencies(CUgraph /*graph*/, const CUgraphNode* from, const CUgraphNode* to,
                                const CUgraphEdgeData* edge, size_t count) {
  (*to)->previous = *from;
  (*to)->edge = *edge;
  return require(count == 1 && edge->to_port == 0 && std::ranges::count(edge->reserved, 0) == 5);
}

CUresult cuGraphInstantiateWithFlags(CUgraphExec* executable, CUgraph graph, unsigned long long flags) {
  *executable = &executable_graphs.emplace_back(CUgraphExec_st{*graph});
  ++live_graphs;
  return require(flags == 0 && capture_mode == CU_STREAM_CAPTURE_MODE_RELAXED);
}

CUresult cuGraphExecKernelNodeSetParams(CUgraphExec executable, CUgraphNode node,
                                        const CUDA_KERNEL_NODE_PARAMS* kernel) {
  return std::ranges::count(executable->nodes, node) == 1 ? set_parameters(node, *kernel) : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuGraphLaunch(CUgraphExec executable, CUstream stream) {
  on_graph_launch(executable->nodes, stream);
  return CUDA_SUCCESS;
}

CUresult cuGraphExecDestroy(CUgraphExec /*executable*/) { return require(live_graphs-- > 0); }

CUresult cuGraphDestroy(CUgraph /*graph*/) { return require(live_graphs-- > 0); }

// The limits are those that cuda.h documents.
CUresult cuTensorMapEncodeTiled(CUtensorMap* map, CUtensorMapDataType type, cuuint32_t rank, void* address,
                                const cuuint64_t* extents, const cuuint64_t* strides, const cuuint32_t* box,
                                const cuuint32_t* steps, CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
                                CUtensorMapL2promotion promotion, CUtensorMapFloatOOBfill fill) {
  if (rank < 1 || rank > 5 || !is_aligned(map, 64) || !is_aligned(address, 16)) return CUDA_ERROR_INVALID_VALUE;
  maps.push_back({address, type, swizzle, {extents, extents + rank}, {strides, strides + rank - 1}, {box, box + rank}});
  map->opaque[0] = maps.size();
  return require(std::all_of(extents, extents + rank, [](uint64_t size) { return size >= 1 && size <= 1ULL << 32; }) &&
                 std::all_of(strides, strides + rank - 1, [](uint64_t s) { return s % 16 == 0 && s < 1ULL << 40; }) &&
                 std::all_of(box, box + rank, [](uint32_t size) { return size >= 1 && size <= 256; }) &&
                 std::all_of(steps, steps + rank, [](uint32_t step) { return step == 1; }) &&
                 interleave == CU_TENSOR_MAP_INTERLEAVE_NONE && promotion == CU_TENSOR_MAP_L2_PROMOTION_L2_128B &&
                 fill == CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
}

}  // extern "C"

}  // namespace mock_cuda
