#include "runtime/cuda_driver.h"

#include <dlfcn.h>

#include "support/error.h"

namespace tile::cuda {
namespace {

void* library() {
  static void* const handle = [] {
    void* opened = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
    if (opened == nullptr) fail("cannot open NVIDIA's driver ({}). Install it, or use CPU tensors.", dlerror());
    return opened;
  }();
  return handle;
}

void report_failure(const char* call, gpu::Result result) {
  const Call<gpu::Result, const char**> describe = symbol("cuGetErrorString");
  const char* description = nullptr;
  describe.function(result, &description);
  fail("CUDA error {} in {}: {}", result, call, description != nullptr ? description : "unknown error");
}

Driver open_driver() {
  const Call<unsigned> initialise = symbol("cuInit");
  initialise(0);
  return {
      .modules = {.exchange_capture_mode = symbol("cuThreadExchangeStreamCaptureMode"),
                  .load = symbol("cuModuleLoadData"),
                  .get_function = symbol("cuModuleGetFunction")},
      .get_version = symbol("cuDriverGetVersion"),
      .get_device = symbol("cuDeviceGet"),
      .get_device_attribute = symbol("cuDeviceGetAttribute"),
      .retain_primary_context = symbol("cuDevicePrimaryCtxRetain"),
      .get_current_context = symbol("cuCtxGetCurrent"),
      .set_current_context = symbol("cuCtxSetCurrent"),
      .set_function_attribute = symbol("cuFuncSetAttribute"),
      .launch = symbol("cuLaunchKernelEx"),
      .encode_tensor_map = symbol("cuTensorMapEncodeTiled"),
  };
}

}  // namespace

gpu::Symbol symbol(const char* name) {
  void* address = dlsym(library(), name);
  if (address == nullptr) fail("NVIDIA's driver lacks {}. Update it to one for CUDA 12.0 or later.", name);
  return {name, address, report_failure};
}

const Driver& driver() {
  static const Driver opened = open_driver();
  return opened;
}

const GraphDriver& graph_driver() {
  static const GraphDriver opened = {
      .graphs = {.is_capturing = symbol("cuStreamIsCapturing"),
                 .create = symbol("cuGraphCreate"),
                 .instantiate = symbol("cuGraphInstantiateWithFlags"),
                 .launch = symbol("cuGraphLaunch"),
                 .destroy_runnable = symbol("cuGraphExecDestroy"),
                 .destroy = symbol("cuGraphDestroy")},
      .add_kernel = symbol("cuGraphAddKernelNode_v2"),
      .set_attribute = symbol("cuGraphKernelNodeSetAttribute"),
      .add_edges = symbol("cuGraphAddDependencies_v2"),
      .update_kernel = symbol("cuGraphExecKernelNodeSetParams_v2"),
  };
  return opened;
}

std::string driver_version() {
  int version = 0;
  driver().get_version(&version);
  return format("{}.{}", version / 1000, version % 1000 / 10);
}

}  // namespace tile::cuda
