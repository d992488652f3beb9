#include "kernels/arguments.h"

#include <bit>

namespace tile {

std::pair<Expr, Expr> Divisor::divide(Builder& b, const Expr& dividend) const {
  const Bounds natural = {0, Arguments::kLargestSize};
  const Expr product = cast(Scalar::U64, cast(Scalar::U32, dividend)) * cast(Scalar::U64, multiplier);
  const Expr quotient =
      b.let("quotient", cast(Scalar::I32, apply(Op::ShiftRight, {product, cast(Scalar::U64, shift)})), natural);
  return {quotient, b.let("remainder", dividend - quotient * value, natural)};
}

Divisor select(const Expr& condition, const Divisor& then, const Divisor& otherwise) {
  return {select(condition, then.value, otherwise.value), select(condition, then.multiplier, otherwise.multiplier),
          select(condition, then.shift, otherwise.shift)};
}

Expr grouped_by_die(Builder& b, const Expr& block, const Expr& blocks, int dies) {
  if (dies == 1) return block;
  const Expr die = block % dies;
  return b.let("own", die * (blocks / dies) + minimum(die, blocks % dies) + block / dies,
               Bounds{0, Arguments::kLargestSize});
}

Expr Arguments::size(std::string name, int64_t value, int64_t least, int64_t multiple_of) {
  if (value > kLargestSize) fail("{} is {}, but the most that a kernel takes is {}", name, value, kLargestSize);
  return add(std::move(name), Scalar::I32, {least, kLargestSize, multiple_of}, value);
}

Expr Arguments::stride(std::string name, int64_t value, int64_t multiple_of) {
  return add(std::move(name), Scalar::I64, {.min = 0, .multiple_of = multiple_of}, value);
}

Expr Arguments::row_stride(std::string name, int64_t value, int64_t multiple_of, const Target& target) {
  constexpr int64_t kShort = int64_t{1} << 20;
  if (!target.buffer_accesses || value > kShort) return stride(std::move(name), value, multiple_of);
  return add(std::move(name), Scalar::I64, {0, kShort, multiple_of}, value);
}

Divisor Arguments::divisor(const std::string& name, int64_t value) {
  // Rounded up at this precision, the reciprocal fits 32 bits and is exact for every dividend below 2^31.
  const int shift = 31 + std::bit_width(static_cast<uint64_t>(value - 1));
  Expr divisor = size(name, value);
  Expr multiplier = add(name + "_multiplier", Scalar::U32, {}, ceil_div(int64_t{1} << shift, value));
  return {std::move(divisor), std::move(multiplier), add(name + "_shift", Scalar::U32, {}, shift)};
}

Expr Arguments::real(std::string name, double value) {
  values_.push_back(std::bit_cast<uint32_t>(static_cast<float>(value)));
  return program_.scalars.emplace_back(data_variable(std::move(name), Scalar::F32));
}

Expr Arguments::word(std::string name, uint32_t value) { return add(std::move(name), Scalar::U32, {}, value); }

Expr Arguments::add(std::string name, Scalar scalar, Bounds bounds, int64_t value) {
  ensure(bounds.min <= value && value % bounds.multiple_of == 0, "an argument keeps what its bounds promise");
  values_.push_back(value);
  return program_.scalars.emplace_back(scalar == Scalar::U32 ? data_variable(std::move(name), scalar)
                                                             : variable(std::move(name), scalar, bounds));
}

}  // namespace tile
