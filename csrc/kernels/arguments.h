#pragma once

#include <string>
#include <vector>

#include "ir/builder.h"
#include "targets/target.h"

namespace tile {

// Division by a run-time constant as a multiplication and a shift.
struct Divisor {
  Expr value;
  Expr multiplier;
  Expr shift;

  // The quotient and remainder of an i32 that is not negative.
  std::pair<Expr, Expr> divide(Builder& b, const Expr& dividend) const;
};

Divisor select(const Expr& condition, const Divisor& then, const Divisor& otherwise);

// The index that a block should act as, out of `blocks`, so that those on one die have neighbouring ones.
Expr grouped_by_die(Builder& b, const Expr& block, const Expr& blocks, int dies);

// Declares a program's scalars, and keeps their values for the problem at hand. The program depends only on what the
// bounds say of them.
class Arguments {
 public:
  // Sizes leave room for a last tile to overhang without overflowing an i32.
  static constexpr int64_t kLargestSize = (int64_t{1} << 31) - (int64_t{1} << 20);

  Arguments(Program& program, std::vector<int64_t>& values) : program_(program), values_(values) {}

  Expr size(std::string name, int64_t value, int64_t least = 1, int64_t multiple_of = 1);
  Expr stride(std::string name, int64_t value, int64_t multiple_of = 1);
  // Between the rows of a tile. Where it pays, the program is also told whether it is short enough for all of a tile to
  // be within reach of one address.
  Expr row_stride(std::string name, int64_t value, int64_t multiple_of, const Target& target);
  Divisor divisor(const std::string& name, int64_t value);
  Expr real(std::string name, double value);  // f32
  Expr word(std::string name, uint32_t value);

 private:
  Expr add(std::string name, Scalar scalar, Bounds bounds, int64_t value);

  Program& program_;
  std::vector<int64_t>& values_;
};

}  // namespace tile
