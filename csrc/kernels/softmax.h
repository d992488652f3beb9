#pragma once

#include "ir/program.h"

namespace tile {

// A softmax over rows that `cluster` blocks hold together in their registers, untuned and behind no operator yet. The
// program takes x and out, each dense and rows x `columns`, and the scalar rows.
Program build_softmax(Scalar element, int64_t columns, int cluster);

}  // namespace tile
