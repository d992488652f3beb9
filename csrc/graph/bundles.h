// Puts groups that are too small to fill the chip into one launch. It runs once values have their places, so it judges
// by the memory that each group reads and writes.
#pragma once

#include "graph/fusion.h"

namespace tile::graph {

// One kernel, or one fallback.
struct Bundle {
  // None depends on another. If there are several, all are pointwise or all multiply the same matrix.
  std::vector<Group> groups;
  // Reduces the few rows of that matrix, which each block then computes for itself.
  std::optional<Group> prologue;
};

// In an order that can run. `homes` are place_values'.
std::vector<Bundle> bundle_groups(const Lowered& lowered, const Roots& roots, const ValueIds& homes,
                                  std::vector<Group> groups);

ValueIds products_in(const Lowered& lowered, const Group& group);

// Whether one kernel can hold the sums of both products side by side.
bool can_pair(const Lowered& lowered, ValueId first, ValueId second);

// A tracer that has made the group's stores, with any products given by their kernel.
Tracer trace_group(const Lowered& lowered, const Roots& roots, const ValueIds& homes, const Group& group);

}  // namespace tile::graph
