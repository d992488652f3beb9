#include "ir/compose.h"

#include <gmock/gmock.h>

#include <numeric>

#include "codegen/codegen.h"
#include "passes/pipeline.h"
#include "reference.h"
#include "sim/simulator.h"

namespace tile::testing {
namespace {

using ::testing::ElementsAreArray;

// One block that reads x and writes y.
template <class In, class Out>
void run(std::string_view chip, const Buffer& x, const Buffer& y, std::vector<In> input, std::vector<Out>& output,
         FunctionRef<void(Builder&)> body) {
  Builder b;
  body(b);
  const Target target = chip == "host" ? host_target(1) : gpu_target(chip);
  const Program program = lower({.tensors = {x, y}, .kernels = {{.name = "k", .body = b.finish()}}}, target);
  std::vector<void*> tensors = {input.data(), output.data()};
  const Kernel& kernel = program.kernels[0];
  const Binary binary = generate_code(kernel, target);
  if (!target.is_sequential()) return simulate(program, target, {}, tensors);
  std::vector<void*> arguments;
  for (const Buffer& pointer : kernel.pointers) arguments.push_back(static_cast<void*>(&tensors[pointer == x ? 0 : 1]));
  alignas(1024) std::array<uint8_t, 8192> shared = {};
  ASSERT_LE(kernel.shared_bytes, std::ssize(shared));
  load_host_code(binary.image, symbol_name(kernel)).function(arguments.data(), 0, 0, 0, shared.data());
}

TEST(Compose, ScansAlongEitherDimensionInEitherDirection) {
  constexpr int kRows = 5;
  constexpr int kColumns = 70;
  const Buffer x = dense_global_buffer("x", Scalar::I32, {kRows, kColumns});
  const Buffer y = dense_global_buffer("y", Scalar::I32, {kRows, kColumns});
  std::vector<int> input(size_t{kRows} * kColumns);
  for (int i = 0; i < std::ssize(input); ++i) input[i] = i * i % 17 - 8;
  for (const int dim : {0, 1}) {
    for (const bool reverse : {false, true}) {
      std::vector<int> expected = input;
      const int step = (dim == 0 ? kColumns : 1) * (reverse ? -1 : 1);
      for (int count = 0; count < std::ssize(input); ++count) {
        const int i = reverse ? kRows * kColumns - 1 - count : count;
        if ((dim == 0 ? count / kColumns : count % kColumns) != 0) expected[i] += expected[i - step];
      }
      for (const std::string_view chip : kChips) {
        std::vector<int> output(input.size());
        run(chip, x, y, input, output, [&](Builder& b) {
          const Buffer tile = fragment_buffer("tile", Scalar::I32, {kRows, kColumns});
          b.copy(x, tile);
          scan(b, Op::Add, tile, dim, tile, reverse);
          atomic_copy(b, Op::Add, tile, y);
        });
        EXPECT_EQ(output, expected) << chip << " " << dim << " " << reverse;
      }
    }
  }
}

TEST(Compose, ShufflesStayInTheirGroup) {
  const Buffer x = dense_global_buffer("x", Scalar::I32, {128});
  const Buffer y = dense_global_buffer("y", Scalar::I32, {5, 128});
  std::vector<int> input(128);
  std::iota(input.begin(), input.end(), 0);
  std::vector<int> expected;
  for (const int t : input) expected.push_back(t / 8 * 8 + 3);
  for (const int t : input) expected.push_back(t % 8 < 3 ? t : t - 3);
  for (const int t : input) expected.push_back(t % 8 > 4 ? t : t + 3);
  for (const int t : input) expected.push_back(t ^ 3);
  expected.resize(640, 0x55555555);
  for (const char* chip : {"sm_80", "gfx942"}) {
    std::vector<int> output(expected.size());
    run(chip, x, y, input, output, [&](Builder& b) {
      const Expr t = thread_index(128);
      for (const ShuffleKind kind : {ShuffleKind::Index, ShuffleKind::Up, ShuffleKind::Down, ShuffleKind::Xor}) {
        const Expr got =
            shuffle(b, kind, load(x, {t}), kind == ShuffleKind::Index ? 11 : 3, 8, t % gpu_target(chip).wave_size);
        b.store(y, {static_cast<int>(kind), t}, got);
      }
      b.store(y, {4, t}, ballot(b, equal(t % 2, 0)));
    });
    EXPECT_EQ(output, expected) << chip;
  }
}

TEST(Compose, NibblesDecode) {
  const Buffer x = dense_global_buffer("x", Scalar::I8, {8});
  const Buffer y = dense_global_buffer("y", Scalar::F32, {3, 16});
  const std::vector<uint8_t> input = {0x10, 0x32, 0x54, 0x76, 0x98, 0xBA, 0xDC, 0xFE};
  const std::vector<float> expected = {0, 1,  2, 3,   4, 5, 6, 7, -8,  -7,  -6, -5,   -4, -3, -2, -1,
                                       0, 1,  2, 3,   4, 5, 6, 7, 8,   9,   10, 11,   12, 13, 14, 15,
                                       0, .5, 1, 1.5, 2, 3, 4, 6, -0., -.5, -1, -1.5, -2, -3, -4, -6};
  for (const std::string_view chip : kChips) {
    std::vector<float> output(expected.size());
    run(chip, x, y, input, output, [&](Builder& b) {
      b.parallel({16}, [&](const Exprs& at) {
        for (const Nibble kind : {Nibble::I4, Nibble::U4, Nibble::E2M1})
          b.store(y, {static_cast<int>(kind), at[0]}, load_nibble(kind, x, at));
      });
    });
    EXPECT_EQ(output, expected) << chip;
  }
}

TEST(Compose, NibblesRoundToEvenAndSpareTheirNeighbours) {
  const std::vector<float> input = {0.25, 0.26, 0.75, 1.25, 1.75, 2.5, 3.5, 5, 5.1, 1e9, -0.1, -2.9, -0.74, NAN, 1};
  const Buffer x = dense_global_buffer("x", Scalar::F32, {15});
  const Buffer y = dense_global_buffer("y", Scalar::U8, {2, 8});
  for (const std::string_view chip : kChips) {
    std::vector<uint8_t> output(16, 0xAA);
    run(chip, x, y, input, output, [&](Builder& b) {
      const Buffer tile = shared_buffer("tile", Scalar::U8, {8});
      b.parallel({15}, [&](const Exprs& at) { store_nibble(b, Nibble::E2M1, y, {0, at[0]}, load(x, at)); });
      b.parallel({16}, [&](const Exprs& at) { store_nibble(b, Nibble::I4, tile, at, at[0] - 8); });
      b.copy(tile, {y, {1, 0}, {8}});
    });
    EXPECT_THAT(output, ElementsAreArray({0x10, 0x22, 0x44, 0x66, 0x77, 0xD8, 0x79, 0xA2, 0x98, 0xBA, 0xDC, 0xFE, 0x10,
                                          0x32, 0x54, 0x76}))
        << chip;
  }
}

}  // namespace
}  // namespace tile::testing
