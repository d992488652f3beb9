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

// Becomes whichever Call it is assigned to.
struct Symbol {
  const char* name;

  template <class... Args>
  operator Call<Args...>() const {
    void* address = dlsym(library(), name);
    if (address == nullptr) fail("NVIDIA's driver lacks {}. Update it to one for CUDA 12.0 or later.", name);
    return {name, reinterpret_cast<Result (*)(Args...)>(address)};
  }
};

Driver open_driver() {
  const Call<unsigned> initialise = Symbol{"cuInit"};
  initialise(0);
  return {
      .get_version = Symbol{"cuDriverGetVersion"},
      .get_device = Symbol{"cuDeviceGet"},
      .get_device_attribute = Symbol{"cuDeviceGetAttribute"},
      .retain_primary_context = Symbol{"cuDevicePrimaryCtxRetain"},
      .get_current_context = Symbol{"cuCtxGetCurrent"},
      .set_current_context = Symbol{"cuCtxSetCurrent"},
      .exchange_capture_mode = Symbol{"cuThreadExchangeStreamCaptureMode"},
      .load_module = Symbol{"cuModuleLoadData"},
      .get_function = Symbol{"cuModuleGetFunction"},
      .set_function_attribute = Symbol{"cuFuncSetAttribute"},
      .launch = Symbol{"cuLaunchKernelEx"},
      .encode_tensor_map = Symbol{"cuTensorMapEncodeTiled"},
  };
}

}  // namespace

void report_failure(const char* call, Result result) {
  const Call<Result, const char**> describe = Symbol{"cuGetErrorString"};
  const char* description = nullptr;
  describe.function(result, &description);
  fail("CUDA error {} in {}: {}", result, call, description != nullptr ? description : "unknown error");
}

const Driver& driver() {
  static const Driver opened = open_driver();
  return opened;
}

const GraphDriver& graph_driver() {
  static const GraphDriver opened = {
      .is_capturing = Symbol{"cuStreamIsCapturing"},
      .create = Symbol{"cuGraphCreate"},
      .add_kernel = Symbol{"cuGraphAddKernelNode_v2"},
      .set_attribute = Symbol{"cuGraphKernelNodeSetAttribute"},
      .add_edges = Symbol{"cuGraphAddDependencies_v2"},
      .instantiate = Symbol{"cuGraphInstantiateWithFlags"},
      .update_kernel = Symbol{"cuGraphExecKernelNodeSetParams_v2"},
      .launch = Symbol{"cuGraphLaunch"},
      .destroy_runnable = Symbol{"cuGraphExecDestroy"},
      .destroy = Symbol{"cuGraphDestroy"},
  };
  return opened;
}

std::string driver_version() {
  int version = 0;
  driver().get_version(&version);
  return format("{}.{}", version / 1000, version % 1000 / 10);
}

}  // namespace tile::cuda
