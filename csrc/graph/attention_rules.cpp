// The two passes of torch.ops.tile.attention, which is what SDPA becomes before it is traced, and of its two relatives
// in torch_tile/backend.
#include <algorithm>
#include <cmath>

#include "graph/attention_masks.h"
#include "graph/probe.h"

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
  kAbsent,
};

ValueId rows(Lowering& l, ValueId id) {
  const std::optional<int64_t> width = l[id].sizes[3].constant();
  if (!width || *width % attention_vector(l[id].scalar) != 0 || *width > kWidestHead ||
      !(l[id].count() - 1).is_natural()) {
    decline("its heads need padding, or their size changes between calls");
  }
  return lies_in_vectors(l[id], 3) ? id : l.contiguous(id);
}

// The memory that `id` is a copy of, without the heads that the copy repeats.
ValueId distinct_heads(Lowering& l, ValueId id) {
  const std::optional<ValueId> original = original_of(l, id, 1);
  return original && lies_in_vectors(l[*original], 3) ? *original : id;
}

// From the first three arguments.
Attention read_heads(Lowering& l, bool is_forward) {
  const ValueId q = rows(l, l.tensor(0));
  ValueId k = rows(l, l.tensor(1));
  ValueId v = rows(l, l.tensor(2));
  if (is_forward) {
    const ValueId keys = distinct_heads(l, k);
    const ValueId values = distinct_heads(l, v);
    if (l[keys].sizes[1] == l[values].sizes[1]) std::tie(k, v) = std::pair(keys, values);
  }
  return {{{kQ, q}, {kK, k}, {kV, v}}};
}

Sizes score_sizes(const Lowering& l) {
  Sizes sizes = l[l.tensor(0)].sizes;
  sizes[3] = l[l.tensor(1)].sizes[2];
  return sizes;
}

Attention read_call(Lowering& l, bool is_forward) {
  if (l.has(kQueryOffsetsAt)) decline("its sequences are packed");
  Attention attention = read_heads(l, is_forward);
  const auto width = static_cast<double>(l[l.tensor(0)].sizes[3].constant().value());
  attention.options = {l.has(kScaleAt) ? l.real(kScaleAt) : 1 / std::sqrt(width),
                       l.real(kScaleAt + 1),
                       l.real(kScaleAt + 2),
                       l.integer(kScaleAt + 3),
                       l.integer(kScaleAt + 4),
                       l.flag(kScaleAt + 5)};
  if (l.has(kMaskAt)) add_mask(l, l.tensor(kMaskAt), {score_sizes(l)}, attention);
  if (l.has(kMaskAt) && is_forward) end_at_last_key(l, l.tensor(kMaskAt), {score_sizes(l)}, attention);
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

// The positions are those of kOut, kGradOut, kLse, kGradLse and kLseRemainder.
void define_gradients(Lowering& l, Attention attention, const std::array<int, 5>& positions) {
  for (size_t i = 0; const Role role : {kOut, kGradOut, kLse, kGradLse, kLseRemainder}) {
    const std::optional<ValueId> id = l.optional_tensor(positions[i++]);
    if (!id) continue;
    const bool is_adjacent = l[*id].sizes[2] == 1 || l[*id].strides[2] == 1;
    attention.operands.emplace_back(role, role < kLse ? rows(l, *id) : is_adjacent ? *id : l.contiguous(*id));
  }
  define_results(l, std::move(attention), {kGradQ, kGradK, kGradV});
}

void lower_backward(Lowering& l) {
  if (l.flag(kWantsMaskAt)) decline("its mask needs a gradient");
  define_gradients(l, read_call(l, false), {kOutAt, kGradOutAt, kOutAt + 1, kGradOutAt + 1, kOutAt + 2});
}

// q, k, v, scale, the scaled scores, and optionally the modified scores and a mask. The backward pass goes on with the
// slope of the modified scores, and then out, its gradient, the lse and its gradient.
Attention read_flexible_call(Lowering& l, bool is_forward) {
  Attention attention = read_heads(l, is_forward);
  attention.options.scale = l.real(3);
  const Scores scores = {score_sizes(l), l.tensor(4)};
  if (l.has(5)) attention.hooks[Attention::kScoreMod] = hook_for(l, l.tensor(5), scores);
  if (l.has(6)) add_mask(l, l.tensor(6), scores, attention);
  if (l.has(6) && is_forward) end_at_last_key(l, l.tensor(6), scores, attention);
  if (l.has(7)) attention.hooks[Attention::kScoreSlope] = hook_for(l, l.tensor(7), scores);
  return attention;
}

// q, k, v, which scores are kept, the chance of dropout, the scale, what replaces the other scores, and any seed. The
// backward pass goes on with out, the lse, its remainder and out's gradient.
Attention read_filled_call(Lowering& l, bool is_forward) {
  Attention attention = read_heads(l, is_forward);
  attention.options = {.scale = l.real(5), .dropout = l.real(4)};
  if (l.has(7)) attention.operands.emplace_back(kSeed, l.tensor(7));
  const ValueId values = l.undefined(Scalar::F32, score_sizes(l));
  const auto hook = [&](Lowering::Elementwise body) {
    return hook_for(l, l.zip(Scalar::F32, {values, l.tensor(3)}, std::move(body)), {score_sizes(l), values});
  };
  attention.hooks[Attention::kScoreMod] =
      hook([fill = l.real(6)](Tracer&, const Exprs& v) { return select(equal(v[1], 0), fill, v[0]); });
  if (!is_forward) attention.hooks[Attention::kScoreSlope] = hook([](Tracer&, const Exprs& v) { return v[1]; });
  return attention;
}

constexpr Rule kRules[] = {
    {"tile._filled_forward", "default",
     [](Lowering& l) { define_results(l, read_filled_call(l, true), {kOut, kLse, kLseRemainder}); }},
    {"tile._filled_backward", "default",
     [](Lowering& l) { define_gradients(l, read_filled_call(l, false), {8, 11, 9, kAbsent, 10}); }},
    {"tile._attention_forward", "default", lower_forward},
    {"tile._attention_backward", "default", lower_backward},
    {"tile._flex_forward", "default",
     [](Lowering& l) { define_results(l, read_flexible_call(l, true), {kOut, kLse}); }},
    {"tile._flex_backward", "default",
     [](Lowering& l) { define_gradients(l, read_flexible_call(l, false), {8, 9, 10, 11, kAbsent}); }},
};

}  // namespace

std::span<const Rule> attention_rules() { return kRules; }

}  // namespace tile::graph
