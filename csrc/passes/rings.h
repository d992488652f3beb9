// Finding the shared buffers that a producer role can fill ahead of their users.
#pragma once

#include <vector>

#include "ir/dependence.h"
#include "ir/program.h"
#include "targets/target.h"

namespace tile {

// The life of one version of a ring's buffers, as positions in one block.
struct Turn {
  const Block* block = nullptr;
  std::vector<size_t> copies;  // one or more for each buffer
  size_t first_use = 0;
  size_t last_use = 0;  // for an asynchronous product, the wait that covers it
};

// Buffers that are filled and released together, and so share their barriers.
struct Ring {
  std::vector<Buffer> buffers;
  std::vector<bool> multicast;  // by buffer
  std::vector<Turn> turns;
  int stages = 1;
};

// Empty unless some pipelined loop gains.
std::vector<Ring> find_rings(const Kernel& kernel);

// What a thread other than the kernel's own could not work out for itself, or not ahead of time.
Dependence not_predictable(const Block& scope, const Block& kernel_body);

}  // namespace tile
