#include "layout/layout.h"

#include <algorithm>
#include <functional>
#include <numeric>

#include "support/error.h"

namespace tile {
namespace {

bool continues(const Digit& low, const Digit& high) {
  return low.axis == high.axis && low.dim == high.dim && low.stride * low.extent == high.stride;
}

void check_nesting(const Shape& shape, const std::vector<Digit>& digits) {
  std::vector<Digit> by_stride = digits;
  std::ranges::sort(by_stride, {}, &Digit::stride);
  Shape reach(shape.size(), 1);
  for (const Digit& digit : by_stride) {
    if (digit.dim == Digit::kReplica) continue;
    if (digit.stride != reach[digit.dim]) fail("a layout's digits overlap or leave a gap in dimension {}", digit.dim);
    reach[digit.dim] *= digit.extent;
  }
  for (size_t dim = 0; dim < shape.size(); ++dim) {
    if (reach[dim] < shape[dim]) fail("a layout covers {} of a tile of {}", shape_text(reach), shape_text(shape));
  }
}

}  // namespace

Layout::Layout(Shape shape, const std::vector<Digit>& digits, Swizzle swizzle)
    : shape_(std::move(shape)), swizzle_(swizzle) {
  for (const Axis axis : {Axis::Register, Axis::Thread, Axis::Block, Axis::Offset}) {
    for (Digit digit : digits) {
      if (digit.axis != axis || digit.extent == 1) continue;
      if (digit.extent < 1 || digit.dim < Digit::kReplica || digit.dim >= rank()) {
        fail("a layout of rank {} has a digit of extent {} along dimension {}", rank(), digit.extent, digit.dim);
      }
      if (digit.dim == Digit::kReplica) digit.stride = 0;
      if (!digits_.empty() && continues(digits_.back(), digit)) {
        digits_.back().extent *= digit.extent;
      } else {
        digits_.push_back(digit);
      }
    }
  }
  check_nesting(shape_, digits_);
}

Layout Layout::dense(const Shape& shape, const std::vector<int>& order) {
  std::vector<Digit> digits;
  digits.reserve(order.size());
  for (const int dim : order) digits.push_back({Axis::Offset, shape[dim], dim, 1});
  return {shape, digits};
}

Layout Layout::row_major(const Shape& shape) {
  std::vector<int> order(shape.size());
  std::iota(order.rbegin(), order.rend(), 0);
  return dense(shape, order);
}

std::vector<Digit> Layout::digits(Axis axis) const {
  std::vector<Digit> result = digits_;
  std::erase_if(result, [&](const Digit& digit) { return digit.axis != axis; });
  return result;
}

int64_t Layout::size(Axis axis) const {
  int64_t count = 1;
  for (const Digit& digit : digits_) count *= digit.axis == axis ? digit.extent : 1;
  return count;
}

int64_t Layout::padded_extent(int dim) const {
  int64_t count = 1;
  for (const Digit& digit : digits_) count *= digit.dim == dim ? digit.extent : 1;
  return count;
}

bool Layout::is_padded() const {
  for (int dim = 0; dim < rank(); ++dim) {
    if (padded_extent(dim) != shape_[dim]) return true;
  }
  return false;
}

bool Layout::is_replicated() const { return padded_extent(Digit::kReplica) > 1; }

Layout Layout::repeated(Axis axis, int64_t count, int dim) const {
  Shape shape = shape_;
  std::vector<Digit> digits = digits_;
  digits.push_back({axis, count, dim, padded_extent(dim)});
  if (dim != Digit::kReplica) shape[dim] = padded_extent(dim) * count;
  return {shape, digits, swizzle_};
}

Layout Layout::select(const std::vector<int>& dims) const {
  Shape shape;
  for (const int dim : dims) shape.push_back(dim == Digit::kReplica ? 1 : shape_[dim]);
  std::vector<Digit> digits;
  for (Digit digit : digits_) {
    const auto kept = std::ranges::find(dims, digit.dim);
    const bool replicates = digit.dim == Digit::kReplica || kept == dims.end();
    if (replicates && digit.axis == Axis::Register) continue;
    digit.dim = replicates ? Digit::kReplica : static_cast<int>(kept - dims.begin());
    digits.push_back(digit);
  }
  return {shape, digits, swizzle_};
}

std::optional<Layout> Layout::corner(const Shape& extents) const {
  if (!std::ranges::equal(extents, shape_, std::less_equal())) return std::nullopt;
  std::vector<Digit> digits = digits_;
  for (Digit& digit : digits) {
    if (digit.dim == Digit::kReplica || extents[digit.dim] == shape_[digit.dim]) continue;
    const int64_t extent = extents[digit.dim];
    const int64_t reach = digit.stride * digit.extent;
    if (reach <= extent && extent % reach == 0) continue;
    if (digit.axis != Axis::Register || (extent > digit.stride && (extent > reach || extent % digit.stride != 0))) {
      return std::nullopt;
    }
    digit.extent = ceil_div(extent, digit.stride);
  }
  return Layout(extents, digits);
}

std::optional<Layout> Layout::in_one_block() const {
  std::vector<Digit> digits;
  for (const Digit& digit : digits_) {
    if (digit.axis == Axis::Block && digit.dim != Digit::kReplica) return std::nullopt;
    if (digit.axis != Axis::Block) digits.push_back(digit);
  }
  return Layout(shape_, digits, swizzle_);
}

Layout Layout::tiled(const Layout& grid) const {
  Shape shape = shape_;
  for (int dim = 0; dim < rank(); ++dim) shape[dim] *= grid.shape_[dim];
  std::vector<Digit> digits = digits_;
  for (Digit digit : grid.digits_) {
    if (digit.dim != Digit::kReplica) digit.stride *= shape_[digit.dim];
    digits.push_back(digit);
  }
  return {shape, digits};
}

std::optional<Layout> Layout::grid_of(const Layout& atom) const {
  if (atom.rank() != rank()) return std::nullopt;
  Shape shape = shape_;
  for (int dim = 0; dim < rank(); ++dim) {
    if (shape[dim] % atom.shape_[dim] != 0) return std::nullopt;
    shape[dim] /= atom.shape_[dim];
  }
  std::vector<Digit> rest = digits_;
  for (const Digit& wanted : atom.digits_) {
    const auto lowest = std::ranges::find(rest, wanted.axis, &Digit::axis);
    if (lowest == rest.end() || lowest->dim != wanted.dim || lowest->stride != wanted.stride ||
        lowest->extent % wanted.extent != 0) {
      return std::nullopt;
    }
    lowest->extent /= wanted.extent;
    lowest->stride *= wanted.extent;
    if (lowest->extent == 1) rest.erase(lowest);
  }
  for (Digit& digit : rest) {
    if (digit.dim != Digit::kReplica) digit.stride /= atom.shape_[digit.dim];
  }
  return Layout(shape, rest);
}

Layout Layout::running_along(int dim) const {
  std::vector<Digit> digits = digits_;
  const auto run = std::ranges::find_if(digits, [&](const Digit& digit) {
    return digit.axis == Axis::Register && digit.dim == dim && digit.stride == 1;
  });
  if (run != digits.end()) std::rotate(digits.begin(), run, run + 1);
  return {shape_, digits};
}

Digit Layout::run(Axis axis) const {
  const auto lowest = std::ranges::find(digits_, axis, &Digit::axis);
  return lowest != digits_.end() && lowest->stride == 1 ? *lowest : Digit{axis, 1, rank() - 1, 1};
}

}  // namespace tile
