// Indices that stay linear through views.
//
// A kernel starts with a few long axes. To read a tensor that it computes on the spot, it divides an offset by that
// tensor's sizes. Where an axis straddles two dimensions, the axis is split in two, so no division reaches the kernel.
// At the end, neighbouring axes that every access steps through as one are merged again.
#pragma once

#include <utility>
#include <vector>

#include "graph/size.h"

namespace tile::graph {

// offset + the sum of coefficient * atom. No coefficient is negative.
struct Index {
  struct Term {
    int atom = 0;
    Size coefficient;

    bool operator==(const Term&) const = default;
  };

  std::vector<Term> terms;  // sorted by atom
  Size offset;

  Index(Size offset = 0) : offset(std::move(offset)) {}
  Index(int64_t offset) : offset(offset) {}
  bool operator==(const Index&) const = default;
  Size coefficient(int atom) const;
};

using Indices = std::vector<Index>;

Index operator+(Index a, const Index& b);
Index operator*(Index a, const Size& factor);

// One of the axes that a kernel starts with.
struct Span {
  Size extent;
  bool reduced = false;
  int part = 0;

  bool operator==(const Span&) const = default;
};

using Spans = std::vector<Span>;

// An atom runs from 0 to below its extent. It is an axis, or a value that the kernel computes.
class Atoms {
 public:
  struct Atom {
    Span span;
    Expr value;     // absent for an axis
    int high = -1;  // the axes that it was split into
    int low = -1;
  };

  const Atom& operator[](int atom) const { return atoms_[static_cast<size_t>(atom)]; }
  // From the outermost to the innermost.
  const std::vector<int>& axes() const { return axes_; }

  Index add_axis(const Span& span);
  Index add_value(const Expr& value, const Size& extent);
  // The same index in the axes as they are now.
  Index current(const Index& index) const;
  // The quotient and remainder, unless they are not linear.
  std::optional<std::pair<Index, Index>> divide(const Index& dividend, const Size& divisor);
  bool is_linear(const Index& index) const;
  // The largest value that it takes.
  Size last(const Index& index) const;

 private:
  bool split_across(const Index& index, const Size& divisor);

  std::vector<Atom> atoms_;
  std::vector<int> axes_;
};

}  // namespace tile::graph
