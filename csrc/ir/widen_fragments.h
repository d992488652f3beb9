#pragma once

#include "ir/program.h"

namespace tile {

// Kernels in the wild index a fragment by the counter of a parallel loop that is longer than the fragment, and count on
// each point having an element. A fragment that is used only element by element grows to suit such loops.
void widen_fragments(Kernel& kernel);

}  // namespace tile
