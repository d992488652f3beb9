// Fitting a product to a matrix instruction.
#pragma once

#include <optional>

#include "passes/team.h"

namespace tile {

// A product's operand seen as outer x K, however it is stored.
struct Operand {
  Region region;
  int outer_dim = 0;  // of the buffer: M for a, N for b
  int k_dim = 0;

  static Operand a(const Gemm& gemm);
  static Operand b(const Gemm& gemm);

  int64_t outer() const { return region.extents[outer_dim]; }
  int64_t k() const { return region.extents[k_dim]; }
  bool in_registers() const { return region.buffer->scope == Scope::Fragment; }
  bool is_k_major() const { return region.buffer->layout->run(Axis::Offset).dim != outer_dim; }
  Exprs indices(const Expr& outer, const Expr& k) const;
};

struct ProductChoice {
  int instruction = -1;
  Layout accumulator;
};

// The best instruction that fits, keeping to the accumulator's layout if it has one. `by_rows` gives each wave whole
// rows where it can, which keeps reductions and chained products within the wave.
ProductChoice choose_product(const Gemm& gemm, const std::optional<Layout>& accumulator, const Team& team, bool by_rows,
                             const Target& target);

bool is_warpgroup_product(const Gemm& gemm, const Target& target);

// The columns that one warpgroup instruction covers, in a kernel that is launched with so many `registers`.
int64_t warpgroup_width(const Gemm& gemm, const MatrixInstruction& instruction, const Layout& grid, int registers);

// How threads must hold `depth` of K of operand a (side 0) or b (side 1), as outer x depth. `atom` is the
// instruction's layout of that operand, likewise, and `grid` arranges instructions into the accumulator.
Layout operand_layout(const Layout& atom, const Layout& grid, int side, int64_t depth);

// What one trip to shared memory fetches of each operand, as outer x depth. It feeds one instruction or several, each
// with the next registers.
struct OperandAtoms {
  Layout a;
  Layout b;
};

OperandAtoms operand_atoms(const Gemm& gemm, const Layout& accumulator, const Target& target);

// The layout that an operand a in registers needs, in that fragment's own dimensions. None for scalar products.
std::optional<Layout> register_operand_layout(const Gemm& gemm, const Layout& accumulator, const Target& target);

}  // namespace tile
