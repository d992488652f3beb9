#include "graph/plan.h"

#include <algorithm>

#include "graph/bundles.h"
#include "graph/placement.h"

namespace tile::graph {
namespace {

using Kind = Definition::Kind;

constexpr size_t kMostNamesInKernel = 6;

void add_once(ValueIds& ids, ValueId id) {
  if (!std::ranges::contains(ids, id)) ids.push_back(id);
}

class Planner {
 public:
  explicit Planner(Graph graph)
      : lowered_(lower_graph(std::move(graph))), roots_(find_roots(lowered_)), groups_(group_roots(lowered_, roots_)) {
    homes_ = place_values(lowered_, roots_, groups_);
  }

  Plan run() {
    for (const Definition& definition : lowered_.definitions) {
      std::optional<Strided>& layout = plan_.layouts.emplace_back(definition.layout);
      if (layout) layout->storage = home(layout->storage);
      if (definition.kind == Kind::View && node(definition.node).effect == Effect::View)
        plan_.views.push_back(node(definition.node).op);
    }
    for (const Bundle& bundle : bundle_groups(lowered_, roots_, homes_, std::move(groups_))) {
      const Event* event = bundle.groups.front().fallback;
      plan_.steps.push_back(event != nullptr ? fallback(*event) : kernel(bundle));
    }
    plan_.graph = std::move(lowered_.graph);
    mark_last_uses();
    return std::move(plan_);
  }

 private:
  const Node& node(int index) const { return lowered_.graph.nodes[index]; }
  ValueId home(ValueId id) const { return homes_[lowered_.storage(id).index]; }

  Step fallback(const Event& event) const {
    const Node& own = node(event.node);
    Step step = {.work = Fallback{own, event.reason}, .ops = {own.op}, .results = own.results};
    for (const ValueId id : values_in(own.arguments)) add_once(step.operands, home(id));
    return step;
  }

  // "gemm_gelu", "add_mul_tanh".
  std::string name_of(const std::set<int>& nodes, const ValueIds& products) const {
    std::vector<std::string> names;
    if (!products.empty()) names.emplace_back("gemm");
    for (const int index : nodes) {
      const std::string name = short_name(node(index));
      const bool multiplies = std::ranges::contains(products, index, [&](ValueId id) { return lowered_[id].node; });
      if (!std::ranges::contains(names, name) && !multiplies && names.size() < kMostNamesInKernel)
        names.push_back(name);
    }
    std::string joined;
    for (const std::string& name : names) joined += (joined.empty() ? "" : "_") + name;
    return joined;
  }

  // Calls `written` with each storage that the kernel stores to.
  KernelCall trace(const Bundle& bundle, std::set<int>& nodes, FunctionRef<void(ValueId)> written) const {
    const ValueId head = bundle.groups.front().members.front();
    if (lowered_[head].kind == Kind::Attention) {
      nodes = {lowered_[head].node};
      for (const ValueId id : lowered_[head].attention.results) written(home(id));
      return attention_call(lowered_, lowered_[head].attention);
    }
    const auto tracer_for = [&](const Group& group) {
      for (const ValueId id : group.stored)
        written(home(lowered_[id].kind == Kind::Overwrite ? lowered_[id].target : id));
      Tracer t = trace_group(lowered_, roots_, homes_, group);
      nodes.insert(t.nodes().begin(), t.nodes().end());
      return t;
    };
    std::vector<TracedNest> nests;
    std::vector<TracedProducts> parts;
    ValueIds products;
    for (const Group& group : bundle.groups) {
      Tracer t = tracer_for(group);
      TracedProducts part = {.products = products_in(lowered_, group)};
      if (part.products.empty()) {
        nests.push_back(t.finish());
        continue;
      }
      if (group.members.size() > 1) {
        part.reach = t.reach().value();
        part.epilogue = t.finish();
      }
      products.append_range(part.products);
      parts.push_back(std::move(part));
    }
    if (parts.empty()) return nest_call(name_of(nodes, {}), std::move(nests));
    std::optional<TracedNest> prologue;
    if (bundle.prologue) prologue = tracer_for(*bundle.prologue).finish();
    return product_call(name_of(nodes, products), lowered_, std::move(parts), std::move(prologue));
  }

  Step kernel(const Bundle& bundle) {
    Step step;
    std::set<int> nodes;
    KernelCall call = trace(bundle, nodes, [&](ValueId storage) {
      const bool is_new = lowered_[storage].kind != Kind::Given && allocated_.insert(storage.index).second;
      add_once(is_new ? step.results : step.written, storage);
    });
    call.device = lowered_.layout(step.results.empty() ? step.written.front() : step.results.front()).device;
    call.routine = routines_.try_emplace(std::exchange(call.signature, {}), call.routine).first->second;
    for (Address& address : call.addresses) {
      address.storage = home(address.storage);
      if (!std::ranges::contains(step.results, address.storage)) add_once(step.operands, address.storage);
    }
    for (const ValueId id : call.numbers) add_once(step.operands, home(id));
    for (const int index : nodes) step.ops.push_back(node(index).op);
    step.work = std::move(call);
    return step;
  }

  // Views hold their own reference to the memory, so a value can go as soon as it is no longer read by name.
  void mark_last_uses() {
    std::vector<bool> needed_later(plan_.graph.values.size());
    for (const ValueId id : values_in(plan_.graph.outputs)) needed_later[plan_.storage(id).index] = true;
    const auto take_unneeded = [&](const ValueIds& ids, ValueIds& unneeded) {
      for (const ValueId id : ids) {
        if (!needed_later[id.index]) unneeded.push_back(id);
        needed_later[id.index] = true;
      }
    };
    for (size_t index = plan_.steps.size(); index-- > 0;) {
      Step& step = plan_.steps[index];
      take_unneeded(step.operands, step.last_uses);
      take_unneeded(step.results, step.last_uses);
    }
    take_unneeded(plan_.graph.inputs, plan_.unused_inputs);
  }

  Lowered lowered_;
  Roots roots_;
  std::vector<Group> groups_;
  ValueIds homes_;
  std::set<int> allocated_;
  std::map<std::string, std::shared_ptr<const Routine>> routines_;  // by signature
  Plan plan_;
};

}  // namespace

Plan make_plan(Graph graph) { return Planner(std::move(graph)).run(); }

}  // namespace tile::graph
