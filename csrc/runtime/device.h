// The places where a program can run: a GPU, the host, or the simulator standing in for a GPU.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "ir/program.h"
#include "support/function_ref.h"
#include "targets/target.h"

namespace tile {

// What the framework lends to one call.
class Caller {
 public:
  // The GPU stream to launch on.
  virtual void* stream() = 0;
  // Device memory, aligned to 64 bytes or more, that the kernels of this call may use. Asked for at most once.
  virtual void* allocate(int64_t bytes) = 0;
  // Calls body(begin, end) on ranges that partition [0, count), on any threads, and waits for them.
  virtual void parallel_for(int64_t count, FunctionRef<void(int64_t, int64_t)> body) = 0;

 protected:
  ~Caller() = default;
};

// A program with values for its scalars: grids, workspace sizes and tensor maps' fields are all worked out, and only
// the addresses are missing. It may be run any number of times, from several threads at once.
class Launch {
 public:
  virtual ~Launch() = default;
  // `tensors` follows Program::tensors. On a GPU this returns once the kernels are queued.
  virtual void run(std::span<void* const> tensors, Caller& caller) const = 0;
};

// A compiled program, loaded on one device.
class Executable {
 public:
  virtual ~Executable() = default;
  // `scalars` follows Program::scalars; a floating-point one is given as its bits. Takes a few microseconds.
  virtual std::unique_ptr<Launch> bind(const std::vector<int64_t>& scalars) const = 0;
};

// Devices and their executables last as long as the process, since a captured graph may refer to their code. A
// device's address therefore identifies it, and with it the target.
class Device {
 public:
  // `toolchain` names whatever shapes the code beyond the target's name.
  Device(Target target, std::string toolchain) : target_(std::move(target)), toolchain_(std::move(toolchain)) {}
  virtual ~Device() = default;

  const Target& target() const { return target_; }
  // Tile IR to code that is ready to run, through the memory and disk caches. Even a hit prints the program, so keep
  // the result. May be called from several threads at once.
  const Executable& compile(const Program& program);

 private:
  virtual std::unique_ptr<Executable> load(const Program& program, const std::string& key) const = 0;

  Target target_;
  std::string toolchain_;
};

// The value that `scalars` gives to one of the program's scalars.
int64_t scalar_value(const Program& program, const std::vector<int64_t>& scalars, const Expr& variable);

Device& host_device(int threads);
// Opens the driver on first use. `lowering`, if given, names an older chip whose features alone are to be used.
Device& cuda_device(int ordinal, std::string_view lowering = {});
// Uses the HIP runtime that the process has loaded, and opens one only if there is none.
Device& hip_device(int ordinal);
// Runs on the host's memory. `units`, unless zero, replaces the chip's multiprocessor count.
Device& simulated_device(std::string_view chip, int units = 0);

// The simulated device that stands in for the host on this thread, or null.
Device*& current_simulation();
// `rethrow` gets the message of each SimulationError, and may throw something else in its place.
void on_simulation_error(void (*rethrow)(const char* message));

}  // namespace tile
