// Filling a shared tile from global memory in two steps, with the threads' registers between them.
#pragma once

#include <optional>

#include "passes/team.h"

namespace tile {

// For a loop that only moves global elements into a shared tile that is contiguous along another dimension: a layout in
// which each thread holds small blocks, so that it can load and store vectors and turn them in its registers.
std::optional<Layout> transposing_layout(const Parallel& loop, const Team& team, const Target& target);

// Two parallel loops with layouts.
struct RegisterTrip {
  Stmt load;
  Stmt store;
};

// `fill` is a copy or a gather.
RegisterTrip through_registers(const Stmt& fill, const Team& team, const Target& target);

}  // namespace tile
