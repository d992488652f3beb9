#pragma once

#include "ir/program.h"

namespace tile {

// Tile operations may not sit under a test of the thread's index. But where such a branch holds only tile operations
// that do not care which threads run them, the whole block can run its arms, one after the other. This makes it so.
// With a `grain`, branches that take whole groups of so many threads stay.
void share_team_work(Kernel& kernel, int grain = 0);

// Whether an integer or a condition follows from the thread's index alone.
bool is_thread_test(const Expr& condition);

}  // namespace tile
