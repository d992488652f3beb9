#include "runtime/hip_driver.h"

#include <dlfcn.h>

#include "codegen/rocm_files.h"
#include "support/error.h"

namespace tile::hip {
namespace {

// A second copy of the runtime would know nothing of the streams and memory of the one that PyTorch has loaded.
void* open_library() {
  const std::string loaded = codegen::loaded_library("libamdhip64");
  if (void* same = loaded.empty() ? nullptr : dlopen(loaded.c_str(), RTLD_NOW | RTLD_NOLOAD)) return same;
  for (const char* name : {"libamdhip64.so.7", "libamdhip64.so.6", "libamdhip64.so"}) {
    if (void* opened = dlopen(name, RTLD_NOW | RTLD_LOCAL)) return opened;
  }
  fail("cannot open AMD's HIP runtime ({}). Install ROCm, or use CPU tensors.", dlerror());
}

template <class Function>
Function* find(const char* name) {
  static void* const library = open_library();
  void* address = dlsym(library, name);
  if (address == nullptr) fail("AMD's HIP runtime lacks {}. Update ROCm to 6.3 or later.", name);
  return reinterpret_cast<Function*>(address);
}

void report_failure(const char* call, gpu::Result result) {
  // Otherwise PyTorch finds the error after its own next launch, and reports it again.
  find<gpu::Result()>("hipGetLastError")();
  fail("HIP error {} in {}: {}", result, call, find<const char*(gpu::Result)>("hipGetErrorString")(result));
}

Driver open_driver() {
  const Call<unsigned> initialise = symbol("hipInit");
  initialise(0);
  return {
      .modules = {.exchange_capture_mode = symbol("hipThreadExchangeStreamCaptureMode"),
                  .load = symbol("hipModuleLoadData"),
                  .get_function = symbol("hipModuleGetFunction")},
      .graphs = {.is_capturing = symbol("hipStreamIsCapturing"),
                 .create = symbol("hipGraphCreate"),
                 .instantiate = symbol("hipGraphInstantiateWithFlags"),
                 .launch = symbol("hipGraphLaunch"),
                 .destroy_runnable = symbol("hipGraphExecDestroy"),
                 .destroy = symbol("hipGraphDestroy")},
      .get_version = symbol("hipRuntimeGetVersion"),
      .get_device_properties = symbol("hipGetDevicePropertiesR0600"),
      .get_device_attribute = symbol("hipDeviceGetAttribute"),
      .get_current_device = symbol("hipGetDevice"),
      .set_current_device = symbol("hipSetDevice"),
      .launch = symbol("hipModuleLaunchKernel"),
      .add_kernel = symbol("hipGraphAddKernelNode"),
      .update_kernel = symbol("hipGraphExecKernelNodeSetParams"),
  };
}

}  // namespace

gpu::Symbol symbol(const char* name) { return {name, find<void>(name), report_failure}; }

const Driver& driver() {
  static const Driver opened = open_driver();
  return opened;
}

std::string runtime_version() {
  int version = 0;
  driver().get_version(&version);
  return format("{}.{}", version / 10'000'000, version / 100'000 % 100);
}

}  // namespace tile::hip
