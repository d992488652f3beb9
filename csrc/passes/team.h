#pragma once

#include "ir/builder.h"
#include "targets/target.h"

namespace tile {

// The threads that run a statement together: the whole block, or one role.
struct Team {
  int first = 0;
  int threads = 0;
  int barrier = 0;
  int wave_size = 0;

  static Team of_block(const Kernel& kernel, const Target& target);
  Team of_role(const Roles& split, size_t index) const;

  int waves() const { return static_cast<int>(ceil_div(threads, wave_size)); }
  bool has_whole_waves() const { return threads % wave_size == 0; }

  // Counted from the team's first.
  Expr thread() const;
  Expr wave() const;
  Expr lane() const { return thread() % wave_size; }

  void synchronize(Builder& b) const;
  // Runs `body` on one thread, always the same.
  void on_leader(Builder& b, Builder::Body body) const;
};

// The body of each role, or of the kernel if it has none.
void for_each_team(Kernel& kernel, const Target& target, FunctionRef<void(Block&, const Team&)> process);
// `rewrite` of ir/walk.h over a kernel, telling each statement who runs it.
void rewrite_by_team(Kernel& kernel, const Target& target, FunctionRef<void(Stmt&, Block&, const Team&)> replace);
void walk_by_team(Kernel& kernel, const Target& target, FunctionRef<void(Stmt&, const Team&)> visitor);

}  // namespace tile
