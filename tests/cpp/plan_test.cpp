#include "graph/plan.h"

#include <gmock/gmock.h>

#include "graph/chain_kernel.h"
#include "ir/text.h"

namespace tile::graph {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::IsEmpty;
using ::testing::UnorderedElementsAre;

class PlanTest : public ::testing::Test {
 protected:
  ValueId tensor(const Shape& shape, Scalar scalar = Scalar::F32, const std::string& device = "cpu") {
    Exprs sizes;
    Exprs strides;
    int64_t stride = element_count(shape);
    for (const int64_t size : shape) {
      sizes.push_back(constant(Scalar::I64, size));
      strides.push_back(constant(Scalar::I64, stride /= size));
    }
    return graph_.add_value({TensorType{scalar, device, sizes, strides}});
  }
  ValueId input(const Shape& shape, Scalar scalar = Scalar::F32, const std::string& device = "cpu") {
    return graph_.inputs.emplace_back(tensor(shape, scalar, device));
  }
  ValueId node(const std::string& op, std::vector<Argument> arguments, ValueId result, Effect effect = Effect::None) {
    graph_.nodes.push_back({"aten." + op, std::move(arguments), {result}, effect});
    return result;
  }
  ValueId like(ValueId id) { return graph_.add_value({graph_.type(id)}); }
  ValueId unary(const std::string& op, ValueId x) { return node(op + ".default", {{x}}, like(x)); }
  ValueId mul(ValueId a, ValueId b) { return node("mul.Tensor", {{a}, {b}}, like(a)); }
  ValueId product() { return node("mm.default", {{input({6, 4})}, {input({4, 8})}}, tensor({6, 8})); }

  // The kernels' names, and the fallbacks' operators.
  std::vector<std::string> plan(const ValueIds& outputs) {
    for (const ValueId id : outputs) graph_.outputs.push_back({id});
    plan_ = make_plan(graph_);
    std::vector<std::string> names;
    for (const Step& step : plan_.steps) names.push_back(step.as<Fallback>() ? step.nodes[0].op : step.kernel_name());
    return names;
  }

  Graph graph_;
  Plan plan_;
};

TEST_F(PlanTest, AChainStoresOnlyWhatIsReadOutsideIt) {
  const ValueId x = input({4, 8});
  const ValueId sine = unary("sin", x);
  const ValueId both = mul(sine, unary("cos", x));
  EXPECT_THAT(plan({sine, both}), ElementsAre("sin_cos_mul"));
  EXPECT_THAT(plan_.steps[0].as<Chain>()->tensors, ElementsAre(x));
  EXPECT_THAT(plan_.steps[0].results, ElementsAre(sine, both));
}

TEST_F(PlanTest, AChainDoesNotCloseACycleAroundAFallback) {
  const ValueId sine = unary("sin", input({8}));
  EXPECT_THAT(plan({mul(sine, unary("digamma", sine))}), ElementsAre("sin", "aten.digamma.default", "mul"));
  EXPECT_THAT(plan_.steps[1].as<Fallback>()->reason, HasSubstr("no kernel"));
}

TEST_F(PlanTest, AChainPassesAnUnrelatedFallback) {
  const ValueId x = input({8});
  const ValueId sine = unary("sin", x);
  EXPECT_THAT(plan({mul(sine, unary("digamma", x))}), ElementsAre("aten.digamma.default", "sin_mul"));
}

TEST_F(PlanTest, NoReadMovesAcrossAMutation) {
  const ValueId x = input({8});
  const ValueId sine = unary("sin", x);
  node("zero_.default", {{x}}, like(x), Effect::Mutation);
  EXPECT_THAT(plan({unary("cos", sine)}), ElementsAre("sin", "aten.zero_.default", "cos"));
}

TEST_F(PlanTest, ABroadcastOperandIsComputedOnce) {
  const ValueId x = input({4, 8});
  EXPECT_THAT(plan({mul(x, unary("exp", input({8})))}), ElementsAre("exp", "mul"));
}

TEST_F(PlanTest, AWideSumIsCutToFitAKernelsParameters) {
  ValueId x = input({8});
  for (int i = 0; i < 60; ++i) x = mul(x, input({8}));
  EXPECT_THAT(plan({x}), ElementsAre("mul", "mul", "mul"));
  for (const Step& step : plan_.steps) EXPECT_LE(step.operands().size() + step.results.size(), 24);
}

TEST_F(PlanTest, AGpuTakesACpuScalarByValue) {
  const ValueId x = input({8}, Scalar::F16, "cuda:0");
  const ValueId scale = input({}, Scalar::F64);
  EXPECT_THAT(plan({mul(x, scale)}), ElementsAre("mul"));
  EXPECT_THAT(plan_.steps[0].as<Chain>()->tensors, ElementsAre(x));
  EXPECT_THAT(values_in(plan_.steps[0].as<Chain>()->host_numbers), ElementsAre(scale));
}

TEST_F(PlanTest, AnActivationJoinsItsProductThroughAReshape) {
  const ValueId view = node("view.default", {{product()}, {}}, tensor({2, 3, 8}), Effect::View);
  const ValueId active = unary("relu", view);
  EXPECT_THAT(plan({active}), ElementsAre("gemm_relu", "aten.view.default"));
  EXPECT_EQ(plan_.steps[0].as<Product>()->activation, Activation::Relu);
  EXPECT_THAT(plan_.steps[1].results, ElementsAre(active));
}

TEST_F(PlanTest, AProductTakesOneActivation) {
  EXPECT_THAT(plan({unary("silu", unary("relu", product()))}), ElementsAre("gemm_relu", "silu"));
}

TEST_F(PlanTest, AProductThatIsAlsoReadAsItIsTakesNone) {
  const ValueId plain = product();
  EXPECT_THAT(plan({plain, unary("silu", plain)}), ElementsAre("gemm", "silu"));
}

TEST_F(PlanTest, EachValueIsFreedAtItsLastUse) {
  const ValueId unused = input({8});
  const ValueId x = input({8});
  const ValueId first = unary("digamma", x);
  const ValueId dead = unary("lgamma", first);
  const ValueId kept = unary("i0", first);
  plan({kept, mul(kept, x)});
  EXPECT_THAT(plan_.unused_inputs, ElementsAre(unused));
  EXPECT_THAT(plan_.steps[0].last_uses, IsEmpty());
  EXPECT_THAT(plan_.steps[1].last_uses, ElementsAre(dead));
  EXPECT_THAT(plan_.steps[2].last_uses, ElementsAre(first));
  EXPECT_THAT(plan_.steps[3].last_uses, UnorderedElementsAre(x));
}

TEST_F(PlanTest, LikeChainsOfUnlikeSizesGiveOneProgram) {
  const ValueId small = unary("tanh", unary("exp", input({4, 8})));
  plan({small, unary("tanh", unary("exp", input({640})))});
  const Target target = gpu_target("sm_90a");
  const auto text = [&](const Step& step, const Shape& sizes, const Shape& strides) {
    const PointwiseProblem problem{sizes, {{Scalar::F32, strides}, {Scalar::F32, strides}}, 1};
    return print(build_chain(plan_.graph, step, choose_pointwise(problem, target).variant, target));
  };
  EXPECT_EQ(text(plan_.steps[0], {4, 8}, {8, 1}), text(plan_.steps[1], {640}, {1}));
}

}  // namespace
}  // namespace tile::graph
