// Lets values take over memory whose contents nobody needs any more, so that a scatter into a cache, or an optimiser's
// step, writes in place.
#pragma once

#include "graph/fusion.h"

namespace tile::graph {

// For each value, the one whose memory it lives in. Removes the groups that would only have copied.
ValueIds place_values(const Lowered& lowered, const Roots& roots, std::vector<Group>& groups);

}  // namespace tile::graph
