#include <gmock/gmock.h>

#include <bit>

#include "ir/text.h"
#include "mock_hip/mock_hip.h"
#include "runtime/disk_cache.h"
#include "runtime/hip_driver.h"
#include "runtime/replay.h"

namespace tile {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::ThrowsMessage;

static_assert(sizeof(hip::DeviceProperties) == sizeof(hipDeviceProp_t));
static_assert(sizeof(hip::KernelNode) == sizeof(hipKernelNodeParams));

void* address(uintptr_t value) { return std::bit_cast<void*>(value); }

class HipRuntime : public testing::Test, protected Caller {
 protected:
  void SetUp() override { enable_disk_cache(false); }
  void TearDown() override { enable_disk_cache(true); }

  // On a GPU that is not the thread's current one.
  static std::unique_ptr<Launch> fill(int64_t blocks, float value = 0) {
    const Program program = parse_program(R"(
      scalar blocks: i32 in 0..100000000
      scalar value: f32
      tensor y: f32[128]
      kernel "fill" grid [blocks, 2, 3] threads 128 { y[thread_index()] = value })");
    return hip_device(mock_hip::kMi300a).compile(program).bind({blocks, std::bit_cast<int32_t>(value)});
  }

  void* stream() override { return address(0x5000); }
  void* allocate(int64_t /*bytes*/) override { return nullptr; }
  void parallel_for(int64_t count, FunctionRef<void(int64_t, int64_t)> body) override { body(0, count); }
};

TEST_F(HipRuntime, TheTargetComesFromTheGpu) {
  EXPECT_EQ(hip::runtime_version(), format("{}.{}", HIP_VERSION_MAJOR, HIP_VERSION_MINOR));
  const Target& large = hip_device(mock_hip::kMi300x).target();
  const Target& small = hip_device(mock_hip::kMi300a).target();
  EXPECT_EQ(std::tie(large.name, large.units, large.dies), std::tuple("gfx942", 304, 8));
  EXPECT_EQ(std::tie(small.name, small.units, small.dies), std::tuple("gfx942", 228, 6));
  EXPECT_THAT([] { hip_device(mock_hip::kRadeon); }, ThrowsMessage<Error>(HasSubstr("not support the GPU 'gfx1100'")));
  EXPECT_THAT([] { hip_device(7); },
              ThrowsMessage<Error>(HasSubstr("HIP error 101 in hipGetDevicePropertiesR0600: invalid device ordinal")));
}

TEST_F(HipRuntime, LaunchesCarryGridStreamAndArguments) {
  int launches = 0;
  mock_hip::on_launch = [&](const hipKernelNodeParams& kernel, hipStream_t on) {
    EXPECT_EQ(std::tie(kernel.gridDim.x, kernel.gridDim.y, kernel.gridDim.z), std::tuple(77, 2, 3));
    EXPECT_EQ(std::tie(kernel.blockDim.x, kernel.blockDim.y, kernel.blockDim.z), std::tuple(128, 1, 1));
    EXPECT_EQ(on, stream());
    EXPECT_EQ(*static_cast<uintptr_t*>(kernel.kernelParams[0]), 0x1000);
    EXPECT_EQ(*static_cast<float*>(kernel.kernelParams[1]), 1.5F);
    ++launches;
    return hipSuccess;
  };
  fill(77, 1.5F)->run(std::array{address(0x1000)}, *this);
  EXPECT_EQ(launches, 1);
  int current = -1;
  EXPECT_EQ(hipGetDevice(&current), hipSuccess);
  EXPECT_EQ(current, mock_hip::kMi300x);
}

TEST_F(HipRuntime, EmptyGridsAreSkippedAndFailuresReportedOnce) {
  mock_hip::on_launch = [](auto&&...) { return hipErrorLaunchFailure; };
  const auto run = [&](int64_t blocks) { fill(blocks)->run(std::array{address(0x1000)}, *this); };
  EXPECT_NO_THROW(run(0));
  EXPECT_THAT([&] { run((1 << 25) - 1); }, ThrowsMessage<Error>(HasSubstr("HIP error 719 in hipModuleLaunchKernel")));
  EXPECT_EQ(hipGetLastError(), hipSuccess);
  EXPECT_THAT([&] { run(1 << 25); }, ThrowsMessage<Error>(HasSubstr("fill has 33554432 blocks along dimension 0")));
}

TEST_F(HipRuntime, AReplayIsAChainThatIsBuiltAnewAfterManyUpdates) {
  constexpr int kCalls = 40000;
  const auto first = fill(77);
  const auto second = fill(5);
  auto replay = make_replay(std::array<const Launch*, 2>{first.get(), second.get()});
  const auto& nodes = mock_hip::launched_nodes;
  for (uintptr_t call = 1; call <= kCalls; ++call) {
    ASSERT_TRUE(replay->run(std::array{address(0x1000), address(call * 256)}, nullptr, stream()));
    ASSERT_EQ(std::tie(nodes.at(0)->first_parameter, nodes.at(1)->first_parameter), std::tuple(0x1000, call * 256));
  }
  EXPECT_EQ(std::tie(nodes[1]->kernel.gridDim.x, nodes[1]->kernel.blockDim.x), std::tuple(5, 128));
  EXPECT_THAT(nodes[0]->earlier, ElementsAre());
  EXPECT_THAT(nodes[1]->earlier, ElementsAre(nodes[0]));
  EXPECT_THAT(mock_hip::most_updates, testing::AllOf(testing::Gt(1000), testing::Lt(kCalls / 2)));

  mock_hip::captured_stream = static_cast<hipStream_t>(address(0x6000));
  EXPECT_FALSE(replay->run(std::array{address(0x1000), address(0x2000)}, nullptr, address(0x6000)));
  replay.reset();
  EXPECT_EQ(mock_hip::live_graphs, 0);
}

}  // namespace
}  // namespace tile
