#include "kernels/random.h"

#include <cmath>
#include <numbers>

namespace tile {
namespace {

Expr u64(uint64_t value) { return constant(Scalar::U64, static_cast<int64_t>(value)); }
Expr u32(uint32_t value) { return constant(Scalar::U32, value); }
Expr shifted_right(const Expr& bits, int count) { return apply(Op::ShiftRight, {bits, count}); }

Expr fold(Builder& b, const Expr& bits, int count) {
  const Expr named = b.let("bits", bits);
  return named ^ shifted_right(named, count);
}

int precision_of(Scalar scalar) {
  switch (scalar) {
    case Scalar::BF16: return 8;
    case Scalar::F16: return 11;
    case Scalar::F32: return 24;
    case Scalar::F64: return 53;
    default: fail("random numbers are f16, bf16, f32 or f64, not {}", name_of(scalar));
  }
}

}  // namespace

Expr random_bits(Builder& b, const Expr& seed, const Expr& index) {
  const Expr state = cast(Scalar::U64, seed) + (cast(Scalar::U64, index) + u64(1)) * u64(0x9E3779B97F4A7C15);
  const Expr once = fold(b, state, 30) * u64(0xBF58476D1CE4E5B9);
  const Expr twice = fold(b, once, 27) * u64(0x94D049BB133111EB);
  return b.let("random", fold(b, twice, 31));
}

Expr random_uniform(Scalar scalar, const Expr& bits) {
  const int precision = precision_of(scalar);
  const Expr count = shifted_right(bits, 64 - precision);
  const Expr real = scalar == Scalar::F64 ? cast(scalar, count) : cast(Scalar::F32, cast(Scalar::I32, count));
  return real * std::ldexp(1.0, -precision);
}

// Box and Muller's transform.
Expr random_normal(Builder& b, Scalar scalar, const Expr& bits) {
  const bool is_wide = scalar == Scalar::F64;
  const Scalar real = is_wide ? scalar : Scalar::F32;
  const Expr other_bits = is_wide ? random_bits(b, bits, 0) : apply(Op::ShiftLeft, {bits, 32});
  const Expr radius = apply(Op::Sqrt, {-2 * apply(Op::Log, {1 - random_uniform(real, bits)})});
  return radius * apply(Op::Cos, {2 * std::numbers::pi * random_uniform(real, other_bits)});
}

// A row's word and a column's cost one addition each in an unrolled loop, whichever way the matrix lies in registers.
Expr random_in_matrix(Builder& b, const Expr& seed, const Expr& row, const Expr& column) {
  const Expr of_row = cast(Scalar::U32, row) * u32(0x9E3779B1) + cast(Scalar::U32, seed);
  const Expr of_column = cast(Scalar::U32, column) * u32(0x85EBCA77) + cast(Scalar::U32, shifted_right(seed, 32));
  return fold(b, (of_row ^ of_column) * u32(0x7FEB352D), 15) * u32(0x846CA68B);
}

}  // namespace tile
