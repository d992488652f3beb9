// What NVIDIA's and AMD's libraries declare alike. Neither is linked: their entry points are looked up on first use.
#pragma once

#include <cstdint>

namespace tile::gpu {

using Result = int;  // 0 is success
using Module = struct OpaqueModule*;
using Function = struct OpaqueFunction*;
using Graph = struct OpaqueGraph*;
using GraphNode = struct OpaqueGraphNode*;
using RunnableGraph = struct OpaqueRunnableGraph*;

enum class CaptureMode { Relaxed = 2 };
enum class CaptureStatus { None = 0 };

using ReportFailure = void (*)(const char* call, Result result);

// One entry point. Calling it throws an Error if the driver reports one.
template <class... Args>
struct Call {
  const char* name = nullptr;
  Result (*function)(Args...) = nullptr;
  ReportFailure report_failure = nullptr;

  void operator()(Args... args) const {
    if (const Result result = function(args...); result != 0) report_failure(name, result);
  }
};

// Becomes whichever Call it is assigned to.
struct Symbol {
  const char* name;
  void* address;
  ReportFailure report_failure;

  template <class... Args>
  operator Call<Args...>() const {
    return {name, reinterpret_cast<Result (*)(Args...)>(address), report_failure};
  }
};

struct ModuleCalls {
  Call<CaptureMode*> exchange_capture_mode;
  Call<Module*, const void*> load;
  Call<Function*, Module, const char*> get_function;
};

struct GraphCalls {
  Call<void*, CaptureStatus*> is_capturing;
  Call<Graph*, unsigned> create;
  Call<RunnableGraph*, Graph, uint64_t> instantiate;
  Call<RunnableGraph, void*> launch;
  Call<RunnableGraph> destroy_runnable;
  Call<Graph> destroy;
};

}  // namespace tile::gpu
