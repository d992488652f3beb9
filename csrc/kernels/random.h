// Counter-based random numbers: pure functions of a seed and an index, so no state is kept and any thread may draw any
// of them again. Seeds should be 64 random bits. Kernels that load theirs from memory stay random in a replayed graph.
#pragma once

#include "ir/builder.h"

namespace tile {

// The u64 at `index` of the SplitMix64 sequence that starts from `seed`. Both are integers of any type. The result can
// seed another sequence.
Expr random_bits(Builder& b, const Expr& seed, const Expr& index);

// A multiple of the type's epsilon / 2 in [0, 1), from a u64's high bits. Narrow floats come back as f32.
Expr random_uniform(Scalar scalar, const Expr& bits);
// A standard normal f32 from a u64, or an f64 if that is the type.
Expr random_normal(Builder& b, Scalar scalar, const Expr& bits);

// A u32 for each element of a matrix, far cheaper than random_bits. `seed` is a u64. Only the high bits are well mixed,
// so compare it with a threshold.
Expr random_in_matrix(Builder& b, const Expr& seed, const Expr& row, const Expr& column);

}  // namespace tile
