// The matrix product of a block that is one thread with vector lanes.
//
// A patch of c, a few rows by a few vectors, stays in registers for the whole of k. Each step loads one row of a panel
// of b as vectors and multiplies it by single elements of a, so only b and c need a particular order in memory. A b
// that is read where it lies may run along k instead; then each element of the patch is a vector of partial dot
// products.
#pragma once

#include "ir/builder.h"
#include "targets/target.h"

namespace tile::serial {

// With no more rows than this, b is not worth packing. It may then be a global region.
inline constexpr int64_t kFewRows = 16;

struct Patch {
  int64_t rows = 1;  // a power of two
  int64_t vectors = 1;
  int64_t lanes = 1;

  int64_t columns() const { return vectors * lanes; }
};

// The patch that fits the registers and needs the fewest cycles.
Patch choose_patch(const Gemm& gemm, const Target& target);

// Whether a and b are read as vectors along k.
bool takes_dot_products(const Gemm& gemm);

// Correct for operands in any layout, and fast where those of b and c are panels of the patch's columns.
void multiply(Builder& b, const Gemm& gemm, const Target& target);

}  // namespace tile::serial
