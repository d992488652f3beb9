// The matrix product of a block that is one thread with vector lanes.
//
// A patch of c, a few rows by a few vectors, stays in registers for the whole of k. Each step loads one row of a panel
// of b as vectors and multiplies it by single elements of a, so only b and c need a particular order in memory.
#pragma once

#include "ir/builder.h"
#include "targets/target.h"

namespace tile::serial {

struct Patch {
  int64_t rows = 1;  // a power of two
  int64_t vectors = 1;
  int64_t lanes = 1;

  int64_t columns() const { return vectors * lanes; }
};

// The patch that fits the registers and needs the fewest cycles for an m x n result summed as `sum`.
Patch choose_patch(int64_t m, int64_t n, Scalar sum, const Target& target);
Patch choose_patch(const Gemm& gemm, const Target& target);

// Correct for operands in any layout, and fast where those of b and c are panels of the patch's columns.
void multiply(Builder& b, const Gemm& gemm, const Target& target);

}  // namespace tile::serial
