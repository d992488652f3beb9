// One algebra says where the elements of a tile live, be that in registers or in shared memory.
//
// Write each hardware index (register, thread, block of a cluster, memory offset) as a mixed-radix number. Every digit
// then moves along one dimension of the tile by a fixed stride, and a place holds the element that its digits add up
// to. The 16x8 accumulator of mma.sync, least significant digit first:
//
//   register = (2: column += 1) (2: row += 8)
//   thread   = (4: column += 2) (8: row += 1)
//
// Register 3 of thread 6 has digits (1, 1) and (2, 1), so it holds row 8 + 1, column 1 + 4.
//
// Radices are any integers, which is all that a width of 176 or three warpgroups need. A digit that moves nowhere
// replicates the tile. The digits of one dimension nest without gaps or overlap; where they reach past the shape, the
// excess is padding and users of the layout mask it. A memory layout has only offset digits and may end with a swizzle.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "support/arithmetic.h"

namespace tile {

enum class Axis : uint8_t { Register, Thread, Block, Offset };

struct Digit {
  static constexpr int kReplica = -1;

  Axis axis = Axis::Register;
  int64_t extent = 1;
  int dim = kReplica;
  int64_t stride = 0;

  bool operator==(const Digit&) const = default;
};

// Permutes each group of `chunks` runs of `unit` elements: a run's number is XORed with that of its `line`.
struct Swizzle {
  int64_t unit = 1;
  int64_t chunks = 1;
  int64_t line = 1;

  bool operator==(const Swizzle&) const = default;

  template <class Integer>
  Integer apply(const Integer& offset) const {
    if (chunks == 1) return offset;
    const int64_t group = unit * chunks;
    return offset / group * group + ((offset / unit % chunks) ^ (offset / line % chunks)) * unit + offset % unit;
  }
};

class Layout {
 public:
  // Within an axis, digits come least significant first. Throws unless those of each dimension nest and cover it.
  Layout(Shape shape, const std::vector<Digit>& digits, Swizzle swizzle = {});

  // Dense memory with `order[0]` as the contiguous dimension.
  static Layout dense(const Shape& shape, const std::vector<int>& order);
  static Layout row_major(const Shape& shape);

  const Shape& shape() const { return shape_; }
  int rank() const { return static_cast<int>(shape_.size()); }
  // Canonical: sorted by axis, neighbours merged, none of extent one. Equal maps have equal digits.
  const std::vector<Digit>& digits() const { return digits_; }
  std::vector<Digit> digits(Axis axis) const;
  const Swizzle& swizzle() const { return swizzle_; }
  bool operator==(const Layout&) const = default;

  // How many registers, threads, blocks or memory cells the layout spans.
  int64_t size(Axis axis) const;
  // The extent that the digits reach: more than shape()[dim] where there is padding.
  int64_t padded_extent(int dim) const;
  bool is_padded() const;
  bool is_replicated() const;

  // What `index` on one axis adds to the coordinates. Integer is int64_t or an IR expression.
  template <class Integer>
  std::vector<Integer> coordinates(Axis axis, const Integer& index) const {
    std::vector<Integer> result(shape_.size(), Integer(0));
    for_each_digit(axis, index, [&](const Digit& digit, const Integer& value) {
      if (digit.dim != Digit::kReplica) result[digit.dim] = result[digit.dim] + value * digit.stride;
    });
    return result;
  }

  // Which copy of its elements `index` holds; zero for exactly one of them.
  template <class Integer>
  Integer replica(Axis axis, const Integer& index) const {
    Integer result(0);
    for_each_digit(axis, index, [&](const Digit& digit, const Integer& value) {
      if (digit.dim == Digit::kReplica) result = result * digit.extent + value;
    });
    return result;
  }

  // The inverse: the index on `axis` of the first place that holds an element, swizzled if it is an offset.
  template <class Integer>
  Integer index(Axis axis, const std::vector<Integer>& coordinates) const {
    Integer result(0);
    int64_t weight = 1;
    for (const Digit& digit : digits_) {
      if (digit.axis != axis) continue;
      if (digit.dim != Digit::kReplica) {
        const Integer value = coordinates[digit.dim] / digit.stride;
        const bool leading = digit.stride * digit.extent == padded_extent(digit.dim);
        result = result + (leading ? value : value % digit.extent) * weight;
      }
      weight *= digit.extent;
    }
    return axis == Axis::Offset ? swizzle_.apply(result) : result;
  }

  // The tile repeated `count` times along `dim` (or copied, for kReplica), by a new leading digit of `axis`.
  Layout repeated(Axis axis, int64_t count, int dim) const;
  // Dimension i of the result is dimension dims[i] of this, or a new one of extent 1 for kReplica. Over a dimension
  // that is left out, registers collapse and threads become replicas: the layout of a reduction or a broadcast operand.
  Layout select(const std::vector<int>& dims) const;
  // The corner of the tile with these extents, if every thread keeps an equal share of it.
  std::optional<Layout> corner(const Shape& extents) const;
  // What each block of the cluster holds, if that is all of the tile.
  std::optional<Layout> in_one_block() const;

  // A tile whose elements are copies of this one, arranged as `grid` says.
  Layout tiled(const Layout& grid) const;
  // The inverse: the grid that arranges `atom` into this layout, if there is one.
  std::optional<Layout> grid_of(const Layout& atom) const;
  // The same elements in each thread, with registers renumbered to run along `dim` first where they can.
  Layout running_along(int dim) const;

  // The lowest digit of an axis: consecutive indices hold `extent` elements along `dim`. Extent 1 if they do not.
  Digit run(Axis axis) const;

 private:
  template <class Integer, class Visitor>
  void for_each_digit(Axis axis, const Integer& index, const Visitor& visit) const {
    int64_t weight = 1;
    for (const Digit& digit : digits_) {
      if (digit.axis != axis) continue;
      visit(digit, index / weight % digit.extent);
      weight *= digit.extent;
    }
  }

  Shape shape_;
  std::vector<Digit> digits_;
  Swizzle swizzle_;
};

// `threads` threads (of each of `blocks` blocks) share a tile so that neighbours touch neighbouring runs of `run`
// elements along order[0], with as little padding as the counts allow. Blocks split order[0].
Layout spread(const Shape& shape, const std::vector<int>& order, int64_t run, int64_t threads, int64_t blocks = 1);

// A shared-memory tile as slabs of rows 32, 64 or 128 bytes wide, swizzled as the copy engine and the matrix units
// expect, with the widest rows that divide the tile. Dense where none does.
Layout swizzled_slabs(const Shape& shape, const std::vector<int>& order, int64_t element_bytes);

// How the coordinates of a loop pick an element of a tile: tile[d] = loop[dims[d]] + offsets[d], with the first term
// absent for kReplica.
struct Indexing {
  std::vector<int> dims;
  Shape offsets;
};

// For each register of `loop`, the register of `tile` in the same thread that holds the indexed element. Nothing if
// some thread lacks an element it needs.
std::optional<std::vector<int64_t>> local_registers(const Layout& loop, const Layout& tile, const Indexing& indexing);

}  // namespace tile
