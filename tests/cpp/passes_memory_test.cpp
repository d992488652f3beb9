// The passes that shape accesses to memory, order them and place tiles there.
#include "lowering.h"

namespace tile::testing {
namespace {

using ::testing::ElementsAre;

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

// Fragments in scalar statements.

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

TEST(ReplicateFragments, AScalarStatementMayWriteAFragment) {
  expect_right(kMove.with("copy f -> y", "f[3] = f16(f32(f[3]) + f32(x[0]))\ncopy f -> y"), {1000});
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

TEST(SettleOrigins, ACopyMayOverwriteItsOwnOrigin) {
  expect_right(kReverse.with("x[128 +: 128] -> s[128 +: 128]", "x[i32(s[0]) + 5 +: 256] -> s"));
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

}  // namespace
}  // namespace tile::testing
