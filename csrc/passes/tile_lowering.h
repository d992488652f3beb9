// The parts of lower-tiles, one file for each kind of operation.
#pragma once

#include "ir/walk.h"
#include "passes/team.h"

namespace tile {

// Each fragment's share in one thread.
class RegisterFiles {
 public:
  const Buffer& of(const Buffer& fragment);
  // All of them as one value, which is how instructions name them.
  Expr whole(const Buffer& fragment);

 private:
  BufferMap files_;
};

struct TileLowering {
  Builder& b;
  Location where;
  Kernel& kernel;
  RegisterFiles& registers;
  const Team& team;
  const Target& target;

  // What the thread, and its block, add to the coordinates of its registers.
  Exprs thread_coordinates(const Layout& layout, const Expr& thread) const;
};

Exprs plus(Exprs a, const Exprs& b);

void lower_parallel(const TileLowering& context, Parallel loop);
void lower_copy(const TileLowering& context, const Copy& copy);
void lower_gemm(const TileLowering& context, const Gemm& gemm);
void lower_reduce(const TileLowering& context, const Reduce& reduce);

enum class Direction : uint8_t { Load, Store };

// Moves a fragment from or to the shared elements at `origin`, whose dimensions `dims` it spans, eight
// rows at a time, where the layouts and the target allow it.
bool can_move_matrices(const TileLowering& context, Direction direction, const Layout& fragment, const Buffer& shared,
                       const Exprs& origin, const std::vector<int>& dims);
void move_matrices(const TileLowering& context, Direction direction, const Buffer& fragment, const Buffer& shared,
                   const Exprs& origin, const std::vector<int>& dims);

}  // namespace tile
