#include "passes/memory_access.h"

#include <algorithm>

namespace tile {

Expr in_bounds(const Buffer& buffer, const Exprs& indices) {
  Expr inside = true;
  if (buffer->scope != Scope::Global) return inside;
  for (size_t dim = 0; dim < indices.size(); ++dim) {
    inside = inside && indices[dim] >= 0 && indices[dim] < buffer->shape[dim];
  }
  return inside;
}

std::optional<int> contiguous_dim(const Buffer& buffer, const std::vector<int>& among) {
  for (size_t i = among.size(); i-- > 0;) {
    const int dim = among[i];
    const bool adjacent = buffer->scope == Scope::Global
                              ? is_constant(buffer->strides[dim], 1)
                              : buffer->layout && buffer->layout->run(Axis::Offset).dim == dim;
    if (adjacent) return dim;
  }
  return std::nullopt;
}

std::vector<int> order_from(int innermost, int rank) {
  std::vector<int> order;
  for (int dim = rank; dim-- > 0;) order.insert(dim == innermost ? order.begin() : order.end(), dim);
  return order;
}

bool is_multiple(const Expr& value, int64_t factor) { return value->bounds.multiple_of % factor == 0; }

bool is_consecutive(const Expr& offset, const Expr& variable) { return !uses(offset - variable, variable); }

int64_t vector_width(const Buffer& buffer, const Expr& offset, const Expr& mask, const Expr& variable, int64_t extent,
                     const Target& target) {
  if (target.masked_vectors) return is_consecutive(offset, variable) ? extent : 1;
  if (buffer->scope == Scope::Local) return is_consecutive(offset, variable) && !uses(mask, variable) ? extent : 1;
  // The shared-memory plan aligns every buffer for the widest access.
  const int64_t widest_bytes =
      buffer->scope == Scope::Shared ? target.vector_bytes : std::min<int64_t>(target.vector_bytes, buffer->alignment);
  for (int64_t width = widest_bytes / byte_size(buffer->scalar); width > 1; width /= 2) {
    if (extent % width != 0) continue;
    const Expr group = extent == width ? Expr(0) : tile::variable("group", Scalar::I32, {0, extent / width - 1});
    const Expr lane = tile::variable("lane", Scalar::I32, {0, width - 1});
    const Expr first = substitute(offset, {variable}, {group * width + lane}) - lane;
    if (uses(first, lane) || !is_multiple(first, width)) continue;
    if (!uses(substitute(mask, {variable}, {group * width + lane}), lane)) return width;
  }
  return 1;
}

}  // namespace tile
