// The real GEMM passes the simulator on every lowering, and fails it once its thread IR is broken.
#include <cstring>
#include <numeric>
#include <random>

#include "ir/walk.h"
#include "kernels/gemm.h"
#include "passes/pipeline.h"
#include "sim/lanes.h"
#include "simulation.h"

namespace tile::testing {
namespace {

using ::testing::AllOf;
using ::testing::ContainsRegex;
using ::testing::HasSubstr;

// a * b^T on a chip with one cluster's worth of multiprocessors, so that every block runs several tiles. The operands
// are small integers, and the result is exact before its one rounding.
class LoweredGemm {
 public:
  LoweredGemm(std::string_view chip, Scalar scalar, const Shape& mnk, std::string_view config)
      : target_(gpu_target(chip)),
        problem_{.m = mnk[0],
                 .n = mnk[1],
                 .k = mnk[2],
                 .a = {scalar, 0, mnk[2], 1},
                 .b = {scalar, 0, 1, mnk[2]},
                 .c = {scalar, 0, mnk[1], 1}} {
    const GemmConfig parsed = parse_gemm_config(config);
    target_.units = parsed.cluster_m * parsed.cluster_n;
    gemm_ = build_gemm(problem_, parsed, target_);
    gemm_.program = lower(gemm_.program, target_);
  }

  Block& body() { return gemm_.program.kernels.back().body; }

  int count(Opcode opcode) {
    int found = 0;
    for_each(opcode, [&](Instruction&) { ++found; });
    return found;
  }

  void for_each(Opcode opcode, FunctionRef<void(Instruction&)> change) {
    walk(body(), [&](Stmt& stmt) {
      if (auto* instruction = stmt.as<Instruction>(); instruction && instruction->opcode == opcode)
        change(*instruction);
    });
  }

  // The fault, or else the first wrong element, or else nothing.
  std::string run() const {
    std::mt19937 random(1);
    const std::vector<int> a = integers(random, problem_.m * problem_.k);
    const std::vector<int> b = integers(random, problem_.n * problem_.k);
    std::vector<int> c(problem_.m * problem_.n);
    std::array<std::vector<uint8_t>, 3> memory = {encoded(a), encoded(b), encoded(c)};
    const std::vector<void*> tensors = {memory[0].data(), memory[1].data(), memory[2].data()};
    std::string fault = fault_in([&] { simulate(gemm_.program, target_, gemm_.scalars, tensors); });
    if (!fault.empty()) return fault;

    for (int64_t i = 0; i < std::ssize(c); ++i) {
      const int* row = &a[i / problem_.n * problem_.k];
      c[i] = std::inner_product(row, row + problem_.k, &b[i % problem_.n * problem_.k], 0);
    }
    const std::vector<uint8_t> expected = encoded(c);
    const auto wrong = std::ranges::mismatch(memory[2], expected).in1;
    return wrong == memory[2].end() ? "" : format("byte {} of the result is wrong", wrong - memory[2].begin());
  }

 private:
  static std::vector<int> integers(std::mt19937& random, int64_t count) {
    std::vector<int> values(count);
    for (int& value : values) value = static_cast<int>(random() % 7) - 3;
    return values;
  }

  std::vector<uint8_t> encoded(const std::vector<int>& values) const {
    const int size = byte_size(problem_.a.scalar);
    std::vector<uint8_t> bytes(values.size() * size);
    for (size_t i = 0; i < values.size(); ++i) {
      const sim::Word bits = sim::from_real(problem_.a.scalar, values[i]);
      std::memcpy(&bytes[i * size], &bits, size);
    }
    return bytes;
  }

  Target target_;
  GemmProblem problem_;
  GemmProgram gemm_;
};

const Shape kSmall = {128, 128, 256};

LoweredGemm hopper() {
  return {"sm_90a", Scalar::BF16, kSmall, "tile_m=64 tile_n=64 tile_k=64 stages=3 threads=128 cluster_m=2"};
}
LoweredGemm plain(std::string_view chip, Scalar scalar) {
  return {chip, scalar, kSmall, "tile_m=64 tile_n=64 tile_k=32 stages=2 threads=128"};
}

// A fault's report starts at a line of the kernel's source.
auto reports(const std::string& pattern) { return ContainsRegex("^csrc/kernels/gemm[a-z_]*.cpp:[0-9]+: .*" + pattern); }

TEST(SimulatedGemm, WarpgroupProductsPass) {
  LoweredGemm gemm = hopper();
  EXPECT_GT(gemm.count(Opcode::WarpgroupMma), 0);
  EXPECT_GT(gemm.count(Opcode::MbarrierArrivePeer), 0);
  EXPECT_EQ(gemm.run(), "");
}

TEST(SimulatedGemm, WaveProductsPass) {
  for (const char* chip : {"sm_80", "gfx942"}) {
    for (const Scalar scalar : {Scalar::F16, Scalar::F64}) {
      LoweredGemm gemm = plain(chip, scalar);
      EXPECT_GT(gemm.count(Opcode::Mma), 0);
      EXPECT_EQ(gemm.run(), "") << chip << " " << name_of(scalar);
    }
  }
}

TEST(SimulatedGemm, ScalarProductsPass) {
  LoweredGemm gemm = plain("sm_80", Scalar::F32);
  EXPECT_EQ(gemm.count(Opcode::Mma), 0);
  EXPECT_EQ(gemm.run(), "");
}

TEST(SimulatedGemm, CatchesARemovedBarrier) {
  for (const char* chip : {"sm_80", "gfx942"}) {
    LoweredGemm gemm = plain(chip, Scalar::F16);
    // Those of the loop over k.
    walk(gemm.body(), [](Stmt& stmt) {
      const auto is = [](Opcode opcode) {
        return [=](const Stmt& each) { return each.as<Instruction>() && each.as<Instruction>()->opcode == opcode; };
      };
      auto* loop = stmt.as<For>();
      if (loop == nullptr || std::ranges::none_of(loop->body, is(Opcode::Mma))) return;
      const auto barrier = std::ranges::find_if(loop->body, is(Opcode::Barrier));
      ASSERT_NE(barrier, loop->body.end());
      loop->body.erase(barrier);
    });
    EXPECT_THAT(gemm.run(), reports("(race on|unwritten memory.*) byte [0-9]+ of shared buffer [ab]_tile")) << chip;
  }
}

TEST(SimulatedGemm, CatchesAStageReleasedEarly) {
  LoweredGemm gemm = hopper();
  // Each step frees the stage of the step before, whose product may now still be running.
  gemm.for_each(Opcode::WarpgroupWait, [](Instruction& wait) {
    if (is_constant(wait.inputs[0], 1)) wait.inputs[0] = 2;
  });
  EXPECT_THAT(gemm.run(),
              reports("race on byte [0-9]+ of shared buffer [ab]_tile: the write \\(bulk_load\\) .* after the "
                      "read \\(warpgroup_mma\\) .* still be in flight"));
}

TEST(SimulatedGemm, CatchesAWrongArrivalCount) {
  const auto with_count_off_by = [](int change) {
    LoweredGemm gemm = hopper();
    gemm.for_each(Opcode::MbarrierInit, [&](Instruction& init) {
      if (!is_constant(init.inputs[1], 1)) init.inputs[1] = init.inputs[1] + change;
    });
    return gemm.run();
  };
  EXPECT_THAT(with_count_off_by(1), reports("deadlock.*shared buffer barriers .* with 8 of 9 arrivals"));
  EXPECT_THAT(with_count_off_by(-1), reports("race on byte [0-9]+ of shared buffer [ab]_tile"));
}

TEST(SimulatedGemm, CatchesAWrongDescriptor) {
  const auto with_bits_flipped = [](int64_t bits) {
    LoweredGemm gemm = hopper();
    gemm.for_each(Opcode::WarpgroupMma,
                  [&](Instruction& product) { product.inputs[2] = product.inputs[2] ^ constant(Scalar::U64, bits); });
    return gemm.run();
  };
  constexpr int64_t kSwizzleFrom128To64 = int64_t{3} << 62;
  constexpr int64_t kStrideFrom1024To2048 = int64_t{64 | 128} << 32;
  EXPECT_THAT(with_bits_flipped(kSwizzleFrom128To64),
              reports("wrong descriptor: .* swizzle of 64 bytes in shared buffer b_tile, .* used one of 128"));
  EXPECT_THAT(with_bits_flipped(kStrideFrom1024To2048),
              reports("race on byte [0-9]+ of shared buffer b_tile: the read \\(warpgroup_mma\\)"));
}

TEST(SimulatedGemm, CatchesMemoryReusedWhileAnotherRoleNeedsIt) {
  LoweredGemm gemm = hopper();
  // The consumers stage their results where the producer is already loading the next tile.
  Buffer staging;
  gemm.for_each(Opcode::BulkStore, [&](Instruction& store) {
    visit(store.inputs[1], [&](const Expr& node) {
      if (node->op == Op::AddressOf) staging = node->buffer;
    });
  });
  ASSERT_NE(staging, nullptr);
  const std::vector<Buffer> buffers = buffers_in(gemm.body());
  BufferNode moved = *staging;
  moved.address = (*std::ranges::find(buffers, "a_tile", &BufferNode::name))->address;
  replace_buffers(gemm.body(), {{staging, make_buffer(moved)}});
  EXPECT_THAT(gemm.run(), AllOf(reports("race on byte"), HasSubstr("where the same memory is shared buffer"),
                                HasSubstr("a_tile"), HasSubstr(staging->name)));
}

}  // namespace
}  // namespace tile::testing
