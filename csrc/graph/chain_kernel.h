#pragma once

#include "graph/plan.h"
#include "kernels/pointwise.h"

namespace tile::graph {

// The program for a step that is a chain. Its tensors are the chain's, then the step's results. Its last scalars are
// the chain's host numbers, each an i64: an integer as it is, a real as the bits of a double.
Program build_chain(const Graph& graph, const Step& step, const PointwiseVariant& variant, const Target& target);

}  // namespace tile::graph
