// Runs each kernel's blocks on the caller's threads.
#include <mutex>

#include "codegen/codegen.h"
#include "codegen/host_loader.h"
#include "runtime/binding.h"
#include "runtime/compile.h"
#include "runtime/device.h"
#include "runtime/once_map.h"

namespace tile {
namespace {

// The calling thread's stand-in for shared memory.
void* scratch(int64_t bytes) {
  struct alignas(1024) Page {
    std::array<std::byte, 1024> bytes;
  };
  thread_local std::vector<Page> pages;
  const auto needed = static_cast<size_t>(ceil_div(bytes, sizeof(Page)));
  if (pages.size() < needed) pages = std::vector<Page>(needed);
  return pages.data();
}

class HostLaunch final : public Launch {
 public:
  HostLaunch(const Program& program, const std::vector<HostCode>& code, const std::vector<int64_t>& scalars)
      : program_(program), code_(code), binding_(program, scalars) {}

  void run(std::span<void* const> tensors, Caller& caller) const override {
    Frame frame = binding_.begin_call(tensors, caller);
    for (const BoundKernel& kernel : binding_.kernels()) {
      Parameters parameters;
      kernel.append_parameters(frame, parameters);
      const HostFunction function = code_[kernel.index].function;
      const auto& grid = kernel.grid;
      std::once_flag failed;
      std::optional<std::string> failure;
      caller.parallel_for(grid[0] * grid[1] * grid[2], [&](int64_t begin, int64_t end) {
        void* shared = scratch(program_.kernels[kernel.index].shared_bytes);
        for (int64_t block = begin; block < end; ++block) {
          const int64_t row = block / grid[0];
          function(parameters.data(), static_cast<int32_t>(block % grid[0]), static_cast<int32_t>(row % grid[1]),
                   static_cast<int32_t>(row / grid[1]), shared);
        }
        if (auto reason = codegen::take_host_failure()) std::call_once(failed, [&] { failure = std::move(reason); });
      });
      if (failure) fail("in kernel {}: {}", program_.kernels[kernel.index].name, *failure);
    }
  }

 private:
  const Program& program_;
  const std::vector<HostCode>& code_;
  Binding binding_;
};

class HostExecutable final : public Executable {
 public:
  explicit HostExecutable(CompiledProgram compiled) : program_(std::move(compiled.signature)) {
    for (size_t i = 0; i < program_.kernels.size(); ++i) {
      code_.push_back(load_host_code(compiled.images[i], symbol_name(program_.kernels[i])));
    }
  }

  std::unique_ptr<Launch> bind(const std::vector<int64_t>& scalars) const override {
    return std::make_unique<HostLaunch>(program_, code_, scalars);
  }

 private:
  Program program_;
  std::vector<HostCode> code_;
};

class HostDevice final : public Device {
 public:
  explicit HostDevice(const Target& target) : Device(target, toolchain_id(target)) {}

 private:
  std::unique_ptr<Executable> load(const Program& program, const std::string& key) const override {
    return std::make_unique<HostExecutable>(compile_program(program, target(), key));
  }
};

OnceMap<int, Device> devices;

}  // namespace

Device& host_device(int threads) {
  return devices.get(threads, [&] { return std::make_unique<HostDevice>(host_target(threads)); });
}

}  // namespace tile
