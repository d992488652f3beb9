#pragma once

#include "graph/graph.h"

namespace tile::graph {

// Replaces each _foreach node with one node for each of its tensors, so that an optimiser's step on a parameter fuses
// like any other chain.
void expand_foreach(Graph& graph);

}  // namespace tile::graph
