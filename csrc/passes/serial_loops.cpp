#include "passes/serial_loops.h"

#include <algorithm>
#include <array>

namespace tile::serial {
namespace {

// Swaps the odd blocks of lanes of `upper` with the even ones of `lower`: two shuffles that every processor has.
void swap_blocks(Builder& b, Expr& upper, Expr& lower, int block) {
  std::array<Exprs, 2> parts;
  for (int lane = 0; lane < upper->type.lanes; lane += block) {
    for (const Expr& row : {upper, lower}) parts[lane / block % 2].push_back(slice(row, lane, block));
  }
  upper = b.let("upper", concat(parts[0]));
  lower = b.let("lower", concat(parts[1]));
}

}  // namespace

int64_t lanes_of(Scalar scalar, const Target& target) { return target.vector_bytes / std::max(byte_size(scalar), 4); }

void for_each_run(Builder& b, int64_t begin, int64_t end, int64_t width,
                  FunctionRef<void(const Expr& first, int64_t count)> body) {
  const int64_t runs = (end - begin) / width;
  if (runs == 1) body(begin, width);
  if (runs > 1) b.loop(0, runs, 1, [&](const Expr& run) { body(run * width + begin, width); });
  if (const int64_t rest = (end - begin) % width; rest != 0) body(end - rest, rest);
}

void for_each_box(Builder& b, const Shape& extents, const Shape& widths, int innermost,
                  FunctionRef<void(const Exprs& origin, const Shape& counts)> body) {
  const int rank = static_cast<int>(extents.size());
  Exprs origin(rank);
  Shape counts(rank);
  const auto nest = [&](const auto& self, int depth) -> void {
    if (depth == rank) return body(origin, counts);
    const int outer = depth < innermost ? depth : depth + 1;
    const int dim = depth + 1 == rank ? innermost : outer;
    for_each_run(b, 0, extents[dim], widths[dim], [&](const Expr& first, int64_t count) {
      origin[dim] = first;
      counts[dim] = count;
      self(self, depth + 1);
    });
  };
  nest(nest, 0);
}

Shape widths_along(size_t rank, int dim, int64_t lanes) {
  Shape widths(rank, 1);
  if (rank != 0) widths[dim] = lanes;
  return widths;
}

Exprs moved(Exprs point, int dim, const Expr& distance) {
  if (!point.empty()) point[dim] = point[dim] + distance;
  return point;
}

Exprs transposed(Builder& b, Exprs rows) {
  const int size = static_cast<int>(rows.size());
  for (int block = size / 2; block >= 1; block /= 2) {
    for (int row = 0; row < size; ++row) {
      if ((row & block) == 0) swap_blocks(b, rows[row], rows[row + block], block);
    }
  }
  return rows;
}

// A transposition that adds what each step brings together.
Expr row_sums(Builder& b, Exprs rows) {
  for (int block = static_cast<int>(rows.size()) / 2; block >= 1; block /= 2) {
    for (int row = 0; row < block; ++row) {
      swap_blocks(b, rows[row], rows[row + block], block);
      rows[row] = b.let("sums", rows[row] + rows[row + block]);
    }
  }
  return rows[0];
}

}  // namespace tile::serial
