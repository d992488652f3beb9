// c = activation(a * b + bias), accumulated in f32 (f64 for f64) and rounded once.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "ir/builder.h"
#include "kernels/activation.h"
#include "targets/target.h"

namespace tile {

// A batch of matrices. Strides are in elements, and zero to broadcast.
struct Matrices {
  Scalar scalar = Scalar::F32;
  int64_t batch_stride = 0;
  int64_t row_stride = 0;
  int64_t column_stride = 0;
  int64_t alignment = 16;  // of the address in bytes, at most 16

  bool operator==(const Matrices&) const = default;
};

// batch, m and n are positive; k may be zero. a and b have one type, or are both 8-bit floats.
struct GemmProblem {
  int64_t batch = 1;
  int64_t m = 0;
  int64_t n = 0;
  int64_t k = 0;
  Matrices a;                    // m x k
  Matrices b;                    // k x n
  Matrices c;                    // m x n
  std::optional<Matrices> bias;  // m x n
  Activation activation = Activation::None;
  int width_unit = 1;  // what a tile's extent along n must be a multiple of: a power of two up to 128
  // Unless zero, the sums of each step leave the matrix unit for a second set of registers, and a step divides this.
  int64_t longest_step = 0;
  bool may_split = true;  // whether float32 operands may be cut into pieces beforehand

  bool operator==(const GemmProblem&) const = default;
};

// How the product is cut up.
struct GemmConfig {
  int tile_m = 128;
  int tile_n = 128;
  int tile_k = 64;
  int stages = 2;
  int threads = 128;
  int blocks_per_unit = 1;
  int cluster_m = 1;     // blocks that share tiles of b
  int cluster_n = 1;     // blocks that share tiles of a
  bool swapped = false;  // computes the transpose, so that few rows become a narrow tile_n
  // How many clusters share the steps along k of the tiles that do not fill a wave; 0 keeps tiles whole. A multiple of
  // those tiles' count is split-K, anything else stream-K.
  int sharers = 0;
  bool in_pieces = false;  // see gemm_pieces.h

  bool operator==(const GemmConfig&) const = default;
};

// "tile_m=128 tile_n=256 ...", and back. Fields left out keep their defaults.
std::string to_string(const GemmConfig& config);
GemmConfig parse_gemm_config(std::string_view text);

// The cost model: a pure function.
GemmConfig choose_gemm_config(const GemmProblem& problem, const Target& target);

struct GemmProgram {
  // Sizes and strides are run-time scalars, so many problems give programs that print alike and share a binary.
  // The tensors are a, b, c and, if present, bias.
  Program program;
  std::vector<int64_t> scalars;  // this problem's values for them
};

GemmProgram build_gemm(const GemmProblem& problem, const GemmConfig& config, const Target& target);

}  // namespace tile
