// c = (a * its scales) @ (b * its scales) + bias, for 8-bit operands.
#pragma once

#include "kernels/gemm_fusion.h"

namespace tile {

constexpr int64_t kScaleBlock = 128;

// f32 factors of an operand. Each serves one of a's rows or b's columns, or a block of them, and all of k or a block.
struct GemmScales {
  int64_t outer_stride = 0;  // zero where one serves all
  int64_t depth_stride = 0;  // likewise
  bool by_outer_blocks = false;

  bool operator==(const GemmScales&) const = default;
};

struct ScaledGemmProblem {
  GemmProblem product;  // of one batch, without an activation. a and b are both I8, or 8-bit floats of any kinds
  GemmScales a;
  GemmScales b;
  bool sums_quickly = false;  // leaves sums in the matrix unit, which may keep far fewer bits of them than f32 has

  bool operator==(const ScaledGemmProblem&) const = default;
};

// The tensors are a, b, c, any bias, and the scales of a and b.
GemmProgram build_scaled_gemm(const ScaledGemmProblem& problem, ChooseGemmConfig choose, const Target& target);

}  // namespace tile
