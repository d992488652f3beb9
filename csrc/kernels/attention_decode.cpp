#include "kernels/attention_decode.h"

#include <algorithm>
#include <limits>
#include <numbers>

#include "kernels/attention_rows.h"

namespace tile {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();
constexpr Bounds kLength = {0, kLongestSequence};

int64_t row_tiles(const AttentionSizes& sizes, const AttentionConfig& config) {
  return ceil_div(rows_per_key_head(sizes), config.tile_queries);
}

// The piece's share of the tiles. The first pieces take what is left over.
Visits share_of(Builder& k, const Visits& all, const Expr& index, const Expr& pieces, bool is_masked) {
  const Expr each = k.let("each", all.count / pieces, kLength);
  const Expr left = k.let("left", all.count - each * pieces, kLength);
  const Expr begin = k.let("begin", index * each + minimum(index, left), kLength);
  const auto at = [=](Builder& b, const Expr& step) {
    const Visit visit = all.at(b, begin + step);
    return Visit{visit.first, is_masked ? Expr(true) : visit.is_partial};
  };
  return {k.let("steps", each + select(index < left, 1, 0), kLength), at};
}

class Decoder {
 public:
  Decoder(Program& program, Arguments& arguments, const AttentionSizes& sizes, const AttentionTensors& tensors,
          const AttentionHooks& hooks, const KeyPieces& pieces)
      : arguments_(arguments), sizes_(sizes), tensors_(tensors), hooks_(hooks), pieces_(pieces) {
    const Expr slots = arguments.size("slots", pieces.slots, 0);
    const Expr heads = arguments.size("slot_heads", sizes.heads);
    const Expr queries = arguments.size("slot_queries", sizes.queries);
    outs_ = dense_global_buffer("piece_outs", Scalar::F32, {heads, queries, slots, sizes.value_width});
    lses_ = dense_global_buffer("piece_lses", Scalar::F32, {heads, queries, slots, 2});
    program.workspaces.insert(program.workspaces.end(), {outs_, lses_});
  }

  // Neighbouring blocks read the same keys, or else the same pages.
  Kernel attend_pieces(const DecodeConfig& config, const KeyReader& read_keys) const {
    Builder k;
    const auto [of_head, row_tile] =
        arguments_.divisor("row_tiles", row_tiles(sizes_, config)).divide(k, block_index());
    const auto [number, key_head] = arguments_.divisor("piece_heads", sizes_.key_heads).divide(k, of_head);
    const KeyPieces::Piece piece = pieces_.at(k, number);
    k.when(piece.exists, [&] { attend_piece(k, config, read_keys, piece, key_head, row_tile); });
    return {.name = format("attention_decode_{}_{}", name_of(sizes_.scalar), config.tile_width),
            .grid = {arguments_.size("decode_blocks", pieces_.most * blocks_per_piece(sizes_, config)), 1, 1},
            .threads = config.threads,
            .blocks_per_unit = config.blocks_per_unit,
            .body = k.finish()};
  }

  // A block for each query of each head.
  Kernel merge(const DecodeConfig& config) const {
    Builder k;
    const auto [of_batch, query] = arguments_.divisor("merged_queries", sizes_.queries).divide(k, block_index());
    const auto [batch, head] = arguments_.divisor("merged_heads", sizes_.heads).divide(k, of_batch);
    const KeyPieces::Cut cut = pieces_.of(k, batch);
    k.when(cut.count > 1, [&] { merge_row(k, cut, locate(k, hooks_, batch), head, query); });
    const int64_t rows = pieces_.slots == 0 ? 0 : sizes_.batch * sizes_.heads * sizes_.queries;
    return {.name = "attention_merge_pieces",
            .grid = {arguments_.size("merged_rows", rows, 0), 1, 1},
            .threads = config.merge_threads,
            .body = k.finish()};
  }

 private:
  void store_lse(Builder& k, const Exprs& at, const Expr& lse, const Expr& remainder) const {
    if (tensors_.lse) k.store(tensors_.lse, at, lse);
    if (tensors_.lse_remainder) k.store(tensors_.lse_remainder, at, remainder);
  }

  void attend_piece(Builder& k, const DecodeConfig& config, const KeyReader& read_keys, const KeyPieces::Piece& piece,
                    const Expr& key_head, const Expr& row_tile) const {
    const int64_t group = sizes_.heads / sizes_.key_heads;
    const KeyPieces::Cut cut = pieces_.of(k, piece.batch);
    const Sequence sequence = locate(k, hooks_, piece.batch);
    const Expr first = first_row(k, row_tile, config.tile_queries);
    const auto query = [&](const Expr& row) { return (first + row) / group; };
    const auto head = [&](const Expr& row) { return key_head * group + (first + row) % group; };
    const auto own = [&](const Expr& row) { return HeadRows(sequence.queries, head(row), query(row)); };
    const Expr is_whole = equal(cut.count, 1);
    const Expr slot = cut.first_slot + piece.index;

    const Visits all = visits_in_band(k, hooks_.band, sequence, Streamed::Keys, query(0),
                                      query(config.tile_queries - 1) - query(0) + 1, config.tile_keys);
    QueryTile tile = {
        .visits = share_of(k, all, piece.index, cut.count, hooks_.mask_mod.sees != nullptr),
        .load_queries =
            [&](Builder& b, const Buffer& queries) {
              b.parallel(queries->constant_shape(),
                         [&](const Exprs& at) { b.store(queries, at, load(tensors_.q, own(at[0]).at(0, at[1]))); });
            },
        .index = [&](const Expr& row, const Expr& key) { return ScoreIndex{sequence, head(row), query(row), key}; },
        .store =
            [&](Builder& b, const Expr& row, const Expr& column, const Expr& value) {
              b.when(
                  is_whole, [&] { b.store(tensors_.out, own(row).at(0, column), value); },
                  [&] { b.store(outs_, {head(row), query(row), slot, column}, value); });
            },
        .store_lse =
            [&](Builder& b, const Expr& row, const Expr& lse, const Expr& remainder) {
              b.when(
                  is_whole, [&] { store_lse(b, own(row).at(0), lse, remainder); },
                  [&] {
                    b.store(lses_, {head(row), query(row), slot, 0}, lse);
                    b.store(lses_, {head(row), query(row), slot, 1}, remainder);
                  });
            }};
    AttentionHooks hooks = hooks_;
    if (hooks.sink) {
      hooks.sink = [&](Builder& b, const Expr& of) {
        return select(equal(piece.index, 0), hooks_.sink(b, of), -kInfinity);
      };
    }
    read_keys(k, sequence, key_head, tile, hooks);
    attend(k, sizes_.scalar, config, hooks, tile);
  }

  // A piece weighs as much as its softmax's denominator.
  void merge_row(Builder& k, const KeyPieces::Cut& cut, const Sequence& sequence, const Expr& head,
                 const Expr& query) const {
    constexpr int64_t kAtOnce = 32;
    const int64_t width = sizes_.value_width;
    const Buffer peaks = fragment_buffer("peaks", Scalar::F32, {kAtOnce});
    const Buffer weights = fragment_buffer("weights", Scalar::F32, {kAtOnce});
    const Buffer totals = fragment_buffer("totals", Scalar::F32, {kAtOnce});
    const Buffer parts = fragment_buffer("parts", Scalar::F32, {kAtOnce, width});
    const Buffer sums = fragment_buffer("sums", Scalar::F32, {width});
    const Buffer peak = fragment_buffer("peak", Scalar::F32, {1});
    const Buffer total = fragment_buffer("total", Scalar::F32, {1});
    const auto read = [&](const Buffer& buffer, const Expr& piece, const Expr& column) {
      return load(buffer, {head, query, cut.first_slot + piece, column}, piece < cut.count);
    };
    const auto lse_of = [&](const Expr& piece) { return select(piece < cut.count, read(lses_, piece, 0), -kInfinity); };

    // The lowest finite number, so that pieces with no weight can be measured against it.
    k.fill(peaks, std::numeric_limits<float>::lowest());
    k.loop(0, cut.count, kAtOnce, [&](const Expr& first) {
      k.parallel({kAtOnce},
                 [&](const Exprs& at) { k.store(peaks, at, maximum(load(peaks, at), lse_of(first + at[0]))); });
    });
    k.reduce(Op::Max, peaks, 0, peak);
    k.fill(totals, 0);
    k.fill(parts, 0);
    k.loop(0, cut.count, kAtOnce, [&](const Expr& first) {
      k.parallel({kAtOnce}, [&](const Exprs& at) {
        const Expr exponent = lse_of(first + at[0]) - load(peak, {0}) + read(lses_, first + at[0], 1);
        k.store(weights, at, apply(Op::FastExp2, {exponent * std::numbers::log2e}));
        k.store(totals, at, load(totals, at) + load(weights, at));
      });
      k.parallel({kAtOnce, width}, [&](const Exprs& at) {
        k.store(parts, at,
                apply(Op::Fma, {load(weights, {at[0]}), read(outs_, first + at[0], at[1]), load(parts, at)}));
      });
    });
    k.reduce(Op::Add, totals, 0, total);
    k.reduce(Op::Add, parts, 0, sums);

    const HeadRows own(sequence.queries, head, query);
    const Expr is_empty = equal(load(total, {0}), 0);
    const Expr inverse = select(is_empty, 0, apply(Op::FastDiv, {1, load(total, {0})}));
    k.parallel({width}, [&](const Exprs& at) { k.store(tensors_.out, own.at(0, at[0]), load(sums, at) * inverse); });
    k.parallel({1}, [&](const Exprs&) {
      const Expr rest = k.let("rest", apply(Op::FastLog2, {load(total, {0})}) * std::numbers::ln2);
      const Expr lse = k.let("lse", load(peak, {0}) + rest);
      store_lse(k, own.at(0), lse, select(is_empty, 0, load(peak, {0}) - lse + rest));
    });
  }

  Arguments& arguments_;
  const AttentionSizes& sizes_;
  const AttentionTensors& tensors_;
  const AttentionHooks& hooks_;
  const KeyPieces& pieces_;
  Buffer outs_;  // [head, query, slot, column]
  Buffer lses_;  // [head, query, slot], each with its remainder
};

// Every sequence is cut as the longest is.
KeyPieces even_pieces(Arguments& arguments, const AttentionSizes& sizes, const DecodeConfig& config) {
  const int64_t wanted = config.blocks / (sizes.batch * blocks_per_piece(sizes, config));
  const int64_t steps = ceil_div(sizes.keys, config.tile_keys);
  const int64_t most = std::max<int64_t>(std::min(wanted, sizes.keys / config.fewest_keys), 1);
  const int64_t count = ceil_div(steps, ceil_div(steps, most));
  const Divisor pieces = arguments.divisor("pieces", count);
  return {.most = sizes.batch * count,
          .slots = count == 1 ? 0 : sizes.batch * count,
          .at =
              [=](Builder& k, const Expr& number) {
                const auto [batch, index] = pieces.divide(k, number);
                return KeyPieces::Piece{true, batch, index};
              },
          .of = [=](Builder&, const Expr& batch) { return KeyPieces::Cut{pieces.value, batch * pieces.value}; }};
}

}  // namespace

int64_t blocks_per_piece(const AttentionSizes& sizes, const AttentionConfig& config) {
  return sizes.key_heads * row_tiles(sizes, config);
}

void add_decode_kernels(Program& program, Arguments& arguments, const AttentionSizes& sizes,
                        const AttentionTensors& tensors, const AttentionHooks& hooks, const DecodeConfig& config,
                        const KeyPieces& pieces, const KeyReader& read_keys) {
  check_lengths(sizes);
  if (const int64_t rows = rows_per_key_head(sizes); rows > kLongestSequence) {
    fail("{} queries share a head of keys, but the most that decoding takes is {}", rows, kLongestSequence);
  }
  const Decoder decoder(program, arguments, sizes, tensors, hooks, pieces);
  program.kernels.push_back(decoder.attend_pieces(config, read_keys));
  program.kernels.push_back(decoder.merge(config));
}

void add_attention_decode(Program& program, Arguments& arguments, const AttentionSizes& sizes,
                          const AttentionTensors& tensors, const AttentionHooks& hooks, const Target& target) {
  const DecodeConfig config = choose_decode_config(sizes, {.scalar = sizes.scalar}, target);
  const auto read_keys = [&](Builder&, const Sequence& sequence, const Expr& head, QueryTile& tile, AttentionHooks&) {
    tile.load_keys = tiles_of(tensors.k, sequence.keys, head);
    tile.load_values = tiles_of(tensors.v, sequence.keys, head);
  };
  add_decode_kernels(program, arguments, sizes, tensors, hooks, config, even_pieces(arguments, sizes, config),
                     read_keys);
}

}  // namespace tile
