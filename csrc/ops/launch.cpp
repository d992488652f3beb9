#include "ops/launch.h"

#include <ATen/EmptyTensor.h>
#include <ATen/Parallel.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/DeviceGuard.h>
#include <torch/csrc/stable/c/shim.h>

#include <atomic>

#include "runtime/once_map.h"

namespace tile {
namespace {

OnceMap<std::string, std::string> chip_names;
std::atomic<const std::string*> forced_lowering = nullptr;

c10::Allocator* allocator_for(c10::Device place) {
  return place.is_cpu() ? c10::GetCPUAllocator() : at::detail::getCUDAHooks().getCUDADeviceAllocator();
}

// The CUDA allocator serves the current device.
c10::OptionalDeviceGuard make_current(c10::Device place) {
  return c10::OptionalDeviceGuard(place.is_cpu() ? std::nullopt : std::optional(place));
}

class TorchCaller final : public Caller {
 public:
  explicit TorchCaller(c10::Device place) : place_(place) {}

  void* stream() override { return current_stream(place_); }

  // Freed while the kernels are still queued, which is safe: the allocator reuses it only later on the same stream.
  void* allocate(int64_t bytes) override {
    workspace_ = allocate_bytes(bytes, place_);
    return workspace_.get();
  }

  // at::parallel_for is inline, and would use our compiler's OpenMP instead of PyTorch's thread pool.
  void parallel_for(int64_t count, FunctionRef<void(int64_t, int64_t)> body) override {
    const auto run_range = [](int64_t begin, int64_t end, void* context) {
      (*static_cast<FunctionRef<void(int64_t, int64_t)>*>(context))(begin, end);
    };
    TORCH_CHECK(torch_parallel_for(0, count, 1, run_range, &body) == AOTI_TORCH_SUCCESS,
                "torch_tile: a CPU kernel could not get its scratch memory");
  }

 private:
  c10::Device place_;
  c10::DataPtr workspace_;
};

// All that decides which device serves a place.
struct Choice {
  c10::Device place = c10::kMeta;
  int threads = 0;
  const std::string* lowering = nullptr;

  bool operator==(const Choice&) const = default;
};

Device& find_device(const Choice& choice) {
  if (choice.place.is_cpu()) return host_device(choice.threads);
  TORCH_CHECK(choice.place.is_cuda(), "torch_tile cannot run on ", choice.place, ". Use CPU or CUDA tensors.");
  // PyTorch for ROCm calls AMD's GPUs cuda too.
  if (at::detail::getCUDAHooks().hasROCM()) return hip_device(choice.place.index());
  return cuda_device(choice.place.index(), choice.lowering != nullptr ? *choice.lowering : "");
}

}  // namespace

Device& device_for(c10::Device place) {
  if (place.is_cpu() && current_simulation() != nullptr) return *current_simulation();
  thread_local Choice last_choice;
  thread_local Device* last_device = nullptr;
  const Choice choice = {place, place.is_cpu() ? at::get_num_threads() : 0, forced_lowering};
  if (last_device == nullptr || choice != last_choice) {
    last_device = &find_device(choice);
    last_choice = choice;
  }
  return *last_device;
}

void force_lowering(const std::string& chip) {
  forced_lowering = &chip_names.get(chip, [&] { return std::make_unique<std::string>(chip); });
}

void run_on(c10::Device place, const Launch& launch, std::span<void* const> tensors) {
  TorchCaller caller(place);
  launch.run(tensors, caller);
}

at::TensorBase allocate_tensor(c10::IntArrayRef sizes, c10::ScalarType dtype, c10::Device place) {
  const auto guard = make_current(place);
  const c10::DispatchKeySet keys(place.is_cpu() ? c10::DispatchKey::CPU : c10::DispatchKey::CUDA);
  return at::detail::empty_generic(sizes, allocator_for(place), keys, dtype, std::nullopt);
}

c10::DataPtr allocate_bytes(int64_t bytes, c10::Device place) {
  const auto guard = make_current(place);
  return allocator_for(place)->allocate(bytes);
}

void* current_stream(c10::Device place) {
  return c10::impl::getDeviceGuardImpl(place.type())->getStream(place).native_handle();
}

void check_storage(std::string_view name, const at::TensorBase& tensor) {
  if (!tensor.defined() || tensor._is_zerotensor()) return;
  const size_t needed =
      at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.itemsize(), tensor.storage_offset());
  TORCH_CHECK(needed <= tensor.storage().nbytes(), name, " is ", tensor.sizes(), " and needs ", needed,
              " bytes, but its storage has ", tensor.storage().nbytes(), ". Resize the storage and fill it again.");
}

std::optional<Scalar> scalar_for(c10::ScalarType dtype) {
  switch (dtype) {
    case c10::kBool: return Scalar::Bool;
    case c10::kChar: return Scalar::I8;
    case c10::kByte: return Scalar::U8;
    case c10::kShort: return Scalar::I16;
    case c10::kUInt16: return Scalar::U16;
    case c10::kInt: return Scalar::I32;
    case c10::kUInt32: return Scalar::U32;
    case c10::kLong: return Scalar::I64;
    case c10::kUInt64: return Scalar::U64;
    case c10::kFloat8_e4m3fn: return Scalar::E4M3;
    case c10::kFloat8_e5m2: return Scalar::E5M2;
    case c10::kFloat8_e4m3fnuz: return Scalar::E4M3FNUZ;
    case c10::kFloat8_e5m2fnuz: return Scalar::E5M2FNUZ;
    case c10::kHalf: return Scalar::F16;
    case c10::kBFloat16: return Scalar::BF16;
    case c10::kFloat: return Scalar::F32;
    case c10::kDouble: return Scalar::F64;
    default: return std::nullopt;
  }
}

}  // namespace tile
