// Several products of one `a` in one launch, with other work before and after them.
#pragma once

#include <functional>

#include "kernels/gemm.h"
#include "kernels/gemm_step.h"

namespace tile {

// An element of one of a part's products before it is rounded, `shift` columns from the epilogue's own.
using GemmResults = FunctionRef<Expr(int product, const Expr& shift)>;

// Each tile belongs to one part.
struct GemmPart {
  // One, or two of the same size whose results meet in the epilogue, as a gate and what it gates do.
  std::vector<GemmProblem> products;
  // Is given a batch, row and column, which may overhang or come twice. Without it, the one product is stored in c.
  std::function<void(Builder&, const Exprs& at, GemmResults)> epilogue;
  // Shifts stay within aligned runs of this many columns. It is a power of two that divides n.
  int reach = 1;
};

// The caller adds the scalars and tensors that the hooks use to the program.
struct GemmFusion {
  // They differ only in n, b, c, bias and activation. Their b's all lie in the same direction.
  std::vector<GemmPart> parts;

  // Optional: which of the `b_matrices` of b each batch is multiplied by.
  std::function<Expr(const Expr& batch)> pick_b;
  int64_t b_matrices = 1;

  // Optional: each block starts by computing all of a into this shared vector, where it lies with a's strides.
  Buffer a_panel;
  std::function<void(Builder&)> fill_panel;

  // Optional, for one product with an epilogue: reads what the tile at a batch, row and column needs.
  // a and b are then not among the tensors.
  std::function<GemmLoads(Builder&, const Exprs& origin)> loads;
  // Optional: adds a step's product to the sums, which are then f32.
  std::function<void(Builder&, const GemmStep&)> multiply;
  // Optional: what a finished sum is multiplied by.
  std::function<Expr(const Expr& row, const Expr& column)> factor;
};

using ChooseGemmConfig = FunctionRef<GemmConfig(const GemmProblem&, const Target&)>;

// The plain problem that costs as much, for which to choose the configuration.
GemmProblem joint_problem(const GemmFusion& fusion, const Target& target);

// The tensors are a and then, for each product, b, c unless there is an epilogue, and any bias.
GemmProgram build_gemm(const GemmFusion& fusion, GemmConfig config, const Target& target);

}  // namespace tile
