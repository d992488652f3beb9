#include "kernels/attention_backward_step.h"

#include <limits>
#include <numbers>

#include "kernels/attention_visits.h"

namespace tile {

BackwardStep::BackwardStep(Builder& k, Scalar scalar, const AttentionConfig& config, const AttentionHooks& hooks,
                           bool has_remainder, GradientOwner owner)
    : k_(k), hooks_(hooks), query_dim_(owner == GradientOwner::Keys ? 1 : 0) {
  const auto of_keys = config.holds_own && owner == GradientOwner::Keys ? fragment_buffer : shared_buffer;
  const auto of_queries = config.holds_own && owner == GradientOwner::Queries ? fragment_buffer : shared_buffer;
  queries = of_queries("queries", scalar, {config.tile_queries, config.tile_width});
  keys = of_keys("keys", scalar, {config.tile_keys, config.tile_width});
  values = of_keys("values", scalar, {config.tile_keys, config.tile_value_width});
  d_out = of_queries("d_out", scalar, {config.tile_queries, config.tile_value_width});
  const auto by_query = [&](const char* name) {
    return (owner == GradientOwner::Keys ? shared_buffer : fragment_buffer)(name, Scalar::F32, {config.tile_queries});
  };
  statistics = {by_query("lse"), has_remainder ? by_query("lse_remainder") : nullptr, by_query("delta")};

  Shape shape(2, config.tile_keys);
  shape[query_dim_] = config.tile_queries;
  kept_weights = fragment_buffer("kept_weights", scalar, shape);
  d_scores = fragment_buffer("d_scores", scalar, shape);
  weights_ = fragment_buffer("weights", Scalar::F32, shape);
  scores_ = hooks.score_gradient || hooks.on_gradient ? fragment_buffer("scores", Scalar::F32, shape) : weights_;
  d_weights_ = fragment_buffer("d_weights", Scalar::F32, shape);
}

void BackwardStep::differentiate(const ScoreIndex& origin, const Expr& is_partial) {
  origin_ = origin;
  const bool owns_keys = query_dim_ == 1;
  const GemmOptions options = {.transpose_b = true, .accumulate = false, .async = true};
  k_.gemm(owns_keys ? keys : queries, owns_keys ? queries : keys, scores_, options);
  k_.gemm(owns_keys ? values : d_out, owns_keys ? d_out : values, d_weights_, options);
  k_.await_gemm(scores_);
  weigh(is_partial);
  k_.await_gemm(d_weights_);
  for_each_score([&](const Exprs& at, const ScoreIndex& index) {
    Expr weight = load(weights_, at);
    Expr d_weight = load(d_weights_, at);
    if (hooks_.keeps) {
      d_weight = select(weight < 0, 0, d_weight * hooks_.kept_factor);
      weight = apply(Op::Abs, {weight});
    }
    const Expr gradient = k_.let("gradient", weight * (d_weight - of_query(statistics.delta, at)));
    const Expr score = load(scores_, at) * hooks_.scale;
    if (hooks_.on_gradient && owns_keys) hooks_.on_gradient(k_, index, score, gradient);
    k_.store(d_scores, at, hooks_.score_gradient ? hooks_.score_gradient(k_, index, score, gradient) : gradient);
  });
}

void BackwardStep::round_weights() const {
  k_.parallel(weights_->constant_shape(), [&](const Exprs& at) {
    const Expr weight = load(weights_, at);
    k_.store(kept_weights, at, hooks_.keeps ? select(weight < 0, 0, weight) : weight);
  });
}

void BackwardStep::weigh(const Expr& is_partial) const {
  for_each_score([&](const Exprs& at, const ScoreIndex& index) { k_.store(weights_, at, exponent(at, index)); });
  k_.when(is_partial, [&] {
    for_each_score([&](const Exprs& at, const ScoreIndex& index) {
      k_.store(weights_, at,
               select(is_seen(k_, hooks_, index), load(weights_, at), -std::numeric_limits<double>::infinity()));
    });
  });
  for_each_score([&](const Exprs& at, const ScoreIndex& index) {
    const Expr weight = k_.let("weight", apply(Op::FastExp2, {load(weights_, at)}));
    k_.store(weights_, at, hooks_.keeps ? select(hooks_.keeps(k_, index), weight, -weight) : weight);
  });
}

void BackwardStep::for_each_score(FunctionRef<void(const Exprs&, const ScoreIndex&)> body) const {
  k_.parallel(weights_->constant_shape(), [&](const Exprs& at) {
    body(at, {origin_.sequence, origin_.head, origin_.query + at[query_dim_], origin_.key + at[1 - query_dim_]});
  });
}

Expr BackwardStep::exponent(const Exprs& at, const ScoreIndex& index) const {
  const Expr lse = of_query(statistics.lse, at);
  if (!hooks_.score_mod) return apply(Op::Fma, {load(scores_, at), hooks_.scale * std::numbers::log2e, -lse});
  const Expr below = hooks_.score_mod(k_, index, load(scores_, at) * hooks_.scale) - lse;
  return (statistics.lse_remainder ? below - of_query(statistics.lse_remainder, at) : below) * std::numbers::log2e;
}

}  // namespace tile
