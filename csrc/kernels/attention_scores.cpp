// Attention's variants. A score is scaled, capped, given its ALiBi penalty and then its mask, in that order.
#include <algorithm>
#include <cmath>
#include <limits>
#include <utility>

#include "kernels/attention_operands.h"
#include "kernels/random.h"

namespace tile {
namespace {

using enum AttentionProblem::Role;

constexpr double kInfinity = std::numeric_limits<double>::infinity();

Exprs position(const ScoreIndex& at) { return {at.sequence.batch, at.head, at.query, at.key}; }

// Adds a step after those that there are. Each step's gradient needs the score that went into it.
void append_step(AttentionHooks& hooks, const decltype(AttentionHooks::score_mod)& step,
                 const decltype(AttentionHooks::score_gradient)& gradient = nullptr) {
  const auto earlier = hooks.score_mod;
  const auto earlier_gradient = hooks.score_gradient;
  hooks.score_mod = [=](Builder& b, const ScoreIndex& at, const Expr& score) {
    return step(b, at, earlier ? earlier(b, at, score) : score);
  };
  if (!gradient) return;
  hooks.score_gradient = [=](Builder& b, const ScoreIndex& at, const Expr& score, const Expr& outer) {
    const Expr inner = gradient(b, at, earlier ? earlier(b, at, score) : score, outer);
    return earlier_gradient ? earlier_gradient(b, at, score, inner) : inner;
  };
}

void add_scale(AttentionBuilder& attention, AttentionHooks& hooks) {
  const double value = attention.problem.options.scale;
  hooks.scale = attention.arguments.real("scale", value);
  if (value >= std::numeric_limits<float>::min()) return;
  const Expr scale = std::exchange(hooks.scale, real_constant(Scalar::F32, 1));
  append_step(
      hooks, [=](Builder&, const ScoreIndex&, const Expr& score) { return score * scale; },
      [=](Builder&, const ScoreIndex&, const Expr&, const Expr& gradient) { return gradient * scale; });
}

void add_band(AttentionBuilder& attention, AttentionHooks& hooks) {
  const AttentionProblem& problem = attention.problem;
  const auto limit = [&](const char* name, int64_t value) {
    if (value <= 0) return value == 0 ? Expr(0) : Expr();
    return attention.arguments.size(name, std::min(value, std::max(problem.sizes.queries, problem.sizes.keys)));
  };
  hooks.band = {limit("before", problem.options.before), limit("after", problem.options.after),
                problem.options.bottom_right};
}

void add_softcap(AttentionBuilder& attention, AttentionHooks& hooks) {
  // The quick tanh is as good as rounding scores to f16, as long as the cap does not magnify its error near zero.
  constexpr double kLargestQuickCap = 256;
  const AttentionProblem& problem = attention.problem;
  const double value = problem.options.softcap;
  if (value == 0) return;
  const Op op = problem.sizes.scalar != Scalar::F32 && value <= kLargestQuickCap ? Op::FastTanh : Op::Tanh;
  const Expr cap = attention.arguments.real("cap", value);
  // The scale can divide by the cap too. In the backward pass, that would magnify gradients before they are rounded.
  const double joint_scale = problem.options.scale / value;
  if (!attention.is_backward() && !hooks.score_mod && std::isnormal(static_cast<float>(joint_scale))) {
    hooks.scale = attention.arguments.real("scale_over_cap", joint_scale);
    append_step(hooks, [=](Builder&, const ScoreIndex&, const Expr& score) { return cap * apply(op, {score}); });
    return;
  }
  const Expr inverse = attention.arguments.real("inverse_cap", 1 / value);
  const auto tanh = [=](const Expr& score) { return apply(op, {score * inverse}); };
  append_step(
      hooks, [=](Builder&, const ScoreIndex&, const Expr& score) { return cap * tanh(score); },
      [=](Builder& b, const ScoreIndex&, const Expr& score, const Expr& gradient) {
        const Expr t = b.let("tanh", tanh(score));
        return gradient * apply(Op::Fma, {-t, t, 1});
      });
}

void add_alibi(AttentionBuilder& attention, AttentionHooks& hooks) {
  if (!attention.problem.has(kSlopes)) return;
  const BroadcastTensor slopes = attention.broadcast(kSlopes, {attention.batch, attention.queries.heads});
  append_step(hooks, [=, bottom_right = hooks.band.bottom_right](Builder&, const ScoreIndex& at, const Expr& score) {
    const Expr diagonal = bottom_right ? at.sequence.keys.count - at.sequence.queries.count : Expr(0);
    const Expr apart = at.key - at.query - diagonal;
    return apply(Op::Fma,
                 {-cast(Scalar::F32, slopes(position(at))), apply(Op::Abs, {cast(Scalar::F32, apart)}), score});
  });
}

// Whether to read the mask in vectors. Only large ones are, so that a growing one keeps its kernel.
int64_t mask_lanes(const AttentionProblem& problem, const AttentionOperand& mask, const Target& target) {
  constexpr int64_t kFewestQueries = 256;
  const int64_t lanes = attention_vector(mask.scalar);
  const bool pays = problem.sizes.queries >= kFewestQueries && !target.masked_vectors;
  return pays && has_aligned_rows(mask, problem.sizes.keys) ? lanes : 1;
}

void add_mask_gradient(AttentionBuilder& attention, AttentionHooks& hooks) {
  const AttentionProblem& problem = attention.problem;
  if (!problem.has(kGradMask)) return;
  const AttentionSizes& sizes = problem.sizes;
  const BroadcastTensor sums = attention.broadcast(
      kGradMask, {attention.batch, attention.queries.heads, attention.queries.longest, attention.keys.longest});
  const Shape extents = {sizes.batch, sizes.heads, sizes.queries, sizes.keys};
  bool is_shared = false;
  for (int dim = 0; dim < 4; ++dim) is_shared |= extents[dim] > 1 && !sums.varies_along(dim);
  ensure(!is_shared || !problem.deterministic, "a deterministic pass gives each score a gradient of its own");
  hooks.on_gradient = [=](Builder& b, const ScoreIndex& at, const Expr&, const Expr& gradient) {
    Store store = {sums.buffer, sums.indices(position(at)), cast(sums.buffer->scalar, gradient),
                   at.query < at.sequence.queries.count && at.key < at.sequence.keys.count};
    if (is_shared) store.atomic = Atomic();
    b.append({std::move(store), Location::current()});
  };
}

void add_mask(AttentionBuilder& attention, AttentionHooks& hooks) {
  const AttentionProblem& problem = attention.problem;
  if (!problem.operands[kMask]) return;
  const AttentionOperand& operand = *problem.operands[kMask];
  const int64_t lanes = mask_lanes(problem, operand, attention.target);
  const Expr columns = attention.arguments.size("mask_columns", problem.sizes.keys, lanes, lanes);
  const BroadcastTensor mask =
      attention.broadcast(kMask, {attention.batch, attention.queries.heads, attention.queries.longest, columns}, lanes);
  hooks.mask_mod = {[=](Builder&, const ScoreIndex& at) { return mask(position(at)); }, mask.varies_along(0),
                    mask.varies_along(1), mask.varies_along(2)};
  if (operand.scalar == Scalar::Bool) return;
  const auto added = [=](const ScoreIndex& at) { return cast(Scalar::F32, mask(position(at))); };
  hooks.mask_mod.sees = [=](Builder&, const ScoreIndex& at) { return !equal(added(at), -kInfinity); };
  append_step(hooks, [=](Builder&, const ScoreIndex& at, const Expr& score) { return score + added(at); });
}

void add_dropout(AttentionBuilder& attention, AttentionHooks& hooks) {
  if (!attention.problem.has(kSeed)) return;
  const double chance = attention.problem.options.dropout;
  const BroadcastTensor seed = attention.broadcast(kSeed, {});
  const double dropped = std::min<double>(std::ldexp(chance, 32), std::numeric_limits<uint32_t>::max());
  const Expr threshold = attention.arguments.word("dropout_threshold", static_cast<uint32_t>(dropped));
  hooks.kept_factor = attention.arguments.real("kept_factor", chance < 1 ? 1 / (1 - chance) : 0);
  hooks.keeps = [=, heads = attention.queries.heads](Builder& b, const ScoreIndex& at) {
    const Expr matrix = cast(Scalar::I64, at.sequence.batch) * cast(Scalar::I64, heads) + cast(Scalar::I64, at.head);
    return random_in_matrix(b, random_bits(b, seed({}), matrix), at.query, at.key) >= threshold;
  };
}

void add_sinks(AttentionBuilder& attention, AttentionHooks& hooks) {
  if (!attention.problem.has(kSinks)) return;
  const BroadcastTensor sinks = attention.broadcast(kSinks, {1, attention.queries.heads});
  hooks.sink = [=](Builder&, const Expr& head) { return cast(Scalar::F32, sinks({0, head})); };
}

}  // namespace

void add_score_hooks(AttentionBuilder& attention, AttentionHooks& hooks) {
  for (const auto add :
       {add_band, add_scale, add_softcap, add_alibi, add_mask, add_mask_gradient, add_dropout, add_sinks}) {
    add(attention, hooks);
  }
}

}  // namespace tile
