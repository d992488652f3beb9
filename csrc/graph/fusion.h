// The passes that turn fallbacks into kernels. Each keeps the steps in an order that can run.
#pragma once

#include "graph/plan.h"

namespace tile::graph {

// Finds the matrix products, and moves into each an activation that is its only reader, even by way of a reshape.
void fuse_products(Plan& plan);

// Gathers connected pointwise nodes of one shape into chains, which store only what is read outside them. Every
// fallback that is left has its reason afterwards.
void fuse_chains(Plan& plan);

}  // namespace tile::graph
