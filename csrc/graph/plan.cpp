#include "graph/plan.h"

#include <algorithm>

#include "graph/fusion.h"

namespace tile::graph {
namespace {

constexpr size_t kMostNamesInKernel = 6;

// Views hold their own reference to the memory, so a value can go as soon as it is no longer read by name.
void mark_last_uses(Plan& plan) {
  std::vector<bool> needed_later(plan.graph.values.size());
  for (const ValueId id : values_in(plan.graph.outputs)) needed_later[id.index] = true;
  const auto take_unneeded = [&](const ValueIds& ids, ValueIds& unneeded) {
    for (const ValueId id : ids) {
      if (!needed_later[id.index]) unneeded.push_back(id);
      needed_later[id.index] = true;
    }
  };
  for (size_t index = plan.steps.size(); index-- > 0;) {
    Step& step = plan.steps[index];
    take_unneeded(step.operands(), step.last_uses);
    take_unneeded(step.results, step.last_uses);
  }
  take_unneeded(plan.graph.inputs, plan.unused_inputs);
}

}  // namespace

const Node* Step::undecided() const {
  const auto* fallback = as<Fallback>();
  return fallback != nullptr && fallback->reason.empty() ? &nodes.front() : nullptr;
}

ValueIds Step::operands() const {
  if (const auto* product = as<Product>()) {
    ValueIds ids = {product->a, product->b};
    if (product->bias) ids.push_back(*product->bias);
    return ids;
  }
  if (const auto* chain = as<Chain>()) {
    ValueIds ids = values_in(chain->host_numbers);
    ids.insert(ids.end(), chain->tensors.begin(), chain->tensors.end());
    return ids;
  }
  return values_in(nodes.front().arguments);
}

std::string Step::kernel_name() const {
  std::vector<std::string> names;
  for (const Node& node : nodes) {
    const std::string name = names.empty() && as<Product>() != nullptr ? "gemm" : short_name(node);
    if (names.size() < kMostNamesInKernel && std::ranges::find(names, name) == names.end()) names.push_back(name);
  }
  std::string joined;
  for (const std::string& name : names) joined += (joined.empty() ? "" : "_") + name;
  return joined;
}

std::vector<int> count_uses(const Plan& plan) {
  std::vector<int> uses(plan.graph.values.size());
  for (const Step& step : plan.steps) {
    for (const ValueId id : step.operands()) ++uses[id.index];
  }
  for (const ValueId id : values_in(plan.graph.outputs)) ++uses[id.index];
  return uses;
}

Plan make_plan(Graph graph) {
  Plan plan{.graph = std::move(graph)};
  for (Node& node : plan.graph.nodes) {
    Step step{.results = node.results};
    if (node.callback) step.work = Fallback{"the dispatcher cannot call it, so it runs in Python"};
    step.nodes.push_back(std::move(node));
    plan.steps.push_back(std::move(step));
  }
  plan.graph.nodes.clear();
  fuse_products(plan);
  fuse_chains(plan);
  mark_last_uses(plan);
  return plan;
}

}  // namespace tile::graph
