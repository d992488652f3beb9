// Products of consecutive groups of rows, whose sizes only the device knows. Group g ends at row offsets[g].
#pragma once

#include "kernels/gemm_fusion.h"

namespace tile {

struct GroupedGemmProblem {
  int64_t groups = 1;
  int64_t rows = 1;  // of all groups, and any after the last
  int64_t n = 1;
  int64_t k = 1;
  // Those that are read are aligned as is_aligned() says. Only the weights have batches.
  Matrices inputs;   // rows x k
  Matrices weights;  // k x n
  Matrices outputs;  // rows x n
  // Unless zero, row i is row gather[i] of so many inputs, or row scatter[i] of so many outputs.
  int64_t gathered_rows = 0;
  int64_t scattered_rows = 0;

  bool operator==(const GroupedGemmProblem&) const = default;
};

// Multiplies each group's inputs by its weights. Rows after the last group give zeros. The tensors are the inputs, the
// weights, the outputs, the i32 offsets, and any i64 gather and scatter.
GemmProgram build_grouped_gemm(const GroupedGemmProblem& problem, ChooseGemmConfig choose, const Target& target);

// Writes each group's inputs, transposed, times its outputs to its weights. The tensors are the same, but nothing is
// gathered or scattered, and the rows of inputs and outputs are contiguous.
GemmProgram build_grouped_weight_gradient(const GroupedGemmProblem& problem, ChooseGemmConfig choose,
                                          const Target& target);

}  // namespace tile
