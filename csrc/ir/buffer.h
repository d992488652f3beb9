#pragma once

#include <optional>
#include <string>
#include <vector>

#include "ir/expr.h"
#include "layout/layout.h"

namespace tile {

enum class Scope : uint8_t {
  Global,    // device memory. Reads outside the shape give zero and writes there are dropped
  Shared,    // one per block
  Fragment,  // one per block, spread over its threads' registers. Tile IR only
  Local,     // one per thread
};

// Two buffers are the same only if they are one node. On-chip buffers need no declaration: they exist throughout the
// kernel that uses them, start undefined, and must be indexed within their shape.
//
// Tile IR gives one index per dimension. Thread IR gives a single one, the offset in elements from the start of the
// buffer (i64 for a global buffer), and a vector access covers consecutive elements from there.
struct BufferNode {
  std::string name;
  Scalar scalar = Scalar::F32;
  Scope scope = Scope::Global;
  Exprs shape;                   // i32 or i64; constant unless global
  Exprs strides;                 // global only: i64 elements, not negative
  int64_t alignment = 1;         // of the first element, in bytes
  bool spans_cluster = false;    // a fragment that the blocks of a cluster hold together
  bool by_wave = false;          // shared memory in which each wave has its own part, and orders its own accesses
  std::optional<Layout> layout;  // shared buffers and fragments, once inferred
  int64_t address = -1;          // a shared buffer's byte offset in the block's memory, once planned
  Expr outside;                  // global only: a constant for reads outside the shape to give in place of zero
  Buffer base;                   // of a view: the buffer whose storage this one names. Tile IR only

  // A global buffer that starts at address zero, for kernels that compute addresses. It needs no declaration.
  bool is_absolute() const { return scope == Scope::Global && address == 0; }
  int rank() const { return static_cast<int>(shape.size()); }
  Shape constant_shape() const;
  // On-chip size, padding included.
  int64_t bytes() const;
};

Buffer make_buffer(BufferNode node);
Buffer global_buffer(std::string name, Scalar scalar, Exprs shape, const Exprs& strides, int64_t alignment);
// Row-major and 16-byte aligned.
Buffer dense_global_buffer(std::string name, Scalar scalar, const Exprs& shape);
Buffer shared_buffer(std::string name, Scalar scalar, const Shape& shape);
Buffer fragment_buffer(std::string name, Scalar scalar, const Shape& shape);
Buffer local_buffer(std::string name, Scalar scalar, const Shape& shape = {1});
Buffer with_layout(const Buffer& buffer, Layout layout);
// The bytes of `base` in row-major order, as other elements or in another shape. A global base must be dense.
Buffer view_of(const Buffer& base, std::string name, Scalar scalar, const Exprs& shape);

// Where an element lies, in elements from the first.
Expr element_offset(const Buffer& buffer, const Exprs& indices);

// A box of constant size.
struct Region {
  Buffer buffer;
  Exprs origin;
  Shape extents;

  Region() = default;
  Region(const Buffer& whole);
  // With fewer extents than the rank, the leading ones are 1.
  Region(Buffer buffer, Exprs origin, Shape extents);

  bool is_whole() const;
  // The dimensions whose extent is not 1. A copy pairs these in order.
  std::vector<int> spanned_dims() const;
  Shape spanned_extents() const;
  // The buffer's indices of the element at `position` along the spanned dimensions.
  Exprs indices(const Exprs& position) const;
};

}  // namespace tile
