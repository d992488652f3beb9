// What can be proved about an access to memory.
#pragma once

#include <optional>
#include <vector>

#include "ir/buffer.h"
#include "targets/target.h"

namespace tile {

// True where the indices lie inside a global buffer; simply true for on-chip ones.
Expr in_bounds(const Buffer& buffer, const Exprs& indices);

// The dimension along which neighbours are adjacent in memory, if that is known. `among` limits the choice.
std::optional<int> contiguous_dim(const Buffer& buffer, const std::vector<int>& among);

// All `rank` dimensions, `innermost` first and then from last to first.
std::vector<int> order_from(int innermost, int rank);

bool is_multiple(const Expr& value, int64_t factor);

// Whether `offset` grows by one with `variable`.
bool is_consecutive(const Expr& offset, const Expr& variable);

// How many consecutive values of `variable`, which counts from 0 to `extent`, one access can serve: its elements are
// adjacent, aligned, and share a mask unless the target takes one per lane.
int64_t vector_width(const Buffer& buffer, const Expr& offset, const Expr& mask, const Expr& variable, int64_t extent,
                     const Target& target);

}  // namespace tile
