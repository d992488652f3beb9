#include "kernels/pointwise.h"

#include <gmock/gmock.h>

#include <array>
#include <numeric>

#include "passes/pipeline.h"
#include "sim/simulator.h"

namespace tile {
namespace {

using ::testing::ElementsAre;
using Stride = PointwiseVariant::Stride;

PointwiseChoice choose(const Shape& sizes, const Shape& input, const Shape& output, int64_t alignment = 16) {
  return choose_pointwise({sizes, {{Scalar::F16, input, alignment}, {Scalar::F16, output}}, 1}, gpu_target("sm_90a"));
}

TEST(Pointwise, TensorsThatAreDenseInOneOrderHaveOneDimension) {
  EXPECT_THAT(choose({2, 3, 1, 20}, {60, 1, 7, 3}, {60, 1, 60, 3}).scalars, ElementsAre(120));
  EXPECT_THAT(choose({}, {}, {}).scalars, ElementsAre(1));
}

TEST(Pointwise, BroadcastKeepsDimensionsApart) {
  const PointwiseChoice choice = choose({2, 5, 64}, {0, 0, 1}, {320, 64, 1});
  EXPECT_THAT(choice.scalars, ElementsAre(10, 64, 64));
  EXPECT_THAT(choice.variant.tensors[0].strides, ElementsAre(Stride::Zero, Stride::One));
  EXPECT_EQ(choice.variant.tile_columns, 64);
}

TEST(Pointwise, ATilesRowsFollowATransposedInput) {
  const PointwiseChoice choice = choose({64, 3, 128}, {1, 64, 192}, {384, 128, 1});
  EXPECT_THAT(choice.variant.tensors[0].strides, ElementsAre(Stride::Other, Stride::One, Stride::Other));
  EXPECT_GE(choice.variant.tile_rows, 16);
}

TEST(Pointwise, LanesFollowAddressesStridesAndSizes) {
  EXPECT_EQ(choose({4, 64}, {72, 1}, {64, 1}).variant.lanes, 8);
  EXPECT_EQ(choose({4, 64}, {72, 1}, {64, 1}, 4).variant.lanes, 2);
  EXPECT_EQ(choose({4, 64}, {68, 1}, {64, 1}).variant.lanes, 4);
  EXPECT_EQ(choose({63}, {1}, {1}).variant.lanes, 1);
}

TEST(Pointwise, IndicesWidenOnlyForHugeTensors) {
  EXPECT_FALSE(choose({3, 8}, {int64_t{1} << 40, 1}, {8, 1}).variant.wide_indices);
  EXPECT_TRUE(choose({int64_t{1} << 31}, {1}, {1}).variant.wide_indices);
}

TEST(Pointwise, WideIndicesReachTheSameElements) {
  const Target target = gpu_target("sm_90a");
  PointwiseChoice choice =
      choose_pointwise({{3, 5, 8}, {{Scalar::I32, {8, 24, 1}}, {Scalar::I32, {40, 8, 1}}}, 1}, target);
  choice.variant.wide_indices = true;
  const Program program = build_pointwise("increment", choice.variant, target, {},
                                          [](Builder&, const Exprs& inputs) { return Exprs{inputs[0] + 1}; });
  alignas(16) std::array<int32_t, 120> input{};
  alignas(16) std::array<int32_t, 120> output{};
  std::iota(input.begin(), input.end(), 0);
  simulate(lower(program, target), target, choice.scalars, {input.data(), output.data()});
  for (int i = 0; i < 120; ++i) EXPECT_EQ(output[i], i / 40 * 8 + i / 8 % 5 * 24 + i % 8 + 1) << i;
}

}  // namespace
}  // namespace tile
