#include "sim/simulator.h"

#include <atomic>
#include <deque>

#include "ir/verifier.h"
#include "ir/walk.h"
#include "sim/cluster.h"
#include "sim/launch.h"

namespace tile {
namespace {

sim::ScalarValues bind_scalars(const Program& program, const std::vector<int64_t>& scalars) {
  sim::ScalarValues values;
  for (size_t i = 0; i < scalars.size(); ++i) {
    const Expr& variable = program.scalars[i];
    const Scalar scalar = variable->type.scalar;
    int64_t value = scalars[i];
    if (is_float(scalar)) {
      if (byte_size(scalar) < 8) value &= (int64_t{1} << 8 * byte_size(scalar)) - 1;
    } else {
      if (variable->is_data) value = wrap_to(scalar, value);
      if (!sim::satisfies(variable->bounds, value)) {
        throw SimulationError(format("scalar {} is {}, but was promised to be {}", variable->name, value,
                                     sim::promise_text(variable->bounds)));
      }
    }
    values[variable.get()] = value;
  }
  if (program.nonce.defined()) {
    // Odd multiples of an odd number are distinct and never zero.
    static std::atomic<uint64_t> calls = 0;
    values[program.nonce.get()] = static_cast<int64_t>((2 * calls++ + 1) * 0x9E3779B97F4A7C15);
  }
  return values;
}

std::vector<sim::GlobalArray> bind_buffers(const Program& program, const sim::ScalarValues& scalars,
                                           const std::vector<void*>& tensors) {
  std::vector<sim::GlobalArray> arrays;
  for (size_t i = 0; i < tensors.size(); ++i) {
    const Buffer& tensor = program.tensors[i];
    const sim::GlobalArray& array = arrays.emplace_back(tensor, scalars, tensors[i]);
    if (array.bytes > 0 && (array.data == nullptr || array.address() % tensor->alignment != 0)) {
      throw SimulationError(format("tensor {} is at address {:#x}, but was promised to be memory aligned to {} bytes",
                                   tensor->name, array.address(), tensor->alignment));
    }
  }
  for (const Buffer& workspace : program.workspaces) arrays.emplace_back(workspace, scalars);
  for (const Kernel& kernel : program.kernels) {
    for (const Buffer& buffer : buffers_in(kernel.body)) {
      if (buffer->is_absolute()) arrays.emplace_back(buffer, scalars, nullptr);
    }
  }
  return arrays;
}

// All clusters run to each grid barrier in turn. To global memory, that is like the end of one launch.
void run_cooperatively(sim::Launch& launch) {
  std::deque<sim::Cluster> clusters;
  for (int64_t index = 0; index < launch.clusters(); ++index) clusters.emplace_back(launch, index);
  while (true) {
    std::vector<sim::Cluster*> waiting;
    for (sim::Cluster& cluster : clusters) {
      if (!cluster.run()) waiting.push_back(&cluster);
    }
    if (waiting.empty()) return;
    if (waiting.size() != clusters.size()) waiting.front()->report_deadlock();
    for (sim::GlobalArray& array : launch.arrays) array.history.forget_accesses();
    for (sim::Cluster& cluster : clusters) cluster.pass_grid_barrier();
  }
}

}  // namespace

void simulate(const Program& lowered, const Target& target, const std::vector<int64_t>& scalars,
              const std::vector<void*>& tensors) {
  if (target.vendor == Vendor::Host) fail("the simulator runs GPU code, and {} is the host", target.name);
  if (scalars.size() != lowered.scalars.size() || tensors.size() != lowered.tensors.size()) {
    fail("the program takes {} scalars and {} tensors, and was given {} and {}", lowered.scalars.size(),
         lowered.tensors.size(), scalars.size(), tensors.size());
  }
  verify(lowered, Stage::Thread);
  const sim::ScalarValues values = bind_scalars(lowered, scalars);
  std::vector<sim::GlobalArray> arrays = bind_buffers(lowered, values, tensors);
  for (const Kernel& kernel : lowered.kernels) {
    sim::Launch launch(kernel, target, values, arrays);
    if (kernel.cooperative) {
      run_cooperatively(launch);
    } else {
      for (int64_t index = 0; index < launch.clusters(); ++index) sim::Cluster(launch, index).run();
    }
  }
}

}  // namespace tile
