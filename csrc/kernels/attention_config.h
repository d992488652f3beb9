// How attention is cut up. The choices are pure functions of the sizes and the target.
#pragma once

#include "kernels/attention_hooks.h"
#include "targets/target.h"

namespace tile {

struct AttentionConfig {
  int tile_queries = 64;
  int tile_keys = 64;
  int tile_width = 64;  // the sizes' widths, rounded up
  int tile_value_width = 64;
  int threads = 128;
  int stages = 2;      // of the tiles that stream past
  int own_stages = 1;  // of the tiles that a block owns; more than one loads the next work's early
  int cluster = 1;     // blocks that share the tiles that stream past
  int blocks_per_unit = 1;
  bool holds_own = false;   // the tiles that a block owns are in its registers
  bool persistent = false;  // each block takes one piece of work after another
  bool overlap = false;     // the softmax of one step runs beside the last step's product, at a cost in registers
};

AttentionConfig choose_forward_config(const AttentionSizes& sizes, const Target& target);

// Whether the queries' gradient is best added up atomically, rather than by a kernel of its own.
bool adds_atomically(const AttentionSizes& sizes, const Target& target);

// Which gradients a backward kernel sums in its registers.
enum class GradientOwner : uint8_t { Keys, Queries };

AttentionConfig choose_backward_config(const AttentionSizes& sizes, GradientOwner owner, const Target& target);

}  // namespace tile
