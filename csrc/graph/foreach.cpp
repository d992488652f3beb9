#include "graph/foreach.h"

#include <algorithm>

#include "graph/pointwise_rules.h"

namespace tile::graph {
namespace {

struct Expansion {
  std::string_view name;
  std::string_view overloads;
  std::string_view op;
};

constexpr Expansion kExpansions[] = {
    {"add", "Scalar List ScalarList Tensor", "aten.add.Tensor"},
    {"sub", "Scalar List ScalarList", "aten.sub.Tensor"},
    {"mul", "Scalar List ScalarList Tensor", "aten.mul.Tensor"},
    {"div", "Scalar List ScalarList Tensor", "aten.div.Tensor"},
    {"pow", "Scalar ScalarList", "aten.pow.Tensor_Scalar"},
    {"pow", "List", "aten.pow.Tensor_Tensor"},
    {"pow", "ScalarAndTensor", "aten.pow.Scalar"},
    {"lerp", "Scalar ScalarList", "aten.lerp.Scalar"},
    {"lerp", "List", "aten.lerp.Tensor"},
    {"addcmul", "Scalar ScalarList", "aten.addcmul.default"},
    {"addcdiv", "Scalar ScalarList", "aten.addcdiv.default"},
    {"maximum", "List", "aten.maximum.default"},
    {"minimum", "List", "aten.minimum.default"},
    {"maximum", "Scalar ScalarList", "aten.clamp_min.default"},
    {"minimum", "Scalar ScalarList", "aten.clamp_max.default"},
    {"clamp_min", "Scalar ScalarList", "aten.clamp_min.default"},
    {"clamp_max", "Scalar ScalarList", "aten.clamp_max.default"},
    {"clamp_min", "List", "aten.clamp_min.Tensor"},
    {"clamp_max", "List", "aten.clamp_max.Tensor"},
    {"copy", "default", "aten.copy.default"},
    {"norm", "Scalar", "aten.linalg_vector_norm.default"},
};

std::optional<std::string> single_operator(const Node& node) {
  constexpr std::string_view kPrefix = "aten._foreach_";
  if (!node.op.starts_with(kPrefix) || node.callback || node.effect != Effect::None) return std::nullopt;
  const std::string name = node.op.substr(kPrefix.size());
  for (const Expansion& expansion : kExpansions) {
    if (is_overload(name, expansion.name, expansion.overloads)) return std::string(expansion.op);
  }
  const Node unary = {"aten." + name};
  return node.arguments.size() == 1 && is_pointwise(unary) ? std::optional(unary.op) : std::nullopt;
}

}  // namespace

void expand_foreach(Graph& graph) {
  std::vector<Node> nodes;
  for (Node& node : graph.nodes) {
    const std::optional<std::string> op = single_operator(node);
    if (!op) {
      nodes.push_back(std::move(node));
      continue;
    }
    for (size_t i = 0; i < node.results.size(); ++i) {
      Node single = {*op, {}, {node.results[i]}};
      for (const Argument& argument : node.arguments) {
        const auto* list = argument.as<Argument::List>();
        single.arguments.push_back(list != nullptr ? list->at(i) : argument);
      }
      if (*op == "aten.add.Tensor" || *op == "aten.sub.Tensor") single.arguments.resize(3, {int64_t{1}});
      if (*op == "aten.linalg_vector_norm.default")
        single.arguments.insert(single.arguments.begin() + 2, {{}, {false}});
      nodes.push_back(std::move(single));
    }
  }
  graph.nodes = std::move(nodes);
}

}  // namespace tile::graph
