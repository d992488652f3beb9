// The passes that overlap loads, products and arithmetic.
#include "lowering.h"

namespace tile::testing {
namespace {

using ::testing::Contains;
using ::testing::Each;
using ::testing::ElementsAre;
using ::testing::IsEmpty;
using ::testing::Not;

// Pipelines.

const Source kProduct = {R"(
scalar steps: i32 in 0..100
tensor x: f16[64, 256]
tensor w: f16[256, 32]
tensor table: i32[8]
tensor y: f32[64, 32]
kernel "k" threads 128 {
  shared a: f16[64, 32]
  shared b: f16[32, 32]
  fragment sums: f32[64, 32]
  local kept: i32[1]
  parallel (i, j) over [64, 32] { sums[i, j] = 1.0 }
  for k = 0 to steps pipelined stages 3 {
    copy x[0 +: 64, k * 32 +: 32] -> a
    copy w[k * 32 +: 32, 0 +: 32] -> b
    gemm a, b -> sums
  }
  copy sums -> y
})"};

// The versions that each of the two operands has.
Shape stages_of(const Source& source, std::string_view chip) {
  const After after("pipeline-loops", source, chip);
  Shape stages;
  for (const char* name : {"a", "b"}) {
    const Buffer buffer = after.buffer(name);
    stages.push_back(buffer->rank() == 3 ? buffer->constant_shape()[0] : 1);
  }
  return stages;
}

// Without asynchronous copies one stage is in registers, and shared memory has two at most.
int64_t in_shared(int stages, std::string_view chip) {
  return gpu_target(chip).async_copy ? std::max(stages, 1) : std::clamp(stages - 1, 1, 2);
}

TEST(SerializeTiles, MultipliesByATileBothWaysRound) {
  expect_right(kProduct.with("-> sums\n", "-> sums\n    gemm a, b -> sums transpose_b\n"), {3});
}

TEST(Pipelines, RunAnyNumberOfIterations) {
  for (const int stages : {0, 1, 2, 3, 4}) {
    const Source source = kProduct.with("stages 3", format("stages {}", stages));
    for (const std::string_view chip : kGpus) EXPECT_THAT(stages_of(source, chip), Each(in_shared(stages, chip)));
    for (const int steps : {0, 1, 2, stages, stages + 1, 8}) {
      expect_right(source, {steps}, kGpus);
      expect_right(source.with("to steps", format("to {}", steps)), {0}, kGpus);
    }
  }
}

TEST(Pipelines, TakeTheirBoundsFromMemory) {
  for (const char* range : {"0 to table[1] + 3", "table[2] + 3 to 8 step 2", "table[1] to table[1]"}) {
    const Source source = kProduct.with("0 to steps", range);
    expect_right(source, {0});
    for (const std::string_view chip : kGpus) EXPECT_THAT(stages_of(source, chip), Each(in_shared(3, chip)));
  }
}

TEST(Pipelines, EvaluateTheirBoundsOnce) {
  expect_right(kProduct.with("  for k = 0", "  kept[0] = 1\n  for k = kept[0]").with("    gemm", "kept[0] = 5\ngemm"),
               {6});
}

TEST(Pipelines, MaySkipIterations) {
  for (const char* from : {"    copy x", "    gemm"}) {
    expect_right(kProduct.with(from, format("if 0 < table[k] {{ {}", from)).with("-> sums", "-> sums }"), {8});
  }
}

TEST(Pipelines, MayFillATileTwiceInOneIteration) {
  const Source source = kProduct.with("    gemm a, b -> sums", R"(
    gemm a, b -> sums
    copy w[k * 32 + 8 +: 32, 0 +: 32] -> b
    gemm a, b -> sums)");
  expect_right(source, {7});
  const Source apart = source.with("    gemm a, b -> sums\n    copy", "    gemm a, b -> more accumulate 0 < k\n copy")
                           .with("  local", "  fragment more: f32[64, 32]\n  local");
  expect_right(apart, {7});
}

TEST(Pipelines, LeaveACopyInPlaceIfItsTileIsStillNeeded) {
  const Source source = kProduct.with("    copy w[k * 32 +: 32, 0 +: 32] -> b\n", "")
                            .with("  for k", "  copy w[0 +: 32, 0 +: 32] -> b\n  for k")
                            .with("-> sums\n", "-> sums\n    copy w[k * 32 + 32 +: 32, 0 +: 32] -> b\n");
  expect_right(source, {5});
  for (const std::string_view chip : kGpus) EXPECT_THAT(stages_of(source, chip), ElementsAre(in_shared(3, chip), 1));
}

TEST(Pipelines, LeaveACopyInPlaceIfTheLoopWritesItsSource) {
  const Source source =
      kProduct.with("-> sums\n", "-> sums\n    copy a[0 +: 32, 0 +: 32] -> w[k * 32 + 32 +: 32, 0 +: 32]\n");
  expect_right(source, {5});
  for (const std::string_view chip : kGpus) EXPECT_THAT(stages_of(source, chip), ElementsAre(in_shared(3, chip), 1));
}

TEST(Pipelines, LeaveACopyInPlaceIfTheLoopDecidesWhereItReads) {
  const Source source = kProduct.with("  for k", "  kept[0] = 0\n  for k")
                            .with("w[k * 32", "w[kept[0] * 32")
                            .with("-> sums\n", "-> sums\n    kept[0] = table[k]\n");
  expect_right(source, {5});
  for (const std::string_view chip : kGpus) EXPECT_THAT(stages_of(source, chip), ElementsAre(in_shared(3, chip), 1));
}

TEST(Pipelines, DoNotRefillAStageThatIsBeingStored) {
  const Source source = kProduct.with("tensor y", "tensor echo: f16[256, 32]\ntensor y")
                            .with("    gemm", "    copy b -> echo[k * 32 +: 32, 0 +: 32]\n    gemm");
  expect_right(source, {8});
}

TEST(Pipelines, UseAsynchronousCopiesOnlyWhereTheChipHasThem) {
  const After ampere = lowered(kProduct, "sm_80");
  EXPECT_THAT(ampere.loads("x"), IsEmpty());
  for (const Instruction& copy : ampere.all(Opcode::CopyAsync)) EXPECT_EQ(as_integer(copy.inputs[2]), 16);
  EXPECT_EQ(as_integer(ampere.all(Opcode::CopyAsyncWait).at(0).inputs[0]), 1);
  EXPECT_THAT(lowered(kProduct, "gfx942").all(Opcode::CopyAsync), IsEmpty());
}

const std::string kWholeCopy = "    copy w[k * 32 +: 32, 0 +: 32] -> b\n";

// Fills b with eight rows at a time, which start at these rows of it.
Source in_parts(const Shape& rows) {
  std::string copies;
  for (const int64_t row : rows) {
    copies += format("copy w[table[k] * 8 + {} +: 8, 0 +: 32] -> b[{} +: 8, 0 +: 32]\n", 3 * row, row);
  }
  return kProduct.with(kWholeCopy, copies);
}

TEST(Pipelines, FillATileFromSeveralCopies) {
  const Source source = in_parts({8, 0, 24, 16});
  expect_right(source, {8});
  for (const std::string_view chip : kGpus) EXPECT_THAT(stages_of(source, chip), Each(in_shared(3, chip)));
  const std::vector<Copy> copies = After("specialize-warps", source, "sm_90a").all<Copy>();
  EXPECT_EQ(std::ranges::count(copies, CopyMode::Bulk, &Copy::mode), 5);
}

TEST(Pipelines, LeaveCopiesInPlaceUnlessTheyReplaceAllOfTheTile) {
  for (const Shape& rows : {Shape{0, 8, 24}, Shape{0, 8, 12, 24}}) {
    const Source source = in_parts(rows).with("  for k", "  copy w[0 +: 32, 0 +: 32] -> b\n  for k");
    expect_right(source, {5});
    for (const std::string_view chip : kGpus)
      EXPECT_THAT(stages_of(in_parts(rows), chip), ElementsAre(in_shared(3, chip), 1));
  }
}

TEST(Pipelines, RunGathersAhead) {
  const Source source =
      kProduct.with(kWholeCopy, "parallel (i, j) over [32, 32] { b[i, j] = w[table[(k + i) % 8] * 9 + i, j] }\n");
  expect_right(source, {8});
  for (const std::string_view chip : kGpus) EXPECT_THAT(stages_of(source, chip), Each(in_shared(3, chip)));
  EXPECT_THAT(lowered(source, "sm_80").loads("w"), IsEmpty());

  const Source steered = source.with("  for k", "  kept[0] = 0\n  for k")
                             .with("* 9 + i", "* kept[0] + i")
                             .with("-> sums\n", "-> sums\n    kept[0] = k\n");
  expect_right(steered, {5});
  for (const std::string_view chip : kGpus) EXPECT_THAT(stages_of(steered, chip), ElementsAre(in_shared(3, chip), 1));
}

TEST(SpecializeWarps, AddsAProducerThatOwnsEveryLoad) {
  const After after("specialize-warps", kProduct, "sm_90a");
  EXPECT_EQ(after.kernel.threads, 256);
  const std::vector<Role> roles = after.all<Roles>().at(0).roles;
  ASSERT_EQ(roles.size(), 2U);
  EXPECT_FALSE(writes(roles[0].body, after.buffer("a")));
  EXPECT_TRUE(writes(roles[1].body, after.buffer("a")));
  for (const Copy& copy : after.all<Copy>()) EXPECT_EQ(copy.mode, CopyMode::Bulk);
  // The two tiles share a ring: a full and an empty barrier for each stage.
  EXPECT_EQ(after.all(Opcode::MbarrierInit).size(), 6U);
  EXPECT_EQ(after.all<GemmWait>().at(0).pending, 1);
}

TEST(SpecializeWarps, LeavesRowsThatTheCopyEngineCannotAddress) {
  const Source source = kProduct.with("x: f16[64, 256]", "x: f16[64, 250]").with("w: f16[256, 32]", "w: f16[250, 31]");
  expect_right(source, {8});
  EXPECT_THAT(After("specialize-warps", source, "sm_90a").all<Roles>(), IsEmpty());
}

TEST(SpecializeWarps, MulticastsWhatTheBlocksOfAClusterBothRead) {
  const Source source = kProduct.with("[64, 256]", "[128, 256]")
                            .with("y: f32[64", "y: f32[128")
                            .with("threads 128", "grid [2] threads 128 cluster 2")
                            .with("x[0 +: 64", "x[block_index(0) * 64 +: 64")
                            .with("-> y", "-> y[block_index(0) * 64 +: 64, 0 +: 32]");
  const auto multicast = [](const Source& variant) {
    expect_right(variant, {5}, {"sm_90a"});
    std::vector<bool> flags;
    for (const Copy& copy : After("specialize-warps", variant, "sm_90a").all<Copy>()) flags.push_back(copy.multicast);
    return flags;
  };
  EXPECT_THAT(multicast(source), ElementsAre(false, true));
  EXPECT_THAT(multicast(source.with("to steps", "to steps + block_index(0)")), ElementsAre(false, false));
}

TEST(SpecializeWarps, PutsTwoLoneWarpgroupsOnAUnit) {
  EXPECT_EQ(lowered(kProduct, "sm_90a").kernel.blocks_per_unit, 2);
  EXPECT_EQ(lowered(kProduct.with("stages 3", "stages 20"), "sm_90a").kernel.blocks_per_unit, 1);
}

// Each block takes one tile of y after another.
const Source kPersistent = {R"(
scalar tiles: i32 in 0..7
tensor x: f16[448, 128]
tensor w: f16[128, 64]
tensor y: f32[448, 64]
tensor drawn: i32[1]
kernel "clear" threads 64 { parallel (i) over [1] { drawn[i] = 0 } }
kernel "k" grid [2] threads 128 {
  shared a: f16[64, 64]
  shared b: f16[64, 64]
  fragment sums: f32[64, 64]
  for tile = block_index(0) to tiles step 2 pipelined stages 1 tickets drawn {
    for k = 0 to 2 pipelined stages 2 {
      copy x[tile * 64 +: 64, k * 64 +: 64] -> a
      copy w[k * 64 +: 64, 0 +: 64] -> b
      gemm a, b -> sums accumulate 0 < k
    }
    parallel (i, j) over [64, 64] { y[tile * 64 + i, j] = sums[i, j] }
  }
}
kernel "forget" threads 64 { parallel (i) over [1] { drawn[i] = 0 } })"};

TEST(SpecializeWarps, BlocksDrawEachIterationOnce) {
  const Source counting = kPersistent.with("= sums[i, j]", "= sums[i, j] atomic add");
  for (const int tiles : {0, 1, 2, 7}) expect_right(counting, {tiles});
  const After after("specialize-warps", counting, "sm_90a");
  EXPECT_TRUE(writes(after.all<Roles>().at(0).roles.at(1).body, after.buffer("drawn")));
}

TEST(StageStores, EachWaveStoresOrAddsItsOwnRows) {
  const Source adding = kPersistent.with("= sums[i, j]", "= sums[i, j] atomic add");
  const Source narrow = kPersistent.with("y: f32", "y: f16").with("= sums[i, j]", "= f16(sums[i, j])");
  expect_right(narrow, {7});
  EXPECT_THAT(lowered(narrow, "sm_90a").all(Opcode::BulkStore), Not(IsEmpty()));
  EXPECT_THAT(lowered(adding, "sm_90a").all(Opcode::BulkAdd), Not(IsEmpty()));
  for (const Source* source : {&narrow, &adding}) {
    EXPECT_THAT(lowered(*source, "sm_90a").lines_with(Opcode::Barrier), Not(Contains(source->line("y[tile"))));
  }
}

TEST(TakeTurns, OnlyWhereExponentialsCanHideBehindProducts) {
  const Source source = {R"(
scalar steps: i32 in 0..4
tensor x: f16[128, 256]
tensor w: f16[256, 64]
tensor y: f32[128, 64]
kernel "k" threads 256 {
  shared a: f16[128, 64]
  shared b: f16[64, 64]
  fragment first: f32[128, 64]
  fragment sums: f32[128, 64]
  parallel (i, j) over [128, 64] { sums[i, j] = 0.0 }
  for k = 0 to steps pipelined stages 2 {
    copy x[0 +: 128, k * 64 +: 64] -> a
    copy w[k * 64 +: 64, 0 +: 64] -> b
    gemm a, b -> first accumulate false async
    gemm a, b -> sums transpose_b async
    gemm_wait on first
    parallel (i, j) over [128, 64] { first[i, j] = exp2(min(max(first[i, j], 0.0), 3.0)) }
    gemm_wait on sums
    parallel (i, j) over [128, 64] { sums[i, j] = sums[i, j] + first[i, j] }
  }
  copy sums -> y
})"};
  for (const int steps : {0, 1, 4}) expect_right(source, {steps}, {"sm_90a"});
  EXPECT_THAT(After("take-turns", source, "sm_90a").all(Opcode::BarrierArrive), Not(IsEmpty()));
  EXPECT_THAT(After("take-turns", source.with("exp2(", "("), "sm_90a").all(Opcode::BarrierArrive), IsEmpty());
}

}  // namespace
}  // namespace tile::testing
