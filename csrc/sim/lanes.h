// Values as the simulator holds them, and arithmetic on one register of a whole wave.
#pragma once

#include <bit>
#include <cstdint>

#include "ir/expr.h"

namespace tile::sim {

// One scalar: an integer extended as its type does, or the bits of a floating-point number.
using Word = uint64_t;
// A set of a wave's lanes.
using Mask = uint64_t;

constexpr int kMaxLanes = 64;

constexpr Mask lane_bit(int lane) { return Mask{1} << lane; }
constexpr Mask first_lanes(int count) { return count == kMaxLanes ? ~Mask{0} : lane_bit(count) - 1; }
constexpr int first_lane(Mask lanes) { return std::countr_zero(lanes); }

// for (const int lane : LanesOf{mask})
struct LanesOf {
  Mask mask;

  LanesOf begin() const { return *this; }
  static LanesOf end() { return {0}; }
  int operator*() const { return first_lane(mask); }
  void operator++() { mask &= mask - 1; }
  bool operator==(const LanesOf&) const = default;
};

double to_real(Scalar scalar, Word word);
Word from_real(Scalar scalar, double value);
// What a register holds before its first write: NaN, or an integer unlikely to pass for a result.
Word poison(Scalar scalar);

// out = op(a, b, c) in each of `lanes` lanes, on operands of type `scalar`. Any bits are safe, since idle lanes hold
// leftovers.
void compute(Op op, Scalar scalar, int lanes, Word* out, const Word* a, const Word* b, const Word* c);
void convert(Scalar from, Scalar to, int lanes, Word* out, const Word* in);
// Whether the exact result of Add, Sub, Mul, ShiftLeft or Cast lies outside `scalar`, which is i32 or i64.
bool overflows(Op op, Scalar scalar, int64_t a, int64_t b);

}  // namespace tile::sim
