// Attention for few queries, where reading the keys is all that counts. A tile's rows are the queries of all heads
// that share their keys. Each sequence's keys are cut into pieces to fill the chip, and a second kernel merges the
// pieces' results in a fixed order.
#pragma once

#include "kernels/attention_tile.h"

namespace tile {

// Sequences with more queries than this have a tile for each head.
constexpr int64_t kMostDecodedQueries = 16;

// How the keys and values lie in memory.
struct KeyStorage {
  Scalar scalar = Scalar::F16;
  bool has_values = true;  // apart from the keys
  int64_t page_size = 0;   // zero without pages
};

// It depends on no length, so that one kernel serves a sequence as it grows.
struct DecodeConfig : AttentionConfig {
  int64_t blocks = 1;       // that fill the chip
  int64_t fewest_keys = 1;  // that are worth a piece
  int merge_threads = 256;
};

DecodeConfig choose_decode_config(const AttentionSizes& sizes, const KeyStorage& storage, const Target& target);

inline int64_t rows_per_key_head(const AttentionSizes& sizes) { return sizes.heads / sizes.key_heads * sizes.queries; }

// Blocks for one piece of one sequence.
int64_t blocks_per_piece(const AttentionSizes& sizes, const AttentionConfig& config);

// How the sequences' keys are cut. A sequence in several pieces has adjacent slots for their results.
struct KeyPieces {
  struct Cut {
    Expr count;
    Expr first_slot;
  };
  struct Piece {
    Expr exists;
    Expr batch;
    Expr index;
  };

  int64_t most = 1;
  int64_t slots = 0;
  std::function<Piece(Builder&, const Expr& number)> at;
  std::function<Cut(Builder&, const Expr& batch)> of;
};

// Gives the tile its `load_keys` and `load_values`. It may adapt the rest of the tile, and the block's hooks.
using KeyReader = std::function<void(Builder&, const Sequence&, const Expr& key_head, QueryTile&, AttentionHooks&)>;

// The keys come from `read_keys`, so `tensors` needs neither k nor v.
void add_decode_kernels(Program& program, Arguments& arguments, const AttentionSizes& sizes,
                        const AttentionTensors& tensors, const AttentionHooks& hooks, const DecodeConfig& config,
                        const KeyPieces& pieces, const KeyReader& read_keys);

// As add_attention_forward.
void add_attention_decode(Program& program, Arguments& arguments, const AttentionSizes& sizes,
                          const AttentionTensors& tensors, const AttentionHooks& hooks, const Target& target);

}  // namespace tile
