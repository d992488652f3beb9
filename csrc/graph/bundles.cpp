#include "graph/bundles.h"

#include <algorithm>

namespace tile::graph {
namespace {

using Kind = Definition::Kind;
using Storages = std::set<int>;

// Up to here a product's tile is so small that its threads can exchange sums, and an epilogue's cost does not count.
constexpr int64_t kFewRows = 32;
// A block holds these in its registers while it reduces them.
constexpr int64_t kMostPrologueRows = 4;
constexpr int64_t kMostProloguePoints = 8192;
// About one wave of large tiles. Beyond that, siblings lose more by their plainer stores than they save in launches.
constexpr int64_t kMostSiblingPoints = int64_t{9} << 18;
constexpr size_t kMostSiblings = 4;
// Nests up to this size spend a good part of their time starting and ending.
constexpr int64_t kMostSharingPoints = int64_t{1} << 22;
// Bounds a shared kernel's parameters and time to compile.
constexpr size_t kMostSharedAccesses = 40;
constexpr int kMostSharedCost = 400;
// A group that moves up holds its results for longer, which only matters if they are large.
constexpr size_t kFarthestMove = 8;
constexpr size_t kFarthestTinyMove = 256;
constexpr int64_t kTinyPoints = 4096;

bool meet(const Storages& a, const Storages& b) {
  return std::ranges::any_of(a, [&](int storage) { return b.contains(storage); });
}

bool has_member(const Group& group, ValueId id) { return std::ranges::contains(group.members, id); }

bool is_update(const Definition& definition) {
  return definition.kind == Kind::Scatter || definition.kind == Kind::Overwrite;
}

// A product without columns is not launched, and would take the rest of its kernel with it.
bool has_columns(const Lowered& lowered, ValueId product) {
  return (lowered.layout(product).sizes[2] - 1).is_natural();
}

// Whether they could be further columns of one product.
bool are_siblings(const Lowered& lowered, ValueId first, ValueId second) {
  const Product& one = lowered[first].product;
  const Product& other = lowered[second].product;
  const auto follows_k = [&](const Product& product) { return lowered.layout(product.b).strides[1] == 1; };
  const auto follows_n = [&](const Product& product) { return lowered.layout(product.b).strides[2] == 1; };
  return has_columns(lowered, first) && has_columns(lowered, second) &&
         lowered.storage(one.a) == lowered.storage(other.a) &&
         lowered.layout(one.a).lies_like(lowered.layout(other.a)) && !one.picks && !other.picks &&
         lowered.layout(first).scalar == lowered.layout(second).scalar && follows_k(one) != follows_n(one) &&
         follows_k(one) == follows_k(other) && follows_n(one) == follows_n(other);
}

struct Draft {
  Bundle bundle;
  Storages reads;
  Storages writes;

  const Group& first() const { return bundle.groups.front(); }
  bool conflicts_with(const Draft& other) const {
    return first().fallback != nullptr || other.first().fallback != nullptr || meet(reads, other.writes) ||
           meet(writes, other.reads) || meet(writes, other.writes);
  }
  void take_memory_of(const Draft& other) {
    reads.insert(other.reads.begin(), other.reads.end());
    writes.insert(other.writes.begin(), other.writes.end());
  }
};

class Bundler {
 public:
  Bundler(const Lowered& lowered, const Roots& roots, const ValueIds& homes)
      : lowered_(lowered), roots_(roots), homes_(homes) {}

  std::vector<Bundle> run(std::vector<Group> groups) {
    for (const ValueId id : values_in(lowered_.graph.outputs)) ++readers_[home(id)];
    for (Group& group : groups) {
      drafts_.push_back(draft_of(std::move(group)));
      for (const int storage : drafts_.back().reads) ++readers_[storage];
    }
    for (const auto join : {&Bundler::extend_epilogue, &Bundler::join_neighbour, &Bundler::take_prologue}) {
      for (Draft& draft : std::exchange(drafts_, {})) {
        if (draft.first().fallback != nullptr || !(this->*join)(draft)) drafts_.push_back(std::move(draft));
      }
    }
    std::vector<Bundle> bundles;
    for (Draft& draft : drafts_) bundles.push_back(std::move(draft.bundle));
    return bundles;
  }

 private:
  int home(ValueId id) const { return homes_[lowered_.storage(id).index].index; }
  const Root& root(ValueId id) const { return roots_[id.index].value(); }
  int64_t points(const Group& group) const { return lowered_.estimate(points_in(group.spans)); }
  const std::string& device(const Group& group) const {
    const Definition& first = lowered_[group.members.front()];
    return lowered_.layout(first.kind == Kind::Overwrite ? first.target : group.members.front()).device;
  }

  Draft draft_of(Group group) const {
    Draft draft;
    if (group.fallback != nullptr) {
      for (const ValueId id : values_in(lowered_.graph.nodes[group.fallback->node].arguments))
        draft.reads.insert(home(id));
    }
    for (const ValueId id : group.members) {
      for (const Tracer::Read& read : root(id).reads) {
        if (!has_member(group, read.storage)) draft.reads.insert(home(read.storage));
      }
    }
    for (const ValueId id : group.stored)
      draft.writes.insert(home(lowered_[id].kind == Kind::Overwrite ? lowered_[id].target : id));
    draft.bundle.groups.push_back(std::move(group));
    return draft;
  }

  bool is_pointwise(const Group& group) const {
    return group.fallback == nullptr && std::ranges::all_of(group.members, [&](ValueId id) {
             return lowered_[id].kind == Kind::Map || is_update(lowered_[id]);
           });
  }

  // Of a group with a product, if they are the same on every call.
  static int64_t rows_of(const Group& group) {
    return group.spans[1].extent.constant().value_or(std::numeric_limits<int64_t>::max());
  }

  // The latest of the last `farthest` drafts that `wanted` holds for, unless one after it must precede `draft`.
  Draft* look_back(const Draft& draft, size_t farthest, FunctionRef<bool(const Draft&)> wanted) {
    for (size_t back = 1; back <= std::min(farthest, drafts_.size()); ++back) {
      Draft& earlier = drafts_[drafts_.size() - back];
      if (earlier.first().fallback == nullptr && wanted(earlier)) return &earlier;
      if (earlier.conflicts_with(draft)) break;
    }
    return nullptr;
  }

  // After a few-row product, an epilogue may also read nearby columns, as a rotary embedding does, and may scatter.
  bool extend_epilogue(Draft& draft) {
    const Group& tail = draft.first();
    const auto accumulates = [&](ValueId id) { return lowered_[id].combine.has_value(); };
    if (!is_pointwise(tail) || std::ranges::any_of(tail.members, accumulates)) return false;
    Draft* host = look_back(draft, kFarthestMove, [&](const Draft& other) { return meet(draft.reads, other.writes); });
    if (host == nullptr) return false;
    Group both = host->first();
    const size_t products = products_in(lowered_, both).size();
    if (products == 0 || rows_of(both) > kFewRows || points_in(tail.spans) != points_in(both.spans) ||
        meet(draft.writes, host->reads) || meet(draft.writes, host->writes)) {
      return false;
    }
    for (const ValueId id : tail.members) {
      for (const Tracer::Read& read : root(id).reads) {
        // An epilogue may run twice at a point.
        if (!read.needs_memory && draft.writes.contains(home(read.storage))) return false;
        if (!host->writes.contains(home(read.storage))) continue;
        if (!has_member(both, read.storage) || is_update(lowered_[read.storage]) || read.needs_memory) return false;
      }
    }
    std::erase_if(both.stored, [&](ValueId id) {
      return draft.reads.contains(id.index) && home(id) == id.index && readers_[id.index] == 1;
    });
    both.members.append_range(tail.members);
    both.stored.append_range(tail.stored);
    const std::optional<int> reach = trace_group(lowered_, roots_, homes_, both).reach();
    if (!reach || !both.spans[2].extent.over(*reach) || (*reach > 1 && products > 1)) return false;

    for (const int storage : draft.reads) {
      if (host->writes.contains(storage) || host->reads.contains(storage)) --readers_[storage];
    }
    *host = draft_of(std::move(both));
    return true;
  }

  bool can_share_a(const Bundle& bundle, const Group& group) const {
    const ValueIds own = products_in(lowered_, group);
    const ValueIds others = products_in(lowered_, bundle.groups.front());
    if (others.size() != own.size() || bundle.groups.size() == kMostSiblings) return false;
    int64_t all = points(group);
    for (const Group& other : bundle.groups) all += points(other);
    return are_siblings(lowered_, others[0], own[0]) && all * std::ssize(own) <= kMostSiblingPoints;
  }

  bool can_share_blocks(const Bundle& bundle, const Group& group) const {
    size_t accesses = 0;
    int cost = 0;
    const auto is_small = [&](const Group& each) {
      accesses += each.stored.size();
      for (const ValueId id : each.members) {
        accesses += root(id).reads.size();
        cost += root(id).cost;
      }
      return is_pointwise(each) && device(each) == device(group) && points(each) <= kMostSharingPoints;
    };
    return is_small(group) && std::ranges::all_of(bundle.groups, is_small) && accesses <= kMostSharedAccesses &&
           cost <= kMostSharedCost;
  }

  bool join_neighbour(Draft& draft) {
    const Group& group = draft.first();
    const bool multiplies = !products_in(lowered_, group).empty();
    if (!multiplies && !is_pointwise(group)) return false;
    const size_t farthest = !multiplies && points(group) <= kTinyPoints ? kFarthestTinyMove : kFarthestMove;
    Draft* host = look_back(draft, farthest, [&](const Draft& other) {
      return (multiplies ? can_share_a(other.bundle, group) : can_share_blocks(other.bundle, group)) &&
             !other.conflicts_with(draft);
    });
    if (host == nullptr) return false;
    host->take_memory_of(draft);
    host->bundle.groups.push_back(group);
    return true;
  }

  bool is_few_rows(const Group& group) const {
    const auto fits = [](const Span& span, int64_t most) { return span.extent.constant().value_or(most + 1) <= most; };
    const auto reduces = [&](ValueId id) { return lowered_[id].kind == Kind::Reduce; };
    const Spans& spans = group.spans;
    return std::ranges::any_of(group.members, reduces) && spans.back().reduced &&
           (spans.size() == 1 || (spans.size() == 2 && fits(spans[0], kMostPrologueRows))) &&
           fits({points_in(spans)}, kMostProloguePoints);
  }

  // Whether the products need nothing of what `source` writes but `a`, and that only as their first operand.
  bool reads_only_as_a(const Bundle& bundle, const Draft& source, ValueId a) const {
    for (const Group& group : bundle.groups) {
      for (const ValueId id : group.members) {
        const auto count = std::ranges::count_if(
            root(id).reads, [&](const Tracer::Read& read) { return source.writes.contains(home(read.storage)); });
        if (count != (lowered_[id].kind == Kind::Product ? 1 : 0)) return false;
      }
    }
    return home(a) == a.index && source.writes.contains(a.index) && !meet(source.reads, source.writes) &&
           lowered_.layout(a).count() == points_in(source.first().spans);
  }

  // Never takes the draft away, but may take the one that makes its first operand.
  bool take_prologue(Draft& draft) {
    const ValueIds products = products_in(lowered_, draft.first());
    if (products.empty() || rows_of(draft.first()) > kMostPrologueRows || !has_columns(lowered_, products[0]))
      return false;
    const Strided& a = lowered_.layout(lowered_[products[0]].product.a);
    if (a.sizes[0] != 1 || a.offset != 0 || !a.count().constant() || !a.dense_order()) return false;
    const auto last = drafts_.end() - static_cast<int>(std::min(kFarthestMove, drafts_.size()));
    const auto source = std::find_if(last, drafts_.end(), [&](const Draft& other) {
      return other.first().fallback == nullptr && has_member(other.first(), a.storage);
    });
    if (source == drafts_.end() || !is_few_rows(source->first()) ||
        !reads_only_as_a(draft.bundle, *source, a.storage) || meet(draft.writes, source->reads) ||
        meet(draft.writes, source->writes) ||
        std::any_of(source + 1, drafts_.end(), [&](const Draft& between) { return between.conflicts_with(*source); })) {
      return false;
    }
    draft.take_memory_of(*source);
    draft.bundle.prologue = source->first();
    drafts_.erase(source);
    return false;
  }

  const Lowered& lowered_;
  const Roots& roots_;
  const ValueIds& homes_;
  std::map<int, int> readers_;  // by storage: how many drafts read it, and the caller
  std::vector<Draft> drafts_;
};

}  // namespace

std::vector<Bundle> bundle_groups(const Lowered& lowered, const Roots& roots, const ValueIds& homes,
                                  std::vector<Group> groups) {
  return Bundler(lowered, roots, homes).run(std::move(groups));
}

ValueIds products_in(const Lowered& lowered, const Group& group) {
  ValueIds products = group.members;
  std::erase_if(products, [&](ValueId id) { return lowered[id].kind != Kind::Product; });
  return products;
}

bool can_pair(const Lowered& lowered, ValueId first, ValueId second) {
  return lowered.layout(first).sizes == lowered.layout(second).sizes && are_siblings(lowered, first, second);
}

Tracer trace_group(const Lowered& lowered, const Roots& roots, const ValueIds& homes, const Group& group) {
  const auto home = [&lowered, &homes](ValueId id) { return homes[lowered.storage(id).index]; };
  Tracer t(lowered, group.spans, [=, &lowered, &roots, members = group.members](ValueId id) {
    const bool is_here = std::ranges::contains(members, id) || (lowered[id].kind == Kind::Map && !roots[id.index]);
    return is_here ? std::nullopt : std::optional(home(id));
  });
  for (const ValueId product : products_in(lowered, group)) t.give(product, t.all_points(), true);
  for (const ValueId id : group.stored) {
    const Definition& definition = lowered[id];
    if (is_update(definition)) {
      t.update(id, home(definition.kind == Kind::Overwrite ? definition.target : id));
    } else {
      const Index& points = lowered.layout(id).count() == points_in(group.spans) ? t.all_points() : t.kept_points();
      t.store(home(id), points, t.compute(id, points));
    }
  }
  return t;
}

}  // namespace tile::graph
