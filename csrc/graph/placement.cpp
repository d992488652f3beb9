#include "graph/placement.h"

#include <algorithm>

namespace tile::graph {
namespace {

using Kind = Definition::Kind;

class Placer {
 public:
  Placer(const Lowered& lowered, const Roots& roots, std::vector<Group>& groups)
      : lowered_(lowered), groups_(groups), facts_(roots.size()), is_dropped_(groups.size()) {
    for (int index = 0; index < std::ssize(facts_); ++index) facts_[index].home = {index};
    for (const ValueId id : values_in(lowered.graph.outputs)) facts(id).escapes = true;
    for (int step = 0; step < std::ssize(groups); ++step) {
      for (const ValueId id : groups[step].members) {
        facts(id_or_target(id)).overwrites += lowered[id].kind == Kind::Overwrite ? 1 : 0;
        facts_[id.index].step = step;
        const Size points = points_in(spans_of(lowered, id));
        for (const Tracer::Read& read : roots[id.index]->reads)
          facts(read.storage).reads.push_back({step, is_identity(read, points)});
      }
      if (groups[step].fallback == nullptr) continue;
      const Node& node = lowered.graph.nodes[groups[step].fallback->node];
      for (const ValueId id : values_in(node.arguments)) {
        facts(id).reads.push_back({step, false, true});
        facts(id).escapes |= node.effect != Effect::None;
      }
    }
  }

  ValueIds run() {
    for (int step = 0; step < std::ssize(groups_); ++step) {
      if (groups_[step].members.empty()) continue;
      const ValueId id = groups_[step].members.front();
      if (lowered_[id].kind == Kind::Scatter) place_scatter(id);
      if (lowered_[id].kind == Kind::Overwrite) place_overwrite(id, step);
    }
    std::vector<Group> kept;
    for (size_t step = 0; step < groups_.size(); ++step) {
      if (!is_dropped_[step]) kept.push_back(std::move(groups_[step]));
    }
    groups_ = std::move(kept);
    ValueIds homes;
    for (int index = 0; index < std::ssize(facts_); ++index) homes.push_back(home_of({index}));
    return homes;
  }

 private:
  struct Read {
    int step = 0;
    bool is_identity = false;
    bool is_fallback = false;  // which may go on reading after it has returned, as a collective does
  };

  struct Facts {
    ValueId home;
    int step = -1;
    int overwrites = 0;
    bool escapes = false;  // something outside the plan may hold on to its memory
    std::vector<Read> reads;
  };

  Facts& facts(ValueId id) { return facts_[lowered_.storage(id).index]; }
  ValueId id_or_target(ValueId id) const { return lowered_[id].kind == Kind::Overwrite ? lowered_[id].target : id; }
  ValueId home_of(ValueId id) const { return facts_[id.index].home == id ? id : home_of(facts_[id.index].home); }

  void move_into(ValueId id, ValueId home) {
    facts(id).home = home;
    facts(home_of(home)).escapes |= facts(id).escapes;
  }

  void place_scatter(ValueId id) {
    const ValueId initial = lowered_[id].source;
    const std::optional<ValueId> original = lowered_[initial].copy_of;
    const int copy_step = facts(initial).step;
    is_dropped_[copy_step] = lowered_[initial].is_undefined;
    // The original may have been computed on the spot.
    if (original && lowered_[*original].kind != Kind::Given && facts(*original).step >= 0 &&
        !facts(home_of(*original)).escapes && home_of(*original) == earliest_home(*original) &&
        std::ranges::all_of(facts(*original).reads,
                            [&](const Read& read) { return read.step <= copy_step && !read.is_fallback; })) {
      move_into(initial, *original);
      is_dropped_[copy_step] = true;
    }
    move_into(id, initial);
  }

  // The same as its home, unless that has become an input's memory.
  ValueId earliest_home(ValueId id) const {
    const ValueId next = facts_[id.index].home;
    return next == id || lowered_[next].kind == Kind::Given ? id : earliest_home(next);
  }

  void place_overwrite(ValueId id, int step) {
    const ValueId target = lowered_.storage(lowered_[id].target);
    const ValueId value = home_of(lowered_[id].source);
    const Strided& whole = lowered_.layout(target);
    if (lowered_[value].kind != Kind::Map || facts(value).escapes || facts(target).overwrites != 1 ||
        !whole.lies_like(lowered_.layout(lowered_[id].target)) || !whole.lies_like(lowered_.layout(value))) {
      return;
    }
    const int first = facts(value).step;
    const Group& writer = groups_[first];
    // A product's last tiles overlap their neighbours, so it may run its epilogue twice at a point.
    const bool visits_once =
        std::ranges::all_of(writer.members, [&](ValueId own) { return lowered_[own].kind == Kind::Map; });
    const auto is_early = [&](const Read& read) {
      if (read.step == first) return read.is_identity && visits_once;
      return read.step > step || (read.step < first && !read.is_fallback);
    };
    const auto mutates = [&](const Group& group) {
      return group.fallback != nullptr && is_barrier(lowered_, *group.fallback);
    };
    if (std::ranges::any_of(writer.spans, &Span::reduced) || !std::ranges::all_of(facts(target).reads, is_early) ||
        std::any_of(groups_.begin() + first, groups_.begin() + step, mutates)) {
      return;
    }
    move_into(value, target);
    is_dropped_[step] = true;
    if (writer.stored.size() == 1 && lowered_[value].copy_of == target) is_dropped_[first] = true;
  }

  const Lowered& lowered_;
  std::vector<Group>& groups_;
  std::vector<Facts> facts_;  // by value
  std::vector<bool> is_dropped_;
};

}  // namespace

ValueIds place_values(const Lowered& lowered, const Roots& roots, std::vector<Group>& groups) {
  return Placer(lowered, roots, groups).run();
}

}  // namespace tile::graph
