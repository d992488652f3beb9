// A value is computed on the spot unless that would read more memory, or repeat more arithmetic, than storing it costs.
#include <algorithm>

#include "graph/fusion.h"

namespace tile::graph {
namespace {

using Kind = Definition::Kind;

// Bound a kernel's parameters, registers and time to compile.
constexpr int kMostInlinedCost = 200;
constexpr size_t kMostInlinedLeaves = 12;
// In arithmetic operations for each point, what several readers may repeat, and what each point of a broadcast may.
constexpr int kCheapToShare = 40;
constexpr int kCheapToBroadcast = 7;

// The definition at its own points, with the values for which `is_leaf` holds loaded from memory.
Root trace(const Lowered& lowered, ValueId id, const std::function<bool(ValueId)>& is_leaf) {
  const Definition& definition = lowered[id];
  Root root;
  const auto read_whole = [&](ValueId operand) { root.reads.push_back({lowered.storage(operand)}); };
  if (definition.kind == Kind::Product) {
    for (const ValueId operand : {definition.product.a, definition.product.b}) read_whole(operand);
    if (definition.product.bias) read_whole(*definition.product.bias);
    if (definition.product.picks) read_whole(*definition.product.picks);
    return root;
  }
  if (definition.kind == Kind::Attention) {
    for (const auto& [role, operand] : definition.attention.operands) {
      if (!std::ranges::contains(definition.attention.results, operand)) read_whole(operand);
    }
    for (const std::shared_ptr<const TracedNest>& hook : definition.attention.hooks) {
      if (hook == nullptr) continue;
      for (const Address& address : hook->addresses) read_whole(address.storage);
      for (const ValueId number : values_in(hook->parameters)) read_whole(number);
    }
    return root;
  }
  if (definition.kind == Kind::Sibling) {
    read_whole(definition.source);
    return root;
  }
  Tracer t(lowered, spans_of(lowered, id),
           [&](ValueId other) { return is_leaf(other) ? std::optional(other) : std::nullopt; });
  const bool updates = definition.kind == Kind::Scatter || definition.kind == Kind::Overwrite;
  Exprs results;
  if (updates) {
    t.update(id, id);
  } else {
    results = {t.compute(id, t.kept_points())};
  }
  root = {t.reads(results), t.cost(results), t.has_checks()};
  if (updates) read_whole(definition.source);
  for (const ValueId number : t.numbers()) read_whole(number);
  return root;
}

struct Use {
  bool is_live = false;
  bool is_required = false;
  bool is_repeated = false;  // some reader takes each element many times
  int readers = 0;
  int epoch = 0;  // how many barriers come before it
  Root direct;
  // Of computing it on the spot.
  std::set<int> leaves;
  int cost = 0;
};

class RootFinder {
 public:
  explicit RootFinder(const Lowered& lowered)
      : lowered_(lowered), uses_(lowered.definitions.size()), roots_(uses_.size()) {}

  Roots run() {
    int epoch = 0;
    for (const Event& event : lowered_.events) {
      if (event.value) uses_[event.value->index].epoch = epoch;
      epoch += is_barrier(lowered_, event) ? 1 : 0;
    }
    for (const ValueId id : values_in(lowered_.graph.outputs)) require(id);
    std::for_each(lowered_.events.rbegin(), lowered_.events.rend(), [&](const Event& event) { note_reads(event); });
    for (const Event& event : lowered_.events) {
      if (event.value && uses_[event.value->index].is_live) decide(*event.value);
    }
    return std::move(roots_);
  }

 private:
  int64_t count(ValueId id) const { return lowered_[id].layout ? lowered_.estimate(lowered_.layout(id).count()) : 1; }
  int element_bytes(ValueId id) const { return lowered_[id].layout ? byte_size(lowered_.layout(id).scalar) : 0; }

  void require(ValueId id) {
    Use& use = uses_[lowered_.storage(id).index];
    use.is_live = use.is_required = true;
  }

  void note_reads(const Event& event) {
    if (!event.value) {
      for (const ValueId id : values_in(lowered_.graph.nodes[event.node].arguments)) require(id);
      return;
    }
    const ValueId id = *event.value;
    Use& own = uses_[id.index];
    own.is_live |= lowered_[id].kind == Kind::Overwrite;
    if (!own.is_live) return;
    own.direct = trace(lowered_, id, [](ValueId) { return true; });
    const int64_t points = lowered_.estimate(points_in(spans_of(lowered_, id)));
    std::map<int, int> accesses;
    for (const Tracer::Read& read : own.direct.reads) {
      Use& use = uses_[read.storage.index];
      use.is_live = true;
      use.is_required |= read.needs_memory || use.epoch != own.epoch;
      use.readers += ++accesses[read.storage.index] == 1 ? 1 : 0;
      use.is_repeated |= points * accesses[read.storage.index] >= 3 * count(read.storage);
    }
  }

  void decide(ValueId id) {
    Use& use = uses_[id.index];
    use.cost = use.direct.cost;
    for (const Tracer::Read& read : use.direct.reads) {
      if (is_leaf(read.storage)) {
        use.leaves.insert(read.storage.index);
      } else {
        use.leaves.merge(std::set(uses_[read.storage.index].leaves));
        use.cost += uses_[read.storage.index].cost;
      }
    }
    if (lowered_[id].kind == Kind::Map && !use.is_required && !is_worth_storing(id, use)) return;
    roots_[id.index] = trace(lowered_, id, [&](ValueId other) { return is_leaf(other); });
  }

  bool is_leaf(ValueId id) const { return lowered_[id].kind != Kind::Map || roots_[id.index].has_value(); }

  bool is_worth_storing(ValueId id, const Use& use) const {
    if (use.cost > kMostInlinedCost || use.leaves.size() > kMostInlinedLeaves) return true;
    if (use.is_repeated && use.cost > kCheapToBroadcast) return true;
    int64_t bytes_read = 0;
    for (const int leaf : use.leaves) bytes_read += std::min(count({leaf}), count(id)) * element_bytes({leaf});
    return use.readers > 1 && (2 * bytes_read > 3 * count(id) * element_bytes(id) || use.cost > kCheapToShare);
  }

  const Lowered& lowered_;
  std::vector<Use> uses_;
  Roots roots_;
};

}  // namespace

Roots find_roots(const Lowered& lowered) { return RootFinder(lowered).run(); }

Spans spans_of(const Lowered& lowered, ValueId id) {
  const Definition& definition = lowered[id];
  switch (definition.kind) {
    case Kind::Scatter:
    case Kind::Overwrite: return {{product_of(definition.points)}};
    case Kind::Product: {
      const Sizes& sizes = lowered.layout(id).sizes;
      return {{sizes[0], false, 0}, {sizes[1], false, 1}, {sizes[2], false, 2}};
    }
    case Kind::Reduce:
    case Kind::Scan: break;
    default: return {{lowered.layout(id).count()}};
  }
  const Strided& source = lowered.layout(definition.source);
  const std::vector<int> order = source.dense_order().value();
  Spans spans;
  for (const int dim : order) {
    const bool reduced = std::ranges::contains(definition.dims, dim);
    if (spans.empty() || spans.back().reduced != reduced) spans.push_back({1, reduced});
    spans.back().extent = spans.back().extent * source.sizes[dim];
  }
  return spans;
}

bool is_barrier(const Lowered& lowered, const Event& event) {
  return event.value ? lowered[*event.value].kind == Kind::Overwrite
                     : lowered.graph.nodes[event.node].effect == Effect::Mutation;
}

Size points_in(const Spans& spans) {
  Size points = 1;
  for (const Span& span : spans) points = points * span.extent;
  return points;
}

bool is_identity(const Tracer::Read& read, const Size& points) { return read.pattern == merged({{points, 1}}); }

}  // namespace tile::graph
