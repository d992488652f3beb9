// Which element of a matrix each lane holds in each place of an operand, as the vendors' manuals give it. These are
// kept apart from the targets' layouts on purpose: a kernel gives right answers only if the two agree.
#pragma once

#include <optional>

#include "targets/target.h"

namespace tile::sim {

struct Position {
  int row = 0;
  int column = 0;

  bool operator==(const Position&) const = default;
};

using OperandFormula = Position (*)(int lane, int index);

// a is M x K, b is K x N and c is M x N.
struct MmaFormulas {
  OperandFormula a = nullptr;
  OperandFormula b = nullptr;
  OperandFormula c = nullptr;
};

// mma.sync or MFMA, if the vendor has it in this shape.
std::optional<MmaFormulas> mma_formulas(Vendor vendor, Scalar operand, Scalar accumulator, int m, int n, int k);

// Whether NVIDIA's products of 32 bytes of K take these types.
bool nvidia_multiplies(Scalar operand, Scalar accumulator);

// Of the 16 rows that one wave has in a warpgroup product.
OperandFormula warpgroup_a(Scalar operand);
Position warpgroup_c(int lane, int index);

}  // namespace tile::sim
