#include <gmock/gmock.h>

#include <algorithm>
#include <cmath>
#include <numeric>
#include <random>

#include "codegen/codegen.h"
#include "ir/text.h"
#include "ir/verifier.h"
#include "ir/walk.h"
#include "passes/passes.h"
#include "passes/pipeline.h"

namespace tile {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;

using Floats = std::vector<float>;

// Small integers, so that every order of summing gives the same result in every type.
template <class Number = float>
std::vector<Number> numbers(int64_t count, unsigned seed) {
  std::mt19937 random(seed);
  std::vector<Number> result(count);
  for (Number& value : result) value = static_cast<Number>(static_cast<int>(random() % 9) - 4);
  return result;
}

// The parameter is the width of a vector in bytes. Whatever this processor lacks, LLVM makes of narrower ones.
class SerializeTiles : public testing::TestWithParam<int> {
 protected:
  static Target target() {
    Target result = host_target(1);
    result.vector_bytes = GetParam();
    result.registers_per_unit = GetParam() == 64 ? 32 : 16;
    return result;
  }

  static Program serialized(const std::string& text) {
    Program program = parse_program(text, "k.py");
    verify(program, Stage::Tile);
    serialize_tiles(program.kernels[0], target());
    verify(program, Stage::Scalar);
    return program;
  }

  // Runs one block of a program without scalars.
  static void run(const std::string& text, std::vector<void*> tensors) {
    serialized(text);
    const Program lowered = lower(parse_program(text), target());
    const Kernel& kernel = lowered.kernels[0];
    std::vector<void*> arguments;
    for (const Buffer& pointer : kernel.pointers) {
      const auto position = std::ranges::find(lowered.tensors, pointer) - lowered.tensors.begin();
      arguments.push_back(static_cast<void*>(&tensors[position]));
    }
    // Every byte is set, so that floats which nobody wrote are NaN.
    struct alignas(1024) Page {
      std::array<int8_t, 1024> bytes;
    };
    std::vector<Page> memory(kernel.shared_bytes / sizeof(Page) + 1);
    for (Page& page : memory) std::ranges::fill(page.bytes, -1);
    const HostCode code = load_host_code(generate_code(kernel, target()).image, symbol_name(kernel));
    code.function(arguments.data(), 0, 0, 0, memory.data());
  }

  // c = a * b in two steps along k, the second of which runs past the end.
  template <class Number>
  static void check_product(int m, int n, int k, std::string_view stored, std::string_view operand, bool a_by_columns,
                            bool b_by_columns) {
    const int depth = 2 * k - 1;
    std::vector<Number> a = numbers<Number>(int64_t{m} * depth, 1);
    std::vector<Number> b = numbers<Number>(int64_t{depth} * n, 2);
    std::vector<Number> c(int64_t{m} * n, 99);
    const auto matrix = [](int rows, int columns, bool swap) {
      return swap ? format("{}, {}", columns, rows) : format("{}, {}", rows, columns);
    };
    const std::string step = format("step * {0} +: {0}", k);
    const auto region = [&](int extent, bool k_first) {
      return k_first ? format("{}, 0 +: {}", step, extent) : format("0 +: {}, {}", extent, step);
    };
    run(format(R"(
        tensor a: {0}[{2}]
        tensor b: {0}[{3}]
        tensor c: {0}[{4}]
        kernel "k" {{
          shared left: {1}[{5}]
          shared right: {1}[{6}]
          fragment sum: {0}[{4}]
          for step = 0 to 2 pipelined stages 2 {{
            copy a[{7}] -> left
            copy b[{8}] -> right
            gemm left, right -> sum accumulate 0 < step async {9} {10}
            gemm_wait on sum
          }}
          copy sum -> c
        }})",
               stored, operand, matrix(m, depth, a_by_columns), matrix(depth, n, b_by_columns), matrix(m, n, false),
               matrix(m, k, a_by_columns), matrix(k, n, b_by_columns), region(m, a_by_columns),
               region(n, !b_by_columns), a_by_columns ? "transpose_a" : "", b_by_columns ? "transpose_b" : ""),
        {a.data(), b.data(), c.data()});

    std::vector<Number> expected(c.size());
    for (int i = 0; i < m; ++i) {
      for (int j = 0; j < n; ++j) {
        for (int l = 0; l < depth; ++l) {
          expected[i * n + j] +=
              a[a_by_columns ? l * m + i : i * depth + l] * b[b_by_columns ? j * depth + l : l * n + j];
        }
      }
    }
    EXPECT_EQ(c, expected) << m << "x" << n << "x" << k << " of " << operand;
  }
};

TEST_P(SerializeTiles, ProductsOfEveryOrientation) {
  for (const bool a_by_columns : {false, true}) {
    for (const bool b_by_columns : {false, true})
      check_product<float>(19, 37, 17, "f32", "f32", a_by_columns, b_by_columns);
  }
}

TEST_P(SerializeTiles, ProductsOfFewRows) {
  for (const bool a_by_columns : {false, true}) {
    check_product<float>(7, 37, 21, "f32", "f32", a_by_columns, false);
    check_product<float>(7, 24, 37, "f32", "f32", a_by_columns, true);
  }
  check_product<float>(1, 8, 3, "f32", "f32", false, true);
}

TEST_P(SerializeTiles, FewRowsReadGlobalMemoryUnlessItChanges) {
  const auto packs = [](const std::string& between) {
    const Program program = serialized(R"(
        tensor x: f32[32, 32]
        kernel "k" {
          shared a: f32[2, 32]
          shared b: f32[32, 32]
          fragment c: f32[2, 32]
          copy x -> b
          )" + between + "\ngemm a, b -> c }");
    const std::vector<Buffer> buffers = buffers_in(program.kernels[0].body);
    return std::ranges::contains(buffers, "b", &BufferNode::name);
  };
  EXPECT_FALSE(packs("copy x[0 +: 2, 0 +: 32] -> a"));
  EXPECT_TRUE(packs("x[0, 0] = 1.0"));
  EXPECT_TRUE(packs("b[0, 0] = 1.0"));
}

TEST_P(SerializeTiles, ProductsOfEveryType) {
  check_product<double>(9, 24, 8, "f64", "f64", false, true);
  check_product<float>(8, 32, 16, "f32", "bf16", true, true);
  check_product<float>(5, 16, 3, "f32", "f16", false, false);
  check_product<int32_t>(3, 20, 16, "i32", "i8", false, true);
}

TEST_P(SerializeTiles, ProductsOfThinTiles) {
  check_product<float>(1, 1, 1, "f32", "f32", false, false);
  check_product<float>(1, 528, 4, "f32", "f32", false, false);
  check_product<float>(40, 1, 5, "f32", "f32", true, false);
}

TEST_P(SerializeTiles, ProductsTakeRegionsAndEarlierResults) {
  Floats x = numbers(2 * 12 * 40, 3);
  Floats y(7 * 5);
  run(R"(
      tensor x: f32[2, 12, 40]
      tensor y: f32[7, 5]
      kernel "k" {
        shared all: f32[2, 12, 40]
        fragment first: f32[7, 18]
        fragment second: f32[7, 5]
        copy x -> all
        gemm all[0, 2 +: 7, 1 +: 9], all[1, 3 +: 9, 5 +: 18] -> first accumulate false
        parallel (i, j) over [7, 5] { second[i, j] = 1.0 }
        gemm first, all[0, 6 +: 5, 20 +: 18] -> second transpose_b
        copy second -> y
      })",
      {x.data(), y.data()});
  const auto at = [&](int matrix, int row, int column) { return x[(matrix * 12 + row) * 40 + column]; };
  Floats expected(y.size(), 1);
  for (int i = 0; i < 7 * 5; ++i) {
    for (int l = 0; l < 18 * 9; ++l) {
      expected[i] += at(0, 2 + i / 5, 1 + l % 9) * at(1, 3 + l % 9, 5 + l / 9) * at(0, 6 + i % 5, 20 + l / 9);
    }
  }
  EXPECT_EQ(y, expected);
}

TEST_P(SerializeTiles, WidenedOperandsStillRoundToTheirType) {
  Floats x = {1.001F, 257};
  Floats y(3);
  run(R"(
      tensor x: f32[1, 2]
      tensor y: f32[3]
      kernel "k" {
        shared narrow: bf16[1, 2]
        fragment square: f32[1, 1]
        copy x -> narrow
        gemm narrow, narrow -> square transpose_b accumulate false
        copy narrow -> y[0 +: 2]
        y[2] = square[0, 0]
      })",
      {x.data(), y.data()});
  EXPECT_EQ(y, (Floats{1, 256, 65537}));
}

TEST_P(SerializeTiles, CopiesTransposeAndStayInsideTensors) {
  Floats x = numbers(35 * 21, 4);
  Floats y(35 * 21 + 1, 99);
  run(R"(
      tensor x: f32[35, 21]
      tensor y: f32[35, 21] strides [1'i64, 35'i64]
      kernel "k" {
        fragment tile: f32[41, 33]
        copy x[-2 +: 41, 0 +: 33] -> tile
        copy tile -> y[-1 +: 41, 0 +: 33]
      })",
      {x.data(), y.data()});
  Floats expected(y.size(), 99);
  for (int i = 0; i < 35 * 21; ++i) expected[i] = i % 35 == 0 ? 0 : x[(i % 35 - 1) * 21 + i / 35];
  EXPECT_EQ(y, expected);
}

TEST_P(SerializeTiles, ReductionsAlongEachDimension) {
  const Shape shape = {3, 5, 43};
  const Shape strides = {5 * 43, 43, 1};
  Floats x = numbers(element_count(shape), 5);
  for (int dim = 0; dim < 3; ++dim) {
    Shape kept = shape;
    kept.erase(kept.begin() + dim);
    Floats sums(element_count(kept), 100);
    Floats least(sums.size(), 99);
    run(format(R"(
        tensor x: f32[3, 5, 43]
        tensor sums: f32[{0}, {1}]
        tensor least: f32[{0}, {1}]
        kernel "k" {{
          fragment all: f32[3, 5, 43]
          fragment part: f32[{0}, {1}]
          copy x -> all
          copy sums -> part
          reduce add all dim {2} -> part accumulate
          copy part -> sums
          reduce min all dim {2} -> part
          copy part -> least
        }})",
               kept[0], kept[1], dim),
        {x.data(), sums.data(), least.data()});
    Floats expected_sums(sums.size(), 100);
    Floats expected_least(sums.size(), 99);
    for (int64_t i = 0; i < std::ssize(x); ++i) {
      const int64_t place = i / (strides[dim] * shape[dim]) * strides[dim] + i % strides[dim];
      expected_sums[place] += x[i];
      expected_least[place] = std::min(expected_least[place], x[i]);
    }
    EXPECT_EQ(sums, expected_sums) << dim;
    EXPECT_EQ(least, expected_least) << dim;
  }
}

TEST_P(SerializeTiles, NarrowFloatsAreReducedInSinglePrecision) {
  Floats y(1);
  run(R"(
      tensor y: f32[1]
      kernel "k" {
        fragment ones: bf16[8192]
        fragment total: bf16[1]
        parallel (i) over [8192] { ones[i] = 1.0'bf16 }
        reduce add ones dim 0 -> total
        copy total -> y
      })",
      {y.data()});
  EXPECT_EQ(y[0], 8192);
}

TEST_P(SerializeTiles, ParallelLoopsMayBranchAndLoop) {
  Floats x = numbers(3 * 37, 6);
  Floats y(x.size(), 99);
  Floats z(3);
  run(R"(
      tensor x: f32[3, 37]
      tensor y: f32[3, 37]
      tensor z: f32[3]
      kernel "k" {
        local total: f32[1]
        parallel (j, i) over [37, 3] {
          if x[i, j] < 0.0 {
            let flipped = neg(x[i, j])
            x[i, j] = flipped
          } else {
            if j % 3 != i { y[i, j] = x[i, j] + f32(j) }
          }
        }
        parallel (i) over [3] {
          total[0] = 0.0
          for j = 0 to 35 + i { total[0] = total[0] + x[i, j] }
          z[i] = total[0]
        }
        parallel (i, j) over [3, 37] {
          if j == 36 {
            for round = 0 to 3 { y[i, j] = y[i, j] + 1.0 }
          }
        }
      })",
      {x.data(), y.data(), z.data()});
  const Floats before = numbers(3 * 37, 6);
  for (int i = 0; i < 3 * 37; ++i) {
    EXPECT_EQ(x[i], std::abs(before[i]));
    const float branched = before[i] < 0 || i % 37 % 3 == i / 37 ? 99 : before[i] + static_cast<float>(i % 37);
    EXPECT_EQ(y[i], branched + (i % 37 == 36 ? 3.0F : 0.0F));
  }
  for (int i = 0; i < 3; ++i) EXPECT_EQ(z[i], std::accumulate(&x[37 * i], &x[37 * i] + 35 + i, 0.0F));
}

TEST_P(SerializeTiles, ElementwiseLoopsBecomeWholeVectors) {
  const Program lowered = lower(parse_program(R"(
      scalar n: i32 in 1..100000
      tensor x: f32[n, n]
      tensor y: f32[n, n]
      kernel "k" grid [n] {
        parallel (j, i) over [256, 4] {
          let column = block_index(0) * 256 + j
          y[i, column] = x[i, column] * 2.0
        }
      })"),
                                target());
  std::vector<int> stored_bytes;
  walk(lowered.kernels[0].body, [&](const Stmt& stmt) {
    if (const auto* store = stmt.as<Store>()) stored_bytes.push_back(store->value->type.bytes());
  });
  EXPECT_EQ(stored_bytes, std::vector{GetParam()});
}

TEST_P(SerializeTiles, RefusesWhatNeedsThreads) {
  const auto serializing = [](const std::string& rest) { return [=] { serialized("kernel \"k\" " + rest); }; };
  const auto refusal = [](const std::string& start) {
    return ThrowsMessage<Error>(testing::AllOf(testing::StartsWith(start), HasSubstr("a block is a single thread")));
  };
  EXPECT_THAT(serializing("{\nlet t = thread_index() }"), refusal("k.py:2: kernel k uses thread_index, but on "));
  EXPECT_THAT(serializing("{ grid_barrier() }"), refusal("k.py:1: kernel k uses the instruction grid_barrier"));
  EXPECT_THAT(serializing("{ roles { role threads 128 {} } }"), refusal("k.py:1: kernel k uses roles"));
  EXPECT_THAT(serializing("grid [2] cluster 2 {}"), refusal("kernel k uses clusters of 2 blocks"));
}

INSTANTIATE_TEST_SUITE_P(VectorBytes, SerializeTiles, testing::Values(16, 32, 64), testing::PrintToStringParamName());

}  // namespace
}  // namespace tile
