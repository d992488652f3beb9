// What an attention kernel is told of masks and modified scores that the graph computes.
#pragma once

#include "graph/lowering.h"

namespace tile::graph {

// The sizes of an attention's scores.
struct Scores {
  Sizes sizes;
  // For flex_attention, their values. All that is defined after those is computed within the kernel.
  std::optional<ValueId> values;
};

// `id` broadcasts to the scores, and may depend on them.
std::shared_ptr<const TracedNest> hook_for(const Lowering& l, ValueId id, const Scores& scores);

// As much of the mask as possible becomes a band, or nothing. What is left is computed for each score if that is
// cheaper than storing it, and otherwise read without the dimensions that it repeats along.
void add_mask(Lowering& l, ValueId mask, const Scores& scores, Attention& attention);

// For a few queries and a long cache: keys after the last that the mask shows are not read.
void end_at_last_key(Lowering& l, ValueId mask, const Scores& scores, Attention& attention);

}  // namespace tile::graph
