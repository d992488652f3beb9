// Each root starts as a group of its own, and merges with those that it reads from or that read the same memory. Two
// groups can merge if they walk the same points, each reads the other only at its own point, and the place of one of
// them in the order of steps comes after all that either reads and before all that reads either.
#include <algorithm>
#include <ranges>

#include "graph/bundles.h"
#include "graph/pointwise_rules.h"

namespace tile::graph {
namespace {

using Kind = Definition::Kind;

// Bound a kernel's parameters, registers and time to compile.
constexpr size_t kMostAccesses = 64;
constexpr size_t kMostMembers = 40;
// Matrix units idle during an epilogue.
constexpr int kMostEpilogueCost = 100;
constexpr int kMostEpilogueLoads = 2;
// Groups that only read the same memory merge if they are this close, as one of them then holds its results for longer.
constexpr int kFarthestSibling = 6;

struct Draft {
  Group group;
  int position = 0;
  int epoch = 0;
  bool is_solitary = false;
  int merged_into = -1;
  std::set<int> sources;  // drafts, which may have been merged since
  std::set<int> readers;
};

class Grouper {
 public:
  Grouper(const Lowered& lowered, const Roots& roots) : lowered_(lowered), roots_(roots), draft_of_(roots.size(), -1) {
    for (int index = 0; index < std::ssize(roots); ++index) {
      if (!roots[index]) continue;
      const Definition& definition = lowered[{index}];
      for (const Tracer::Read& read : roots[index]->reads) {
        if (definition.kind != Kind::Overwrite) read_early_.insert(read.storage.index);
      }
      // If it stays alone, the copy that a scatter starts from can be left out.
      if (definition.kind == Kind::Scatter) solitary_.insert(definition.source.index);
    }
    for (const Event& event : lowered.events | std::views::reverse) {
      if (event.value && roots[event.value->index]) note_reduced_operands(*event.value);
    }
    for (const Event& event : lowered.events) {
      if (event.value) continue;
      for (const ValueId id : values_in(lowered.graph.nodes[event.node].arguments))
        read_early_.insert(lowered.storage(id).index);
    }
  }

  std::vector<Group> run() {
    ValueIds waiting;
    const auto add_waiting = [&] {
      last_single_ = -1;
      for (const ValueId id : std::exchange(waiting, {})) add_root(id);
    };
    for (const Event& event : lowered_.events) {
      if (is_barrier(lowered_, event)) add_waiting();
      if (!event.value) {
        add_fallback(event);
      } else if (roots_[event.value->index]) {
        is_counter(*event.value) ? waiting.push_back(*event.value) : add_root(*event.value);
      }
      epoch_ += is_barrier(lowered_, event) ? 1 : 0;
    }
    add_waiting();
    return finish();
  }

 private:
  int resolve(int draft) const { return drafts_[draft].merged_into < 0 ? draft : resolve(drafts_[draft].merged_into); }
  int draft_of(ValueId id) const { return draft_of_[id.index] < 0 ? -1 : resolve(draft_of_[id.index]); }
  const Root& root(ValueId id) const { return *roots_[id.index]; }
  Kind kind(ValueId id) const { return lowered_[id].kind; }
  Size points_of(ValueId id) const { return points_in(spans_of(lowered_, id)); }

  // A chain that ends in a reduction can join that as a whole, and a product's epilogue would only cut it in two.
  void note_reduced_operands(ValueId id) {
    const bool is_link = kind(id) == Kind::Map && reduced_.contains(id.index);
    for (const Tracer::Read& read : root(id).reads) {
      if (kind(id) == Kind::Reduce || (is_link && is_identity(read, points_of(id))))
        reduced_.insert(read.storage.index);
    }
  }

  // A number that is only written back, as each layer's length of cache is. These wait for the end, where they share a
  // kernel, and nothing still needs the values that they replace.
  bool is_counter(ValueId id) const {
    const auto is_given = [&](const Tracer::Read& read) { return kind(read.storage) == Kind::Given; };
    return kind(id) == Kind::Map && points_of(id) == 1 && !read_early_.contains(id.index) &&
           std::ranges::all_of(root(id).reads, is_given);
  }

  int start(Group group, const ValueIds& reads, const ValueIds& results, bool is_solitary) {
    const int own = static_cast<int>(drafts_.size());
    drafts_.push_back({std::move(group), own, epoch_, is_solitary});
    for (const ValueId id : reads) {
      const int source = draft_of(lowered_.storage(id));
      if (source < 0) continue;
      drafts_[own].sources.insert(source);
      drafts_[source].readers.insert(own);
    }
    // Any size may use a symbol, and any kernel may rely on an assertion.
    if (last_definer_ >= 0) drafts_[own].sources.insert(last_definer_);
    for (const ValueId id : results) draft_of_[id.index] = own;
    return own;
  }

  void add_fallback(const Event& event) {
    const Node& node = lowered_.graph.nodes[event.node];
    const int own = start({.fallback = &event}, values_in(node.arguments), node.results, true);
    const auto binds = [&](ValueId id) { return !lowered_.graph[id].bindings.empty(); };
    if (node.results.empty() || std::ranges::any_of(node.results, binds)) last_definer_ = own;
  }

  void add_root(ValueId id) {
    if (kind(id) == Kind::Sibling) {
      draft_of_[id.index] = draft_of(lowered_[id].source);
      drafts_[draft_of_[id.index]].group.members.push_back(id);
      return;
    }
    ValueIds reads;
    for (const Tracer::Read& read : root(id).reads) reads.push_back(read.storage);
    const bool merges =
        kind(id) == Kind::Map || kind(id) == Kind::Reduce || kind(id) == Kind::Scan || kind(id) == Kind::Product;
    const int own =
        start({.members = {id}, .spans = spans_of(lowered_, id)}, reads, {id}, !merges || solitary_.contains(id.index));
    if (drafts_[own].is_solitary) return;

    std::vector<int> partners(drafts_[own].sources.begin(), drafts_[own].sources.end());
    std::ranges::sort(partners, std::greater(), [&](int draft) { return drafts_[draft].position; });
    for (const Tracer::Read& read : root(id).reads) {
      if (!is_identity(read, points_of(id))) continue;
      const auto [last, is_first] = last_reader_.try_emplace(read.storage.index, own);
      if (!is_first && own - last->second <= kFarthestSibling) partners.push_back(last->second);
      last->second = own;
    }
    if (kind(id) == Kind::Map && lowered_.estimate(points_of(id)) == 1) {
      if (last_single_ >= 0 && own - last_single_ <= kFarthestSibling) partners.push_back(last_single_);
      last_single_ = own;
    }
    for (const int partner : partners) try_merge(resolve(partner), resolve(own), id);
  }

  std::optional<int> common_position(int a, int b) const {
    int earliest = -1;
    int latest = static_cast<int>(drafts_.size());
    for (const int draft : {a, b}) {
      for (const int source : drafts_[draft].sources) {
        if (resolve(source) != a && resolve(source) != b)
          earliest = std::max(earliest, drafts_[resolve(source)].position);
      }
      for (const int reader : drafts_[draft].readers) {
        if (resolve(reader) != a && resolve(reader) != b) latest = std::min(latest, drafts_[resolve(reader)].position);
      }
    }
    const auto [early, late] = std::minmax(drafts_[a].position, drafts_[b].position);
    for (const int position : {early, late}) {
      if (earliest < position && position < latest) return position;
    }
    return std::nullopt;
  }

  bool has(const Group& group, Kind wanted) const {
    return std::ranges::any_of(group.members, [&](ValueId id) { return kind(id) == wanted; });
  }
  bool is_pointwise(const Group& group) const {
    return std::ranges::all_of(group.members, [&](ValueId id) { return kind(id) == Kind::Map; });
  }

  static Size kept_points(const Spans& spans) {
    Size points = 1;
    for (const Span& span : spans) points = span.reduced ? points : points * span.extent;
    return points;
  }

  // The spans that both can be computed on.
  std::optional<Spans> common_spans(const Group& a, const Group& b) const {
    if (!is_pointwise(b) && is_pointwise(a)) return common_spans(b, a);
    if (!is_pointwise(b)) {
      const ValueIds first = products_in(lowered_, a);
      const ValueIds second = products_in(lowered_, b);
      if (first.size() == 1 && second.size() == 1 && can_pair(lowered_, first[0], second[0])) return a.spans;
      return has(a, Kind::Reduce) && has(b, Kind::Reduce) && a.spans == b.spans ? std::optional(a.spans) : std::nullopt;
    }
    const Size points = points_in(b.spans);
    const bool fits = points == points_in(a.spans) || (has(a, Kind::Reduce) && points == kept_points(a.spans));
    return fits ? std::optional(a.spans) : std::nullopt;
  }

  bool reads_only_own_points(const Group& group) const {
    Pattern broadcast;
    Size stride = 1;
    for (const Span& span : std::views::reverse(group.spans)) {
      broadcast.insert(broadcast.begin(), {span.extent, span.reduced ? 0 : stride});
      if (!span.reduced) stride = stride * span.extent;
    }
    const Size all = points_in(group.spans);
    for (const ValueId reader : group.members) {
      const Size points = points_of(reader);
      for (const Tracer::Read& read : root(reader).reads) {
        if (!std::ranges::contains(group.members, read.storage)) continue;
        const Size count = lowered_.layout(read.storage).count();
        if (count == points ? !is_identity(read, points) : points != all || read.pattern != merged(broadcast))
          return false;
      }
    }
    return true;
  }

  bool is_good_epilogue(const Group& group, ValueId newest) const {
    const int64_t points = lowered_.estimate(points_in(group.spans));
    int cost = 0;
    int loads = 0;
    for (const ValueId id : group.members) {
      if (kind(id) == Kind::Product) continue;
      cost += root(id).cost;
      if (root(id).has_checks) return false;
      for (const Tracer::Read& read : root(id).reads) {
        if (std::ranges::contains(group.members, read.storage) || read.needs_memory) continue;
        if (!read.is_linear) return false;
        if (lowered_.estimate(lowered_.layout(read.storage).count()) < points) continue;
        if (!is_identity(read, points_of(id))) return false;
        ++loads;
      }
    }
    // A residual costs a norm's kernel less to load than it costs the product's.
    return cost <= kMostEpilogueCost && loads <= (reduced_.contains(newest.index) ? 0 : kMostEpilogueLoads);
  }

  void try_merge(int a, int b, ValueId newest) {
    Draft& first = drafts_[a];
    Draft& second = drafts_[b];
    if (a == b || first.is_solitary || second.is_solitary || first.epoch != second.epoch) return;
    if (lowered_.layout(first.group.members[0]).device != lowered_.layout(newest).device) return;
    const std::optional<Spans> spans = common_spans(first.group, second.group);
    const std::optional<int> position = spans ? common_position(a, b) : std::nullopt;
    if (!position) return;

    Group both = {.members = first.group.members, .spans = *spans};
    both.members.append_range(second.group.members);
    std::ranges::sort(both.members, {}, [&](ValueId id) { return draft_of_[id.index]; });
    size_t accesses = 0;
    for (const ValueId id : both.members) {
      accesses += std::ranges::count_if(
          root(id).reads, [&](const Tracer::Read& read) { return !std::ranges::contains(both.members, read.storage); });
    }
    if (both.members.size() > kMostMembers || accesses > kMostAccesses || !reads_only_own_points(both)) return;
    if (has(both, Kind::Product) && !is_good_epilogue(both, newest)) return;
    first.group = std::move(both);
    first.position = *position;
    first.sources.merge(second.sources);
    first.readers.merge(second.readers);
    second.merged_into = a;
  }

  // As is the empty tensor that a growing cache starts from, which its concatenation leaves out.
  bool is_needless(const Event& fallback, const std::vector<bool>& is_read) const {
    const Node& node = lowered_.graph.nodes[fallback.node];
    return graph::is_pointwise(node) && !is_read[node.results.front().index];
  }

  std::vector<Group> finish() {
    std::erase_if(drafts_, [](const Draft& draft) { return draft.merged_into >= 0; });
    std::ranges::sort(drafts_, std::greater(), &Draft::position);
    std::vector<bool> is_read(roots_.size());
    for (const ValueId id : values_in(lowered_.graph.outputs)) is_read[lowered_.storage(id).index] = true;
    std::vector<Group> groups;
    for (Draft& draft : drafts_) {
      Group& group = draft.group;
      for (const ValueId id : group.members) {
        if (is_read[id.index] || kind(id) == Kind::Overwrite) group.stored.push_back(id);
      }
      if (group.fallback == nullptr ? group.stored.empty() : is_needless(*group.fallback, is_read)) continue;
      for (const ValueId id : group.members) {
        for (const Tracer::Read& read : root(id).reads) is_read[read.storage.index] = true;
      }
      if (group.fallback != nullptr) {
        for (const ValueId id : values_in(lowered_.graph.nodes[group.fallback->node].arguments))
          is_read[lowered_.storage(id).index] = true;
      }
      groups.push_back(std::move(group));
    }
    std::ranges::reverse(groups);
    return groups;
  }

  const Lowered& lowered_;
  const Roots& roots_;
  std::set<int> solitary_;    // values
  std::set<int> reduced_;     // values that some reduction reads, perhaps through others at the same point
  std::set<int> read_early_;  // values that anything but an overwrite reads
  std::vector<Draft> drafts_;
  std::vector<int> draft_of_;       // by value: the draft that it started
  std::map<int, int> last_reader_;  // by value
  int epoch_ = 0;
  int last_definer_ = -1;
  int last_single_ = -1;  // the last draft of one element. A launch costs those far more than their work
};

}  // namespace

std::vector<Group> group_roots(const Lowered& lowered, const Roots& roots) { return Grouper(lowered, roots).run(); }

}  // namespace tile::graph
