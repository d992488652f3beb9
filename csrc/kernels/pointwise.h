// outputs = body(inputs), element by element, over tensors of one shape and any strides.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "ir/builder.h"
#include "targets/target.h"

namespace tile {

struct PointwiseTensor {
  Scalar scalar = Scalar::F32;
  Shape strides;           // in elements, and zero to broadcast
  int64_t alignment = 16;  // of the address in bytes, at most 16
};

struct PointwiseProblem {
  Shape sizes;                           // positive
  std::vector<PointwiseTensor> tensors;  // the inputs, then at least one output
  int inputs = 0;
};

// All that the code depends on. Sizes and strides stay run-time scalars, so many problems share a variant.
struct PointwiseVariant {
  enum class Stride : uint8_t { Zero, One, Other };
  struct Tensor {
    Scalar scalar = Scalar::F32;
    std::vector<Stride> strides;

    bool operator==(const Tensor&) const = default;
  };

  std::vector<Tensor> tensors;
  int inputs = 0;
  // Runs of this many elements along the last dimension are whole and aligned, in every tensor that has them.
  int lanes = 1;
  // A tile's columns lie along the last dimension, and its rows along all the others together.
  int tile_rows = 1;
  int tile_columns = 1;
  bool wide_indices = false;

  bool operator==(const PointwiseVariant&) const = default;
};

struct PointwiseChoice {
  PointwiseVariant variant;
  std::vector<int64_t> scalars;  // this problem's values for the program's first scalars
};

// Orders dimensions as the first output lies in memory, merges those that every tensor allows, and picks a tile.
PointwiseChoice choose_pointwise(const PointwiseProblem& problem, const Target& target);

// From one element of each input, one of each output.
using PointwiseBody = FunctionRef<Exprs(Builder&, const Exprs&)>;

// The program's tensors are the problem's. `body_scalars` are variables that the body uses, and come last.
Program build_pointwise(const std::string& name, const PointwiseVariant& variant, const Target& target,
                        const Exprs& body_scalars, PointwiseBody body);

}  // namespace tile
