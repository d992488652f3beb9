#pragma once

#include <array>
#include <string>
#include <vector>

#include "ir/stmt.h"

namespace tile {

// What the copy engine is told of a global buffer. Dimensions come innermost first; elements outside them load as zero.
struct TensorMap {
  Buffer buffer;
  std::vector<int> dims;  // the buffer's dimension behind each of the map's; the first has stride 1
  Shape box;
  int swizzle_bytes = 0;  // 0, 32, 64 or 128

  bool operator==(const TensorMap&) const = default;
};

struct Kernel {
  std::string name;                      // any text
  std::array<Expr, 3> grid = {1, 1, 1};  // in blocks, from the program's scalars. An empty grid launches nothing
  int threads = 128;
  int cluster = 1;          // blocks that run together; divides grid[0]
  int blocks_per_unit = 1;  // how many should fit on one multiprocessor at once: divides registers and shared memory
  Block body;

  // Set by passes. The parameters of the machine code are the tensor maps, then the pointers, then the scalars.
  std::vector<TensorMap> tensor_maps;
  std::vector<Buffer> pointers;
  Exprs scalars;
  int64_t shared_bytes = 0;
  bool overlaps_predecessor = false;  // runs AwaitPredecessor, so it may be launched before the last kernel has ended
  bool cooperative = false;           // runs GridBarrier, so all its blocks must be launched together
};

// What one call runs: kernels, in order. No buffer that is written may overlap another.
struct Program {
  Exprs scalars;                   // variables the caller gives values for
  std::vector<Buffer> tensors;     // global buffers the caller gives addresses for
  std::vector<Buffer> workspaces;  // dense global buffers that last for one call and start undefined
  Expr nonce;                      // optional i64 variable: random, never zero, and new for each call
  std::vector<Kernel> kernels;
};

}  // namespace tile
