// float32 products on matrix units that take bfloat16. Three pieces add up to each number exactly, and six of their
// nine products reach float32's last place.
//
// Numbers are scaled up first, so that even a denormal's pieces are normal. The price is that huge ones overflow. A sum
// that is not finite is therefore computed again the plain way, which also gives infinities and NaNs their meaning.
#pragma once

#include "kernels/gemm_step.h"

namespace tile {

constexpr int kPieces = 3;
constexpr int kPieceProducts = 6;
constexpr Scalar kPieceScalar = Scalar::BF16;

// The largest first.
Exprs pieces_of(Builder& k, const Expr& number);

// The tiles hold a step's largest pieces, then the middle ones, then the smallest.
void multiply_pieces(Builder& k, const GemmStep& step);

// Turns the sums of all steps into the product. `factors` gives the two numbers that an element of it multiplies at a
// place along k.
void settle_pieces(Builder& k, const Buffer& sums, const Expr& depth,
                   FunctionRef<Exprs(const Exprs& at, const Expr& along)> factors);

}  // namespace tile
