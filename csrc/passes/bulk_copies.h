#pragma once

#include <optional>

#include "ir/program.h"

namespace tile {

// A copy between global and shared memory as boxes that the copy engine can move.
struct BulkPlan {
  TensorMap map;
  Shape box;     // along the copy's spanned dimensions
  Shape counts;  // boxes along each of them

  int64_t box_count() const { return element_count(counts); }
  // Where a box starts, along the spanned dimensions.
  Exprs position(const Expr& index) const;
};

// Adds the map to the kernel's, unless it is there.
size_t index_of(Kernel& kernel, const TensorMap& map);

// Nothing if the copy breaks one of the engine's rules. The boxes divide evenly among `sharers` blocks.
std::optional<BulkPlan> plan_bulk_copy(const Copy& copy, int sharers = 1);

}  // namespace tile
