#pragma once

#include "ir/program.h"

namespace tile {

// A thread may run any number of a parallel loop's points, so it cannot wait for others at one. This cuts such a loop
// in two around each barrier, with fragments to carry its variables across.
void split_at_barriers(Kernel& kernel);

}  // namespace tile
