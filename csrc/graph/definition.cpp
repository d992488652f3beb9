#include "graph/definition.h"

#include <algorithm>

namespace tile::graph {

std::optional<std::vector<int>> Strided::dense_order() const {
  std::vector<int> order;
  Size stride = 1;
  const auto wanted = std::ranges::count_if(sizes, [](const Size& size) { return size != 1; });
  while (std::ssize(order) < wanted) {
    int dim = rank() - 1;
    while (dim >= 0 && (sizes[dim] == 1 || strides[dim] != stride || std::ranges::contains(order, dim))) --dim;
    if (dim < 0) return std::nullopt;
    order.insert(order.begin(), dim);
    stride = stride * sizes[dim];
  }
  return order;
}

bool Strided::lies_like(const Strided& other) const {
  if (scalar != other.scalar || device != other.device || sizes != other.sizes || offset != other.offset) return false;
  for (int dim = 0; dim < rank(); ++dim) {
    if (sizes[dim] != 1 && strides[dim] != other.strides[dim]) return false;
  }
  return true;
}

Index offset_of(const Strided& layout, const Indices& at) {
  Index offset = layout.offset;
  const size_t surplus = at.size() - layout.sizes.size();
  for (int dim = 0; dim < layout.rank(); ++dim) {
    if (layout.sizes[dim] != 1) offset = offset + at[surplus + dim] * layout.strides[dim];
  }
  return offset;
}

Sizes strides_in_order(const Sizes& sizes, const std::vector<int>& order) {
  Sizes strides(sizes.size(), 1);
  Size stride = 1;
  for (size_t i = order.size(); i-- > 0;) {
    strides[order[i]] = stride;
    stride = stride * sizes[order[i]];
  }
  return strides;
}

const Strided& Lowered::layout(ValueId id) const {
  const std::optional<Strided>& found = (*this)[id].layout;
  if (!found) internal_error("a kernel's operand is not a strided tensor");
  return *found;
}

}  // namespace tile::graph
