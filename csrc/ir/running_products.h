#pragma once

#include <vector>

#include "ir/stmt.h"

namespace tile {

// The accumulators of asynchronous products that may still be running, oldest first.
using RunningProducts = std::vector<Buffer>;

// Shows each statement what may be running when it is reached. One in a loop may be shown more than once.
void follow_products(const Block& block, FunctionRef<void(const Stmt&, const RunningProducts&)> visitor);

}  // namespace tile
