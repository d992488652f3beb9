// Runs a GPU's thread IR on the host and checks it.
#pragma once

#include <cstdint>
#include <vector>

#include "ir/program.h"
#include "targets/target.h"

namespace tile {

// A race, a read of unwritten memory, an access out of bounds, a misused barrier or a deadlock, with the kernel's line.
struct SimulationError : Error {
  using Error::Error;
};

// Runs every kernel of a lowered program, supplying its workspaces and its nonce. `scalars` and `tensors` follow
// Program::scalars and Program::tensors; a floating-point scalar is given as its bits.
void simulate(const Program& lowered, const Target& target, const std::vector<int64_t>& scalars,
              const std::vector<void*>& tensors);

}  // namespace tile
