#include "graph/probe.h"

namespace tile::graph {
namespace {

Spans parts_of(const Sizes& sizes) {
  Spans spans;
  for (int dim = 0; dim < std::ssize(sizes); ++dim) spans.push_back({sizes[dim], false, dim});
  return spans;
}

}  // namespace

Probe::Probe(const Lowering& l, const Sizes& sizes, Tracer::Locate locate)
    : t(l.lowered(), parts_of(sizes), std::move(locate)), at(t.unravel(t.all_points(), sizes)) {}

std::optional<ValueId> original_of(Lowering& l, ValueId id, int repeated_dim) {
  const auto is_copy = [&](ValueId other) {
    return l.can_look_through(other) && l.graph().nodes[l.definition(other).node].op == "aten.clone.default";
  };
  if (!is_copy(l[id].storage)) return std::nullopt;
  Probe probe(l, l[id].sizes, [&](ValueId other) { return is_copy(other) ? std::nullopt : std::optional(other); });
  std::optional<Tracer::Walk> walk = probe.t.as_walk(probe.t.read(id, probe.at));
  if (!walk) return std::nullopt;
  Sizes sizes(l[id].sizes.size(), 1);
  Sizes strides(sizes.size(), 0);
  for (int dim = 0; dim < l[id].rank(); ++dim) {
    Pattern steps = walk->parts[dim];
    if (dim == repeated_dim && !steps.empty() && steps.back().second == 0) steps.pop_back();
    if (steps.size() > 1) return std::nullopt;
    if (!steps.empty()) std::tie(sizes[dim], strides[dim]) = steps.front();
  }
  return l.view(walk->start.storage, sizes, strides, walk->start.offset);
}

bool lies_in_vectors(const Strided& tensor, int dim) {
  const int64_t vector = 16 / byte_size(tensor.scalar);
  for (int other = 0; other < tensor.rank(); ++other) {
    if (other != dim && tensor.sizes[other] != 1 && !tensor.strides[other].over(vector)) return false;
  }
  return tensor.strides[dim] == 1 && tensor.offset.over(vector);
}

}  // namespace tile::graph
