// What the simulator computes: control flow, arithmetic and matrix instructions.
#include <cmath>
#include <filesystem>
#include <fstream>
#include <sstream>

#include "sim/lanes.h"
#include "sim/operand_formulas.h"
#include "simulation.h"

namespace tile::testing {
namespace {

using sim::Position;

// The value of an expression, stored as `type`.
template <class Value>
Value value_of(const std::string& type, const std::string& expr) {
  Simulation simulation(format("tensor out: {}[1]\nkernel \"k\" threads 1 {{ out[0'i64] = {} }}", type, expr));
  EXPECT_EQ(simulation.run(), "") << expr;
  return *simulation.tensor<Value>(0);
}

TEST(SimulatorResults, LanesBranchAndLoopOnTheirOwn) {
  const Source source{R"(
    tensor out: i32[100]
    kernel "k" threads 100 {
      local r: i32[3]
      let t = thread_index()
      r[0] = concat(0, 0, 0)
      for i = 0 to t step 3 {
        if i % 2 == 0 { r[t % 3] = r[t % 3] + i } else { r[t % 3] = r[t % 3] - 1 }
      }
      r[0] = concat(r[2], r[0], r[1])
      out[i64(t)] = r[(t + 1) % 3]
    })"};
  for (const char* chip : {"sm_80", "gfx90a"}) {
    Simulation simulation(source.text);
    ASSERT_EQ(simulation.run(chip), "");
    for (int t = 0; t < 100; ++t) {
      int expected = 0;
      for (int i = 0; i < t; i += 3) expected += i % 2 == 0 ? i : -1;
      EXPECT_EQ(simulation.tensor<int32_t>(0)[t], expected) << chip << " thread " << t;
    }
  }
}

TEST(SimulatorResults, ShufflesSpanTheTargetsWave) {
  const Source source{R"(
    tensor out: i32[128]
    kernel "k" threads 128 {
      local r: i32[1]
      r[0] = thread_index()
      shuffle_xor(r[0], 33) -> r[0]
      out[i64(thread_index())] = r[0]
    })"};
  Simulation simulation(source.text);
  ASSERT_EQ(simulation.run("gfx942"), "");
  for (int t = 0; t < 128; ++t) EXPECT_EQ(simulation.tensor<int32_t>(0)[t], t ^ 33);
  EXPECT_THAT(source.fault("sm_80"), ::testing::HasSubstr("a shuffle by 33 leaves a wave of 32 lanes"));
}

TEST(SimulatorResults, Integers) {
  const std::vector<std::pair<std::string, int64_t>> cases = {
      {"-7 / 2", -4},
      {"-7 % 4", 1},
      {"-7 / 3", -3},
      {"trunc_div(-7, 2)", -3},
      {"trunc_mod(-7, 4)", -3},
      {"-8 >> 1", -4},
      {"4294967288'u32 >> 1'u32", 2147483644},
      {"100'i8 + 100'i8", -56},
      {"200'u8 * 2'u8", 144},
      {"max(u64(-1), 1'u64)", -1},
      {"min(-1, 1)", -1},
      {"u64(-1) < 1'u64", 0},
      {"select(!(1 <= 0), 5, 6)", 5},
      {"i32(-2.75)", -2},
      {"bool(0.5)", 1},
      {"bitcast(concat(-1'i16, 2'i16), i32)", 0x2FFFF},
      {"slice(bitcast(-129, i8x4), 1, 1)", -1},
      {"bitcast(-0.0, i32)", std::numeric_limits<int32_t>::min()},
      {"nan'f32 != nan'f32", 1},
      {"nan'f32 <= 1.0", 0},
  };
  for (const auto& [expr, expected] : cases) EXPECT_EQ(value_of<int64_t>("i64", "i64(" + expr + ")"), expected) << expr;
  EXPECT_EQ(value_of<int32_t>("i32", "(1 / thread_index()) * 0"), 0);
}

TEST(SimulatorResults, Reals) {
  const std::vector<std::pair<std::string, float>> cases = {
      {"min(nan'f32, 2.0)", 2},
      {"max(2.0, nan'f32)", 2},
      {"round(2.5)", 2},
      {"floor(-1.5) + ceil(1.25) * trunc(-3.5)", -8},
      {"abs(neg(3.0)) / sqrt(4.0) - rsqrt(16.0)", 1.25},
      {"fma(16777215.0, 16777215.0, -281474943156224.0)", 1},
      {"exp(1.0)", std::exp(1.0F)},
      {"exp2(0.5)", std::sqrt(2.0F)},
      {"expm1(1e-10) + log1p(1e-10)", 2e-10},
      {"log(2.0) * log2(8.0)", std::log(8.0F)},
      {"sin(1.0) / cos(1.0)", std::tan(1.0F)},
      {"tanh(0.5) + erf(0.25)", std::tanh(0.5F) + std::erf(0.25F)},
      {"pow(-2.0, 3.0)", -8},
      {"fast_exp2(-130.0) * 1e30 + fast_exp2(-40.0)", 0x1p-40},
      {"f32(f16(2049.0))", 2048},
      {"f32(bf16(259))", 260},
      {"f32(u64(-1))", 0x1p64},
  };
  for (const auto& [expr, expected] : cases) EXPECT_FLOAT_EQ(value_of<float>("f32", expr), expected) << expr;
  EXPECT_EQ(value_of<double>("f64", "1.0'f64 / 3.0'f64"), 1.0 / 3.0);
}

TEST(SimulatorResults, SixteenBitFloatsKeepTheirBits) {
  EXPECT_EQ(sim::to_real(Scalar::F16, 0x0001), 0x1p-24);
  EXPECT_EQ(sim::to_real(Scalar::F16, 0xFBFF), -65504);
  EXPECT_EQ(sim::from_real(Scalar::F16, 65520), 0x7C00);
  for (const Scalar scalar : {Scalar::F16, Scalar::BF16}) {
    for (sim::Word bits = 0; bits < 0x10000; ++bits) {
      const double value = sim::to_real(scalar, bits);
      if (std::isnan(value)) continue;
      ASSERT_EQ(sim::from_real(scalar, value), bits);
    }
  }
}

TEST(SimulatorResults, UnwrittenRegistersHoldNaN) {
  Simulation simulation("tensor out: f32[1]\nkernel \"k\" threads 1 {\n local r: bf16[1]\n out[0'i64] = f32(r[0]) }");
  ASSERT_EQ(simulation.run(), "");
  EXPECT_TRUE(std::isnan(*simulation.tensor<float>(0)));
}

TEST(SimulatorResults, MatrixMovesDealRowsOrColumnsToLanes) {
  const Source source{R"(
    tensor held: u16[256]
    tensor stored: u16[256]
    kernel "k" threads 32 shared_bytes 512 {
      shared s: u16[256] address 0
      local r: u16[8]
      let t = thread_index()
      for i = 0 to 8 { s[t * 8 + i] = u16(t * 8 + i) }
      wave_barrier()
      load_matrix(&s[t * 8], TRANSPOSED) -> r[0 lanes 8]
      held[i64(t * 8)] = r[0 lanes 8]
      store_matrix(&s[t * 8], r[0 lanes 8], true)
      wave_barrier()
      stored[i64(t * 8)] = s[t * 8 lanes 8]
    })"};
  for (const bool transposed : {false, true}) {
    Simulation simulation(source.with("TRANSPOSED", transposed ? "true" : "false").text);
    ASSERT_EQ(simulation.run(), "");
    const std::vector<uint16_t> lane_5 = {simulation.tensor<uint16_t>(0) + 40, simulation.tensor<uint16_t>(0) + 48};
    EXPECT_EQ(lane_5, transposed ? std::vector<uint16_t>({17, 25, 81, 89, 145, 153, 209, 217})
                                 : std::vector<uint16_t>({10, 11, 74, 75, 138, 139, 202, 203}));
    for (int i = 0; i < 256; ++i) {
      EXPECT_EQ(simulation.tensor<uint16_t>(1)[i], transposed ? i : i / 64 * 64 + i % 8 * 8 + i / 8 % 8);
    }
  }
}

// Small integers, whose products are exact in every type.
int a_value(int row, int k) { return (row * 7 + k * 3 + row * k) % 11 - 5; }
int b_value(int k, int column) { return (k * 5 + column * 2 + k * column / 3) % 13 - 6; }
int product(Position at, int64_t depth) {
  int sum = 0;
  for (int k = 0; k < depth; ++k) sum += a_value(at.row, k) * b_value(k, at.column);
  return sum;
}

Position position_in(const Layout& layout, int64_t thread, int64_t index) {
  const Shape of_thread = layout.coordinates<int64_t>(Axis::Thread, thread);
  const Shape of_index = layout.coordinates<int64_t>(Axis::Register, index);
  return {static_cast<int>(of_thread[0] + of_index[0]), static_cast<int>(of_thread[1] + of_index[1])};
}

// Calls `each` with every element of an operand, and its number in thread-major order.
void for_each_place(const Layout& layout, FunctionRef<void(int64_t, Position)> each) {
  const int64_t count = layout.size(Axis::Register);
  for (int64_t i = 0; i < layout.size(Axis::Thread) * count; ++i) each(i, position_in(layout, i / count, i % count));
}

// Where the lanes hold an operand of the hardware's product, which is the transpose of ours if it is swapped.
Layout hardware_layout(const MatrixInstruction& mma, char matrix) {
  if (!mma.swapped) return matrix == 'A' ? mma.a : matrix == 'B' ? mma.b : mma.c;
  return (matrix == 'A' ? mma.b : matrix == 'B' ? mma.a : mma.c).select({1, 0});
}

TEST(SimulatorResults, OperandsInTheTargetsLayoutsMultiplyCorrectly) {
  for (const char* chip : {"sm_80", "gfx90a", "gfx942", "gfx950"}) {
    for (const MatrixInstruction& mma : gpu_target(chip).matrix_instructions) {
      if (mma.operand == Scalar::U8) continue;  // the values are signed
      Simulation simulation(format(R"(
        tensor a: i32[1024]
        tensor b: i32[1024]
        tensor c: i32[512]
        kernel "k" threads {0} {{
          local r: {1}[{5}]
          let t = i64(thread_index())
          r[0] = {1}(splat(1, {5}))
          mma({6}, {7}, {8}, {2}(a[t * {3}'i64 lanes {3}]), {2}(b[t * {4}'i64 lanes {4}])) -> r[0 lanes {5}]
          c[t * {5}'i64] = i32(r[0 lanes {5}])
        }})",
                                   mma.threads(), name_of(mma.accumulator), name_of(mma.operand),
                                   mma.a.size(Axis::Register), mma.b.size(Axis::Register), mma.c.size(Axis::Register),
                                   mma.m(), mma.n(), mma.k()));
      for_each_place(hardware_layout(mma, 'A'),
                     [&](int64_t i, Position at) { simulation.tensor<int>(0)[i] = a_value(at.row, at.column); });
      for_each_place(hardware_layout(mma, 'B'),
                     [&](int64_t i, Position at) { simulation.tensor<int>(1)[i] = b_value(at.row, at.column); });
      ASSERT_EQ(simulation.run(chip), "");
      for_each_place(hardware_layout(mma, 'D'), [&](int64_t i, Position at) {
        ASSERT_EQ(simulation.tensor<int>(2)[i], 1 + product(at, mma.k())) << chip << " " << name_of(mma.operand);
      });
    }
  }
}

// 64x64x64, with the last 8 of K beyond both tensors. A tile is slabs of 64 rows, each row as wide as the swizzle.
const Source kTileProduct{R"(
tensor a: bf16[SHAPE] strides [64'i64, 1'i64]
tensor b: bf16[SHAPE] strides [64'i64, 1'i64]
tensor held: bf16[4, 128, 8]
tensor c: f32[128, 32]
kernel "k" threads 128 shared_bytes 16392 {
  tensor_map a dims [1, 0] box [COLUMNS, 64] swizzle SWIZZLE
  tensor_map b dims [1, 0] box [COLUMNS, 64] swizzle SWIZZLE
  shared a_tile: bf16[4096] address 0
  shared b_tile: bf16[4096] address 8192
  shared full: u64[1] address 16384
  local sums: f32[32]
  let t = thread_index()
  if t == 0 {
    mbarrier_init(&full[0], 1)
    mbarrier_expect(&full[0], 16384)
    for column = 0 to 64 step COLUMNS {
      bulk_load(0, &a_tile[column * 64], &full[0], 0, column, 0)
      bulk_load(1, &b_tile[column * 64], &full[0], 0, column, 0)
    }
  }
  barrier(0, 128)
  mbarrier_wait(&full[0], 0)
  warpgroup_fence() -> sums[0 lanes 32]
  for k = 0 to 64 step 16 {
    let fields = u64(MODE) << 62'u64 | u64(STRIDE / 16) << 32'u64 | u64(LEADING / 16) << 16'u64
    let left = fields | u64(&a_tile[OFFSET] >> 4)
    let right = fields | u64(&b_tile[OFFSET] >> 4)
    warpgroup_mma(0.0'bf16, left, right, 0 < k, MAJOR, MAJOR) -> sums[0 lanes 32]
  }
  warpgroup_commit()
  warpgroup_wait(0) -> sums[0 lanes 32]
  c[i64(t * 32)] = sums[0 lanes 32]
})"};

Source tile_product(int swizzle, bool mn_major) {
  const int width = std::max(swizzle, 16);
  const int mode = swizzle == 128 ? 1 : swizzle == 64 ? 2 : swizzle == 32 ? 3 : 0;
  const int slab = 64 * width;
  const int eight_rows = 8 * width;
  const bool stride_is_slab = swizzle == 0 && mn_major;
  return kTileProduct.with("SHAPE", mn_major ? "56, 64" : "64, 56")
      .with("OFFSET", mn_major ? "k * COLUMNS" : "k / COLUMNS * COLUMNS * 64 + k % COLUMNS")
      .with("COLUMNS", std::to_string(width / 2))
      .with("SWIZZLE", std::to_string(swizzle))
      .with("MODE", std::to_string(mode))
      .with("STRIDE", std::to_string(stride_is_slab ? slab : eight_rows))
      .with("LEADING", std::to_string(stride_is_slab ? eight_rows : slab))
      .with("MAJOR", mn_major ? "true" : "false");
}

void expect_tile_product(const Source& source, bool mn_major) {
  Simulation simulation(source.text);
  for (int mn = 0; mn < 64; ++mn) {
    for (int k = 0; k < 64; ++k) {
      const int i = mn_major ? k * 64 + mn : mn * 64 + k;
      simulation.tensor<uint16_t>(0)[i] = sim::from_real(Scalar::BF16, a_value(mn, k));
      simulation.tensor<uint16_t>(1)[i] = sim::from_real(Scalar::BF16, b_value(k, mn));
    }
  }
  const MatrixInstruction wgmma = gpu_target("sm_90a").matrix_instructions[0];
  for (int step = 0; step < 4; ++step) {
    for_each_place(wgmma.a, [&](int64_t i, Position at) {
      simulation.tensor<uint16_t>(2)[step * 1024 + i] =
          sim::from_real(Scalar::BF16, a_value(at.row, step * 16 + at.column));
    });
  }
  ASSERT_EQ(simulation.run(), "");
  for_each_place(wgmma.c.repeated(Axis::Register, 8, 1),
                 [&](int64_t i, Position at) { ASSERT_EQ(simulation.tensor<float>(3)[i], product(at, 56)); });
}

TEST(SimulatorResults, DescriptorsReadWhatBulkLoadsWrote) {
  for (const int swizzle : {0, 32, 64, 128}) {
    for (const bool mn_major : {false, true}) {
      SCOPED_TRACE(format("swizzle {}, MN-major {}", swizzle, mn_major));
      expect_tile_product(tile_product(swizzle, mn_major), mn_major);
    }
  }
}

TEST(SimulatorResults, WarpgroupProductsTakeAFromRegisters) {
  expect_tile_product(tile_product(128, false).with("left, right", "held[i64(k * 64 + t * 8) lanes 8], right"), false);
}

TEST(SimulatorResults, ADescriptorMustHaveTheSwizzleOfTheLoad) {
  EXPECT_THAT(tile_product(128, false).with("u64(1) << 62", "u64(2) << 62").fault(),
              ::testing::AllOf(::testing::HasSubstr("wrong descriptor"),
                               ::testing::HasSubstr("assumes a swizzle of 64 bytes in shared buffer a_tile"),
                               ::testing::HasSubstr("used one of 128")));
}

void expect_as_in_table(const MatrixInstruction& mma, const std::filesystem::path& file) {
  const auto formulas = sim::mma_formulas(Vendor::Amd, mma.operand, mma.accumulator, 16, 16, static_cast<int>(mma.k()));
  ASSERT_TRUE(formulas.has_value());
  std::ifstream table(file);
  std::string line;
  std::getline(table, line);
  int64_t rows = 0;
  for (; std::getline(table, line); ++rows) {
    std::ranges::replace(line, ',', ' ');
    char matrix = 0;
    Position expected;
    int lane = 0;
    int word = 0;
    int element = 0;
    std::istringstream(line) >> matrix >> expected.row >> expected.column >> lane >> word >> element;
    const int index = word * 4 / byte_size(matrix == 'D' ? mma.accumulator : mma.operand) + element;
    const sim::OperandFormula formula = matrix == 'A' ? formulas->a : matrix == 'B' ? formulas->b : formulas->c;
    ASSERT_TRUE(formula(lane, index) == expected) << line;
    ASSERT_TRUE(position_in(hardware_layout(mma, matrix), lane, index) == expected) << line;
  }
  EXPECT_EQ(rows, 2 * 16 * mma.k() + 16 * 16);
}

// The tables come from AMD's Matrix Instruction Calculator, and are not part of this repository.
TEST(SimulatorResults, MfmaOperandsAgreeWithAmdsTables) {
  const std::filesystem::path tables = "../shared/reference/mfma";  // from the root, where tests run
  if (!std::filesystem::exists(tables)) GTEST_SKIP() << "no tables in " << tables;
  for (const char* chip : {"gfx90a", "gfx942", "gfx950"}) {
    for (const MatrixInstruction& mma : gpu_target(chip).matrix_instructions) {
      const int64_t k_bytes = mma.k() * byte_size(mma.operand);
      if (k_bytes == 64) continue;  // new in gfx950, which the calculator does not know
      const bool is_shared = byte_size(mma.operand) <= 2 && k_bytes == 32;
      const std::string type =
          is_shared ? format("b{}", 8 * byte_size(mma.operand)) : std::string(name_of(mma.operand));
      const std::string name = format("mfma_16x16x{}_{}.csv", mma.k(), type);
      SCOPED_TRACE(format("{} {}", chip, name));
      expect_as_in_table(mma, tables / name);
    }
  }
}

}  // namespace
}  // namespace tile::testing
