#include "kernels/attention_visits.h"

namespace tile {
namespace {

constexpr int64_t kOverhang = 1024;
// The kind of a tile is the union of its scores'.
constexpr int kSeen = 1;
constexpr int kHidden = 2;

// The key that query 0 sits on.
Expr diagonal(const Band& band, const Sequence& sequence) {
  return band.bottom_right ? sequence.keys.count - sequence.queries.count : Expr(0);
}

Expr kind_of(Builder& k, const AttentionHooks& hooks, const ScoreIndex& index) {
  return select(index.query < index.sequence.queries.count, select(is_seen(k, hooks, index), kSeen, kHidden), 0);
}

}  // namespace

Expr first_row(Builder& k, const Expr& tile, int64_t rows) {
  return k.let("first", tile * rows, Bounds{0, round_up(kLongestSequence + kOverhang, rows), rows});
}

Sequence locate(Builder& k, const AttentionHooks& hooks, const Expr& batch) {
  Sequence sequence = hooks.locate(k, batch);
  for (Expr* count : {&sequence.queries.count, &sequence.keys.count})
    *count = k.let("length", *count, Bounds{0, kLongestSequence});
  return sequence;
}

Expr is_seen(Builder& k, const AttentionHooks& hooks, const ScoreIndex& index) {
  const Band& band = hooks.band;
  const Expr centre = index.query + diagonal(band, index.sequence);
  const Expr keys = index.sequence.keys.count;
  const auto reach = [](const Expr& limit) { return minimum(limit, kLongestSequence); };
  Expr seen = index.key < (band.after.defined() ? minimum(keys, centre + reach(band.after) + 1) : keys);
  if (band.before.defined()) seen = seen && index.key >= centre - reach(band.before);
  return hooks.mask_mod.sees ? seen && hooks.mask_mod.sees(k, index) : seen;
}

Visits visits_in_band(Builder& k, const Band& band, const Sequence& sequence, Streamed streamed, const Expr& own_first,
                      const Expr& own_rows, int64_t streamed_rows) {
  const bool keys_stream = streamed == Streamed::Keys;
  const Expr length = (keys_stream ? sequence.keys : sequence.queries).count;
  const Expr own_length = (keys_stream ? sequence.queries : sequence.keys).count;
  const Expr shift = keys_stream ? diagonal(band, sequence) : -diagonal(band, sequence);
  const Expr& behind = keys_stream ? band.before : band.after;
  const Expr& ahead = keys_stream ? band.after : band.before;
  const Expr top = own_first + shift;
  const Expr bottom = minimum(own_first + own_rows, own_length) - 1 + shift;

  // What some own row meets, and what all do.
  const Expr begin = behind.defined() ? maximum(top - behind, 0) : Expr(0);
  const Expr end = select(own_first < own_length, ahead.defined() ? minimum(bottom + ahead + 1, length) : length, 0);
  const Expr whole_begin = k.let("whole_begin", behind.defined() ? bottom - behind : Expr(0));
  const Expr common_end = ahead.defined() ? minimum(top + ahead + 1, length) : length;
  const Expr whole_end =
      k.let("whole_end", keys_stream ? common_end : select(own_first + own_rows <= own_length, common_end, 0));

  const Expr first_tile = k.let("first_tile", begin / streamed_rows);
  const auto at = [=](Builder& b, const Expr& step) {
    const Expr first = first_row(b, first_tile + step, streamed_rows);
    return Visit{first, first < whole_begin || first + streamed_rows > whole_end};
  };
  return {k.let("steps", maximum(ceil_div(end, streamed_rows) - first_tile, 0)), at};
}

void check_lengths(const AttentionSizes& sizes) {
  if (const int64_t longest = std::max(sizes.queries, sizes.keys); longest > kLongestSequence) {
    fail("a sequence has {} tokens, but the most that attention takes is {}", longest, kLongestSequence);
  }
}

VisitPlan::VisitPlan(Program& program, Arguments& arguments, const AttentionSizes& sizes, const AttentionHooks& hooks,
                     Streamed streamed, int64_t own_rows, int64_t streamed_rows)
    : hooks_(hooks), streamed_(streamed), own_rows_(own_rows), streamed_rows_(streamed_rows) {
  check_lengths(sizes);
  if (!hooks.mask_mod.sees) return;
  const bool keys_stream = streamed == Streamed::Keys;
  const Shape counts = {hooks.mask_mod.by_batch ? sizes.batch : 1, hooks.mask_mod.by_head ? sizes.heads : 1,
                        ceil_div(keys_stream ? sizes.queries : sizes.keys, own_rows),
                        ceil_div(keys_stream ? sizes.keys : sizes.queries, streamed_rows)};
  heads_ = arguments.size("mask_heads", counts[1]);
  own_tiles_ = arguments.size("mask_tiles", counts[2]);
  const Expr lines = arguments.size("mask_lines", counts[0] * counts[1] * counts[2]);
  const Expr length = arguments.size("mask_line_length", counts[3]);
  const Buffer kinds = dense_global_buffer("tile_kinds", Scalar::U8, {lines, length});
  lists_ = dense_global_buffer("tile_lists", Scalar::I32, {lines, length + 1});
  program.workspaces.insert(program.workspaces.end(), {kinds, lists_});
  if (keys_stream && !hooks.mask_mod.by_query && !hooks.band.before.defined() && !hooks.band.after.defined()) {
    program.kernels.push_back(classify_keys_and_list(kinds));
  } else {
    program.kernels.push_back(classify(kinds, arguments, counts));
    program.kernels.push_back(list(kinds));
  }
}

VisitPlan::Line VisitPlan::line_at(Builder& k, const Expr& line) const {
  return {locate(k, hooks_, k.let("batch", line / own_tiles_ / heads_)), k.let("head", line / own_tiles_ % heads_),
          first_row(k, line % own_tiles_, own_rows_)};
}

Kernel VisitPlan::classify(const Buffer& kinds, Arguments& arguments, const Shape& counts) const {
  const bool keys_stream = streamed_ == Streamed::Keys;
  const Shape shape = keys_stream ? Shape{own_rows_, streamed_rows_} : Shape{streamed_rows_, own_rows_};
  const Buffer by_score = fragment_buffer("by_score", Scalar::I32, shape);
  const Buffer by_key = fragment_buffer("by_key", Scalar::I32, {shape[1]});
  const Buffer kind = fragment_buffer("kind", Scalar::I32, {1});
  Builder k;
  const auto [line, tile] = arguments.divisor("mask_line_tiles", counts[3]).divide(k, block_index());
  const Line own = line_at(k, line);
  const Expr first = first_row(k, tile, streamed_rows_);
  k.parallel(shape, [&](const Exprs& at) {
    const ScoreIndex index = {own.sequence, own.head, (keys_stream ? own.first : first) + at[0],
                              (keys_stream ? first : own.first) + at[1]};
    k.store(by_score, at, kind_of(k, hooks_, index));
  });
  k.reduce(Op::Or, by_score, 0, by_key);
  k.reduce(Op::Or, by_key, 0, kind);
  k.parallel({1}, [&](const Exprs& at) { k.store(kinds, {line, tile}, load(kind, at)); });
  return {.name = "attention_classify_tiles",
          .grid = {arguments.size("mask_all_tiles", element_count(counts)), 1, 1},
          .threads = 256,
          .body = k.finish()};
}

Kernel VisitPlan::list(const Buffer& kinds) const {
  constexpr int kLines = 64;
  Builder k;
  k.parallel({kLines}, [&](const Exprs& at) { list_line(k, kinds, block_index() * kLines + at[0]); });
  return {.name = "attention_list_tiles",
          .grid = {ceil_div(kinds->shape[0], kLines), 1, 1},
          .threads = kLines,
          .body = k.finish()};
}

Kernel VisitPlan::classify_keys_and_list(const Buffer& kinds) const {
  constexpr int64_t kTilesAtOnce = 16;
  const Buffer by_key = fragment_buffer("by_key", Scalar::I32, {kTilesAtOnce, streamed_rows_});
  const Buffer kind = fragment_buffer("kind", Scalar::I32, {kTilesAtOnce});
  Builder k;
  const Line own = line_at(k, block_index());
  k.loop(0, kinds->shape[1], kTilesAtOnce, [&](const Expr& tile) {
    const Expr first = first_row(k, tile, streamed_rows_);
    k.parallel(by_key->constant_shape(), [&](const Exprs& at) {
      const Expr key = first + at[0] * streamed_rows_ + at[1];
      k.store(by_key, at, kind_of(k, hooks_, {own.sequence, own.head, own.first, key}));
    });
    k.reduce(Op::Or, by_key, 1, kind);
    k.parallel({kTilesAtOnce}, [&](const Exprs& at) { k.store(kinds, {block_index(), tile + at[0]}, load(kind, at)); });
  });
  k.parallel({1}, [&](const Exprs&) { list_line(k, kinds, block_index()); });
  return {.name = "attention_list_key_tiles", .grid = {kinds->shape[0], 1, 1}, .threads = 256, .body = k.finish()};
}

void VisitPlan::list_line(Builder& k, const Buffer& kinds, const Expr& line) const {
  const Buffer count = local_buffer("count", Scalar::I32);
  k.store(count, {0}, 0);
  // Stays where the mask hides everything.
  k.store(lists_, {line, 1}, 1);
  k.loop(0, kinds->shape[1], 1, [&](const Expr& tile) {
    const Expr kind = k.let("kind", cast(Scalar::I32, load(kinds, {line, tile})));
    k.when(equal(kind % 2, kSeen), [&] {
      k.store(count, {0}, load(count, {0}) + 1);
      k.store(lists_, {line, load(count, {0})}, tile * 2 + kind / kHidden);
    });
  });
  k.store(lists_, {line, 0}, load(count, {0}));
}

Visits VisitPlan::of(Builder& k, const Sequence& sequence, const Expr& head, const Expr& own_tile) const {
  if (!lists_) {
    return visits_in_band(k, hooks_.band, sequence, streamed_, first_row(k, own_tile, own_rows_), own_rows_,
                          streamed_rows_);
  }
  const MaskMod& mask = hooks_.mask_mod;
  const Expr line = k.let(
      "line", ((mask.by_batch ? sequence.batch : 0) * heads_ + (mask.by_head ? head : 0)) * own_tiles_ + own_tile);
  const auto at = [this, line](Builder& b, const Expr& step) {
    const Expr entry = b.let("entry", load(lists_, {line, step + 1}), Bounds{0, 2 * kLongestSequence});
    return Visit{first_row(b, entry / 2, streamed_rows_), equal(entry % 2, 1)};
  };
  return {k.let("steps", load(lists_, {line, 0}), Bounds{0, kLongestSequence}), at};
}

}  // namespace tile
