// A block owns some queries of one head, and streams past the keys that they may see.
#include "kernels/attention_decode.h"
#include "kernels/attention_kernels.h"
#include "kernels/attention_rows.h"
#include "kernels/attention_schedule.h"
#include "kernels/attention_tile.h"

namespace tile {

void add_attention_forward(Program& program, Arguments& arguments, const AttentionSizes& sizes,
                           const AttentionTensors& tensors, const AttentionHooks& hooks, const Target& target) {
  if (sizes.queries <= kMostDecodedQueries) {
    return add_attention_decode(program, arguments, sizes, tensors, hooks, target);
  }
  const AttentionConfig config = choose_forward_config(sizes, target);
  const int64_t cluster_queries = int64_t{config.tile_queries} * config.cluster;
  const VisitPlan plan(program, arguments, sizes, hooks, Streamed::Keys, cluster_queries, config.tile_keys);
  const Divisor group = arguments.divisor("group", sizes.heads / sizes.key_heads);
  const AttentionSchedule schedule(
      arguments, {sizes.batch, sizes.heads, ceil_div(sizes.queries, cluster_queries), cost_trend(hooks)}, config,
      target);

  const auto body = [&](Builder& k, const AttentionWork& work) {
    const Sequence sequence = locate(k, hooks, work.batch);
    const Expr key_head = group.divide(k, work.head).first;
    const Expr first = first_row(k, work.tile * config.cluster + cluster_rank(config.cluster), config.tile_queries);
    const HeadRows own(sequence.queries, work.head, first);
    QueryTile tile = {
        .visits = plan.of(k, sequence, work.head, work.tile),
        .load_queries = [&](Builder& b, const Buffer& queries) { own.copy(b, tensors.q, queries); },
        .load_keys = tiles_of(tensors.k, sequence.keys, key_head),
        .load_values = tiles_of(tensors.v, sequence.keys, key_head),
        .index = [&](const Expr& row, const Expr& key) { return ScoreIndex{sequence, work.head, first + row, key}; },
        .store = [&](Builder& b, const Expr& row, const Expr& column,
                     const Expr& value) { b.store(tensors.out, own.at(row, column), value); }};
    if (tensors.lse) {
      tile.store_lse = [&](Builder& b, const Expr& row, const Expr& lse, const Expr& remainder) {
        b.store(tensors.lse, own.at(row), lse);
        if (tensors.lse_remainder) b.store(tensors.lse_remainder, own.at(row), remainder);
      };
    }
    attend(k, sizes.scalar, config, hooks, tile);
  };
  schedule.add(program, format("attention_{}_{}", name_of(sizes.scalar), config.tile_width), body);
}

}  // namespace tile
