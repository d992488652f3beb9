#pragma once

#include "ir/program.h"

namespace tile {

// Tile operations may not sit under a test of the thread's index. But where such a branch holds only tile operations
// that do not care which threads run them, the whole block can run its arms, one after the other. This makes it so.
void share_team_work(Kernel& kernel);

}  // namespace tile
