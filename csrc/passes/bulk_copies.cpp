#include "passes/bulk_copies.h"

#include <algorithm>

#include "passes/memory_access.h"

namespace tile {
namespace {

// Limits of cuTensorMapEncodeTiled and cp.async.bulk.tensor.
constexpr int kMaxRank = 5;
constexpr int64_t kMaxBoxSide = 256;
constexpr int64_t kGlobalAlignment = 16;
constexpr int64_t kSharedAlignment = 128;
constexpr int64_t kRowsPerSwizzle = 8;

bool has_tensor_map(const Region& global, int inner, bool stores) {
  const Buffer& buffer = global.buffer;
  const int64_t unit = kGlobalAlignment / byte_size(buffer->scalar);
  if (!stores && buffer->outside.defined()) return false;
  if (buffer->rank() > kMaxRank || buffer->alignment % kGlobalAlignment != 0) return false;
  for (int dim = 0; dim < buffer->rank(); ++dim) {
    const bool fits_coordinate = global.origin[dim]->type == Scalar::I32 && buffer->shape[dim]->type == Scalar::I32;
    if (!fits_coordinate || buffer->shape[dim]->bounds.min < 1) return false;
    if (dim != inner && !is_multiple(buffer->strides[dim], unit)) return false;
    if (stores && global.origin[dim]->bounds.min < 0) return false;
  }
  return is_multiple(global.origin[inner], unit) && (!stores || is_multiple(buffer->shape[inner], unit));
}

}  // namespace

size_t index_of(Kernel& kernel, const TensorMap& map) {
  const auto found = std::ranges::find(kernel.tensor_maps, map);
  if (found != kernel.tensor_maps.end()) return found - kernel.tensor_maps.begin();
  kernel.tensor_maps.push_back(map);
  return kernel.tensor_maps.size() - 1;
}

Exprs BulkPlan::position(const Expr& index) const {
  Exprs result;
  int64_t weight = 1;
  for (size_t dim = 0; dim < box.size(); ++dim) {
    result.push_back(index / weight % counts[dim] * box[dim]);
    weight *= counts[dim];
  }
  return result;
}

std::optional<BulkPlan> plan_bulk_copy(const Copy& copy, int sharers) {
  const bool stores = copy.destination.buffer->scope == Scope::Global;
  const Region& global = stores ? copy.destination : copy.source;
  const Region& shared = stores ? copy.source : copy.destination;
  if (global.buffer->scope != Scope::Global || shared.buffer->scope != Scope::Shared ||
      global.buffer->scalar != shared.buffer->scalar) {
    return std::nullopt;
  }
  const std::vector<int> global_dims = global.spanned_dims();
  const std::vector<int> shared_dims = shared.spanned_dims();
  const Shape extents = shared.spanned_extents();
  const std::optional<int> inner = contiguous_dim(global.buffer, global_dims);
  if (!inner || extents.size() > 2 || !has_tensor_map(global, *inner, stores)) return std::nullopt;

  // The region must be whole rows of slabs, which run along the global buffer's contiguous dimension.
  const size_t along = *inner == global_dims[0] ? 0 : 1;
  const size_t down = 1 - along;
  const Layout& layout = *shared.buffer->layout;
  const std::vector<Digit> digits = layout.digits(Axis::Offset);
  for (size_t i = 0; i < extents.size(); ++i) {
    const int64_t slab = i == along ? digits[0].extent : 1;
    const bool whole = extents[i] % slab == 0 && (extents[i] == layout.shape()[shared_dims[i]] ||
                                                  is_multiple(shared.origin[shared_dims[i]], slab));
    if (!whole || digits[i == along ? 0 : 1].dim != shared_dims[i]) return std::nullopt;
  }
  const int64_t row_bytes = digits[0].extent * byte_size(shared.buffer->scalar);
  const bool swizzled = layout.swizzle().chunks > 1;
  if (digits[0].extent > kMaxBoxSide || row_bytes % kGlobalAlignment != 0) return std::nullopt;

  BulkPlan plan{{global.buffer, {*inner}, {digits[0].extent}, swizzled ? static_cast<int>(row_bytes) : 0},
                extents,
                Shape(extents.size(), 1)};
  plan.box[along] = digits[0].extent;
  plan.counts[along] = extents[along] / digits[0].extent;
  int64_t rows = 1;
  if (extents.size() == 2) {
    int64_t& pieces = plan.counts[down];
    const auto works = [&] {
      return extents[down] % pieces == 0 && extents[down] / pieces <= kMaxBoxSide && plan.box_count() % sharers == 0;
    };
    while (pieces < extents[down] && !works()) ++pieces;
    rows = plan.box[down] = extents[down] / pieces;
    plan.map.dims.push_back(global_dims[down]);
    plan.map.box.push_back(rows);
  }
  const auto is_aligned = [&](const Expr& count) {
    return swizzled ? is_multiple(count, kRowsPerSwizzle) : is_multiple(count * row_bytes, kSharedAlignment);
  };
  // Every box starts a whole number of patterns into its slab.
  const bool aligned = is_aligned(rows) && (extents.size() < 2 || (is_aligned(shared.origin[shared_dims[down]]) &&
                                                                   is_aligned(layout.shape()[shared_dims[down]])));
  if (!aligned || plan.box_count() % sharers != 0) return std::nullopt;
  for (int dim = global.buffer->rank(); dim-- > 0;) {
    if (global.extents[dim] != 1) continue;
    plan.map.dims.push_back(dim);
    plan.map.box.push_back(1);
  }
  return plan;
}

}  // namespace tile
