// Launches through NVIDIA's driver, in the primary context that PyTorch also uses.
#include <algorithm>
#include <bit>
#include <limits>
#include <utility>

#include "runtime/cuda_driver.h"
#include "runtime/gpu_device.h"
#include "runtime/once_map.h"

namespace tile {
namespace {

using cuda::driver;
using cuda::graph_driver;

constexpr int kPortableClusterSize = 8;
constexpr int kMaxMapRank = 5;

// A thread may have another GPU's context or, like autograd's workers, none at all.
class CudaContextScope {
 public:
  explicit CudaContextScope(cuda::Context context) : context_(context) {
    driver().get_current_context(&previous_);
    if (previous_ != context_) driver().set_current_context(context_);
  }
  ~CudaContextScope() {
    if (previous_ != context_) driver().set_current_context.function(previous_);
  }
  CudaContextScope(const CudaContextScope&) = delete;
  CudaContextScope& operator=(const CudaContextScope&) = delete;

 private:
  cuda::Context context_;
  cuda::Context previous_ = nullptr;
};

// The engine adds only f32. Of other types it moves the bits, so the size is all that matters.
cuda::DataType data_type_for(Scalar scalar) {
  if (scalar == Scalar::F32) return cuda::DataType::F32;
  switch (byte_size(scalar)) {
    case 1: return cuda::DataType::U8;
    case 2: return cuda::DataType::U16;
    case 4: return cuda::DataType::U32;
    default: return cuda::DataType::U64;
  }
}

cuda::Swizzle swizzle_for(int bytes) {
  switch (bytes) {
    case 0: return cuda::Swizzle::None;
    case 32: return cuda::Swizzle::Bytes32;
    case 64: return cuda::Swizzle::Bytes64;
    case 128: return cuda::Swizzle::Bytes128;
    default: internal_error("a tensor map's swizzle spans 32, 64 or 128 bytes");
  }
}

// A tensor map with all but its address.
class BoundTensorMap {
 public:
  BoundTensorMap(const TensorMap& map, const Binding& binding)
      : slot_(binding.slot_of(map.buffer)),
        type_(data_type_for(map.buffer->scalar)),
        swizzle_(swizzle_for(map.swizzle_bytes)),
        rank_(map.dims.size()) {
    ensure(rank_ >= 1 && rank_ <= kMaxMapRank, "a tensor map has one to five dimensions");
    for (size_t i = 0; i < rank_; ++i) {
      const int64_t extent = binding.value_of(map.buffer->shape[map.dims[i]]);
      const int64_t stride = binding.value_of(map.buffer->strides[map.dims[i]]) * byte_size(map.buffer->scalar);
      empty_ |= extent <= 0;
      extents_[i] = extent;
      // The driver checks even a stride that is never taken.
      strides_[i] = extent == 1 ? round_up(stride, 16) : stride;
      box_[i] = map.box[i];
    }
  }

  // The driver cannot describe an empty tensor. Its map stays blank, and kernels must not copy through it.
  void encode(const Frame& frame, cuda::EncodedTensorMap& encoded) const {
    static constexpr std::array<uint32_t, kMaxMapRank> kEveryElement = {1, 1, 1, 1, 1};
    if (empty_) return;
    driver().encode_tensor_map(&encoded, type_, rank_, std::bit_cast<void*>(frame[slot_]), extents_.data(),
                               &strides_[1], box_.data(), kEveryElement.data(), cuda::Interleave::None, swizzle_,
                               cuda::L2Promotion::Bytes128, cuda::OutOfBoundsFill::Zero);
  }

 private:
  size_t slot_;
  cuda::DataType type_;
  cuda::Swizzle swizzle_;
  uint32_t rank_;
  bool empty_ = false;
  std::array<uint64_t, kMaxMapRank> extents_ = {};
  std::array<uint64_t, kMaxMapRank> strides_ = {};
  std::array<uint32_t, kMaxMapRank> box_ = {};
};

class CudaKernelLaunch {
 public:
  CudaKernelLaunch(const Kernel& kernel, cuda::Function function, const BoundKernel& bound, const Binding& binding)
      : function_(function), bound_(bound) {
    config_.grid = gpu::checked_grid(kernel, bound, std::numeric_limits<int32_t>::max());
    config_.block = {static_cast<uint32_t>(kernel.threads), 1, 1};
    config_.shared_bytes = kernel.shared_bytes;
    if (kernel.cluster > 1) {
      attributes_.push_back({cuda::LaunchAttributeId::ClusterDimension, {static_cast<uint32_t>(kernel.cluster), 1, 1}});
    }
    if (kernel.cooperative) attributes_.push_back({cuda::LaunchAttributeId::Cooperative, {1}});
    if (kernel.overlaps_predecessor) {
      attributes_.push_back({cuda::LaunchAttributeId::ProgrammaticStreamSerialization, {1}});
    }
    for (const TensorMap& map : kernel.tensor_maps) maps_.emplace_back(map, binding);
  }

  void run(Frame& frame, void* stream) const {
    cuda::LaunchConfig config = config_;
    config.stream = stream;
    config.attributes = attributes_.data();
    config.attribute_count = attributes_.size();
    with_parameters(frame, [&](void** parameters) { driver().launch(&config, function_, parameters, nullptr); });
  }

  // After `previous`, unless that is null.
  cuda::GraphNode add_to(cuda::Graph graph, cuda::GraphNode previous, Frame& frame) const {
    cuda::GraphNode node = nullptr;
    as_node(frame,
            [&](const cuda::KernelNode* kernel) { graph_driver().add_kernel(&node, graph, nullptr, 0, kernel); });
    cuda::GraphEdge edge = {};
    for (const cuda::LaunchAttribute& attribute : attributes_) {
      if (attribute.id == cuda::LaunchAttributeId::ProgrammaticStreamSerialization) {
        edge = cuda::kProgrammaticEdge;
      } else {
        graph_driver().set_attribute(node, attribute.id, attribute.value.data());
      }
    }
    if (previous != nullptr) graph_driver().add_edges(graph, &previous, &node, &edge, 1);
    return node;
  }

  void update(cuda::RunnableGraph graph, cuda::GraphNode node, Frame& frame) const {
    as_node(frame, [&](const cuda::KernelNode* kernel) { graph_driver().update_kernel(graph, node, kernel); });
  }

 private:
  void with_parameters(Frame& frame, FunctionRef<void(void**)> use) const {
    llvm::SmallVector<cuda::EncodedTensorMap, 8> encoded(maps_.size());
    Parameters parameters;
    for (size_t i = 0; i < maps_.size(); ++i) {
      maps_[i].encode(frame, encoded[i]);
      parameters.push_back(&encoded[i]);
    }
    bound_.append_parameters(frame, parameters);
    use(parameters.data());
  }

  void as_node(Frame& frame, FunctionRef<void(const cuda::KernelNode*)> use) const {
    with_parameters(frame, [&](void** parameters) {
      const cuda::KernelNode node = {function_, config_.grid, config_.block, config_.shared_bytes, parameters};
      use(&node);
    });
  }

  cuda::Function function_;
  const BoundKernel& bound_;
  cuda::LaunchConfig config_ = {};
  std::vector<cuda::LaunchAttribute> attributes_;
  std::vector<BoundTensorMap> maps_;
};

struct Cuda {
  using Context = cuda::Context;
  using ContextScope = CudaContextScope;
  using KernelLaunch = CudaKernelLaunch;

  static constexpr int64_t kUpdatesPerGraph = std::numeric_limits<int64_t>::max();

  static const gpu::ModuleCalls& modules() { return driver().modules; }
  static const gpu::GraphCalls& graphs() { return graph_driver().graphs; }

  static bool has_graphs() {
    int version = 0;
    driver().get_version(&version);
    return version >= cuda::GraphDriver::kOldestVersion;
  }

  static void prepare(const Kernel& kernel, cuda::Function function) {
    driver().set_function_attribute(function, cuda::FunctionAttribute::MaxDynamicSharedBytes,
                                    static_cast<int>(kernel.shared_bytes));
    if (kernel.cluster > kPortableClusterSize) {
      driver().set_function_attribute(function, cuda::FunctionAttribute::NonPortableClusterSize, 1);
    }
  }
};

std::unique_ptr<Device> open_device(int ordinal, std::string_view lowering) {
  int handle = 0;
  driver().get_device(&handle, ordinal);
  const auto attribute = [&](cuda::DeviceAttribute which) {
    int value = 0;
    driver().get_device_attribute(&value, which, handle);
    return value;
  };
  const int major = attribute(cuda::DeviceAttribute::CapabilityMajor);
  const int minor = attribute(cuda::DeviceAttribute::CapabilityMinor);
  if (major < 8) {
    fail(
        "cuda:{} has compute capability {}.{}, but torch_tile needs 8.0 (Ampere) or later. Use another GPU or the CPU.",
        ordinal, major, minor);
  }
  const Target chip = gpu_target(major == 9 && minor == 0 ? "sm_90a" : format("sm_{}{}", major, minor));
  Target target = lowering.empty() ? chip : gpu_target(lowering);
  if (target.vendor != Vendor::Nvidia) fail("cuda:{} cannot run code for {}", ordinal, lowering);
  target.name = chip.name;
  target.units = attribute(cuda::DeviceAttribute::Multiprocessors);
  target.shared_bytes_per_block = std::min(target.shared_bytes_per_block, chip.shared_bytes_per_block);
  target.shared_bytes_per_unit = std::min(target.shared_bytes_per_unit, chip.shared_bytes_per_unit);
  cuda::Context context = nullptr;
  driver().retain_primary_context(&context, handle);
  return std::make_unique<gpu::GpuDevice<Cuda>>(context, target, lowering);
}

OnceMap<std::pair<int, std::string>, Device> devices;

}  // namespace

Device& cuda_device(int ordinal, std::string_view lowering) {
  return devices.get({ordinal, std::string(lowering)}, [&] { return open_device(ordinal, lowering); });
}

}  // namespace tile
