#include "gpu.h"

#include <bit>
#include <cmath>
#include <cstring>
#include <expected>
#include <iostream>
#include <limits>
#include <optional>
#include <random>

#include "ir/text.h"
#include "runtime/cuda_driver.h"
#include "runtime/disk_cache.h"
#include "runtime/hip_driver.h"

namespace tile::testing {
namespace {

struct Gpu {
  Device* device;
  gpu::Call<void**, size_t> allocate;
  gpu::Call<void*> free;
  gpu::Call<void*, const void*, size_t> upload;
  gpu::Call<void*, const void*, size_t> download;
};

Gpu open_nvidia() {
  Device& device = cuda_device(0);
  int handle = 0;
  cuda::Context context = nullptr;
  cuda::driver().get_device(&handle, 0);
  cuda::driver().retain_primary_context(&context, handle);
  cuda::driver().set_current_context(context);
  using cuda::symbol;
  return {&device, symbol("cuMemAlloc_v2"), symbol("cuMemFree_v2"), symbol("cuMemcpyHtoD_v2"),
          symbol("cuMemcpyDtoH_v2")};
}

Gpu open_amd() {
  using hip::symbol;
  return {&hip_device(0), symbol("hipMalloc"), symbol("hipFree"), symbol("hipMemcpyHtoD"), symbol("hipMemcpyDtoH")};
}

std::expected<Gpu, std::string> find_gpu() {
  enable_disk_cache(false);
  std::string reasons;
  for (const auto open : {open_nvidia, open_amd}) {
    try {
      const Gpu gpu = open();
      std::cout << format("Running on {} with {} units\n", gpu.device->target().name, gpu.device->target().units);
      return gpu;
    } catch (const Error& error) {
      reasons += format("\n{}", error.what());
    }
  }
  return std::unexpected(reasons);
}

const std::expected<Gpu, std::string>& found() {
  static const auto gpu = find_gpu();
  return gpu;
}

// The element is the low bytes.
uint64_t encode(Scalar scalar, double value) {
  if (!is_float(scalar)) return static_cast<int64_t>(value);
  if (is_float8(scalar)) return float8_bits(scalar, value);
  if (scalar == Scalar::F64) return std::bit_cast<uint64_t>(value);
  const auto rounded = static_cast<float>(round_to(scalar, value));
  if (scalar == Scalar::F16) return std::bit_cast<uint16_t>(static_cast<_Float16>(rounded));
  return std::bit_cast<uint32_t>(rounded) >> (scalar == Scalar::BF16 ? 16 : 0);
}

double decode(Scalar scalar, uint64_t bits) {
  if (!is_float(scalar)) return static_cast<double>(wrap_to(scalar, static_cast<int64_t>(bits)));
  if (is_float8(scalar)) return float8_value(scalar, bits);
  if (scalar == Scalar::F64) return std::bit_cast<double>(bits);
  if (scalar == Scalar::F16) return std::bit_cast<_Float16>(static_cast<uint16_t>(bits));
  return std::bit_cast<float>(static_cast<uint32_t>(bits << (scalar == Scalar::BF16 ? 16 : 0)));
}

class NullStreamCaller final : public Caller {
 public:
  void* stream() override { return nullptr; }
  void* allocate(int64_t bytes) override {
    return workspace_.emplace(Scalar::I64, std::vector<double>(ceil_div(bytes, 8), -1)).address();
  }
  void parallel_for(int64_t count, FunctionRef<void(int64_t, int64_t)> body) override { body(0, count); }

 private:
  std::optional<Tensor> workspace_;  // freeing it waits for the kernels
};

}  // namespace

Tensor::Tensor(Scalar scalar, const std::vector<double>& values) : scalar_(scalar), count_(values.size()) {
  const size_t size = byte_size(scalar);
  std::vector<char> bytes(count_ * size);
  for (size_t i = 0; i < count_; ++i) {
    const uint64_t bits = encode(scalar, values[i]);
    std::memcpy(&bytes[i * size], &bits, size);
  }
  found()->allocate(&address_, bytes.size());
  found()->upload(address_, bytes.data(), bytes.size());
}

Tensor::~Tensor() { found()->free.function(address_); }

Tensor Tensor::random(Scalar scalar, int64_t count) {
  static std::mt19937 generator(std::mt19937::default_seed);
  std::uniform_real_distribution<double> uniform(-1, 1);
  std::vector<double> values(count);
  for (double& value : values) value = uniform(generator) * (is_float(scalar) ? 1 : 100);
  return {scalar, values};
}

Tensor Tensor::unwritten(Scalar scalar, int64_t count) {
  return {scalar, std::vector<double>(count, is_float(scalar) ? std::numeric_limits<double>::quiet_NaN() : -1)};
}

std::vector<double> Tensor::values() const {
  const size_t size = byte_size(scalar_);
  std::vector<char> bytes(count_ * size);
  found()->download(bytes.data(), address_, bytes.size());
  std::vector<double> values(count_);
  for (size_t i = 0; i < count_; ++i) {
    uint64_t bits = 0;
    std::memcpy(&bits, &bytes[i * size], size);
    values[i] = decode(scalar_, bits);
  }
  return values;
}

void OnGpu::SetUp() {
  if (!found()) GTEST_SKIP() << "no GPU:" << found().error();
}

Device& OnGpu::device() { return *found()->device; }

void OnGpu::run(const Program& program, const std::vector<int64_t>& scalars, const std::vector<void*>& tensors) {
  NullStreamCaller caller;
  device().compile(program).bind(scalars)->run(tensors, caller);
}

void OnGpu::run(std::string_view text, const std::vector<void*>& tensors) { run(parse_program(text), {}, tensors); }

void expect_close(const std::vector<double>& actual, const std::vector<double>& expected, double relative,
                  double absolute) {
  ASSERT_EQ(actual.size(), expected.size());
  for (size_t i = 0; i < actual.size(); ++i) {
    if (actual[i] == expected[i] || (std::isnan(actual[i]) && std::isnan(expected[i]))) continue;
    ASSERT_NEAR(actual[i], expected[i], absolute + relative * std::abs(expected[i])) << "at element " << i;
  }
}

double roundoff(Scalar scalar) {
  return std::ldexp(1, scalar == Scalar::F64 ? -53 : scalar == Scalar::F32 ? -24 : scalar == Scalar::F16 ? -11 : -8);
}

}  // namespace tile::testing
