// The passes that spread products and reductions over threads.
#include "lowering.h"

namespace tile::testing {
namespace {

using ::testing::ElementsAre;
using ::testing::IsEmpty;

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

TEST(AddThreads, OnlyWhereFragmentsWouldSpillAndNothingCountsThreads) {
  const Source source = {R"(
tensor x: f32[128, 256]
tensor y: f32[128, 256]
kernel "k" threads 128 {
  fragment held: f32[128, 256]
  copy x -> held
  copy held -> y
})"};
  const auto threads = [](const Source& variant) { return After("add-threads", variant, "sm_80").kernel.threads; };
  expect_right(source);
  EXPECT_EQ(threads(source), 256);
  EXPECT_EQ(threads(source.with("threads 128", "threads 256")), 256);
  EXPECT_EQ(threads(source.with("  copy held", "  y[0, thread_index()] = 1.0\n  copy held")), 128);
}

}  // namespace
}  // namespace tile::testing
