// The forward algorithm, for one tile of queries. Kernels differ in where its rows come from and go to.
#pragma once

#include "kernels/attention_config.h"
#include "kernels/attention_visits.h"

namespace tile {

struct QueryTile {
  using Load = std::function<void(Builder&, const Expr& first_key, const Buffer& tile)>;

  Visits visits;
  // These fill a shared tile. What overhangs the keys or the widths must be zero.
  std::function<void(Builder&, const Buffer& tile)> load_queries;
  Load load_keys;
  Load load_values;  // without it, the values are the first columns of the keys
  std::function<ScoreIndex(const Expr& row, const Expr& key)> index;
  std::function<void(Builder&, const Expr& row, const Expr& column, const Expr& value)> store;
  std::function<void(Builder&, const Expr& row, const Expr& lse, const Expr& remainder)> store_lse;  // optional
};

void attend(Builder& k, Scalar scalar, const AttentionConfig& config, const AttentionHooks& hooks,
            const QueryTile& tile);

}  // namespace tile
