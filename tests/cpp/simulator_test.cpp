// Each check is shown a correct kernel, and then that kernel with one mistake.
#include "simulation.h"

namespace tile::testing {
namespace {

using ::testing::AllOf;
using ::testing::Each;
using ::testing::HasSubstr;
using ::testing::StartsWith;

const Source kReversal{R"(
tensor out: i32[128]
kernel "k" threads 128 shared_bytes 1024 {
  shared s: i32[128] address 0
  shared other: i32[128] address 512
  let t = thread_index()
  s[t] = t
  barrier(0, 128)  // written
  out[i64(t)] = s[127 - t]
  barrier(0, 128)  // read
  s[t] = 0
  other[t] = 1
})"};

TEST(SimulatorRaces, BarriersOrderABlock) {
  for (const char* chip : {"sm_80", "gfx942"}) {
    Simulation simulation(kReversal.text);
    ASSERT_EQ(simulation.run(chip), "");
    for (int t = 0; t < 128; ++t) EXPECT_EQ(simulation.tensor<int32_t>(0)[t], 127 - t);
  }
}

TEST(SimulatorRaces, ReadAfterWriteIsFoundInEitherOrderOfRunning) {
  const Source racy = kReversal.without("barrier(0, 128)  // written");
  EXPECT_EQ(racy.fault(), racy.at("out[i64") +
                              "unwritten memory: the read by thread 0 of block 0 reaches byte 508 of shared buffer s, "
                              "and no write to it is ordered before");
  // Here the writer happens to run first, and the values would be right.
  EXPECT_EQ(racy.with("s[127 - t]", "s[max(t - 32, t % 32)]").fault(),
            racy.at("out[i64") +
                "race on byte 0 of shared buffer s: the read by thread 32 of block 0 is not ordered after the write by "
                "thread 0 of block 0 at " +
                racy.line("s[t] = t"));
}

TEST(SimulatorRaces, WriteAfterRead) {
  const Source racy = kReversal.without("barrier(0, 128)  // read");
  EXPECT_THAT(racy.fault(),
              AllOf(HasSubstr("race on byte"), HasSubstr(racy.line("s[t] = 0")), HasSubstr(racy.line("out[i64"))));
}

TEST(SimulatorRaces, LanesOfAWaveNeedAWaveBarrier) {
  const Source neighbours = kReversal.with("127 - t", "t ^ 1");
  EXPECT_EQ(neighbours.with("barrier(0, 128)", "wave_barrier()").fault(), "");
  EXPECT_THAT(neighbours.without("barrier(0, 128)").fault(),
              HasSubstr("the read by thread 0 of block 0 is not ordered after the write by thread 1 of block 0"));
  // A wave has 64 lanes on one chip and 32 on the other.
  const Source halves = kReversal.with("127 - t", "t ^ 32").with("barrier(0, 128)", "wave_barrier()");
  EXPECT_EQ(halves.fault("gfx942"), "");
  EXPECT_THAT(halves.fault("sm_80"), HasSubstr("unwritten memory"));
}

TEST(SimulatorRaces, OneStatementMayStoreOneValueFromManyThreads) {
  const Source source = kReversal.with("other[t] = 1", "other[0] = 1");
  EXPECT_EQ(source.fault(), "");
  EXPECT_THAT(source.with("other[0] = 1", "other[0] = t").fault(), HasSubstr("race on byte 0 of shared buffer other"));
}

TEST(SimulatorRaces, BuffersThatShareAddresses) {
  const Source shared = kReversal.with("address 512", "address 0").without("s[t] = 0");
  EXPECT_EQ(shared.fault(), "");
  EXPECT_THAT(shared.with("barrier(0, 128)  // read", "if t < 96 { barrier(1, 96) }").fault(),
              AllOf(HasSubstr("race on byte"), HasSubstr("where the same memory is shared buffer")));
  const Source clobbered = shared.with("other[t] = 1", "other[t] = 1\n out[i64(t)] = s[t]");
  EXPECT_EQ(clobbered.fault(), clobbered.at("= s[t]") +
                                   "overwritten memory: the read by thread 64 of block 0 reaches byte 256 of shared "
                                   "buffer s, which holds part of shared buffer other since the write by thread 64 of "
                                   "block 0 at " +
                                   clobbered.line("other[t] = 1"));
}

TEST(SimulatorRaces, NamedBarriersOrderOnlyTheirThreads) {
  const Source halves = kReversal.with("barrier(0, 128)", "if t < 64 { barrier(1, 64) } else { barrier(2, 64) }");
  EXPECT_EQ(halves.with("127 - t", "t ^ 63").fault(), "");
  EXPECT_THAT(halves.with("127 - t", "t % 64").fault(), HasSubstr("the read by thread 96 of block 0 is not ordered"));
}

const Source kHandOver{R"(
tensor out: i32[32]
workspace partial: i32[32]
workspace flag: i64[1]
nonce key: i64
kernel "k" grid [2] threads 32 {
  let t = i64(thread_index())
  if block_index(0) == 0 {
    partial[t] = 7
    barrier(0, 32)  // written
    if t == 0'i64 { signal(&flag[0'i64], key) }
  } else {
    if t == 0'i64 { await_signal(&flag[0'i64], key) }
    barrier(0, 32)  // received
    out[t] = partial[t]
  }
})"};

TEST(SimulatorRaces, SignalsOrderBlocks) {
  Simulation simulation(kHandOver.text);
  ASSERT_EQ(simulation.run(), "");
  EXPECT_THAT(simulation.values<int32_t>(0, 32), Each(7));
  const std::string race = kHandOver.at("out[t]") +
                           "race on byte 4 of global buffer partial: the read by thread 1 of block 1 is not ordered "
                           "after the write by thread 1 of block 0 at " +
                           kHandOver.line("partial[t] = 7");
  EXPECT_EQ(kHandOver.without("barrier(0, 32)  // written").fault(), race);
  EXPECT_EQ(kHandOver.without("barrier(0, 32)  // received").fault(), race);
}

TEST(SimulatorRaces, BlocksWritingOneTensor) {
  EXPECT_THAT(kReversal.with("threads 128", "grid [1, 2] threads 128").with("= s[127 - t]", "= block_index(1)").fault(),
              AllOf(HasSubstr("race on byte"), HasSubstr("of global buffer out"), HasSubstr("of block (0, 1, 0)"),
                    HasSubstr("of block (0, 0, 0)")));
}

TEST(SimulatorMemory, WorkspacesLastAcrossKernelsAndStartUnwritten) {
  const Source source{R"(
    tensor out: i32[32]
    workspace w: i32[32]
    kernel "first" threads 32 { w[i64(thread_index())] = 5 }
    kernel "k" threads 32 { out[i64(thread_index())] = w[i64(31 - thread_index())] })"};
  Simulation simulation(source.text);
  ASSERT_EQ(simulation.run(), "");
  EXPECT_THAT(simulation.values<int32_t>(0, 32), Each(5));
  EXPECT_THAT(source.with("\"first\" threads 32", "\"first\" threads 31").fault(),
              HasSubstr("unwritten memory: the read by thread 0 of block 0 reaches byte 124 of global buffer w"));
}

TEST(SimulatorMemory, EachBufferHasItsOwnBounds) {
  EXPECT_EQ(kReversal.with("s[t] = t", "s[t + 1] = t").fault(),
            kReversal.at("s[t] = t") +
                "out of bounds: the write by thread 127 of block 0 covers 4 bytes from byte 512 of shared buffer s, "
                "which has 512");
  EXPECT_THAT(kReversal.with("out[i64(t)]", "out[i64(t - 97)]").fault(),
              HasSubstr("out of bounds: the write by thread 96 of block 0 covers 1 elements from offset -1 of global "
                        "buffer out, which has shape 128"));
  EXPECT_THAT(kReversal.with("other[t] = 1", "local r: i32[4]\n r[t % 5] = 1").fault(),
              HasSubstr("covers 1 elements from index 4 of local buffer r, which has 4"));
  EXPECT_EQ(kReversal.with("other[t] = 1", "other[t + 1 if t < 127] = 1").fault(), "");
}

TEST(SimulatorMemory, GapsBetweenRowsAreOutOfBounds) {
  const Source source{R"(
    tensor x: f32[4, 6] strides [8'i64, 1'i64]
    kernel "k" threads 24 { x[i64(thread_index() / 6 * 8 + thread_index() % 6)] = 1.0 })"};
  EXPECT_EQ(source.fault(), "");
  EXPECT_THAT(source.with("/ 6 * 8", "/ 6 * 7").fault(),
              HasSubstr("thread 6 of block 0 covers 1 elements from offset 7 of global buffer x, which has shape 4x6"));
}

TEST(SimulatorMemory, VectorsMustBeAligned) {
  EXPECT_THAT(kReversal.with("s[t] = t", "if t == 0 { s[2] = splat(t, 4) }").fault(),
              HasSubstr("misaligned: the write by thread 0 of block 0 needs a multiple of 16 bytes, and byte 8 of"));
  EXPECT_THAT(kReversal.with("s[t] = t", "let v = out[1'i64 lanes 2]").fault(),
              HasSubstr("needs a multiple of 8 bytes, and byte 4 of global buffer out"));
}

TEST(SimulatorMemory, GlobalMemoryAwaitsThePredecessor) {
  const Source early = kReversal.with("threads 128", "threads 128 overlaps_predecessor");
  EXPECT_THAT(early.fault(), HasSubstr("reaches global buffer out before await_predecessor"));
  EXPECT_EQ(early.with("s[t] = t", "s[t] = t\n if t == 0 { await_predecessor() }").fault(), "");
}

TEST(SimulatorValues, PromisesAreChecked) {
  const Source source{R"(
    scalar n: i32 in 0..2147483647 by 8
    kernel "k" threads 32 {
      let row: i32 in 0..63 = n / 1024 + thread_index()
      let offset = n * (thread_index() + 1) * 4096
    })"};
  EXPECT_EQ(source.fault("sm_80", {16}), "");
  EXPECT_EQ(source.fault("sm_80", {12}), "scalar n is 12, but was promised to be a multiple of 8 in [0, 2147483647]");
  EXPECT_EQ(source.fault("sm_80", {40960}),
            source.at("let row") + "row is 64 in thread 24 of block 0, but was promised to be in [0, 63]");
  EXPECT_EQ(source.fault("sm_80", {16384}),
            source.at("let offset") + "index arithmetic overflows i32: mul(524288, 4096) in thread 31 of block 0");
  EXPECT_EQ(source.with("= n * (", "= bitcast(n, i32) * (").fault("sm_80", {16384}), "");
}

TEST(SimulatorBarriers, WrongCounts) {
  const auto fault = [](const char* barrier) { return kReversal.with("barrier(0, 128)  // read", barrier).fault(); };
  EXPECT_THAT(fault("barrier(0, 64)"), HasSubstr("barrier 0 is given 64 threads, but takes all of the block's 128"));
  EXPECT_THAT(fault("barrier(1, 48)"), HasSubstr("barrier 1 is given 48 threads, but takes whole waves"));
  EXPECT_THAT(fault("barrier(16, 128)"), HasSubstr("there is no barrier 16"));
  EXPECT_THAT(fault("if t < 64 { barrier(1, 64) } else { barrier(1, 128) }"),
              HasSubstr("barrier 1 is given 64 threads by threads 0-31 of block 0, and 128 by threads 96-127"));
  EXPECT_THAT(kReversal.with("other[t] = 1", "barrier(1, 64)").fault(),
              HasSubstr("barrier 1 opened for 64 other threads, and threads 0-31 of block 0 could have been counted"));
}

TEST(SimulatorBarriers, DivergentCollectives) {
  const auto fault = [](const std::string& code) { return kReversal.with("other[t] = 1", code).fault(); };
  EXPECT_THAT(fault("if t < 8 { barrier(0, 128) }"),
              HasSubstr("divergent collective: barrier needs a whole wave of 32 lanes, and is reached by only threads "
                        "0-7 of block 0"));
  EXPECT_THAT(fault("if t < 8 { let leader = elected() }"), HasSubstr("an election needs a whole wave"));
  EXPECT_THAT(fault("local r: i32[1]\n if t < 8 { shuffle_xor(t, 1) -> r[0] }"),
              HasSubstr("shuffle_xor needs a whole"));
  EXPECT_THAT(fault("if t < 96 { warpgroup_commit() }"),
              HasSubstr("warpgroup_commit needs a whole warpgroup, and threads 96-127 of block 0 never reach it"));
}

TEST(SimulatorBarriers, DeadlockSaysWhoWaitsForWhat) {
  const Source source = kReversal.with("other[t] = 1", "if t < 64 { barrier(0, 128) }");
  EXPECT_EQ(source.fault(), source.at("if t < 64") + "deadlock\n  threads 0-63 of block 0: at " +
                                source.line("if t < 64") +
                                ", waiting for barrier 0, which 64 of 128 threads have reached\n"
                                "  threads 64-127 of block 0: exited");
  EXPECT_THAT(kHandOver.with("block_index(0) == 0", "block_index(0) == 1").fault(),
              HasSubstr("thread 0 of block 0: at " + kHandOver.line("await_signal") +
                        ", waiting for a signal at byte 0 of global buffer flag, which no block up to this one"));
}

TEST(SimulatorBarriers, RegistersHaveABudget) {
  const Source source{R"(
    kernel "k" threads 384 {
      if wave_index() < 8 { set_registers(232, true) } else { set_registers(40, false) }
    })"};
  EXPECT_EQ(source.fault(), "");
  EXPECT_THAT(source.with("232", "240").fault(), HasSubstr("240 registers a thread, which is over budget"));
  EXPECT_THAT(source.with("232", "230").fault(), HasSubstr("takes a multiple of 8 from 24 to 256, not 230"));
  EXPECT_THAT(source.with("232", "160").fault(), HasSubstr("cannot increase their registers from 168 to 160"));
  EXPECT_THAT(source.fault("sm_80"), HasSubstr("sm_80 has no set_registers"));
}

const Source kPeers{R"(
tensor out: i32[2]
kernel "k" grid [2] threads 1 cluster 2 shared_bytes 4 {
  shared s: i32[1] address 0
  local r: i32[1]
  s[0] = 10 + cluster_rank()
  cluster_barrier(true)  // written
  load_peer(&s[0], 1 - cluster_rank()) -> r[0]
  out[i64(cluster_rank())] = r[0]
  cluster_barrier(true)  // done
})"};

TEST(SimulatorClusters, PeersReadEachOther) {
  Simulation simulation(kPeers.text);
  ASSERT_EQ(simulation.run(), "");
  EXPECT_THAT(simulation.values<int32_t>(0, 2), ::testing::ElementsAre(11, 10));
  EXPECT_THAT(kPeers.with("(true)  // written", "(false)").fault(),
              HasSubstr("the read (load_peer) by thread 0 of block 1 is not ordered after the write by thread 0 of "
                        "block 0"));
  EXPECT_EQ(kPeers.without("cluster_barrier(true)  // done").fault(),
            kPeers.at("load_peer") +
                "block 0 may exit before the read (load_peer) by thread 0 of block 1 reaches its shared buffer s. End "
                "with a cluster barrier that orders memory");
  EXPECT_THAT(kPeers.with("1 - cluster_rank()", "2").fault(), HasSubstr("names rank 2 in a cluster of 2 blocks"));
}

const Source kAsyncCopy{R"(
tensor x: i32[256]
tensor out: i32[256]
kernel "k" threads 32 shared_bytes 1024 {
  shared s: i32[256] address 0
  let i = thread_index() * 4
  copy_async(&s[i], &x[i64(i)], 16, true)
  copy_async_commit()
  copy_async(&s[128 + i], &x[i64(1000 + i)], 16, false)
  copy_async_commit()
  copy_async_wait(1)
  barrier(0, 32)
  out[i64(i)] = s[124 - i lanes 4]
  copy_async_wait(0)
  out[i64(128 + i)] = s[128 + i lanes 4]
})"};

TEST(SimulatorCopies, AsyncCopiesLastUntilTheirWait) {
  Simulation simulation(kAsyncCopy.text);
  std::fill_n(simulation.tensor<int32_t>(0), 256, 3);
  std::fill_n(simulation.tensor<int32_t>(1), 256, 9);
  ASSERT_EQ(simulation.run("sm_80"), "");
  for (int i = 0; i < 256; ++i) EXPECT_EQ(simulation.tensor<int32_t>(1)[i], i < 128 ? 3 : 0);

  EXPECT_EQ(kAsyncCopy.with("wait(1)", "wait(2)").fault(),
            kAsyncCopy.at("out[i64(i)]") +
                "race on byte 496 of shared buffer s: the read by thread 0 of block 0 is not ordered after the write "
                "(copy_async) by thread 31 of block 0 at " +
                kAsyncCopy.line("copy_async(") + ", which may still be in flight");
  EXPECT_THAT(kAsyncCopy.without("barrier(0, 32)").fault(), HasSubstr("race on byte 496"));
  EXPECT_THAT(kAsyncCopy.without("copy_async_wait(0)").fault(), HasSubstr("race on byte 512"));
  EXPECT_THAT(kAsyncCopy.without("copy_async_wait(0)").with("s[128 + i lanes 4]", "0").fault(),
              HasSubstr("block 0 may exit with the write (copy_async) by thread 0 of block 0 still in flight"));
  EXPECT_THAT(kAsyncCopy.with("16, false", "16, true").fault(), HasSubstr("from offset 1000 of global buffer x"));
}

// Two blocks each load half of a row for both, through a ring of two stages, and sum the rows.
const Source kRing{R"(
tensor x: i32[6, 64]
tensor out: i32[2, 64]
kernel "k" grid [2] threads 96 cluster 2 shared_bytes 544 {
  tensor_map x dims [1, 0] box [32, 1]
  shared ring: i32[128] address 0
  shared full: u64[2] address 512
  shared empty: u64[2] address 528
  local sum: i32[1]
  let t = thread_index()
  if t < 2 {
    mbarrier_init(&full[t], 1)
    mbarrier_init(&empty[t], 4)
    mbarrier_init_fence()
  }
  cluster_barrier(false)  // initialised
  if wave_index() < 2 {
    sum[0] = 0
    for i = 0 to 6 {
      mbarrier_wait(&full[i % 2], i / 2 % 2)
      sum[0] = sum[0] + ring[i % 2 * 64 + t]
      wave_barrier()
      if t % 32 < 2 { mbarrier_arrive_peer(&empty[i % 2], t % 32) }
    }
    out[i64(cluster_rank() * 64 + t)] = sum[0]
  } else {
    if elected() {
      for i = 0 to 6 {
        mbarrier_wait(&empty[i % 2], i / 2 % 2 ^ 1)
        mbarrier_expect(&full[i % 2], 256)
        bulk_load(0, &ring[i % 2 * 64 + cluster_rank() * 32], &full[i % 2], 3, cluster_rank() * 32, i)
      }
    }
  }
  cluster_barrier(true)  // done
})"};

TEST(SimulatorMbarriers, ARingWithMulticastRuns) {
  Simulation simulation(kRing.text);
  for (int i = 0; i < 6 * 64; ++i) simulation.tensor<int32_t>(0)[i] = i;
  ASSERT_EQ(simulation.run(), "");
  for (int i = 0; i < 128; ++i) EXPECT_EQ(simulation.tensor<int32_t>(1)[i], 15 * 64 + 6 * (i % 64));
}

TEST(SimulatorMbarriers, AStageMustBeReleasedByAllItsReaders) {
  EXPECT_THAT(kRing.without("wave_barrier()").fault(),
              AllOf(StartsWith(kRing.at("bulk_load") + "race on byte"), HasSubstr("of shared buffer ring"),
                    HasSubstr("at " + kRing.line("sum[0] = sum"))));
  // Each block tells only its own producer.
  EXPECT_THAT(kRing.with("&empty[i % 2], t % 32)", "&empty[i % 2], cluster_rank())").fault(),
              ::testing::AnyOf(HasSubstr("race on byte"), HasSubstr("this copy starts too early")));
  EXPECT_THAT(kRing.with("&full[i % 2], i / 2 % 2)", "&full[i % 2], 1)").fault(), HasSubstr("unwritten memory"));
}

TEST(SimulatorMbarriers, InitialisationMustBePublished) {
  EXPECT_THAT(kRing.without("mbarrier_init_fence()").fault(),
              AllOf(HasSubstr("race on byte"), HasSubstr("after the write (mbarrier_init)")));
  EXPECT_THAT(kRing.without("mbarrier_init(&full[t], 1)").fault(),
              AllOf(HasSubstr("uninitialised mbarrier"), HasSubstr("byte 0 of shared buffer full")));
  EXPECT_THAT(kRing.with("mbarrier_init_fence()", "full[t] = 0'u64").with("(false)", "(true)").fault(),
              HasSubstr("which has been overwritten"));
}

TEST(SimulatorMbarriers, CountsMustMatch) {
  EXPECT_THAT(kRing.with("&empty[t], 4", "&empty[t], 5").fault(),
              AllOf(HasSubstr("deadlock"), HasSubstr("waiting for parity 0 of mbarrier 0 of shared buffer empty"),
                    HasSubstr("in phase 0 with 4 of 5 arrivals")));
  EXPECT_THAT(kRing.with("&empty[t], 4", "&empty[t], 1").fault(), HasSubstr("too many arrivals"));
  EXPECT_THAT(kRing.with("256)", "384)").fault(), AllOf(HasSubstr("deadlock"), HasSubstr("256 of 384 bytes")));
  EXPECT_THAT(kRing.with("256)", "128)").fault(), HasSubstr("byte counts do not match"));
  EXPECT_THAT(kRing.with("256)", "192)").fault(), HasSubstr("byte counts do not match"));
}

TEST(SimulatorMbarriers, AWaiterMustKeepWithinOnePhase) {
  const Source source{R"(
    kernel "k" threads 32 shared_bytes 8 {
      shared m: u64[1] address 0
      let t = thread_index()
      if t == 0 { mbarrier_init(&m[0], 1) }
      barrier(0, 32)
      if t == 0 { mbarrier_arrive(&m[0]) }
      mbarrier_wait(&m[0], 0)
      wave_barrier()
      if t == 0 { mbarrier_arrive(&m[0]) }
      mbarrier_wait(&m[0], 1)
    })"};
  EXPECT_EQ(source.fault(), "");
  // Neither mistake would show while the lanes happen to keep in step.
  const Source loose = source.without("wave_barrier()");
  EXPECT_THAT(loose.fault(), AllOf(HasSubstr("a wait may miss its phase"),
                                   HasSubstr("the wait by threads 1-31 of block 0 at " + loose.line("mbarrier_wait"))));
  EXPECT_THAT(loose.with("mbarrier_wait(&m[0], 0)", "if t == 0 { mbarrier_wait(&m[0], 0) }").fault(),
              HasSubstr("a wait may pass two phases early"));
}

TEST(SimulatorMbarriers, ABlockMustOutliveItsPeersArrivals) {
  EXPECT_THAT(kRing.without("cluster_barrier(true)  // done").fault(),
              StartsWith(kRing.at("mbarrier_arrive_peer") + "block 0 may exit before the read (mbarrier_arrive_peer)"));
  // An arrival can still be on its way when a barrier that orders no memory opens.
  EXPECT_THAT(kRing.with("(true)  // done", "(false)").fault(), HasSubstr("may exit before"));
}

TEST(SimulatorCopies, TensorMapsHaveTheDriversLimits) {
  EXPECT_THAT(kRing.with("box [32, 1]", "box [32, 257]").fault(), HasSubstr("box side 257, which must be 1 to 256"));
  EXPECT_THAT(kRing.with("box [32, 1]", "box [30, 1]").fault(), HasSubstr("120, which must be a multiple of 16"));
  EXPECT_THAT(kRing.with("box [32, 1]", "box [32, 1] swizzle 64").fault(), HasSubstr("the width of its swizzle"));
  EXPECT_THAT(kRing.with("i32[6, 64]", "i32[6, 65]").fault(), HasSubstr("the tensor map of x has byte stride 260"));
  EXPECT_THAT(kRing.with("dims [1, 0]", "dims [0, 1]").fault(), HasSubstr("innermost byte stride 256"));
  EXPECT_THAT(kRing.with("cluster_rank() * 32]", "16]").fault(), HasSubstr("needs a multiple of 128 bytes"));
  EXPECT_THAT(kRing.with("cluster_rank() * 32, i)", "2, i)").fault(), HasSubstr("starts at element 2 of a row"));
  EXPECT_THAT(kRing.with("], 3, ", "], 7, ").fault(), HasSubstr("mask 0b111 names blocks outside a cluster of 2"));
}

const Source kBulkStore{R"(
tensor out: i32[3, 30] strides [32'i64, 1'i64]
kernel "k" threads 128 shared_bytes 512 {
  tensor_map out dims [1, 0] box [32, 4]
  shared s: i32[128] address 0
  let t = thread_index()
  s[t] = t + 1
  async_proxy_fence()
  barrier(0, 128)
  if t == 0 {
    bulk_store(0, &s[0], 0, 0)
    bulk_commit()
    bulk_wait(0, true)
    s[0] = 0
  }
})"};

TEST(SimulatorCopies, BulkStoresAreClipped) {
  Simulation simulation(kBulkStore.text);
  ASSERT_EQ(simulation.run(), "");
  for (int i = 0; i < 128; ++i) EXPECT_EQ(simulation.tensor<int32_t>(0)[i], i < 96 && i % 32 < 30 ? i + 1 : 0);
}

TEST(SimulatorCopies, BulkStoresNeedAFenceAndAWait) {
  EXPECT_THAT(kBulkStore.without("async_proxy_fence()").fault(),
              StartsWith(kBulkStore.at("bulk_store") +
                         "missing async_proxy_fence: the read (bulk_store) by thread 0 of block 0 reaches byte 0 of "
                         "shared buffer s after the write by thread 0 of block 0 at " +
                         kBulkStore.line("s[t] =")));
  EXPECT_THAT(
      kBulkStore.with("async_proxy_fence()\n  barrier(0, 128)", "barrier(0, 128)\n async_proxy_fence()").fault(),
      HasSubstr("missing async_proxy_fence"));
  EXPECT_THAT(kBulkStore.without("bulk_commit()").fault(), HasSubstr("after the read (bulk_store)"));
  EXPECT_THAT(kBulkStore.without("bulk_wait(0, true)").without("s[0] = 0").fault(),
              HasSubstr("may exit with the read (bulk_store) by thread 0 of block 0 still in flight"));
  const Source reread = kBulkStore.with("s[0] = 0", "let first = out[0'i64]");
  EXPECT_THAT(reread.fault(), HasSubstr("race on byte 0 of global buffer out"));
  EXPECT_EQ(reread.with("bulk_wait(0, true)", "bulk_wait(0, false)").fault(), "");
}

const Source kProduct{R"(
kernel "k" threads 128 shared_bytes 256 {
  shared b: f16[128] address 0
  local a: f16[8]
  local c: f32[4]
  let t = thread_index()
  b[t] = 1.0'f16
  async_proxy_fence()
  barrier(0, 128)
  a[0] = splat(1.0'f16, 8)
  let descriptor = u64(&b[0] >> 4) | 524288'u64
  warpgroup_fence() -> c[0 lanes 4]
  warpgroup_mma(0.0'f16, a[0 lanes 8], descriptor, false, false, false) -> c[0 lanes 4]
  warpgroup_commit()
  // in flight
  warpgroup_wait(0) -> c[0 lanes 4]
  let result = c[3]
})"};

TEST(SimulatorWarpgroups, RegistersAreOffLimitsInFlight) {
  EXPECT_EQ(kProduct.fault(), "");
  EXPECT_EQ(kProduct.with("wait(0)", "wait(1)").fault(),
            kProduct.at("let result") +
                "register in flight: element 3 of local buffer c is read by threads 96-127 of block 0, but no "
                "warpgroup_wait has covered it since the product at " +
                kProduct.line("warpgroup_mma"));
  EXPECT_THAT(kProduct.without("warpgroup_commit()").fault(), HasSubstr("no warpgroup_wait has covered it"));
  EXPECT_THAT(kProduct.with("wait(0) -> c[0 lanes 4]", "wait(0)").fault(), HasSubstr("has named it as an output"));
  EXPECT_THAT(kProduct.with("// in flight", "a[1] = 0.0'f16").fault(),
              HasSubstr("element 1 of local buffer a is written"));
}

TEST(SimulatorWarpgroups, ProductsNeedTheirFences) {
  EXPECT_THAT(kProduct.without("warpgroup_fence() -> c[0 lanes 4]").fault(),
              HasSubstr("takes element 0 of local buffer c, with no fence before it"));
  EXPECT_THAT(kProduct.with("warpgroup_mma", "c[2] = 0.0\n warpgroup_mma").fault(),
              HasSubstr("missing warpgroup_fence: a product by threads 96-127 of block 0 takes element 2 of local "
                        "buffer c, with no fence since its use at " +
                        kProduct.line("warpgroup_mma")));
  EXPECT_THAT(kProduct.without("async_proxy_fence()").fault(),
              HasSubstr("missing async_proxy_fence: the read (warpgroup_mma)"));
}

TEST(SimulatorWarpgroups, OperandsAreReadUntilTheWait) {
  EXPECT_THAT(kProduct.with("// in flight", "barrier(0, 128)\n b[t] = 0.0'f16").fault(),
              AllOf(HasSubstr("after the read (warpgroup_mma)"), HasSubstr("which may still be in flight")));
  EXPECT_EQ(kProduct.with("let result = c[3]", "barrier(0, 128)\n b[t] = 0.0'f16").fault(), "");
}

TEST(SimulatorWarpgroups, DescriptorsAreDecoded) {
  EXPECT_THAT(kProduct.with("524288", "1048576").fault(),
              HasSubstr("covers 16 bytes from byte 256 of shared buffer b, which has 256"));
  EXPECT_THAT(kProduct.with("524288", "540672").fault(), HasSubstr("sets a base offset or reserved bits"));
  EXPECT_THAT(kProduct.with("&b[0]", "&b[t % 2 * 8]").fault(), HasSubstr("differ among threads"));
  // The second block's addresses have its rank in their top byte, which the descriptor must leave out.
  const Source paired = kProduct.with("threads 128", "grid [2] cluster 2 threads 128");
  EXPECT_THAT(paired.fault(), HasSubstr("out of bounds: the read (warpgroup_mma) by threads 96-127 of block 1"));
  EXPECT_EQ(paired.with("&b[0] >> 4", "&b[0] >> 4 & 16383").fault(), "");
}

TEST(SimulatorLaunches, TheTargetsLimitsApply) {
  EXPECT_THAT(kPeers.fault("sm_80"), HasSubstr("a cluster of 2 blocks must divide"));
  EXPECT_THAT(kReversal.with("shared_bytes 1024", "shared_bytes 70000").fault("gfx942"),
              HasSubstr("a block needs 70000 bytes of shared memory, and gfx942 has 65536"));
  EXPECT_THAT(kReversal.with("threads 128", "threads 2048").fault(), HasSubstr("2048 threads, and sm_90a allows 1024"));
  EXPECT_THAT(kPeers.with("r: i32[1]", "r: i32[1000000]").fault(), HasSubstr("local buffer r takes 4000000 bytes"));
  EXPECT_EQ(kReversal.with("threads 128", "grid [0] threads 128").with("s[t] = t", "s[t + 1] = t").fault(), "");
}

}  // namespace
}  // namespace tile::testing
