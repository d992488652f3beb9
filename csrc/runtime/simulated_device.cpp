// Lowers for a GPU and hands the thread IR to the simulator. Nothing goes to the disk cache.
#include "runtime/binding.h"
#include "runtime/compile.h"
#include "runtime/device.h"
#include "runtime/once_map.h"
#include "sim/simulator.h"

namespace tile {
namespace {

void (*error_translator)(const char*) = nullptr;

class SimulatedLaunch final : public Launch {
 public:
  SimulatedLaunch(const Program& lowered, const Target& target, const std::vector<int64_t>& scalars)
      : lowered_(lowered), target_(target), scalars_(scalars) {
    check_scalars(lowered, scalars);
  }

  void run(std::span<void* const> tensors, Caller& /*caller*/) const override {
    check_tensors(lowered_, tensors);
    try {
      simulate(lowered_, target_, scalars_, {tensors.begin(), tensors.end()});
    } catch (const SimulationError& error) {
      if (error_translator != nullptr) error_translator(error.what());
      throw;
    }
  }

 private:
  const Program& lowered_;
  const Target& target_;
  std::vector<int64_t> scalars_;
};

class SimulatedExecutable final : public Executable {
 public:
  SimulatedExecutable(Program lowered, const Target& target) : lowered_(std::move(lowered)), target_(target) {}

  std::unique_ptr<Launch> bind(const std::vector<int64_t>& scalars) const override {
    return std::make_unique<SimulatedLaunch>(lowered_, target_, scalars);
  }

 private:
  Program lowered_;
  const Target& target_;
};

class SimulatedDevice final : public Device {
 public:
  explicit SimulatedDevice(Target target) : Device(std::move(target), "simulator") {}

 private:
  std::unique_ptr<Executable> load(const Program& program, const std::string& key) const override {
    return std::make_unique<SimulatedExecutable>(lower_program(program, target(), key), target());
  }
};

OnceMap<std::pair<std::string, int>, Device> devices;

}  // namespace

Device& simulated_device(std::string_view chip, int units) {
  if (units < 0) fail("a chip cannot have {} multiprocessors", units);
  return devices.get({std::string(chip), units}, [&] {
    Target target = gpu_target(chip);
    if (units != 0) target.units = units;
    return std::make_unique<SimulatedDevice>(std::move(target));
  });
}

Device*& current_simulation() {
  thread_local Device* device = nullptr;
  return device;
}

void on_simulation_error(void (*rethrow)(const char* message)) { error_translator = rethrow; }

}  // namespace tile
