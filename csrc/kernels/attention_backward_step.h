// One tile of scores in attention's backward pass. With weights P, and D the row sums of out times its gradient, the
// scores' gradient is dS = P * (dP - D).
#pragma once

#include "kernels/attention_config.h"

namespace tile {

// What is worked out beforehand for each query, as global workspaces or as tiles of them.
struct QueryStatistics {
  Buffer lse;            // infinite where no weight is wanted, and in base 2 unless scores are modified
  Buffer lse_remainder;  // optional
  Buffer delta;
};

struct BackwardTiles {
  // The kernel fills these.
  Buffer queries;
  Buffer keys;
  Buffer values;
  Buffer d_out;
  QueryStatistics statistics;
  // Results, with the owner's rows first.
  Buffer kept_weights;
  Buffer d_scores;
};

class BackwardStep : public BackwardTiles {
 public:
  BackwardStep(Builder& k, Scalar scalar, const AttentionConfig& config, const AttentionHooks& hooks,
               bool has_remainder, GradientOwner owner);

  // Leaves d_scores, for the tile whose first score is `origin`.
  void differentiate(const ScoreIndex& origin, const Expr& is_partial);
  // Then leaves kept_weights.
  void round_weights() const;

 private:
  void weigh(const Expr& is_partial) const;
  void for_each_score(FunctionRef<void(const Exprs&, const ScoreIndex&)> body) const;
  Expr of_query(const Buffer& statistic, const Exprs& at) const { return load(statistic, {at[query_dim_]}); }
  Expr exponent(const Exprs& at, const ScoreIndex& index) const;

  Builder& k_;
  const AttentionHooks& hooks_;
  int query_dim_;
  ScoreIndex origin_;
  Buffer scores_;
  Buffer weights_;  // negated where they were dropped
  Buffer d_weights_;
};

}  // namespace tile
