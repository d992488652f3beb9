// Sequences of different lengths, one after another in the rows of one tensor.
#include <algorithm>
#include <limits>

#include "kernels/attention_operands.h"

namespace tile {
namespace {

constexpr int64_t kRowsPerBlock = 32;
constexpr int kThreads = 128;
constexpr Bounds kNatural = {0, Arguments::kLargestSize};

Expr offset_at(const AttentionSide& side, const Expr& index) { return cast(Scalar::I64, side.offsets({index})); }

Expr clamped_offset(Builder& b, const AttentionSide& side, const Expr& index) {
  const Expr clamped = minimum(maximum(offset_at(side, index), 0), cast(Scalar::I64, side.all));
  return b.let("offset", cast(Scalar::I32, clamped), kNatural);
}

SequenceRows locate_rows(Builder& b, const AttentionSide& side, const Expr& batch) {
  const Expr begin = clamped_offset(b, side, batch);
  const Expr end = clamped_offset(b, side, batch + 1);
  const Expr count = b.let("count", minimum(maximum(end - begin, 0), side.longest), kNatural);
  return {end, b.let("first", side.longest - count, kNatural), count};
}

void check_offsets(Builder& b, const AttentionSide& side, const std::string& suffix, const Expr& batch) {
  const Expr begin = b.let("begin", offset_at(side, batch));
  const Expr end = b.let("end", offset_at(side, batch + 1));
  const std::string subject = "tile::varlen_attention: cu_seqlens_" + suffix + " gives sequence ";
  b.when(begin < 0 || end < begin || end > cast(Scalar::I64, side.all), [&] {
    b.message(Opcode::Abort, {subject, " the rows from ", " to ", ", but must rise from 0 to at most ", ""},
              {batch, begin, end, side.all});
  });
  b.when(end - begin > cast(Scalar::I64, side.longest), [&] {
    b.message(Opcode::Abort, {subject, " a length of ", ", but max_seqlen_" + suffix + " is ", ""},
              {batch, end - begin, side.longest});
  });
}

void clear_unused_rows(Builder& b, const AttentionSide& side, const std::vector<Buffer>& results, const Expr& first,
                       const Expr& sequences) {
  if (results.empty()) return;
  const Expr begin = clamped_offset(b, side, 0);
  const Expr end = clamped_offset(b, side, sequences);
  const auto clear = [&](const Buffer& result, const Expr& head) {
    const bool is_lse = result->rank() == 3;
    const Shape extents = is_lse ? Shape{kRowsPerBlock} : Shape{kRowsPerBlock, result->shape[3]->integer};
    b.parallel(extents, [&](const Exprs& at) {
      const Expr row = first + at[0];
      Exprs indices = {row + 1, head, side.longest - 1};
      if (!is_lse) indices.push_back(at[1]);
      b.when(row < begin || row >= end,
             [&] { b.store(result, indices, is_lse ? -std::numeric_limits<double>::infinity() : 0.0); });
    });
  };
  b.when(first < begin || minimum(first + kRowsPerBlock, side.all) > end, [&] {
    b.loop(0, side.heads, 1, [&](const Expr& head) {
      for (const Buffer& result : results) {
        if (result) clear(result, head);
      }
    });
  });
}

}  // namespace

Sequence locate_packed(Builder& b, const AttentionSide& queries, const AttentionSide& keys, const Expr& batch) {
  const SequenceRows rows = locate_rows(b, queries, batch);
  return {batch, rows, locate_rows(b, keys, batch), b.let("earlier_queries", rows.outer - rows.count, kNatural)};
}

Kernel check_packing(const AttentionBuilder& attention, const std::vector<Buffer>& query_results,
                     const std::vector<Buffer>& key_results) {
  Builder b;
  const Expr first = b.let("first", block_index() * kRowsPerBlock, kNatural);
  b.parallel({kRowsPerBlock}, [&](const Exprs& at) {
    b.when(first + at[0] < attention.batch, [&] {
      check_offsets(b, attention.queries, "q", first + at[0]);
      check_offsets(b, attention.keys, "k", first + at[0]);
    });
  });
  clear_unused_rows(b, attention.queries, query_results, first, attention.batch);
  clear_unused_rows(b, attention.keys, key_results, first, attention.batch);
  const Expr rows = key_results.empty() ? attention.queries.all : maximum(attention.queries.all, attention.keys.all);
  return {.name = "attention_check_packing",
          .grid = {ceil_div(maximum(rows, attention.batch), kRowsPerBlock), 1, 1},
          .threads = std::min(kThreads, attention.target.max_threads),
          .body = b.finish()};
}

}  // namespace tile
