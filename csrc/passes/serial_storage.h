// Where the tiles of a block live when it is one thread: all in its own memory, in the order that its products want.
#pragma once

#include "ir/walk.h"
#include "targets/target.h"

namespace tile::serial {

class Storage {
 public:
  Storage(const Block& body, const Target& target);

  // The shared buffer that stands in for a fragment or a shared buffer; any other buffer is its own. Operands of
  // products hold 16-bit floats as f32, so that each is converted once however often it is multiplied.
  const Buffer& home(const Buffer& buffer) const;
  // The dimension along which elements of a buffer are neighbours in memory, or -1.
  int contiguous_dim(const Buffer& buffer) const;
  // The same among the dimensions that a region spans.
  int contiguous_dim(const Region& region) const;

  // Sends every load and store to its buffer's home, converting as needed.
  void redirect(Block& body) const;

 private:
  void place(const Buffer& buffer, Layout layout, bool is_operand);

  BufferMap homes_;
};

}  // namespace tile::serial
