// Launches through AMD's HIP runtime.
#include <limits>

#include "runtime/gpu_device.h"
#include "runtime/hip_driver.h"
#include "runtime/once_map.h"

namespace tile {
namespace {

using hip::driver;

// Modules, graphs' nodes and the null stream all belong to the thread's current device.
class DeviceScope {
 public:
  explicit DeviceScope(int ordinal) : ordinal_(ordinal) {
    driver().get_current_device(&previous_);
    if (previous_ != ordinal_) driver().set_current_device(ordinal_);
  }
  ~DeviceScope() {
    if (previous_ != ordinal_) driver().set_current_device.function(previous_);
  }
  DeviceScope(const DeviceScope&) = delete;
  DeviceScope& operator=(const DeviceScope&) = delete;

 private:
  int ordinal_;
  int previous_ = 0;
};

// A kernel's shared memory is declared in its code object, so a launch adds none.
class HipKernelLaunch {
 public:
  // The hardware counts a grid in threads, in 32 bits.
  HipKernelLaunch(const Kernel& kernel, gpu::Function function, const BoundKernel& bound, const Binding& /*binding*/)
      : bound_(bound),
        node_{.block = {static_cast<uint32_t>(kernel.threads), 1, 1},
              .function = function,
              .grid = gpu::checked_grid(kernel, bound, std::numeric_limits<uint32_t>::max() / kernel.threads)} {}

  void run(Frame& frame, void* stream) const {
    as_node(frame, [&](const hip::KernelNode* kernel) {
      const auto [x, y, z] = kernel->grid;
      driver().launch(kernel->function, x, y, z, kernel->block[0], 1, 1, 0, stream, kernel->parameters, nullptr);
    });
  }

  // After `previous`, unless that is null.
  gpu::GraphNode add_to(gpu::Graph graph, gpu::GraphNode previous, Frame& frame) const {
    gpu::GraphNode node = nullptr;
    as_node(frame, [&](const hip::KernelNode* kernel) {
      driver().add_kernel(&node, graph, &previous, previous != nullptr ? 1 : 0, kernel);
    });
    return node;
  }

  void update(gpu::RunnableGraph graph, gpu::GraphNode node, Frame& frame) const {
    as_node(frame, [&](const hip::KernelNode* kernel) { driver().update_kernel(graph, node, kernel); });
  }

 private:
  void as_node(Frame& frame, FunctionRef<void(const hip::KernelNode*)> use) const {
    Parameters parameters;
    bound_.append_parameters(frame, parameters);
    hip::KernelNode node = node_;
    node.parameters = parameters.data();
    use(&node);
  }

  const BoundKernel& bound_;
  hip::KernelNode node_;
};

struct Hip {
  using Context = int;
  using ContextScope = DeviceScope;
  using KernelLaunch = HipKernelLaunch;

  // Each update takes new device memory for the node's arguments, which HIP frees only with the graph.
  static constexpr int64_t kUpdatesPerGraph = 16384;

  static const gpu::ModuleCalls& modules() { return driver().modules; }
  static const gpu::GraphCalls& graphs() { return driver().graphs; }
  static bool has_graphs() { return true; }
  static void prepare(const Kernel& /*kernel*/, gpu::Function /*function*/) {}
};

std::unique_ptr<Device> open_device(int ordinal) {
  hip::DeviceProperties properties = {};
  driver().get_device_properties(&properties, ordinal);
  const std::string_view architecture = properties.architecture.data();
  Target target = gpu_target(architecture.substr(0, architecture.find(':')));
  int units = 0;
  driver().get_device_attribute(&units, hip::DeviceAttribute::Multiprocessors, ordinal);
  // An MI300A, or a partition of any chip, has fewer dies of the same size.
  target.dies = std::clamp(units * target.dies / target.units, 1, target.dies);
  target.units = units;
  return std::make_unique<gpu::GpuDevice<Hip>>(ordinal, target);
}

OnceMap<int, Device> devices;

}  // namespace

Device& hip_device(int ordinal) {
  return devices.get(ordinal, [&] { return open_device(ordinal); });
}

}  // namespace tile
