// Short kernels for what a simulator of thread IR cannot vouch for: the machine's instructions and the launcher.
#include <algorithm>
#include <cmath>
#include <limits>
#include <ranges>

#include "gpu.h"
#include "ir/text.h"
#include "runtime/replay.h"

namespace tile::testing {
namespace {

using enum Scalar;
using Programs = OnGpu;

constexpr std::array kFloat8s = {E4M3, E5M2, E4M3FNUZ, E5M2FNUZ};

TEST_F(Programs, ReductionsAcrossLanesAndWaves) {
  constexpr int kRows = 3;
  constexpr int kColumns = 1000;
  for (const Scalar scalar : {F32, F64}) {
    const Tensor x = Tensor::random(scalar, int64_t{kRows} * kColumns);
    const Tensor y = Tensor::unwritten(scalar, int64_t{kRows} * 2);
    run(format(R"(
      tensor x: {0}[3, 1000]
      tensor y: {0}[3, 2]
      kernel "rows" grid [3] threads 256 {{
        fragment row: {0}[1, 1000]
        fragment total: {0}[1]
        fragment peak: {0}[1]
        copy x[block_index(0) +: 1, 0 +: 1000] -> row
        reduce add row dim 1 -> total
        reduce max row dim 1 -> peak
        copy total -> y[block_index(0), 0 +: 1]
        copy peak -> y[block_index(0), 1 +: 1]
      }})",
               name_of(scalar)),
        {x.address(), y.address()});
    std::vector<double> expected;
    for (const auto row : x.values() | std::views::chunk(kColumns))
      expected.insert(expected.end(), {std::ranges::fold_left(row, 0.0, std::plus()), std::ranges::max(row)});
    expect_close(y.values(), expected, 0, kColumns * roundoff(scalar));
  }
}

class Atomics : public OnGpu {
 protected:
  static void check(Scalar scalar, std::string_view combine) {
    SCOPED_TRACE(format("{} {}", combine, name_of(scalar)));
    constexpr size_t kBlocks = 5;
    constexpr size_t kColumns = 512;
    // Small integers, whose sums are exact in any order.
    std::vector<double> terms(kBlocks * kColumns);
    for (size_t i = 0; i < terms.size(); ++i) terms[i] = static_cast<double>(i * 7919 % 23) - 11;
    const Tensor x(scalar, terms);
    std::vector<double> expected(kColumns, -3);
    const Tensor y(scalar, expected);
    run(format(R"(
      tensor x: {0}[5, 512]
      tensor y: {0}[512]
      kernel "combine" grid [5] threads 128 {{
        parallel (i) over [512] {{ y[i] = x[block_index(0), i] atomic {1} }}
      }})",
               name_of(scalar), combine),
        {x.address(), y.address()});
    for (size_t i = 0; i < terms.size(); ++i) {
      double& result = expected[i % kColumns];
      result = combine == "add" ? result + terms[i] : std::max(result, terms[i]);
    }
    expect_close(y.values(), expected);
  }
};

TEST_F(Atomics, Sums) {
  for (const Scalar scalar : {I32, I64, F32, F64}) check(scalar, "add");
}

TEST_F(Atomics, SumsOfPackedPairs) {
  for (const Scalar scalar : {F16, BF16}) check(scalar, "add");
}

TEST_F(Atomics, Maxima) {
  for (const Scalar scalar : {I32, I64, F16, BF16, F32, F64}) check(scalar, "max");
}

TEST_F(Programs, Float8sConvertBothWays) {
  constexpr double kInfinity = std::numeric_limits<double>::infinity();
  for (const Scalar scalar : kFloat8s) {
    SCOPED_TRACE(name_of(scalar));
    // Every value, those halfway to the next, and some beyond the largest.
    std::vector<double> values = {1e30, -1e30, kInfinity, -kInfinity, 1e-30, -1e-30, 0.3, -1000};
    for (int bits = 0; bits < 256; ++bits) {
      const double value = float8_value(scalar, bits);
      values.insert(values.end(), {value, (value + float8_value(scalar, bits + 1)) / 2});
    }
    const Tensor x(F32, values);
    const Tensor narrow(scalar, std::vector<double>(values.size(), 3));
    const Tensor wide(F32, std::vector<double>(values.size(), 3));
    run(format(R"(
      tensor x: f32[520]
      tensor narrow: {0}[520]
      tensor wide: f32[520]
      kernel "narrow" threads 64 {{ parallel (i) over [520] {{ narrow[i] = {0}(x[i]) }} }}
      kernel "widen" threads 64 {{ parallel (i) over [520] {{ wide[i] = f32(narrow[i]) }} }})",
               name_of(scalar)),
        {x.address(), narrow.address(), wide.address()});
    for (double& value : values) value = round_to(scalar, value);
    expect_close(narrow.values(), values);
    expect_close(wide.values(), values);
  }
}

// A chip that read the other kind of 8-bit floats as its own would be wrong by a factor of four.
TEST_F(Programs, ProductsOfEightBitOperands) {
  constexpr int64_t kSide = 64;
  constexpr int64_t kDepth = 256;
  for (const Scalar scalar : {E4M3, E5M2, E4M3FNUZ, E5M2FNUZ, I8}) {
    SCOPED_TRACE(name_of(scalar));
    const Scalar result = scalar == I8 ? I32 : F32;
    const Tensor a = Tensor::random(scalar, kSide * kDepth);
    const Tensor b = Tensor::random(scalar, kSide * kDepth);
    const Tensor c = Tensor::unwritten(result, kSide * kSide);
    run(format(R"(
      tensor a: {0}[64, 256]
      tensor b: {0}[64, 256]
      tensor c: {1}[64, 64]
      kernel "product" threads 128 {{
        shared a_tile: {0}[64, 128]
        shared b_tile: {0}[64, 128]
        fragment sums: {1}[64, 64]
        for k = 0 to 256 step 128 pipelined stages 3 {{
          copy a[0 +: 64, k +: 128] -> a_tile
          copy b[0 +: 64, k +: 128] -> b_tile
          gemm a_tile, b_tile -> sums transpose_b accumulate 0 < k
        }}
        copy sums -> c
      }})",
               name_of(scalar), name_of(result)),
        {a.address(), b.address(), c.address()});
    const std::vector<double> left = a.values();
    const std::vector<double> right = b.values();
    std::vector<double> expected(kSide * kSide);
    for (int64_t i = 0; i < kSide * kSide; ++i) {
      for (int64_t k = 0; k < kDepth; ++k) expected[i] += left[i / kSide * kDepth + k] * right[i % kSide * kDepth + k];
    }
    // Hopper sums 8-bit floats in about 14 bits.
    expect_close(c.values(), expected, 0, scalar == I8 ? 0 : 0.05);
  }
}

TEST_F(Programs, AccurateMath) {
  for (const Scalar scalar : {F32, F64}) {
    std::vector<double> values;
    for (int i = -32; i < 32; ++i) values.push_back(round_to(scalar, 0.0013 * i * i * i + 0.01));
    const Tensor x(scalar, values);
    const Tensor y = Tensor::unwritten(scalar, 6 * std::ssize(values));
    run(format(R"(
      tensor x: {0}[64]
      tensor y: {0}[64, 6]
      kernel "functions" threads 64 {{
        parallel (i) over [64] {{
          y[i, 0] = tanh(x[i])
          y[i, 1] = erf(x[i])
          y[i, 2] = sin(x[i])
          y[i, 3] = exp(x[i])
          y[i, 4] = log(abs(x[i]))
          y[i, 5] = pow(x[i], {0}(3))
        }}
      }})",
               name_of(scalar)),
        {x.address(), y.address()});
    std::vector<double> expected;
    for (const double a : values) {
      expected.insert(expected.end(),
                      {std::tanh(a), std::erf(a), std::sin(a), std::exp(a), std::log(std::abs(a)), std::pow(a, 3)});
    }
    expect_close(y.values(), expected, 8 * roundoff(scalar));
  }
}

TEST_F(Programs, AReplayKeepsItsOrderAndFollowsItsTensors) {
  const Executable& step = device().compile(parse_program(R"(
    scalar term: i32 in 0..100
    tensor x: i32[100]
    tensor y: i32[100]
    kernel "step" threads 128 { parallel (i) over [100] { y[i] = 2 * x[99 - i] + term } })"));
  const auto first = step.bind({1});
  const auto second = step.bind({10});
  const Tensor x = Tensor::random(I32, 100);
  const Tensor between = Tensor::unwritten(I32, 100);
  const std::array results = {Tensor::unwritten(I32, 100), Tensor::unwritten(I32, 100), Tensor::unwritten(I32, 100)};
  auto replay = make_replay(std::array<const Launch*, 2>{first.get(), second.get()});
  if (replay == nullptr) GTEST_SKIP() << "the driver is too old for graphs";
  // Neither an update nor the graph's end waits for the launches before it.
  for (const Tensor& y : results)
    ASSERT_TRUE(replay->run(std::array{x.address(), between.address(), between.address(), y.address()}, {}, {}));
  replay.reset();
  std::vector<double> expected = x.values();
  for (double& value : expected) value = 4 * value + 12;
  for (const Tensor& y : results) expect_close(y.values(), expected);
}

}  // namespace
}  // namespace tile::testing
