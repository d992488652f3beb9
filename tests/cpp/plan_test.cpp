#include "graph/plan.h"

#include <gmock/gmock.h>

#include <random>

namespace tile::graph {
namespace {

using ::testing::ElementsAre;

Size symbol(const char* name, int64_t least = 1) { return Size::of(variable(name, Scalar::I64, {.min = least})); }

TEST(SizeTest, PolynomialsDivideExactlyOrNotAtAll) {
  const Size n = symbol("n");
  const Size m = symbol("m");
  EXPECT_EQ(((n + 1) * m * 64).over((n + 1) * 8), m * 8);
  EXPECT_EQ((n * n - 1).over(n - 1), n + 1);
  EXPECT_EQ((n * m + 1).over(n), std::nullopt);
  EXPECT_EQ((n * 6).over(4), std::nullopt);
  EXPECT_EQ(n.over(0), std::nullopt);
}

TEST(SizeTest, OnlyWhatTheBoundsProveIsNatural) {
  EXPECT_TRUE((symbol("n") * 3 - 3).is_natural());
  EXPECT_FALSE((symbol("n", 0) - 1).is_natural());
  EXPECT_FALSE(symbol("n", -5).is_natural());
  EXPECT_FALSE((symbol("n") - symbol("m")).is_natural());
}

// Whatever axes it splits, a quotient and remainder are right at every point.
TEST(AtomsTest, DivisionAgreesWithEnumeration) {
  std::mt19937 random(0);
  const auto pick = [&](std::initializer_list<int64_t> among) { return among.begin()[random() % among.size()]; };
  int linear = 0;
  for (int trial = 0; trial < 300; ++trial) {
    Atoms atoms;
    const Shape extents = {pick({2, 3, 12}), pick({4, 6, 8})};
    const Shape steps = {pick({0, 1, 8, 24}), pick({1, 2, 3})};
    const int64_t offset = pick({0, 0, 1, 12});
    const int64_t divisor = pick({2, 4, 6, 24});
    const Indices axes = {atoms.add_axis({extents[0]}), atoms.add_axis({extents[1]})};
    const auto parts = atoms.divide(axes[0] * steps[0] + axes[1] * steps[1] + offset, divisor);
    if (!parts) continue;
    ++linear;
    for (int64_t point = 0; point < element_count(extents); ++point) {
      const auto at_point = [&](const Index& index) {
        int64_t value = *index.offset.constant();
        int64_t rest = point;
        for (auto axis = atoms.axes().rbegin(); axis != atoms.axes().rend(); ++axis) {
          const int64_t extent = *atoms[*axis].span.extent.constant();
          value += rest % extent * *atoms.current(index).coefficient(*axis).constant();
          rest /= extent;
        }
        return value;
      };
      const int64_t expected = point / extents[1] * steps[0] + point % extents[1] * steps[1] + offset;
      ASSERT_EQ(at_point(parts->first), expected / divisor);
      ASSERT_EQ(at_point(parts->second), expected % divisor);
    }
  }
  EXPECT_GT(linear, 50);
}

class PlanTest : public ::testing::Test {
 protected:
  ValueId tensor(const Shape& shape) {
    Exprs sizes;
    Exprs strides;
    int64_t stride = element_count(shape);
    for (const int64_t size : shape) {
      sizes.push_back(constant(Scalar::I64, size));
      strides.push_back(constant(Scalar::I64, stride /= size));
    }
    return graph_.add_value({TensorType{Scalar::F32, "cpu", sizes, strides, constant(Scalar::I64, 0)}});
  }
  ValueId input(const Shape& shape) { return graph_.inputs.emplace_back(tensor(shape)); }
  ValueId node(const std::string& op, std::vector<Argument> arguments, ValueId result, Effect effect = Effect::None) {
    graph_.nodes.push_back({"aten." + op, std::move(arguments), {result}, effect});
    return result;
  }
  ValueId like(ValueId id) { return graph_.add_value({graph_.type(id)}); }
  ValueId unary(const std::string& op, ValueId x) { return node(op + ".default", {{x}}, like(x)); }
  ValueId mul(ValueId a, ValueId b) { return node("mul.Tensor", {{a}, {b}}, like(a)); }
  ValueId softmax(ValueId x) { return node("_softmax.default", {{x}, {int64_t{1}}, {false}}, like(x)); }
  ValueId product() { return node("mm.default", {{input({6, 4})}, {input({4, 8})}}, tensor({6, 8})); }
  void assign(ValueId to, ValueId from) { node("copy_.default", {{to}, {from}, {false}}, like(to), Effect::Mutation); }

  // The kernels' names, and the fallbacks' operators.
  std::vector<std::string> plan(const ValueIds& outputs) {
    for (const ValueId id : outputs) graph_.outputs.push_back({id});
    plan_ = make_plan(graph_);
    std::vector<std::string> names;
    for (const Step& step : plan_.steps)
      names.push_back(step.as<Fallback>() ? step.ops[0] : step.as<KernelCall>()->name);
    return names;
  }

  Graph graph_;
  Plan plan_;
};

TEST_F(PlanTest, AKernelStoresOnlyWhatIsReadOutsideIt) {
  const ValueId x = input({4, 8});
  const ValueId sine = unary("sin", x);
  const ValueId both = mul(sine, unary("cos", x));
  EXPECT_THAT(plan({sine, both}), ElementsAre("sin_cos_mul"));
  EXPECT_THAT(plan_.steps[0].operands, ElementsAre(x));
  EXPECT_THAT(plan_.steps[0].results, ElementsAre(sine, both));
}

TEST_F(PlanTest, NoKernelSpansAFallbackThatItFeedsAndReads) {
  const ValueId x = mul(input({4, 8}), input({4, 8}));
  EXPECT_THAT(plan({mul(x, unary("special_airy_ai", x))}), ElementsAre("mul", "aten.special_airy_ai.default", "mul"));
}

TEST_F(PlanTest, WhatIsCostlyIsComputedBeforeItIsBroadcast) {
  const ValueId x = input({64, 8});
  EXPECT_THAT(plan({mul(mul(x, unary("neg", input({8}))), unary("exp", input({8})))}), ElementsAre("exp", "neg_mul"));
}

TEST_F(PlanTest, AProductTakesItsEpilogueButLeavesAResidualToTheNextReduction) {
  const ValueId gated = mul(product(), input({6, 8}));
  const ValueId residual = mul(product(), input({6, 8}));
  EXPECT_THAT(plan({gated, residual, softmax(residual)}), ElementsAre("gemm_mul", "gemm", "mul_softmax"));
}

TEST_F(PlanTest, IdenticalLayersShareARoutine) {
  plan({softmax(unary("special_airy_ai", softmax(input({4, 8}))))});
  EXPECT_EQ(plan_.steps[0].as<KernelCall>()->routine, plan_.steps[2].as<KernelCall>()->routine);
}

TEST_F(PlanTest, AnInputIsWrittenInPlaceUnlessItsOldValuesAreStillNeeded) {
  const ValueId x = input({8, 8});
  const ValueId y = input({8, 8});
  const ValueId new_x = unary("sin", x);
  const ValueId new_y = unary("cos", y);
  const ValueId late = node("mm.default", {{y}, {new_y}}, like(y));
  assign(x, new_x);
  assign(y, new_y);
  EXPECT_THAT(plan({late}), ElementsAre("sin_cos", "gemm", "copy_"));
  EXPECT_THAT(plan_.steps[0].results, ElementsAre(new_y));
  EXPECT_THAT(plan_.steps[0].written, ElementsAre(x));
}

}  // namespace
}  // namespace tile::graph
