#pragma once

#include "ir/builder.h"

namespace tile {

// One step along k, whose tiles are loaded. The sums may be those of the product's transpose.
struct GemmStep {
  Buffer left;
  Buffer right;
  Buffer sums;
  Expr depth;       // where it starts along k
  Expr continues;   // whether `sums` holds earlier steps
  Exprs origin;     // the batch, row and column of the product at which the tile starts
  int row_dim = 0;  // the dimension of `sums` that goes with the product's rows
};

}  // namespace tile
