// How parallel loops index tiles, and the layouts that follow.
#pragma once

#include <optional>
#include <vector>

#include "ir/walk.h"
#include "passes/team.h"

namespace tile {

// Indices that are each a loop variable plus something the loop does not change, or only the latter.
struct BoxAccess {
  std::vector<int> dims;  // the loop dimension behind each index, or Digit::kReplica
  Exprs origin;

  // For each loop dimension, the index that it drives, or Digit::kReplica.
  std::vector<int> inverse(const Parallel& loop) const;
  // Whether distinct points of the loop touch distinct elements.
  bool spans(const Parallel& loop) const;
  // Whether the loop touches every element of the buffer.
  bool covers(const Parallel& loop, const Buffer& buffer) const;
};

std::optional<BoxAccess> box_access(const Parallel& loop, const Exprs& indices);

// An access to a tile, with each index such as 32 * i + j, where j counts to 32, made two indices of a tile of higher
// rank. Every element keeps its register and thread.
struct SplitAccess {
  Layout layout;
  Exprs indices;
};

SplitAccess split_sums(const Parallel& loop, Layout layout, Exprs indices);

// For each register of the loop's layout, the register of the fragment that the indices name, if always in one thread.
std::optional<std::vector<int64_t>> fragment_registers(const Parallel& loop, const Layout& loop_layout,
                                                       const Layout& fragment, const Exprs& indices);

// Whether each thread holds every element of a fragment, and so can pick one at run time.
bool is_whole_in_each_thread(const Buffer& fragment);

// The layout that suits the loop's accesses to memory best.
Layout coalesced_layout(const Parallel& loop, const Team& team, int blocks, const Target& target);

// A loop that does what the copy does, with no layout yet.
Stmt copy_loop(const Copy& copy, Location where);

// Shared memory to hold a tile.
Buffer shared_tile(std::string name, Scalar scalar, const Shape& shape, int contiguous_dim);

}  // namespace tile
