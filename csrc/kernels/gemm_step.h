#pragma once

#include <functional>

#include "ir/builder.h"

namespace tile {

// The kernel multiplies a left tile by a right one. Those are of a and b, or of their transposes in the other order.
struct Sides {
  bool swapped = false;

  // From what goes with the product's rows and with its columns, or back.
  template <class Item>
  std::vector<Item> operator()(const Item& first, const Item& second) const {
    return swapped ? std::vector<Item>{second, first} : std::vector<Item>{first, second};
  }
};

// How a block reads the operands of one tile of the result.
struct GemmLoads {
  using Load = std::function<void(Builder&, const Expr& depth, const Buffer& tile)>;

  Load a;
  Load b;
  Expr steps;  // optional, where tiles differ in depth. Zero skips the tile
};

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
