#include <algorithm>

#include "graph/fusion.h"

namespace tile::graph {
namespace {

std::optional<ValueId> value_at(const Node& node, size_t position) {
  const auto* id = node.arguments[position].as<ValueId>();
  return id == nullptr ? std::nullopt : std::optional(*id);
}

std::optional<Product> product_of(const Node& node, size_t first_factor) {
  const std::optional<ValueId> a = value_at(node, first_factor);
  const std::optional<ValueId> b = value_at(node, first_factor + 1);
  if (!a || !b) return std::nullopt;
  return Product{*a, *b};
}

// A product, the reason why this one is left to ATen, or no reason for any other node.
std::variant<Fallback, Product, Chain> match_product(const Graph& graph, const Node& node) {
  const bool is_ours = node.op == "tile.gemm.default";
  const bool adds_bias = node.op == "aten.addmm.default" || node.op == "aten.baddbmm.default";
  if (!is_ours && !adds_bias && node.op != "aten.mm.default" && node.op != "aten.bmm.default") return Fallback{};
  std::optional<Product> product = product_of(node, adds_bias ? 1 : 0);
  if (!product) return Fallback{"a factor is missing"};

  if (adds_bias) {
    if (node.arguments[3].literal() != 1 || node.arguments[4].literal() != 1) return Fallback{"alpha or beta is not 1"};
    product->bias = value_at(node, 0);
  } else if (is_ours) {
    const std::optional<Activation> activation = activation_named(*node.arguments[3].as<std::string>());
    if (!activation) return Fallback{"its activation is unknown"};
    product->bias = value_at(node, 2);
    product->activation = *activation;
  }

  const ValueId result = node.results.front();
  if (auto reason = why_not_allocatable(graph, result)) return Fallback{std::move(*reason)};
  for (const ValueId id : values_in(node.arguments)) {
    if (auto reason = why_not_in_kernel(graph.tensor({id}))) return Fallback{std::move(*reason)};
    if (!is_float(graph.scalar(id))) return Fallback{"the GEMM takes only floating-point types"};
    if (graph.type(id).device != graph.type(result).device || (!is_ours && graph.scalar(id) != graph.scalar(result))) {
      return Fallback{"its operands differ in dtype or device"};
    }
  }
  return *product;
}

std::optional<Activation> match_activation(const Node& node) {
  if (node.op == "aten.relu.default") return Activation::Relu;
  if (node.op == "aten.silu.default") return Activation::Silu;
  if (node.op != "aten.gelu.default") return std::nullopt;
  return *node.arguments[1].as<std::string>() == "tanh" ? Activation::GeluTanh : Activation::Gelu;
}

bool is_reshape(const Node& node) { return node.op == "aten.view.default" || node.op == "aten._unsafe_view.default"; }

bool same_layout(const TensorType& a, const TensorType& b) {
  return a.strides && b.strides && same_sizes(*a.strides, *b.strides);
}

}  // namespace

void fuse_products(Plan& plan) {
  const Graph& graph = plan.graph;
  for (Step& step : plan.steps) {
    if (const Node* node = step.undecided()) step.work = match_product(graph, *node);
  }

  // For a value that is a product, reshaped or not, and has been read by nothing else.
  struct Origin {
    Step* product = nullptr;
    Step* last = nullptr;  // the step that defines the value
  };
  std::vector<Origin> origins(graph.values.size());
  const std::vector<int> uses = count_uses(plan);
  for (Step& step : plan.steps) {
    if (const auto* product = step.as<Product>(); product != nullptr && product->activation == Activation::None) {
      origins[step.results.front().index] = {&step, &step};
    }
    const Node* node = step.undecided();
    if (node == nullptr || node->arguments.empty()) continue;
    const std::optional<ValueId> operand = value_at(*node, 0);
    if (!operand || uses[operand->index] != 1 || origins[operand->index].product == nullptr) continue;

    const Origin origin = origins[operand->index];
    const ValueId result = step.results.front();
    if (is_reshape(*node)) origins[result.index] = {origin.product, &step};
    const std::optional<Activation> activation = match_activation(*node);
    if (!activation || !graph[*operand].bindings.empty() || !same_layout(graph.type(*operand), graph.type(result))) {
      continue;
    }
    std::get<Product>(origin.product->work).activation = *activation;
    origin.product->nodes.push_back(*node);
    origin.last->results = {result};
    step.nodes.clear();
  }
  std::erase_if(plan.steps, [](const Step& step) { return step.nodes.empty(); });
}

}  // namespace tile::graph
