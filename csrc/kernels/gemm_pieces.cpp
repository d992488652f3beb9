#include "kernels/gemm_pieces.h"

#include <limits>

namespace tile {
namespace {

constexpr double kScale = 0x1p23;

Expr is_finite(const Expr& x) { return apply(Op::Abs, {x}) <= std::numeric_limits<float>::max(); }

}  // namespace

Exprs pieces_of(Builder& k, const Expr& number) {
  Exprs pieces;
  Expr rest = number * kScale;
  for (int i = 0; i < kPieces; ++i) {
    rest = k.let("rest", rest);
    pieces.push_back(k.let("piece", cast(kPieceScalar, rest)));
    rest = rest - cast(Scalar::F32, pieces.back());
  }
  return pieces;
}

// A matrix unit truncates its sums. So the small products go first, and each step's total is added outside the unit.
void multiply_pieces(Builder& k, const GemmStep& step) {
  const Shape shape = step.sums->constant_shape();
  const int64_t depth = step.left->constant_shape()[1] / kPieces;
  const Buffer partial = fragment_buffer("partial", Scalar::F32, shape);
  bool is_first = true;
  for (int rank = kPieces - 1; rank >= 0; --rank) {
    for (int left = 0; left <= rank; ++left) {
      k.gemm({step.left, {0, left * depth}, {shape[0], depth}},
             {step.right, {(rank - left) * depth, 0}, {depth, shape[1]}}, partial,
             {.accumulate = !std::exchange(is_first, false), .async = true});
    }
  }
  k.when(!step.continues, [&] { k.fill(step.sums, 0); });
  k.await_gemm(partial);
  k.parallel(shape, [&](const Exprs& at) { k.store(step.sums, at, load(step.sums, at) + load(partial, at)); });
}

void settle_pieces(Builder& k, const Buffer& sums, const Expr& depth,
                   FunctionRef<Exprs(const Exprs& at, const Expr& along)> factors) {
  const Shape shape = sums->constant_shape();
  const Buffer plain = fragment_buffer("plain", Scalar::F32, shape);
  const Buffer by_row = fragment_buffer("by_row", Scalar::F32, {shape[0]});
  const Buffer total = fragment_buffer("total", Scalar::F32, {1});
  k.parallel(shape, [&](const Exprs& at) { k.store(sums, at, load(sums, at) * (1 / (kScale * kScale))); });
  // Finite sums are now too small to overflow this one.
  k.reduce(Op::Add, sums, 1, by_row);
  k.reduce(Op::Add, by_row, 0, total);
  k.when(!is_finite(load(total, {0})), [&] {
    k.fill(plain, 0);
    k.loop(0, depth, 1, [&](const Expr& along) {
      k.parallel(shape, [&](const Exprs& at) {
        const Exprs both = factors(at, along);
        k.store(plain, at, apply(Op::Fma, {both[0], both[1], load(plain, at)}));
      });
    });
    k.parallel(shape, [&](const Exprs& at) {
      k.store(sums, at, select(is_finite(load(sums, at)), load(sums, at), load(plain, at)));
    });
  });
}

}  // namespace tile
