#pragma once

#include "reference.h"

namespace tile::testing {

// A valid tile program that mixes copies, parallel loops, products, reductions and control flow, the same for one seed.
Call random_call(uint32_t seed);

}  // namespace tile::testing
