// Which tiles of scores must be computed, and which of those must be masked.
#pragma once

#include "kernels/arguments.h"
#include "kernels/attention_hooks.h"

namespace tile {

// Leaves room for sums of three lengths in an i32.
constexpr int64_t kLongestSequence = int64_t{1} << 29;

// The first row of a tile, given its number.
Expr first_row(Builder& k, const Expr& tile, int64_t rows);

// `hooks.locate`, with the lengths known to be within the limit.
Sequence locate(Builder& k, const AttentionHooks& hooks, const Expr& batch);

// Whether the key exists, and the band and the mask show it to the query.
Expr is_seen(Builder& k, const AttentionHooks& hooks, const ScoreIndex& index);

struct Visit {
  Expr first;       // row of the tile
  Expr is_partial;  // whether some of its scores may be hidden
};

// The tiles that stream past a block's own. Where there are none, step 0 still gives one, which is all hidden.
struct Visits {
  Expr count;
  std::function<Visit(Builder&, const Expr& step)> at;
};

enum class Streamed : uint8_t { Keys, Queries };

// The tiles that `own_rows` rows from `own_first` on meet within the band, whatever the mask says.
Visits visits_in_band(Builder& k, const Band& band, const Sequence& sequence, Streamed streamed, const Expr& own_first,
                      const Expr& own_rows, int64_t streamed_rows);

// Throws an Error if a sequence is longer than kLongestSequence.
void check_lengths(const AttentionSizes& sizes);

// With a mask, this adds kernels that list the tiles which it does not hide.
class VisitPlan {
 public:
  VisitPlan(Program& program, Arguments& arguments, const AttentionSizes& sizes, const AttentionHooks& hooks,
            Streamed streamed, int64_t own_rows, int64_t streamed_rows);

  Visits of(Builder& k, const Sequence& sequence, const Expr& head, const Expr& own_tile) const;

 private:
  // The tiles that stream past one own tile.
  struct Line {
    Sequence sequence;
    Expr head;
    Expr first;  // of the own rows
  };

  Line line_at(Builder& k, const Expr& line) const;
  Kernel classify(const Buffer& kinds, Arguments& arguments, const Shape& counts) const;
  Kernel list(const Buffer& kinds) const;
  // Both in one, where any query speaks for all.
  Kernel classify_keys_and_list(const Buffer& kinds) const;
  void list_line(Builder& k, const Buffer& kinds, const Expr& line) const;

  const AttentionHooks& hooks_;
  Streamed streamed_;
  int64_t own_rows_;
  int64_t streamed_rows_;
  Expr heads_;
  Expr own_tiles_;
  Buffer lists_;  // by own tile: how many tiles it visits, then twice the number of each, plus one if it is partial
};

}  // namespace tile
