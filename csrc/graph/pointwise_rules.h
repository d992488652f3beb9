// What each pointwise operator computes, rounding where eager PyTorch does on the node's device.
#pragma once

#include "graph/lowering.h"

namespace tile::graph {

bool is_pointwise(const Node& node);
void lower_pointwise(Lowering& l);

}  // namespace tile::graph
