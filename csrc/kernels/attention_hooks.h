// What attention's kernels are told of a problem. Every variant is the one algorithm with other hooks.
#pragma once

#include <functional>

#include "ir/builder.h"

namespace tile {

// Where a sequence lies in tensors indexed [outer, head, row, column]. Rows past its end must lie outside them.
struct SequenceRows {
  Expr outer;
  Expr first;
  Expr count;  // may be zero
};

struct Sequence {
  Expr batch;
  SequenceRows queries;
  SequenceRows keys;
  Expr earlier_queries;  // in the sequences before this one
};

// One score. `query` and `key` count from the start of the sequence, and overhang its end in a last tile.
struct ScoreIndex {
  Sequence sequence;
  Expr head;  // among the heads of the queries
  Expr query;
  Expr key;
};

// Query i sees keys i - before to i + after; an absent limit is none. Both are i32 from 0 to the longest sequence.
struct Band {
  Expr before;
  Expr after;
  bool bottom_right = false;  // the last query sits on the last key, rather than the first on the first
};

// Says which keys a query sees. Tiles that it hides wholly are skipped, and those it shows wholly never ask it.
struct MaskMod {
  std::function<Expr(Builder&, const ScoreIndex&)> sees;
  bool by_batch = true;  // whether the answer may differ between sequences
  bool by_head = true;
  bool by_query = true;
};

// Any hook but `locate` may be empty. Scores are f32.
struct AttentionHooks {
  std::function<Sequence(Builder&, const Expr& batch)> locate;
  bool is_ragged = false;  // whether sequences differ in length
  Expr scale;              // positive; what products of queries and keys are multiplied by
  Band band;
  MaskMod mask_mod;
  // The score that the softmax takes, from the scaled one.
  std::function<Expr(Builder&, const ScoreIndex&, const Expr& score)> score_mod;
  // The gradient of the scaled score, given that of the modified one. Without it the two are equal.
  std::function<Expr(Builder&, const ScoreIndex&, const Expr& score, const Expr& gradient)> score_gradient;
  // Is told the gradient of each modified score that is not skipped, once, for whatever else score_mod reads.
  std::function<void(Builder&, const ScoreIndex&, const Expr& score, const Expr& gradient)> on_gradient;
  // Dropout: whether a weight stays, and what those that stay are multiplied by.
  std::function<Expr(Builder&, const ScoreIndex&)> keeps;
  Expr kept_factor;
  // The score of one more key, whose value is zero.
  std::function<Expr(Builder&, const Expr& head)> sink;
};

// All positive.
struct AttentionSizes {
  Scalar scalar = Scalar::F16;  // F16, BF16 or F32
  int64_t batch = 1;
  int64_t heads = 1;
  int64_t key_heads = 1;  // divides `heads`
  int64_t queries = 1;    // of the longest sequence; at most 2^29
  int64_t keys = 1;       // likewise
  int64_t all_queries = 1;
  int64_t width = 1;  // of queries and keys; at most 512
  int64_t value_width = 1;

  bool operator==(const AttentionSizes&) const = default;
};

// Global buffers indexed [outer, head, row, column], whose rows a GPU can read in aligned vectors of 16 bytes.
struct AttentionTensors {
  Buffer q;
  Buffer k;
  Buffer v;
  Buffer out;
  // f32 [outer, head, row]: the log of the softmax's denominator, and minus infinity where a query sees nothing.
  // Optional in the forward pass.
  Buffer lse;
  // Optional, and only with score_mod: what rounding took from `lse`, which is all of the log of the key count where
  // a mask adds a huge number to a whole row.
  Buffer lse_remainder;
};

// Of the tensors above. That of `lse` is optional, and its remainder has none.
using AttentionGradients = AttentionTensors;

}  // namespace tile
