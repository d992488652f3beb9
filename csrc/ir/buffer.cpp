#include "ir/buffer.h"

#include <algorithm>

#include "support/error.h"

namespace tile {
namespace {

Buffer on_chip_buffer(std::string name, Scalar scalar, Scope scope, const Shape& shape) {
  if (std::ranges::any_of(shape, [](int64_t extent) { return extent <= 0; })) {
    fail("{} has shape {}, but a tile needs positive extents", name, shape_text(shape));
  }
  return make_buffer({.name = std::move(name),
                      .scalar = scalar,
                      .scope = scope,
                      .shape = Exprs(shape.begin(), shape.end()),
                      .alignment = byte_size(scalar)});
}

}  // namespace

Shape BufferNode::constant_shape() const {
  Shape extents;
  for (const Expr& extent : shape) {
    const std::optional<int64_t> value = as_integer(extent);
    if (!value) fail("the shape of {} is known only at run time; name a region of it", name);
    extents.push_back(*value);
  }
  return extents;
}

int64_t BufferNode::bytes() const {
  const bool in_memory = layout && scope != Scope::Fragment;
  return (in_memory ? layout->size(Axis::Offset) : element_count(constant_shape())) * byte_size(scalar);
}

Buffer make_buffer(BufferNode node) { return std::make_shared<const BufferNode>(std::move(node)); }

Buffer global_buffer(std::string name, Scalar scalar, Exprs shape, const Exprs& strides, int64_t alignment) {
  if (shape.size() != strides.size()) fail("{} has {} extents but {} strides", name, shape.size(), strides.size());
  BufferNode node{.name = std::move(name), .scalar = scalar, .shape = std::move(shape), .alignment = alignment};
  for (const Expr& stride : strides) node.strides.push_back(cast(Scalar::I64, stride));
  return make_buffer(std::move(node));
}

Buffer dense_global_buffer(std::string name, Scalar scalar, const Exprs& shape) {
  Exprs strides(shape.size(), constant(Scalar::I64, 1));
  for (size_t dim = shape.size(); dim-- > 1;) strides[dim - 1] = strides[dim] * cast(Scalar::I64, shape[dim]);
  return global_buffer(std::move(name), scalar, shape, strides, 16);
}

Buffer shared_buffer(std::string name, Scalar scalar, const Shape& shape) {
  return on_chip_buffer(std::move(name), scalar, Scope::Shared, shape);
}

Buffer fragment_buffer(std::string name, Scalar scalar, const Shape& shape) {
  return on_chip_buffer(std::move(name), scalar, Scope::Fragment, shape);
}

Buffer local_buffer(std::string name, Scalar scalar, const Shape& shape) {
  return on_chip_buffer(std::move(name), scalar, Scope::Local, shape);
}

Buffer with_layout(const Buffer& buffer, Layout layout) {
  BufferNode node = *buffer;
  node.layout = std::move(layout);
  return make_buffer(std::move(node));
}

Buffer view_of(const Buffer& base, std::string name, Scalar scalar, const Exprs& shape) {
  BufferNode node = *dense_global_buffer(std::move(name), scalar, shape);
  node.scope = base->scope;
  node.alignment = base->scope == Scope::Global ? base->alignment : byte_size(scalar);
  node.base = base->base ? base->base : base;
  if (node.scope != Scope::Global) node.strides.clear();
  return make_buffer(std::move(node));
}

Expr element_offset(const Buffer& buffer, const Exprs& indices) {
  ensure(static_cast<int>(indices.size()) == buffer->rank() && buffer->scope != Scope::Fragment,
         "an offset needs one index per dimension of a buffer in memory");
  if (buffer->scope == Scope::Global) {
    Expr offset = constant(Scalar::I64, 0);
    for (size_t dim = 0; dim < indices.size(); ++dim) {
      offset = offset + cast(Scalar::I64, indices[dim]) * buffer->strides[dim];
    }
    return offset;
  }
  Exprs narrow;
  for (const Expr& index : indices) narrow.push_back(cast(Scalar::I32, index));
  if (buffer->layout) return buffer->layout->index(Axis::Offset, narrow);
  return Layout::row_major(buffer->constant_shape()).index(Axis::Offset, narrow);
}

Region::Region(const Buffer& whole) : buffer(whole), origin(whole->shape.size(), 0), extents(whole->constant_shape()) {}

Region::Region(Buffer buffer, Exprs origin, Shape extents)
    : buffer(std::move(buffer)), origin(std::move(origin)), extents(std::move(extents)) {
  if (this->extents.size() < this->origin.size()) {
    this->extents.insert(this->extents.begin(), this->origin.size() - this->extents.size(), 1);
  }
}

bool Region::is_whole() const {
  for (size_t dim = 0; dim < extents.size(); ++dim) {
    if (!is_constant(origin[dim], 0) || !is_constant(buffer->shape[dim], extents[dim])) return false;
  }
  return true;
}

std::vector<int> Region::spanned_dims() const {
  std::vector<int> dims;
  for (size_t dim = 0; dim < extents.size(); ++dim) {
    if (extents[dim] != 1) dims.push_back(static_cast<int>(dim));
  }
  return dims;
}

Shape Region::spanned_extents() const {
  Shape spanned = extents;
  std::erase(spanned, 1);
  return spanned;
}

Exprs Region::indices(const Exprs& position) const {
  Exprs result = origin;
  size_t next = 0;
  for (const int dim : spanned_dims()) result[dim] = result[dim] + position.at(next++);
  return result;
}

}  // namespace tile
