#include "graph/chain_kernel.h"

#include "graph/pointwise_rules.h"

namespace tile::graph {
namespace {

bool is_same(const Argument& a, const Argument& b) {
  if (a.as<Expr>() != nullptr && b.as<Expr>() != nullptr) return same(*a.as<Expr>(), *b.as<Expr>());
  return a.as<ValueId>() != nullptr && b.as<ValueId>() != nullptr && *a.as<ValueId>() == *b.as<ValueId>();
}

}  // namespace

Program build_chain(const Graph& graph, const Step& step, const PointwiseVariant& variant, const Target& target) {
  const auto& chain = std::get<Chain>(step.work);
  std::vector<std::pair<Argument, Expr>> elements;
  const auto read = [&](const Argument& argument) {
    for (const auto& [known, element] : elements) {
      if (is_same(known, argument)) return element;
    }
    internal_error("a chain reads something that it neither loads nor computes");
  };

  Exprs scalars;
  for (const Argument& number : chain.host_numbers) {
    scalars.push_back(data_variable("number", Scalar::I64));
    elements.emplace_back(number,
                          is_float(graph.scalar(number)) ? bitcast(Scalar::F64, scalars.back()) : scalars.back());
  }
  return build_pointwise(step.kernel_name(), variant, target, scalars, [&](Builder& k, const Exprs& inputs) {
    for (size_t i = 0; i < inputs.size(); ++i) elements.emplace_back(Argument{chain.tensors[i]}, inputs[i]);
    for (const Node& node : step.nodes) {
      const Expr element = k.let(short_name(node), compute_element(graph, node, read));
      elements.emplace_back(Argument{node.results.front()}, element);
    }
    Exprs outputs;
    for (const ValueId id : step.results) outputs.push_back(read({id}));
    return outputs;
  });
}

}  // namespace tile::graph
