// Nests that do not have a launch to themselves.
#pragma once

#include "kernels/nest_body.h"

namespace tile {

// Appends another program's scalars, tensors and workspaces, but not its kernels.
void append_arguments(Program& program, const Program& other);

// One kernel with the blocks of all. They have the same threads, no clusters, and nothing to do with each other.
Kernel side_by_side(std::string name, std::vector<Kernel> kernels);

// The terms of a nest at points that another kernel visits. Each axis lies in one of that kernel's dimensions.
class HostedNest {
 public:
  // A Given term's value, from its number and the values of its indices.
  using Given = FunctionRef<Expr(int number, const Exprs& indices)>;

  // The nest's parameters and tensors are added to `arguments`.
  HostedNest(const Nest& nest, const NestProblem& problem, const Target& target, Program& arguments);

  // Makes the checks and stores at a point, which may overhang, and returns the Result terms.
  Exprs run(Builder& k, const Exprs& at, Given given) const;

 private:
  NestBody body_;
};

// The whole of a nest of `threads` threads' worth of rows, for every block of another kernel to repeat. All blocks keep
// what it stores to `tensor` in `panel`, a shared vector, and only the first makes the stores themselves.
Block nest_in_each_block(const Nest& nest, const NestProblem& problem, int threads, int tensor, const Buffer& panel,
                         const Target& target, Program& arguments);

}  // namespace tile
