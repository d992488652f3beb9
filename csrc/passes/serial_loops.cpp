#include "passes/serial_loops.h"

#include <algorithm>

namespace tile::serial {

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

}  // namespace tile::serial
