// Launches through NVIDIA's driver, in the primary context that PyTorch also uses.
#include <algorithm>
#include <bit>
#include <utility>

#include "codegen/codegen.h"
#include "runtime/binding.h"
#include "runtime/compile.h"
#include "runtime/cuda_driver.h"
#include "runtime/device.h"
#include "runtime/once_map.h"
#include "runtime/replay.h"

namespace tile {
namespace {

using cuda::driver;
using cuda::graph_driver;

constexpr int kPortableClusterSize = 8;
constexpr int kMaxMapRank = 5;
constexpr std::array<int64_t, 3> kMaxGrid = {2147483647, 65535, 65535};

// A thread may have another GPU's context or, like autograd's workers, none at all.
class ContextScope {
 public:
  explicit ContextScope(cuda::Context context) : context_(context) {
    driver().get_current_context(&previous_);
    if (previous_ != context_) driver().set_current_context(context_);
  }
  ~ContextScope() {
    if (previous_ != context_) driver().set_current_context.function(previous_);
  }
  ContextScope(const ContextScope&) = delete;
  ContextScope& operator=(const ContextScope&) = delete;

 private:
  cuda::Context context_;
  cuda::Context previous_ = nullptr;
};

// Lets this thread load code, or make and free graphs, without invalidating one that is being captured.
class RelaxedCaptureScope {
 public:
  RelaxedCaptureScope() { driver().exchange_capture_mode.function(&mode_); }
  ~RelaxedCaptureScope() { driver().exchange_capture_mode.function(&mode_); }
  RelaxedCaptureScope(const RelaxedCaptureScope&) = delete;
  RelaxedCaptureScope& operator=(const RelaxedCaptureScope&) = delete;

 private:
  cuda::CaptureMode mode_ = cuda::CaptureMode::Relaxed;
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

class KernelLaunch {
 public:
  KernelLaunch(const Kernel& kernel, cuda::Function function, const BoundKernel& bound, const Binding& binding)
      : function_(function), bound_(bound) {
    for (size_t dim = 0; dim < kMaxGrid.size(); ++dim) {
      if (bound.grid[dim] > kMaxGrid[dim]) {
        fail("kernel {} has {} blocks along dimension {} of its grid, but the GPU allows {}", kernel.name,
             bound.grid[dim], dim, kMaxGrid[dim]);
      }
      config_.grid[dim] = bound.grid[dim];
    }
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

class CudaLaunch final : public Launch {
 public:
  CudaLaunch(const Program& program, cuda::Context context, const std::vector<cuda::Function>& functions,
             const std::vector<int64_t>& scalars)
      : context_(context), binding_(program, scalars) {
    for (const BoundKernel& bound : binding_.kernels()) {
      kernels_.emplace_back(program.kernels[bound.index], functions[bound.index], bound, binding_);
    }
  }

  void run(std::span<void* const> tensors, Caller& caller) const override {
    Frame frame = binding_.begin_call(tensors, caller);
    void* stream = caller.stream();
    const ContextScope scope(context_);
    for (const KernelLaunch& kernel : kernels_) kernel.run(frame, stream);
  }

 private:
  friend class CudaReplay;

  cuda::Context context_;
  Binding binding_;
  std::vector<KernelLaunch> kernels_;
};

// The graph is built node by node. Capturing a stream would fail, and break their call, if other threads synchronised.
class CudaReplay final : public Replay, private Caller {
 public:
  explicit CudaReplay(std::span<const Launch* const> launches) {
    for (const Launch* launch : launches) {
      const auto& own = dynamic_cast<const CudaLaunch&>(*launch);
      entries_.push_back({&own});
      context_ = own.context_;
      workspace_bytes_ = std::max(workspace_bytes_, own.binding_.workspace_bytes());
    }
  }

  // A graph that is running is only freed once it has ended.
  ~CudaReplay() override {
    const RelaxedCaptureScope relaxed;
    if (runnable_ != nullptr) graph_driver().destroy_runnable.function(runnable_);
    if (graph_ != nullptr) graph_driver().destroy.function(graph_);
  }
  CudaReplay(const CudaReplay&) = delete;
  CudaReplay& operator=(const CudaReplay&) = delete;

  int64_t workspace_bytes() const override { return workspace_bytes_; }

  bool run(std::span<void* const> tensors, void* workspace, void* stream) override {
    const ContextScope scope(context_);
    cuda::CaptureStatus status = cuda::CaptureStatus::None;
    graph_driver().is_capturing(stream, &status);
    if (status != cuda::CaptureStatus::None) return false;
    workspace_ = workspace;
    if (runnable_ == nullptr) {
      build(tensors);
    } else {
      for_each_change(tensors, [&](const Entry& entry, Frame& frame) {
        for (size_t i = 0; i < entry.nodes.size(); ++i)
          entry.launch->kernels_[i].update(runnable_, entry.nodes[i], frame);
      });
    }
    graph_driver().launch(runnable_, stream);
    return true;
  }

 private:
  struct Entry {
    const CudaLaunch* launch = nullptr;
    std::vector<cuda::GraphNode> nodes;
    std::vector<void*> addresses;  // that the nodes have: the tensors', then the workspace's
  };

  void build(std::span<void* const> tensors) {
    const RelaxedCaptureScope relaxed;
    if (graph_ != nullptr) graph_driver().destroy(std::exchange(graph_, nullptr));
    graph_driver().create(&graph_, 0);
    for (Entry& entry : entries_) entry = {entry.launch};
    cuda::GraphNode last = nullptr;
    for_each_change(tensors, [&](Entry& entry, Frame& frame) {
      for (const KernelLaunch& kernel : entry.launch->kernels_)
        last = entry.nodes.emplace_back(kernel.add_to(graph_, last, frame));
    });
    graph_driver().instantiate(&runnable_, graph_, 0);
  }

  void for_each_change(std::span<void* const> tensors, FunctionRef<void(Entry&, Frame&)> point_nodes) {
    for (Entry& entry : entries_) {
      const Binding& binding = entry.launch->binding_;
      const std::span<void* const> own = tensors.first(binding.tensor_count());
      tensors = tensors.subspan(own.size());
      void* workspace = binding.workspace_bytes() > 0 ? workspace_ : nullptr;
      if (!entry.addresses.empty() && entry.addresses.back() == workspace &&
          std::equal(own.begin(), own.end(), entry.addresses.begin()))
        continue;
      Frame frame = binding.begin_call(own, *this);
      entry.addresses.clear();
      point_nodes(entry, frame);
      entry.addresses.assign(own.begin(), own.end());
      entry.addresses.push_back(workspace);
    }
  }

  void* allocate(int64_t /*bytes*/) override { return workspace_; }
  void* stream() override { internal_error("a graph's nodes have no stream"); }
  void parallel_for(int64_t /*count*/, FunctionRef<void(int64_t, int64_t)> /*body*/) override {
    internal_error("a graph runs nothing on the host");
  }

  cuda::Context context_ = nullptr;
  std::vector<Entry> entries_;
  int64_t workspace_bytes_ = 0;
  void* workspace_ = nullptr;
  cuda::Graph graph_ = nullptr;
  cuda::RunnableGraph runnable_ = nullptr;
};

cuda::Function load_function(const Kernel& kernel, const std::string& image) {
  cuda::Module module = nullptr;
  driver().load_module(&module, image.data());
  cuda::Function function = nullptr;
  driver().get_function(&function, module, symbol_name(kernel).c_str());
  driver().set_function_attribute(function, cuda::FunctionAttribute::MaxDynamicSharedBytes,
                                  static_cast<int>(kernel.shared_bytes));
  if (kernel.cluster > kPortableClusterSize) {
    driver().set_function_attribute(function, cuda::FunctionAttribute::NonPortableClusterSize, 1);
  }
  return function;
}

class CudaExecutable final : public Executable {
 public:
  CudaExecutable(CompiledProgram compiled, cuda::Context context) : compiled_(std::move(compiled)), context_(context) {
    const RelaxedCaptureScope relaxed;
    const ContextScope scope(context);
    for (size_t i = 0; i < compiled_.images.size(); ++i) {
      functions_.push_back(load_function(compiled_.signature.kernels[i], compiled_.images[i]));
    }
  }

  std::unique_ptr<Launch> bind(const std::vector<int64_t>& scalars) const override {
    return std::make_unique<CudaLaunch>(compiled_.signature, context_, functions_, scalars);
  }

 private:
  CompiledProgram compiled_;
  cuda::Context context_;
  std::vector<cuda::Function> functions_;
};

class CudaDevice final : public Device {
 public:
  CudaDevice(int handle, const Target& target, std::string_view lowering)
      : Device(target, format("{} {}", toolchain_id(target), lowering)) {
    driver().retain_primary_context(&context_, handle);
  }

 private:
  std::unique_ptr<Executable> load(const Program& program, const std::string& key) const override {
    return std::make_unique<CudaExecutable>(compile_program(program, target(), key), context_);
  }

  cuda::Context context_ = nullptr;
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
  return std::make_unique<CudaDevice>(handle, target, lowering);
}

OnceMap<std::pair<int, std::string>, Device> devices;

}  // namespace

std::unique_ptr<Replay> make_replay(std::span<const Launch* const> launches) {
  if (launches.empty() || dynamic_cast<const CudaLaunch*>(launches.front()) == nullptr) return nullptr;
  int version = 0;
  driver().get_version(&version);
  return version < cuda::GraphDriver::kOldestVersion ? nullptr : std::make_unique<CudaReplay>(launches);
}

Device& cuda_device(int ordinal, std::string_view lowering) {
  return devices.get({ordinal, std::string(lowering)}, [&] { return open_device(ordinal, lowering); });
}

}  // namespace tile
