#pragma once

#include "ir/buffer.h"

namespace tile {

// `stages` versions of a laid-out shared buffer, indexed by a new first dimension.
inline Buffer with_stages(const Buffer& buffer, int stages) {
  std::vector<int> dims = {Digit::kReplica};
  for (int dim = 0; dim < buffer->rank(); ++dim) dims.push_back(dim);
  BufferNode node = *buffer;
  node.shape.insert(node.shape.begin(), stages);
  node.layout = buffer->layout->select(dims).repeated(Axis::Offset, stages, 0);
  return make_buffer(std::move(node));
}

}  // namespace tile
