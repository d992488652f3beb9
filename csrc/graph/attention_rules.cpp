// The two passes of torch.ops.tile.attention, which is what SDPA becomes before it is traced.
#include <algorithm>
#include <cmath>

#include "graph/lowering.h"

namespace tile::graph {
namespace {

using Role = AttentionProblem::Role;
using enum AttentionProblem::Role;

// Positions in the operators' schemas.
enum Position : uint8_t {
  kMaskAt = 3,
  kQueryOffsetsAt = 7,
  kScaleAt = 11,
  kOutAt = 17,
  kGradOutAt = 20,
  kWantsMaskAt = 22,
};

// A tracer over the dimensions of a tensor, each a part of its own.
struct Probe {
  Probe(const Lowering& l, ValueId id, Tracer::Locate locate)
      : t(l.lowered(), spans(l[id]), std::move(locate)), at(t.unravel(t.all_points(), l[id].sizes)) {}

  static Spans spans(const Strided& tensor) {
    Spans result;
    for (int dim = 0; dim < tensor.rank(); ++dim) result.push_back({tensor.sizes[dim], false, dim});
    return result;
  }

  Tracer t;
  Indices at;
};

bool has_vector_rows(const Strided& tensor) {
  const int64_t vector = attention_vector(tensor.scalar);
  for (int dim = 0; dim < 3; ++dim) {
    if (tensor.sizes[dim] != 1 && !tensor.strides[dim].over(vector)) return false;
  }
  return tensor.strides[3] == 1 && tensor.offset.over(vector);
}

ValueId contiguous(Lowering& l, ValueId id) {
  return l.map(l[id].scalar, l[id].sizes, [id](Tracer& t, const Indices& at) { return t.read(id, at); });
}

ValueId rows(Lowering& l, ValueId id) {
  const std::optional<int64_t> width = l[id].sizes[3].constant();
  if (!width || *width % attention_vector(l[id].scalar) != 0 || *width > kWidestHead ||
      !(l[id].count() - 1).is_natural()) {
    decline("its heads need padding, or their size changes between calls");
  }
  return has_vector_rows(l[id]) ? id : contiguous(l, id);
}

// The memory that `id` is a copy of, without the heads that the copy repeats.
ValueId distinct_heads(Lowering& l, ValueId id) {
  Probe probe(l, id, [&](ValueId other) {
    const bool is_copy =
        l.can_look_through(other) && l.graph().nodes[l.definition(other).node].op == "aten.clone.default";
    return is_copy ? std::nullopt : std::optional(other);
  });
  std::optional<Tracer::Walk> walk = probe.t.as_walk(probe.t.read(id, probe.at));
  if (!walk) return id;
  Sizes sizes(4, 1);
  Sizes strides(4, 0);
  for (int dim = 0; dim < 4; ++dim) {
    Pattern steps = walk->parts[dim];
    if (dim == 1 && !steps.empty() && steps.back().second == 0) steps.pop_back();
    if (steps.size() > 1) return id;
    if (!steps.empty()) std::tie(sizes[dim], strides[dim]) = steps.front();
  }
  const ValueId source = l.view(walk->start.storage, sizes, strides, walk->start.offset);
  return has_vector_rows(l[source]) ? source : id;
}

// Leaves out a mask that hides nothing, turns a causal one into a band, and drops the dimensions that one repeats
// along.
std::optional<ValueId> simplified_mask(Lowering& l, ValueId mask, AttentionOptions& options, const Sizes& scores) {
  Probe probe(l, mask, [&](ValueId other) { return l.can_look_through(other) ? std::nullopt : std::optional(other); });
  Tracer& t = probe.t;
  const Expr is_past = t.value(probe.at[3]) <= t.value(probe.at[2]);
  const Expr element = t.read(mask, probe.at);
  if (l[mask].scalar == Scalar::Bool) {
    Exprs conditions = t.conjuncts(element);
    const bool spans_scores = l[mask].sizes[2] == scores[2] && l[mask].sizes[3] == scores[3];
    if (spans_scores && !options.bottom_right &&
        std::erase_if(conditions, [&](const Expr& each) { return same(each, is_past); }) != 0) {
      options.after = 0;
    }
    if (std::ranges::all_of(conditions, [](const Expr& each) { return is_constant(each, 1); })) return std::nullopt;
  }
  const std::set<int> used = t.parts_used(element);
  Sizes sizes = l[mask].sizes;
  for (int dim = 0; dim < 4; ++dim) {
    if (!used.contains(dim)) sizes[dim] = 1;
  }
  if (sizes == l[mask].sizes) return mask;
  const ValueId corner = l.view(mask, sizes, l[mask].strides);
  return l.definition(l[mask].storage).kind == Definition::Kind::Map ? l.shared_copy(corner) : corner;
}

Attention read_call(Lowering& l, bool is_forward) {
  if (l.has(kQueryOffsetsAt)) decline("its sequences are packed");
  ValueId q = rows(l, l.tensor(0));
  ValueId k = rows(l, l.tensor(1));
  ValueId v = rows(l, l.tensor(2));
  if (is_forward) {
    const ValueId keys = distinct_heads(l, k);
    const ValueId values = distinct_heads(l, v);
    if (l[keys].sizes[1] == l[values].sizes[1]) std::tie(k, v) = std::pair(keys, values);
  }
  Attention attention = {{{kQ, q}, {kK, k}, {kV, v}}};
  const auto width = static_cast<double>(*l[q].sizes[3].constant());
  attention.options = {l.has(kScaleAt) ? l.real(kScaleAt) : 1 / std::sqrt(width),
                       l.real(kScaleAt + 1),
                       l.real(kScaleAt + 2),
                       l.integer(kScaleAt + 3),
                       l.integer(kScaleAt + 4),
                       l.flag(kScaleAt + 5)};
  if (l.has(kMaskAt)) {
    const Sizes scores = {l[q].sizes[0], l[q].sizes[1], l[q].sizes[2], l[k].sizes[2]};
    if (const auto mask = simplified_mask(l, l.tensor(kMaskAt), attention.options, scores))
      attention.operands.emplace_back(kMask, *mask);
  }
  int position = kMaskAt;
  for (const Role role : {kSlopes, kSinks, kSeed}) {
    if (l.has(++position)) attention.operands.emplace_back(role, l.tensor(position));
  }
  return attention;
}

// The roles are those of the results. One that is not wanted is empty.
void define_results(Lowering& l, Attention attention, std::initializer_list<Role> roles) {
  for (int index = 0; const Role role : roles) {
    const ValueId id = l.node().results[index++];
    if (l[id].count() == 0) continue;
    attention.operands.emplace_back(role, id);
    attention.results.push_back(id);
  }
  l.define_attention(attention);
  for (int index = 0; index < std::ssize(l.node().results); ++index) {
    if (l.result(index).count() == 0) l.define_empty(index);
  }
}

void lower_forward(Lowering& l) { define_results(l, read_call(l, true), {kOut, kLse, kLseRemainder}); }

void lower_backward(Lowering& l) {
  if (l.flag(kWantsMaskAt)) decline("its mask needs a gradient");
  Attention attention = read_call(l, false);
  attention.operands.emplace_back(kOut, rows(l, l.tensor(kOutAt)));
  attention.operands.emplace_back(kGradOut, rows(l, l.tensor(kGradOutAt)));
  for (const auto& [role, position] :
       {std::pair(kLse, kOutAt + 1), {kLseRemainder, kOutAt + 2}, {kGradLse, kGradOutAt + 1}}) {
    if (!l.has(position)) continue;
    const ValueId id = l.tensor(position);
    attention.operands.emplace_back(role, l[id].sizes[2] == 1 || l[id].strides[2] == 1 ? id : contiguous(l, id));
  }
  define_results(l, std::move(attention), {kGradQ, kGradK, kGradV});
}

constexpr Rule kRules[] = {
    {"tile._attention_forward", "default", lower_forward},
    {"tile._attention_backward", "default", lower_backward},
};

}  // namespace

std::span<const Rule> attention_rules() { return kRules; }

}  // namespace tile::graph
