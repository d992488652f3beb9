#include "graph/plan.h"

#include <algorithm>

#include "graph/placement.h"

namespace tile::graph {
namespace {

using Kind = Definition::Kind;

constexpr size_t kMostNamesInKernel = 6;

void add_once(ValueIds& ids, ValueId id) {
  if (std::ranges::count(ids, id) == 0) ids.push_back(id);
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
    for (const Group& group : groups_)
      plan_.steps.push_back(group.fallback != nullptr ? fallback(*group.fallback) : kernel(group));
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
  std::string name_of(const std::set<int>& nodes, std::optional<ValueId> product) const {
    std::vector<std::string> names;
    if (product) names.emplace_back("gemm");
    for (const int index : nodes) {
      const std::string name = short_name(node(index));
      const bool is_new = std::ranges::count(names, name) == 0 && !(product && lowered_[*product].node == index);
      if (is_new && names.size() < kMostNamesInKernel) names.push_back(name);
    }
    std::string joined;
    for (const std::string& name : names) joined += (joined.empty() ? "" : "_") + name;
    return joined;
  }

  // Calls `written` with each storage that the kernel stores to.
  KernelCall trace(const Group& group, std::set<int>& nodes, FunctionRef<void(ValueId)> written) const {
    const ValueId head = group.members.front();
    if (lowered_[head].kind == Kind::Attention) {
      nodes = {lowered_[head].node};
      for (const ValueId id : lowered_[head].attention.results) written(home(id));
      return attention_call(lowered_, lowered_[head].attention);
    }
    Tracer t(lowered_, group.spans, [&](ValueId id) {
      const bool is_here =
          std::ranges::count(group.members, id) != 0 || (lowered_[id].kind == Kind::Map && !roots_[id.index]);
      return is_here ? std::nullopt : std::optional(home(id));
    });
    for (const ValueId id : group.stored) {
      const Definition& definition = lowered_[id];
      const ValueId storage = home(definition.kind == Kind::Overwrite ? definition.target : id);
      written(storage);
      if (definition.kind == Kind::Scatter || definition.kind == Kind::Overwrite) {
        t.update(id, storage);
      } else {
        const Index& points = lowered_.layout(id).count() == points_in(group.spans) ? t.all_points() : t.kept_points();
        t.store(storage, points, t.compute(id, points));
      }
    }
    nodes = t.nodes();
    TracedNest traced = t.finish();
    const auto product = std::ranges::find(group.members, Kind::Product, [&](ValueId id) { return lowered_[id].kind; });
    if (product == group.members.end()) return nest_call(name_of(nodes, {}), std::move(traced));
    return product_call(name_of(nodes, *product), lowered_, *product, std::move(traced));
  }

  Step kernel(const Group& group) {
    Step step;
    std::set<int> nodes;
    KernelCall call = trace(group, nodes, [&](ValueId storage) {
      const bool is_new = lowered_[storage].kind != Kind::Given && allocated_.insert(storage.index).second;
      add_once(is_new ? step.results : step.written, storage);
    });
    call.device = lowered_.layout(step.results.empty() ? step.written.front() : step.results.front()).device;
    call.routine = routines_.try_emplace(std::exchange(call.signature, {}), call.routine).first->second;
    for (Address& address : call.addresses) {
      address.storage = home(address.storage);
      if (std::ranges::count(step.results, address.storage) == 0) add_once(step.operands, address.storage);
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
