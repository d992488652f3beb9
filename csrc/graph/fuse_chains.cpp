// A group of nodes stays open to more until something outside it reads one of its results. It therefore only reads
// from closed groups, which rules out cycles, and can run where its last node stood.
#include <algorithm>

#include "graph/fusion.h"
#include "graph/pointwise_rules.h"

namespace tile::graph {
namespace {

// Bound a kernel's parameters, registers and time to compile.
constexpr size_t kMostNodes = 64;
constexpr size_t kMostTensors = 24;

struct Group {
  std::vector<size_t> steps;  // ascending
  bool open = true;
};

class ChainFuser {
 public:
  explicit ChainFuser(Plan& plan) : plan_(plan), uses_(count_uses(plan)), group_of_(plan.graph.values.size(), kNone) {}

  void run() {
    for (size_t index = 0; index < plan_.steps.size(); ++index) place(index);

    std::vector<bool> absorbed(plan_.steps.size());
    for (const Group& group : groups_) {
      if (group.steps.empty()) continue;
      if (is_fill(group)) {
        plan_.steps[group.steps.front()].work = Fallback{"it only fills a tensor, and joins no chain"};
        continue;
      }
      for (const size_t index : group.steps) absorbed[index] = true;
      Step chain = make_chain(group.steps);
      if (chain.results.empty()) continue;
      plan_.steps[group.steps.back()] = std::move(chain);
      absorbed[group.steps.back()] = false;
    }
    std::vector<Step> steps;
    for (size_t index = 0; index < plan_.steps.size(); ++index) {
      if (!absorbed[index]) steps.push_back(std::move(plan_.steps[index]));
    }
    plan_.steps = std::move(steps);
  }

 private:
  static constexpr int kNone = -1;

  const Node& node(size_t index) const { return plan_.steps[index].nodes.front(); }
  ValueId result(size_t index) const { return node(index).results.front(); }

  bool is_fill(const Group& group) const {
    return group.steps.size() == 1 && plan_.steps[group.steps.front()].operands().empty();
  }

  void place(size_t index) {
    Step& step = plan_.steps[index];
    if (step.undecided() != nullptr) {
      std::optional<std::string> reason = why_not_pointwise(plan_.graph, node(index));
      if (!reason) {
        join(index);
        return;
      }
      step.work = Fallback{std::move(*reason)};
    }
    if (node(index).effect == Effect::Mutation) {
      for (Group& group : groups_) group.open = false;
    }
    for (const ValueId id : step.operands()) {
      if (group_of_[id.index] != kNone) groups_[group_of_[id.index]].open = false;
    }
  }

  // Starts a group with this node and the open groups that it reads from, as far as they fit.
  void join(size_t index) {
    const TensorType& type = plan_.graph.type(result(index));
    std::vector<size_t> steps = {index};
    for (const ValueId id : plan_.steps[index].operands()) {
      if (group_of_[id.index] == kNone) continue;
      Group& source = groups_[group_of_[id.index]];
      if (!source.open) continue;
      source.open = false;
      const TensorType& source_type = plan_.graph.type(id);
      const bool is_never_stored = is_fill(source) && uses_[id.index] == 1;
      if (source_type.device != type.device || !(is_never_stored || same_sizes(source_type.sizes, type.sizes)))
        continue;

      std::vector<size_t> merged = steps;
      merged.insert(merged.end(), source.steps.begin(), source.steps.end());
      std::ranges::sort(merged);
      const Step chain = make_chain(merged);
      if (merged.size() > kMostNodes || chain.operands().size() + chain.results.size() > kMostTensors) continue;
      steps = std::move(merged);
      source.steps.clear();
    }
    for (const size_t member : steps) group_of_[result(member).index] = static_cast<int>(groups_.size());
    groups_.push_back({std::move(steps)});
  }

  Step make_chain(const std::vector<size_t>& members) const {
    Step step;
    Chain chain;
    ValueIds defined;
    ValueIds read;
    for (const size_t index : members) {
      const std::string& device = plan_.graph.type(result(index)).device;
      for (const Argument& argument : node(index).arguments) {
        const auto* id = argument.as<ValueId>();
        if (id != nullptr) {
          const bool is_new = std::ranges::count(read, *id) + std::ranges::count(defined, *id) == 0;
          read.push_back(*id);
          if (!is_new) continue;
        }
        if (comes_from_host(plan_.graph, argument, device)) {
          chain.host_numbers.push_back(argument);
        } else if (id != nullptr) {
          chain.tensors.push_back(*id);
        }
      }
      defined.push_back(result(index));
      step.nodes.push_back(node(index));
    }
    for (const ValueId id : defined) {
      if (uses_[id.index] > std::ranges::count(read, id)) step.results.push_back(id);
    }
    step.work = std::move(chain);
    return step;
  }

  Plan& plan_;
  std::vector<int> uses_;
  std::vector<Group> groups_;
  std::vector<int> group_of_;  // by value
};

}  // namespace

void fuse_chains(Plan& plan) { ChainFuser(plan).run(); }

}  // namespace tile::graph
