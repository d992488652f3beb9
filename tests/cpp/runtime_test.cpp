#include <gmock/gmock.h>
#include <sys/resource.h>

#include <bit>
#include <csignal>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <map>
#include <set>

#include "ir/text.h"
#include "kernels/gemm.h"
#include "mock_cuda/mock_cuda.h"
#include "passes/pipeline.h"
#include "runtime/compile.h"
#include "runtime/cuda_driver.h"
#include "runtime/device.h"
#include "runtime/disk_cache.h"
#include "runtime/replay.h"

namespace tile {
namespace {

namespace fs = std::filesystem;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::ThrowsMessage;

template <class Ours, class Theirs>
constexpr bool matches(Ours ours, Theirs theirs) {
  return sizeof(Ours) == sizeof(Theirs) && static_cast<int>(ours) == static_cast<int>(theirs);
}

// The declarations that the mock driver does not exercise.
static_assert(sizeof(cuda::LaunchConfig) == sizeof(CUlaunchConfig));
static_assert(sizeof(cuda::LaunchAttribute) == sizeof(CUlaunchAttribute));
static_assert(sizeof(cuda::KernelNode) == sizeof(CUDA_KERNEL_NODE_PARAMS));
static_assert(sizeof(cuda::GraphEdge) == sizeof(CUgraphEdgeData));
static_assert(sizeof(cuda::EncodedTensorMap) == sizeof(CUtensorMap));
static_assert(matches(cuda::FunctionAttribute::NonPortableClusterSize,
                      CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED));
static_assert(matches(cuda::DataType::U8, CU_TENSOR_MAP_DATA_TYPE_UINT8));
static_assert(matches(cuda::DataType::U32, CU_TENSOR_MAP_DATA_TYPE_UINT32));
static_assert(matches(cuda::DataType::U64, CU_TENSOR_MAP_DATA_TYPE_UINT64));
static_assert(matches(cuda::DataType::F32, CU_TENSOR_MAP_DATA_TYPE_FLOAT32));
static_assert(matches(cuda::Swizzle::None, CU_TENSOR_MAP_SWIZZLE_NONE));
static_assert(matches(cuda::Swizzle::Bytes32, CU_TENSOR_MAP_SWIZZLE_32B));
static_assert(matches(cuda::Swizzle::Bytes64, CU_TENSOR_MAP_SWIZZLE_64B));

constexpr std::string_view kProgram = R"(
scalar rows: i32 in 0..1000000
scalar alpha: f32
nonce token: i64 data
tensor y: f32[rows, 128]
workspace unused: u8[100]
workspace tokens: i64[128]
kernel "fill" grid [2, rows, 3] threads 128 cluster 2 {
  y[block_index(1), thread_index()] = alpha
  tokens[thread_index()] = token
})";

void* address(uintptr_t value) { return std::bit_cast<void*>(value); }

class FakeCaller final : public Caller {
 public:
  static constexpr uintptr_t kStream = 0x5000;
  static constexpr uintptr_t kWorkspace = 0x70000;
  int64_t allocated = 0;

  void* stream() override { return address(kStream); }
  void* allocate(int64_t bytes) override {
    allocated = bytes;
    return address(kWorkspace);
  }
  void parallel_for(int64_t count, FunctionRef<void(int64_t, int64_t)> body) override { body(0, count); }
};

class Runtime : public testing::Test {
 protected:
  void SetUp() override {
    std::string pattern = fs::temp_directory_path() / "tile-XXXXXX";
    ASSERT_NE(mkdtemp(pattern.data()), nullptr);
    folder_ = pattern;
    setenv("TORCH_TILE_CACHE_DIR", folder_.c_str(), 1);
  }

  void TearDown() override {
    mock_cuda::on_launch = nullptr;
    fs::remove_all(folder_);
  }

  // Compiles kProgram, and says whether it came from the disk.
  bool is_cached() {
    const int64_t before = compile_counts().loaded_from_disk;
    const CompiledProgram compiled = compile_program(program_, target_, key_);
    EXPECT_THAT(compiled.images, ElementsAre(testing::StartsWith("\177ELF")));
    EXPECT_EQ(compiled.signature.kernels.at(0).cluster, 2);
    return compile_counts().loaded_from_disk > before;
  }

  fs::path folder_;
  Program program_ = parse_program(kProgram);
  Target target_ = gpu_target("sm_90a");
  std::string key_ = program_key(program_, target_, "toolchain");
  FakeCaller caller_;
};

TEST_F(Runtime, KeysCoverProgramTargetAndToolchain) {
  Program other = program_;
  other.kernels[0].blocks_per_unit = 2;
  const std::set keys = {key_, program_key(other, target_, "toolchain"),
                         program_key(program_, gpu_target("sm_80"), "toolchain"),
                         program_key(program_, target_, "new")};
  EXPECT_EQ(keys.size(), 4);
  EXPECT_EQ(program_key(parse_program(kProgram), target_, "toolchain"), key_);
  EXPECT_NE(cache_key({"ab", "c"}), cache_key({"a", "bc"}));
}

TEST_F(Runtime, TheDiskGivesBackWhatWasCompiled) {
  const CompiledProgram fresh = compile_program(program_, target_, key_);
  ASSERT_TRUE(is_cached());
  const CompiledProgram loaded = compile_program(program_, target_, key_);
  EXPECT_EQ(print(loaded.signature), print(fresh.signature));
  EXPECT_EQ(loaded.images, fresh.images);
  EXPECT_EQ(std::distance(fs::directory_iterator(folder_), {}), 1);
}

TEST_F(Runtime, DamagedEntriesAreReplaced) {
  EXPECT_FALSE(is_cached());
  const fs::path entry = folder_ / key_;
  const auto expect_replaced = [&] {
    EXPECT_FALSE(is_cached());
    EXPECT_TRUE(is_cached());
  };
  fs::resize_file(entry, fs::file_size(entry) - 1);
  expect_replaced();
  fs::resize_file(entry, 0);
  expect_replaced();
  std::fstream(entry).seekp(100) << '\xff';
  expect_replaced();
  write_cache_entry("other", {"another program's entry"});
  fs::rename(folder_ / "other", entry);
  expect_replaced();
}

TEST_F(Runtime, AnUnwritableCacheIsSkipped) {
  fs::create_directories(folder_ / key_ / "in the way");
  EXPECT_FALSE(is_cached());
  EXPECT_FALSE(is_cached());
  EXPECT_EQ(std::distance(fs::directory_iterator(folder_), {}), 1);

  std::ofstream(folder_ / "file").put('x');
  setenv("TORCH_TILE_CACHE_DIR", (folder_ / "file" / "cache").c_str(), 1);
  EXPECT_FALSE(is_cached());
  EXPECT_FALSE(is_cached());
}

TEST_F(Runtime, AFullDiskLeavesNoPartialEntry) {
  rlimit usual = {};
  ASSERT_EQ(getrlimit(RLIMIT_FSIZE, &usual), 0);
  const rlimit small = {100, usual.rlim_max};
  const auto handler = std::signal(SIGXFSZ, SIG_IGN);
  ASSERT_EQ(setrlimit(RLIMIT_FSIZE, &small), 0);
  write_cache_entry("large", {std::string(1000, 'x')});
  write_cache_entry("small", {"x"});
  ASSERT_EQ(setrlimit(RLIMIT_FSIZE, &usual), 0);
  std::signal(SIGXFSZ, handler);
  EXPECT_EQ(read_cache_entry("large"), std::nullopt);
  EXPECT_THAT(read_cache_entry("small"), testing::Optional(ElementsAre("x")));
  EXPECT_EQ(std::distance(fs::directory_iterator(folder_), {}), 1);
}

TEST_F(Runtime, TheTargetComesFromTheGpu) {
  EXPECT_EQ(cuda::driver_version(), "12.8");
  EXPECT_EQ(cuda_device(mock_cuda::kAmpere).target().name, "sm_86");
  const Target& native = cuda_device(mock_cuda::kHopper).target();
  const Target& older = cuda_device(mock_cuda::kHopper, "sm_80").target();
  EXPECT_EQ(std::tie(native.name, native.units, native.bulk_copy), std::tuple("sm_90a", 114, true));
  EXPECT_EQ(std::tie(older.name, older.units, older.bulk_copy), std::tuple("sm_90a", 114, false));
  EXPECT_THAT([] { cuda_device(mock_cuda::kTuring); },
              ThrowsMessage<Error>(HasSubstr("cuda:2 has compute capability 7.5, but torch_tile needs 8.0")));
  EXPECT_THAT([] { cuda_device(7); }, ThrowsMessage<Error>(HasSubstr("101 in cuDeviceGet: invalid device ordinal")));
}

TEST_F(Runtime, LaunchesCarryGridStreamAndArguments) {
  Device& device = cuda_device(mock_cuda::kHopper);
  const Kernel kernel = lower(program_, device.target()).kernels[0];
  std::set<int64_t> nonces;
  mock_cuda::on_launch = [&](const CUlaunchConfig& config, CUfunction, void** parameters) {
    EXPECT_EQ(std::tie(config.gridDimX, config.gridDimY, config.gridDimZ), std::tuple(2, 77, 3));
    EXPECT_EQ(std::tie(config.blockDimX, config.blockDimY, config.blockDimZ), std::tuple(128, 1, 1));
    EXPECT_EQ(config.hStream, address(FakeCaller::kStream));
    EXPECT_EQ(config.numAttrs, kernel.overlaps_predecessor ? 2 : 1);
    EXPECT_EQ(config.attrs[0].id, CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION);
    const auto& cluster = config.attrs[0].value.clusterDim;
    EXPECT_EQ(std::tie(cluster.x, cluster.y, cluster.z), std::tuple(2, 1, 1));

    std::map<std::string, void*> named;
    for (const Buffer& pointer : kernel.pointers) named[pointer->name] = *parameters++;
    for (const Expr& scalar : kernel.scalars) named[scalar->name] = *parameters++;
    EXPECT_EQ(*static_cast<uintptr_t*>(named.at("y")), 0x1000);
    EXPECT_EQ(*static_cast<uintptr_t*>(named.at("tokens")), FakeCaller::kWorkspace + 256);
    EXPECT_EQ(*static_cast<float*>(named.at("alpha")), 1.5F);
    nonces.insert(*static_cast<int64_t*>(named.at("token")));
    return CUDA_SUCCESS;
  };
  const auto launch = device.compile(program_).bind({77, std::bit_cast<int32_t>(1.5F)});

  // From a thread with no context, then with another GPU's.
  for (CUcontext context : {CUcontext{}, mock_cuda::context_of(mock_cuda::kAmpere)}) {
    cuCtxSetCurrent(context);
    launch->run(std::array{address(0x1000)}, caller_);
    CUcontext after = nullptr;
    cuCtxGetCurrent(&after);
    EXPECT_EQ(after, context);
  }
  EXPECT_EQ(caller_.allocated, 256 + 1024);
  EXPECT_THAT(nonces, ElementsAre(testing::Ne(0), testing::Ne(0)));
}

TEST_F(Runtime, AReplayRepointsOnlyTheNodesWhoseMemoryMoved) {
  Device& device = cuda_device(mock_cuda::kHopper);
  const Kernel kernel = lower(program_, device.target()).kernels[0];
  const auto first = device.compile(program_).bind({77, 0});
  const auto second = device.compile(program_).bind({5, 0});
  std::map<CUgraphNode, std::map<std::string, uintptr_t>> pointers;
  int settings = 0;
  mock_cuda::on_node_parameters = [&](CUgraphNode node, void** parameters) {
    ++settings;
    for (const Buffer& pointer : kernel.pointers)
      pointers[node][pointer->name] = *static_cast<uintptr_t*>(*parameters++);
  };
  std::vector<CUgraphNode> nodes;
  mock_cuda::on_graph_launch = [&](const std::vector<CUgraphNode>& launched, CUstream stream) {
    EXPECT_EQ(stream, caller_.stream());
    nodes = launched;
  };
  auto replay = make_replay(std::array<const Launch*, 2>{first.get(), second.get()});
  const auto settings_for = [&](uintptr_t y, uintptr_t workspace) {
    settings = 0;
    EXPECT_TRUE(replay->run(std::array{address(0x1000), address(y)}, address(workspace), caller_.stream()));
    EXPECT_EQ(pointers.at(nodes.at(0)).at("y"), 0x1000);
    EXPECT_EQ(pointers.at(nodes.at(1)).at("y"), y);
    EXPECT_EQ(pointers.at(nodes.at(1)).at("tokens"), workspace + 256);
    return settings;
  };
  EXPECT_EQ(replay->workspace_bytes(), 256 + 1024);
  EXPECT_EQ(settings_for(0x2000, 0x70000), 2);
  EXPECT_EQ(settings_for(0x2000, 0x70000), 0);
  EXPECT_EQ(settings_for(0x3000, 0x70000), 1);
  EXPECT_EQ(settings_for(0x3000, 0x80000), 2);

  const CUgraphNode_st& last = *nodes.at(1);
  EXPECT_EQ(std::tie(last.kernel.gridDimY, last.kernel.blockDimX), std::tuple(5, 128));
  EXPECT_EQ(last.previous, nodes[0]);
  EXPECT_EQ(last.edge.type, CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC);
  EXPECT_EQ(last.edge.from_port, CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC);
  EXPECT_EQ(last.attributes.at(0).id, CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION);
  EXPECT_EQ(last.attributes.at(0).value.clusterDim.x, 2);

  mock_cuda::captured_stream = static_cast<CUstream>(address(0x6000));
  EXPECT_FALSE(replay->run(std::array{address(0x1000), address(0x2000)}, address(0x70000), address(0x6000)));
  replay.reset();
  EXPECT_EQ(mock_cuda::live_graphs, 0);
}

TEST_F(Runtime, EmptyGridsAreSkippedAndFailuresReported) {
  mock_cuda::on_launch = [](auto&&...) { return CUDA_ERROR_LAUNCH_FAILED; };
  const Executable& executable = cuda_device(mock_cuda::kHopper).compile(program_);
  const auto run = [&](int64_t rows) { executable.bind({rows, 0})->run(std::array{address(0x1000)}, caller_); };
  EXPECT_NO_THROW(run(0));
  EXPECT_THAT([&] { run(1); }, ThrowsMessage<Error>(HasSubstr("CUDA error 719 in cuLaunchKernelEx")));
  EXPECT_THAT([&] { run(65536); }, ThrowsMessage<Error>(HasSubstr("fill has 65536 blocks along dimension 1")));
}

TEST_F(Runtime, TensorMapsFollowEachCallsAddresses) {
  const GemmProblem problem = {.m = 4000,
                               .n = 2048,
                               .k = 1000,
                               .a = {Scalar::BF16, 0, 1024, 1},
                               .b = {Scalar::BF16, 0, 1, 1000},
                               .c = {Scalar::BF16, 0, 2048, 1}};
  Device& device = cuda_device(mock_cuda::kHopper);
  const GemmProgram gemm = build_gemm(problem, choose_gemm_config(problem, device.target()), device.target());
  const Kernel kernel = lower(gemm.program, device.target()).kernels.at(0);
  std::map<void*, mock_cuda::MapFields> maps;
  mock_cuda::on_launch = [&](const CUlaunchConfig& config, CUfunction, void** parameters) {
    EXPECT_EQ(config.sharedMemBytes, kernel.shared_bytes);
    const CUlaunchAttribute& last = config.attrs[config.numAttrs - 1];
    EXPECT_EQ(last.id, CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION);
    EXPECT_EQ(last.value.programmaticStreamSerializationAllowed, 1);
    for (const TensorMap& map : kernel.tensor_maps) {
      const mock_cuda::MapFields& fields = mock_cuda::decode(*parameters++);
      EXPECT_THAT(fields.box, testing::ElementsAreArray(map.box));
      maps[fields.address] = fields;
    }
    return CUDA_SUCCESS;
  };
  const auto launch = device.compile(gemm.program).bind(gemm.scalars);
  for (const uintptr_t a : {0x1000, 0x4000}) {
    launch->run(std::array{address(a), address(0x2000), address(0x3000)}, caller_);
    const mock_cuda::MapFields& map = maps.at(address(a));
    EXPECT_EQ(std::tie(map.extents.at(0), map.extents.at(1), map.strides.at(0)), std::tuple(1000, 4000, 2048));
    EXPECT_EQ(map.type, CU_TENSOR_MAP_DATA_TYPE_UINT16);
    EXPECT_EQ(map.swizzle, CU_TENSOR_MAP_SWIZZLE_128B);
  }
}

TEST_F(Runtime, EveryKernelOfAProgramIsAccepted) {
  // Odd strides, so both operands are first copied into workspaces.
  const GemmProblem problem = {.m = 255,
                               .n = 257,
                               .k = 253,
                               .a = {Scalar::F16, 0, 253, 1},
                               .b = {Scalar::F16, 0, 257, 1},
                               .c = {Scalar::F16, 0, 257, 1}};
  for (const std::string_view lowering : {"", "sm_80"}) {
    Device& device = cuda_device(mock_cuda::kHopper, lowering);
    const GemmProgram gemm = build_gemm(problem, choose_gemm_config(problem, device.target()), device.target());
    std::set<CUfunction> launched;
    mock_cuda::on_launch = [&](const CUlaunchConfig& config, CUfunction function, void**) {
      EXPECT_TRUE(lowering.empty() || config.numAttrs == 0);
      launched.insert(function);
      return CUDA_SUCCESS;
    };
    const std::array tensors = {address(0x1000), address(0x2000), address(0x3000)};
    device.compile(gemm.program).bind(gemm.scalars)->run(tensors, caller_);
    EXPECT_EQ(launched.size(), gemm.program.kernels.size());
  }
}

}  // namespace
}  // namespace tile
