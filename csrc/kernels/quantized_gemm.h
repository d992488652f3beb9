// Products with weights of 4 or 8 bits, which are expanded on their way to the matrix unit.
#pragma once

#include "kernels/gemm_fusion.h"

namespace tile {

enum class WeightFormat : uint8_t { Int4, Int8, Fp4, Nf4 };

// A weight is (its code's value - its group's zero) * its group's scale, in f32, rounded to the type that it is used
// in.
struct QuantizedWeights {
  WeightFormat format = WeightFormat::Int4;
  int64_t n = 1;
  int64_t k = 1;
  int64_t group = 0;       // along k: a multiple of 16, or zero for all of it
  int64_t row_bytes = 16;  // between rows of codes. Those start on 16 bytes and are readable up to a multiple of 16
  Matrices scales;         // n x groups. U8 stands for a power of two with that biased exponent
  std::optional<Matrices> zeros;  // I8, likewise. Otherwise 8 for Int4 and 0 for the rest

  bool operator==(const QuantizedWeights&) const = default;
};

// out = x @ weights' * factor + bias.
struct QuantizedGemmProblem {
  QuantizedWeights weights;
  int64_t m = 1;
  Matrices x;  // m x k
  Matrices out;
  std::optional<Matrices> bias;  // one row
  bool has_factor = false;

  bool operator==(const QuantizedGemmProblem&) const = default;
};

GemmConfig choose_quantized_config(const QuantizedGemmProblem& problem, const Target& target);

// The tensors are the codes, the scales, any zeros, x, out, any bias and any f32 factor. `config` is swapped where the
// weights are expanded in registers, which is on GPUs for 16-bit x.
GemmProgram build_quantized_gemm(const QuantizedGemmProblem& problem, const GemmConfig& config, const Target& target);

// The tensors are the codes, the scales, any zeros, and the n x k result.
GemmProgram build_dequantize(const QuantizedWeights& weights, const Matrices& out, const Target& target);

}  // namespace tile
