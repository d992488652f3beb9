// Short programs, each run against its plain meaning and looked at after the pass in question.
#include <gmock/gmock.h>

#include <algorithm>

#include "ir/text.h"
#include "ir/walk.h"
#include "passes/pipeline.h"
#include "reference.h"
#include "simulation.h"

namespace tile::testing {
namespace {

using ::testing::Each;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::IsEmpty;
using ::testing::ThrowsMessage;

using Chips = std::vector<std::string_view>;

const Chips kGpus = {"sm_90a", "sm_80", "gfx942"};
const Chips kEverywhere(kChips.begin(), kChips.end());

void expect_right(const Source& source, const Shape& scalars = {}, const Chips& chips = kEverywhere) {
  const Call call{parse_program(source.text, "test"), scalars};
  const std::optional<Memory> expected = interpret(call);
  ASSERT_TRUE(expected) << source.text;
  for (const std::string_view chip : chips) {
    EXPECT_EQ(fault_on(chip, call, *expected), "") << chip << ::testing::PrintToString(scalars) << source.text;
  }
}

// A kernel as one pass leaves it.
class After {
 public:
  After(std::string_view pass, const Source& source, std::string_view chip) {
    lower(parse_program(source.text, "test"), gpu_target(chip), [&](std::string_view name, const Program& program) {
      if (name == pass) kernel = program.kernels[0];
    });
    EXPECT_FALSE(kernel.name.empty()) << "no pass is named " << pass;
  }

  template <class Node>
  std::vector<Node> all() const {
    std::vector<Node> found;
    walk(kernel.body, [&](const Stmt& stmt) {
      if (const Node* node = stmt.as<Node>()) found.push_back(*node);
    });
    return found;
  }

  std::vector<Instruction> all(Opcode opcode) const {
    std::vector<Instruction> found = all<Instruction>();
    std::erase_if(found, [&](const Instruction& instruction) { return instruction.opcode != opcode; });
    return found;
  }

  // The lines that an instruction was added for.
  std::vector<std::string> lines_with(Opcode opcode) const {
    std::vector<std::string> lines;
    walk(kernel.body, [&](const Stmt& stmt) {
      const auto* instruction = stmt.as<Instruction>();
      if (instruction != nullptr && instruction->opcode == opcode) lines.push_back(format("test:{}", stmt.where.line));
    });
    return lines;
  }

  Buffer buffer(std::string_view name) const {
    for (const Buffer& buffer : buffers_in(kernel.body)) {
      if (buffer->name == name) return buffer;
    }
    throw Error(format("no buffer is named {}", name));
  }

  std::vector<Expr> loads(std::string_view name) const {
    std::vector<Expr> found;
    walk(kernel.body, [&](const Stmt& stmt) {
      for_each_expr(stmt, [&](const Expr& root) {
        visit(root, [&](const Expr& node) {
          if (node->op == Op::Load && node->buffer->name == name) found.push_back(node);
        });
      });
    });
    return found;
  }

  Kernel kernel;
};

After lowered(const Source& source, std::string_view chip) { return {"collect-parameters", source, chip}; }

auto refuses(const std::string& message) { return ThrowsMessage<Error>(HasSubstr(message)); }

// Vectors and guards.

const Source kMove = {R"(
scalar n: i32 in 1..4096 by 8
tensor x: f16[n] align 16
tensor y: f16[1024]
kernel "k" threads 128 {
  fragment f: f16[1024]
  copy x[0 +: 1024] -> f
  copy f -> y
})"};

int narrowest_load(const Source& source) {
  int lanes = 1024;
  for (const Expr& load : lowered(source, "sm_80").loads("x")) lanes = std::min(lanes, load->type.lanes);
  return lanes;
}

TEST(Vectorize, AccessesAreAsWideAsCanBeProved) {
  const std::vector<std::pair<Source, int>> cases = {
      {kMove, 8},
      {kMove.with("by 8", "by 4"), 4},
      {kMove.with("by 8", ""), 1},
      {kMove.with("align 16", "align 4"), 2},
      {kMove.with("x[0 +:", "x[4 +:"), 4},
      {kMove.with("x[0 +:", "x[-2 +:"), 2},
      {kMove.with("x[0 +:", "x[1 +:"), 1},
      {kMove.with("align 16", "strides [2'i64]"), 1},
      {kMove.with("f16", "f64"), 2},
  };
  for (const auto& [source, lanes] : cases) {
    EXPECT_EQ(narrowest_load(source), lanes) << source.text;
    expect_right(source, {1000});
  }
}

TEST(GuardBounds, OnlyWhatMayLieOutsideIsMasked) {
  const auto is_masked = [](const Source& source) {
    return !is_constant(lowered(source, "sm_80").loads("x").at(0)->args[0], 1);
  };
  EXPECT_TRUE(is_masked(kMove));
  EXPECT_TRUE(is_masked(kMove.with("1..4096", "1016..4096")));
  EXPECT_FALSE(is_masked(kMove.with("1..4096", "1024..4096")));
  EXPECT_TRUE(is_masked(kMove.with("1..4096", "1024..4096").with("x[0 +:", "x[-8 +:")));
}

TEST(FlattenIndices, OffsetsBeyondTwoBillionDoNotWrap) {
  const Source source = {R"(
tensor x: u8[3145728, 1024]
tensor y: u8[1]
kernel "k" grid [3145728] threads 1 { y[0] = x[ROW, 5] })"};
  for (const char* row : {"3145727", "block_index(0)", "i64(block_index(0))"}) {
    const Expr offset = lowered(source.with("ROW", row), "sm_80").loads("x").at(0)->args[1];
    EXPECT_EQ(evaluate(offset, [](const Expr&) { return 3145727; }), int64_t{3145727} * 1024 + 5) << row;
  }
}

TEST(Copies, AnyLengthAndOffsetLeavesTheSurroundingsAlone) {
  const Source source = {R"(
tensor x: f16[96]
tensor y: f16[96]
kernel "k" threads THREADS {
  shared s: f16[LENGTH]
  copy x[OFFSET +: LENGTH] -> s
  copy s -> y[OFFSET +: LENGTH]
})"};
  for (int length = 1; length <= 70; ++length) {
    for (const int offset : {0, 1 + length % 8}) {
      const Source sized = source.with("LENGTH", std::to_string(length)).with("OFFSET", std::to_string(offset));
      for (const char* threads : {"8", "128"}) expect_right(sized.with("THREADS", threads), {}, {"sm_90a"});
    }
  }
}

TEST(Copies, EveryThreadGetsAllOfWhatIsCopiedToALocal) {
  const Source source = {R"(
tensor x: f32[8]
tensor y: f32[64]
kernel "k" threads 64 {
  shared tile: f32[8]
  local own: f32[8]
  copy x -> tile
  copy tile -> own
  parallel (i) over [64] { y[i] = own[0] + own[7] }
})"};
  expect_right(source);
  expect_right(source.with("shared", "fragment"));
}

// Barriers.

const Source kReverse = {R"(
tensor x: f32[256]
tensor y: f32[256]
kernel "k" threads 64 {
  shared s: f32[256]
  copy x[0 +: 128] -> s[0 +: 128]
  copy x[128 +: 128] -> s[128 +: 128]
  parallel (i) over [128] { y[i] = s[255 - i] }
  parallel (j) over [1] { let unused = s[j] }
})"};

TEST(InsertBarriers, OnlyBetweenAccessesThatConflict) {
  const auto barriers = [](const Source& source) {
    expect_right(source);
    return After("insert-barriers", source, "sm_80").lines_with(Opcode::Barrier);
  };
  EXPECT_THAT(barriers(kReverse), ElementsAre(kReverse.line("(i)")));
  EXPECT_THAT(barriers(kReverse.with("[0 +: 128]", "[0 +: 129]")),
              ElementsAre(kReverse.line("copy x[128"), kReverse.line("(i)")));
  EXPECT_THAT(barriers(kReverse.with("let unused = s[j]", "s[j] = 1.0")),
              ElementsAre(kReverse.line("(i)"), kReverse.line("(j)")));
  EXPECT_THAT(barriers(kReverse.with("let unused = s[j]", "y[200] = y[100]")),
              ElementsAre(kReverse.line("(i)"), kReverse.line("(j)")));
}

TEST(InsertBarriers, GuardTheWayBackToTheTopOfALoop) {
  const Source source = {R"(
tensor x: f32[3, 128]
tensor y: f32[3, 128]
kernel "k" threads 64 {
  shared s: f32[128]
  local count: i32[1]
  count[0] = 3
  for k = 0 to 3 {
    copy x[k, 0 +: 128] -> s
    parallel (i) over [128] { y[k, i] = s[127 - i] }
  }
})"};
  for (const Source& variant : {source, source.with("to 3", "to count[0]")}) {
    expect_right(variant);
    EXPECT_THAT(After("insert-barriers", variant, "sm_80").lines_with(Opcode::Barrier),
                ElementsAre(source.line("copy"), source.line("parallel")));
  }
}

TEST(InsertBarriers, KeepTheKernelsOwn) {
  const Source source = kReverse.with("  parallel (i)", "  barrier(0, 64)\n  parallel (i)");
  EXPECT_THAT(After("insert-barriers", source, "sm_80").lines_with(Opcode::Barrier),
              ElementsAre(source.line("barrier")));
}

TEST(InsertBarriers, OrderRolesWithWhatComesBeforeAndAfter) {
  const Source source = {R"(
tensor x: f16[64, 64]
tensor echo: f16[64, 64]
tensor y: f32[64, 64]
kernel "k" threads 256 {
  shared a: f16[64, 64]
  shared b: f16[64, 64]
  shared c: f32[64, 64]
  fragment sums: f32[64, 64]
  copy x -> b
  copy b -> echo
  copy x -> a
  roles {
    role threads 128 { parallel (i, j) over [64, 64] { b[i, j] = 1.0'f16 } }
    role threads 128 {
      gemm a, a -> sums accumulate false
      copy sums -> c
    }
  }
  parallel (i, j) over [64, 64] { y[i, j] = c[j, i] + f32(b[j, i]) }
})"};
  expect_right(source, {}, kGpus);
}

TEST(Roles, AreWholeWaves) {
  const Source source = {"kernel \"k\" threads 64 { roles { role threads 32 {}\n role threads 32 {} } }"};
  EXPECT_THAT([&] { lowered(source, "gfx942"); },
              refuses("a role has 32 threads, but gfx942 runs them in waves of 64"));
}

// Shared memory.

const Source kTwoTiles = {R"(
tensor x: f32[2, 1024]
tensor y: f32[2, 1024]
kernel "k" threads 64 {
  shared first: f32[1024]
  shared second: f32[1024]
  copy x[0, 0 +: 1024] -> first
  for k = 0 to 1 {
    parallel (i) over [1024] { y[0, i] = first[1023 - i] }
  }//
  copy x[1, 0 +: 1024] -> second
  parallel (i) over [1024] { y[1, i] = second[1023 - i] }
  //}
})"};

TEST(PlanSharedMemory, TilesOverlapUnlessTheyAreLiveTogether) {
  const auto bytes = [](const Source& source) {
    expect_right(source);
    return lowered(source, "sm_90a").kernel.shared_bytes;
  };
  EXPECT_EQ(bytes(kTwoTiles), 4096);
  EXPECT_EQ(bytes(kTwoTiles.with("second[1023 - i]", "second[1023 - i] + first[i]")), 8192);
  // The next iteration still needs the first.
  EXPECT_EQ(bytes(kTwoTiles.without("}//").with("//}", "}").with("to 1", "to 2")), 8192);
}

TEST(PlanSharedMemory, SaysWhatDoesNotFit) {
  EXPECT_THAT([] { lowered(kTwoTiles.with("1024", "32768"), "gfx942"); },
              refuses("k needs 131072 bytes of shared memory (first 131072, second 131072), but a block of gfx942 "
                      "has 65536"));
}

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

TEST(SerializeTiles, MultipliesByATileBothWaysRound) {
  expect_right(kProduct.with("-> sums\n", "-> sums\n    gemm a, b -> sums transpose_b\n"), {3});
}

TEST(Pipelines, RunAnyNumberOfIterations) {
  for (const int stages : {0, 1, 2, 3, 4}) {
    const Source source = kProduct.with("stages 3", format("stages {}", stages));
    for (const std::string_view chip : kGpus) EXPECT_THAT(stages_of(source, chip), Each(std::max(stages, 1)));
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
    for (const std::string_view chip : kGpus) EXPECT_THAT(stages_of(source, chip), Each(3));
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
  for (const std::string_view chip : kGpus) EXPECT_THAT(stages_of(source, chip), ElementsAre(3, 1));
}

TEST(Pipelines, LeaveACopyInPlaceIfTheLoopWritesItsSource) {
  const Source source =
      kProduct.with("-> sums\n", "-> sums\n    copy a[0 +: 32, 0 +: 32] -> w[k * 32 + 32 +: 32, 0 +: 32]\n");
  expect_right(source, {5});
  for (const std::string_view chip : kGpus) EXPECT_THAT(stages_of(source, chip), ElementsAre(3, 1));
}

TEST(Pipelines, LeaveACopyInPlaceIfTheLoopDecidesWhereItReads) {
  const Source source = kProduct.with("  for k", "  kept[0] = 0\n  for k")
                            .with("w[k * 32", "w[kept[0] * 32")
                            .with("-> sums\n", "-> sums\n    kept[0] = table[k]\n");
  expect_right(source, {5});
  for (const std::string_view chip : kGpus) EXPECT_THAT(stages_of(source, chip), ElementsAre(3, 1));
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
  for (const std::string_view chip : kGpus) EXPECT_THAT(stages_of(source, chip), Each(3));
  const std::vector<Copy> copies = After("specialize-warps", source, "sm_90a").all<Copy>();
  EXPECT_EQ(std::ranges::count(copies, CopyMode::Bulk, &Copy::mode), 5);
}

TEST(Pipelines, LeaveCopiesInPlaceUnlessTheyReplaceAllOfTheTile) {
  for (const Shape& rows : {Shape{0, 8, 24}, Shape{0, 8, 12, 24}}) {
    const Source source = in_parts(rows).with("  for k", "  copy w[0 +: 32, 0 +: 32] -> b\n  for k");
    expect_right(source, {5});
    for (const std::string_view chip : kGpus) EXPECT_THAT(stages_of(in_parts(rows), chip), ElementsAre(3, 1));
  }
}

TEST(Pipelines, RunGathersAhead) {
  const Source source =
      kProduct.with(kWholeCopy, "parallel (i, j) over [32, 32] { b[i, j] = w[table[(k + i) % 8] * 9 + i, j] }\n");
  expect_right(source, {8});
  for (const std::string_view chip : kGpus) EXPECT_THAT(stages_of(source, chip), Each(3));
  EXPECT_THAT(lowered(source, "sm_80").loads("w"), IsEmpty());

  const Source steered = source.with("  for k", "  kept[0] = 0\n  for k")
                             .with("* 9 + i", "* kept[0] + i")
                             .with("-> sums\n", "-> sums\n    kept[0] = k\n");
  expect_right(steered, {5});
  for (const std::string_view chip : kGpus) EXPECT_THAT(stages_of(steered, chip), ElementsAre(3, 1));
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

// Products.

TEST(Products, TakeAnyTileAndTransposition) {
  for (int n = 8; n <= 136; n += 8) {
    const int k = 144 - n;
    const bool transpose_a = n / 8 % 2 != 0;
    const bool transpose_b = n / 16 % 2 != 0;
    for (const int depth : {k, 32}) {
      const Source source = {R"(
tensor x: bf16[A_SHAPE]
tensor w: bf16[B_SHAPE]
tensor y: f32[64, WIDTH]
kernel "k" threads 128 {
  shared a: bf16[A_SHAPE]
  shared b: bf16[B_SHAPE]
  fragment sums: f32[64, WIDTH]
  copy x -> a
  copy w -> b
  gemm a, b -> sums FLAGS accumulate false
  copy sums -> y
})"};
      expect_right(
          source.with("A_SHAPE", transpose_a ? "DEPTH, 64" : "64, DEPTH")
              .with("B_SHAPE", transpose_b ? "WIDTH, DEPTH" : "DEPTH, WIDTH")
              .with("FLAGS", format("{} {}", transpose_a ? "transpose_a" : "", transpose_b ? "transpose_b" : ""))
              .with("WIDTH", std::to_string(n))
              .with("DEPTH", std::to_string(depth)),
          {}, kGpus);
    }
  }
}

const Source kChain = {R"(
tensor x: f16[64, 64]
tensor y: f32[64, 64]
kernel "k" threads 128 {
  shared a: f16[64, 64]
  fragment scores: f32[64, 64]
  fragment weights: f16[64, 64]
  fragment sums: f32[64, 64]
  copy x -> a
  gemm a, a -> scores accumulate false
  copy scores -> weights
  gemm weights, a -> sums accumulate false
  copy sums -> y
})"};

bool passes_through_shared_memory(const Source& source, std::string_view chip, std::string_view fragment) {
  return std::ranges::any_of(buffers_in(After("convert-layouts", source, chip).kernel.body), [&](const Buffer& buffer) {
    return buffer->name == fragment && buffer->scope == Scope::Shared;
  });
}

TEST(ConvertLayouts, ChainedProductsStayInRegistersWhereTheLayoutsAgree) {
  expect_right(kChain);
  for (const char* chip : {"sm_90a", "sm_80"}) {
    EXPECT_FALSE(passes_through_shared_memory(kChain, chip, "scores"));
    EXPECT_FALSE(passes_through_shared_memory(kChain, chip, "weights"));
  }
}

TEST(ConvertLayouts, ConflictsAreConverted) {
  for (const Source& source : {kChain.with("a -> sums", "a -> sums transpose_a"),
                               kChain.with("weights, a", "a, weights"), kChain.with("threads 128", "threads 256")}) {
    expect_right(source);
    EXPECT_TRUE(passes_through_shared_memory(source, "sm_90a", "weights")) << source.text;
  }
}

TEST(InferLayouts, RefusesALayoutForOtherThreads) {
  const Source source =
      kMove.with("f: f16[1024]", "f: f16[1024] layout([1024] register(4: dim 0 += 1) thread(256: dim 0 += 4))");
  EXPECT_THAT([&] { lowered(source, "sm_80"); }, refuses("f is laid out for 256 threads, but 128 use it here"));
  expect_right(source.with("threads 128", "threads 256"), {1000});
}

TEST(ShareFragments, ScalarStatementsMayReadAnyElement) {
  for (const char* use : {"y[0] = f[700]", "if f32(f[3]) < f32(f[900]) { copy f -> y } else { copy x[8 +: 1024] -> y }",
                          "for i = 0 to 4 { let v = f[i * 100]\n y[i] = v }", "copy x[i32(f[5]) +: 1024] -> y"}) {
    expect_right(kMove.with("copy f -> y", use), {1000});
  }
  const Source by_one_thread = kMove.with("copy f -> y", "if thread_index() == 5 { y[0] = f[700] }");
  const Memory expected = interpret({parse_program(kMove.with("copy f -> y", "y[0] = f[700]").text), {1000}}).value();
  EXPECT_EQ(fault_on("sm_80", {parse_program(by_one_thread.text), {1000}}, expected), "");
}

TEST(SettleOrigins, ACopyMayOverwriteItsOwnOrigin) {
  expect_right(kReverse.with("x[128 +: 128] -> s[128 +: 128]", "x[i32(s[0]) + 5 +: 256] -> s"));
}

TEST(ReplicateFragments, AScalarStatementMayWriteAFragment) {
  expect_right(kMove.with("copy f -> y", "f[3] = f16(f32(f[3]) + f32(x[0]))\ncopy f -> y"), {1000});
}

const Source kTwoProducts = {R"(
tensor x: f16[64, 64]
tensor y: f32[64, 64]
kernel "k" threads 128 {
  shared a: f16[64, 64]
  fragment older: f32[64, 64]
  fragment newer: f32[64, 64]
  copy x -> a
  gemm a, a -> older accumulate false async
  gemm a, a -> newer transpose_b accumulate false async
  gemm_wait on older
  gemm_wait on newer
  parallel (i, j) over [64, 64] { y[i, j] = older[i, j] - newer[i, j] }
})"};

TEST(CountGemmWaits, EveryAccumulatorIsNamedWithTheProductsAfterIt) {
  const auto waits = [](const Source& source, std::string_view chip) {
    expect_right(source, {}, {chip});
    std::vector<std::string> found;
    for (const GemmWait& wait : After("count-gemm-waits", source, chip).all<GemmWait>()) {
      found.push_back(format("{} {}", wait.accumulator->name, wait.pending));
    }
    return found;
  };
  EXPECT_THAT(waits(kTwoProducts, "sm_90a"), ElementsAre("older 1", "newer 0"));
  EXPECT_THAT(waits(kTwoProducts, "sm_80"), IsEmpty());
  const Source implied = kTwoProducts.without("gemm_wait on older");
  EXPECT_THAT(waits(implied, "sm_90a"), ElementsAre("older 1", "newer 0"));
  // Eight of K are too few for the matrix unit.
  const std::string shallow = "a[0 +: 64, 0 +: 8], a[0 +: 64, 8 +: 8]";
  EXPECT_THAT(waits(implied.with("a, a -> newer", shallow + " -> newer"), "sm_90a"), ElementsAre("older 0"));
  const Source adds_on = kTwoProducts.with("  gemm_wait on older", "gemm " + shallow + " -> older transpose_b");
  EXPECT_THAT(waits(adds_on, "sm_90a"), ElementsAre("older 1", "newer 0"));
}

// Reductions.

const Source kRowSums = {R"(
tensor x: i32[3, LENGTH]
tensor y: i32[3]
kernel "k" threads THREADS {
  fragment rows: i32[3, LENGTH]
  fragment results: i32[3]
  parallel (i, j) over [3, LENGTH] { rows[i, j] = x[i, j] + j }
  parallel (i) over [3] { results[i] = 1000 * (i - 1) }
  reduce add rows dim 1 -> results accumulate
  copy results -> y
})"};

TEST(Reductions, CountEveryElementAndTheSeedOnce) {
  for (const char* threads : {"32", "48", "96", "128"}) {
    for (int length = 1; length <= 200; length += length < 10 ? 1 : 7) {
      const Source source = kRowSums.with("THREADS", threads).with("LENGTH", std::to_string(length));
      expect_right(length % 2 == 0 ? source : source.with("add", "max"), {}, {"sm_80", "gfx942"});
    }
  }
}

TEST(Reductions, BroadcastBackOverRowsOfAnyWidth) {
  const Source source =
      kRowSums.with("y: i32[3]", "y: i32[3, LENGTH]")
          .with("copy results -> y", "parallel (i, j) over [3, LENGTH] { y[i, j] = rows[i, j] - results[i] }");
  for (const char* threads : {"64", "128", "256"}) {
    for (const char* length : {"1", "96", "100", "192", "229", "576", "4097"}) {
      const Source sized = source.with("THREADS", threads).with("LENGTH", length);
      expect_right(sized, {}, {"sm_90a", "gfx942"});
      EXPECT_FALSE(passes_through_shared_memory(sized, "sm_90a", "rows"));
      EXPECT_FALSE(passes_through_shared_memory(sized, "sm_90a", "results"));
    }
  }
}

TEST(Reductions, WithinAWaveNeedNoBarrier) {
  const After after = lowered(kRowSums.with("THREADS", "96").with("LENGTH", "128"), "sm_80");
  EXPECT_EQ(after.all(Opcode::ShuffleXor).size(), 5U);
  EXPECT_THAT(after.all(Opcode::Barrier), IsEmpty());
}

TEST(Reductions, SumNarrowFloatsInF32) {
  const Source source = {R"(
tensor y: bf16[1]
kernel "k" threads 1 {
  fragment ones: bf16[320]
  fragment total: bf16[1]
  parallel (i) over [320] { ones[i] = 1.0'bf16 }
  reduce add ones dim 0 -> total
  copy total -> y
})"};
  // In bf16, 256 + 1 is 256.
  for (const std::string_view chip : kChips) EXPECT_EQ(fault_on(chip, {parse_program(source.text)}, {{320}}), "");
}

// Clusters.

const Source kSharedRow = {R"(
tensor x: f32[1000]
tensor y: f32[1000]
tensor totals: f32[4]
kernel "k" grid [4] threads 64 cluster 4 {
  fragment row: f32[1000] spans_cluster
  fragment total: f32[1]
  fragment own: f32[1000]
  copy x -> row
  reduce add row dim 0 -> total
  copy total -> totals[block_index(0)]
})"};

TEST(Clusters, EachBlockGetsTheResultOfAReduction) {
  expect_right(kSharedRow, {}, {"sm_90a"});
  EXPECT_EQ(After("infer-layouts", kSharedRow, "sm_90a").buffer("row")->layout->size(Axis::Register), 4);
}

TEST(Clusters, AFragmentOfOneBlockStaysWhole) {
  const Source source = kSharedRow.with("  copy x -> row", "  copy x -> own\n  copy own -> row")
                            .with("totals: f32[4]", "totals: f32[4]\ntensor z: f32[4, 1000]")
                            .with("  reduce", "  copy own -> z[block_index(0), 0 +: 1000]\n  reduce");
  expect_right(source, {}, {"sm_90a"});
  const After after("infer-layouts", source, "sm_90a");
  EXPECT_EQ(after.buffer("own")->layout->size(Axis::Block), 1);
  EXPECT_EQ(after.buffer("row")->layout->size(Axis::Block), 4);
}

TEST(Clusters, NoBlockIsLeftWithPartOfItsOwnFragment) {
  const Source source = kSharedRow.with("  reduce add row", "  copy row -> own\n  reduce add own");
  EXPECT_THAT([&] { lowered(source, "sm_90a"); },
              refuses(source.line("copy row") + ": the blocks of the cluster share this loop, so own, which it writes, "
                                                "must span the cluster too"));
}

}  // namespace
}  // namespace tile::testing
