// Statements. Scalar statements run on every thread; tile operations are collective over the threads that reach them
// and must not sit under a condition that differs between those threads.
//
// Thread IR keeps only Let, Store, If, serial For and Instruction.
#pragma once

#include <optional>
#include <variant>
#include <vector>

#include "ir/buffer.h"
#include "ir/instruction.h"
#include "support/error.h"

namespace tile {

struct Stmt;
using Block = std::vector<Stmt>;

// Evaluates `value` here. The variable is visible in the rest of the block. Copies of a statement may bind one variable
// in blocks that do not contain each other.
struct Let {
  Expr variable;
  Expr value;
};

enum class MemoryOrder : uint8_t { Relaxed, Acquire, Release, AcquireRelease, Sequential };

// Makes a store to global or shared memory replace each element, in one step, with combine(element, value).
struct Atomic {
  Op combine = Op::Add;  // Add, Min, Max or Exchange; on integers also And, Or or Xor
  MemoryOrder order = MemoryOrder::Relaxed;
  Buffer previous;  // optional: a local buffer of one element that gets the old value, or zero if nothing is stored
};

struct Store {
  Buffer buffer;
  Exprs indices;
  Expr value;
  Expr mask = true;        // a scalar, or one per lane on targets with masked vectors
  bool may_defer = false;  // part of an asynchronous copy: need not land before the next CopyAsyncWait
  std::optional<Atomic> atomic;
};

struct If {
  Expr condition;
  Block then;
  Block otherwise;
};

enum class LoopKind : uint8_t {
  Serial,
  Pipelined,   // means the same as Serial; copies to shared memory may run `stages - 1` iterations ahead
  Vectorized,  // from 0 to a constant by 1, with independent iterations
};

// for (variable = begin; variable < end; variable += step), with the bounds evaluated once and step > 0.
struct For {
  Expr variable;
  Expr begin;
  Expr end;
  Expr step;
  Block body;
  LoopKind kind = LoopKind::Serial;
  int stages = 0;
  Expr condition;  // optional, and reads only local buffers: the loop also ends if this is false before an iteration
  // Optional, in a loop from the block's index by the size of the grid: a global i32 that starts at zero and has no
  // other use. With it, a block may take whichever iteration is next, in place of its own.
  Buffer tickets;
};

// Ends this iteration of the innermost loop, or this point of a parallel one. Tile IR only.
struct Jump {
  bool leaves_loop = false;  // and the later iterations too, which a parallel loop cannot do
};

struct Instruction {
  Opcode opcode = Opcode::Barrier;
  Exprs outputs;
  Exprs inputs;
  std::vector<std::string> text;  // of a message: what comes before each input, and after the last
};

// Runs the body, scalar statements only, once for each point and in no particular order.
struct Parallel {
  Exprs variables;
  Shape extents;
  Block body;
  std::optional<Layout> layout;  // which thread runs which points, once inferred
};

enum class CopyMode : uint8_t {
  Blocking,
  Async,  // global to shared. Whoever sets this also commits, waits and synchronises
  Bulk,   // between global and shared by the copy engine. A load is issued by the one thread that reaches it
};

// Converts to the destination's type.
struct Copy {
  Region source;
  Region destination;
  CopyMode mode = CopyMode::Blocking;
  Expr mbarrier;           // a bulk load reports its bytes at this address
  bool multicast = false;  // each block of the cluster loads a share, for all of them
  // The load tells `mbarrier` of its bytes itself, and need not land before that phase ends. Threads move what the
  // copy engine cannot.
  bool announced = false;
};

// c = (accumulate ? c : 0) + op(a) * op(b), over the last two dimensions. c is a whole fragment; a and b are shared
// regions or whole fragments. Products and sums may be fused and reordered.
struct Gemm {
  Region a;  // M x K, or K x M if transposed
  Region b;  // K x N, or N x K if transposed
  Buffer c;
  bool transpose_a = false;
  bool transpose_b = false;
  Expr accumulate = true;
  bool async = false;    // leave a, b and c alone until a GemmWait covers it
  int instruction = -1;  // index in Target::matrix_instructions, once chosen; -1 for scalar multiply-adds
  bool tf32 = false;     // f32 operands may lose all but 10 bits of their fraction, where that is faster
};

// Waits for the last asynchronous product into `accumulator`, and those before it.
struct GemmWait {
  Buffer accumulator;  // absent in a wait that only frees operands
  int pending = 0;     // how many newer products may go on; passes work it out
};

// destination = combine(source over `dim`), also combined once with its old value if `accumulate`. Both are fragments
// of one type; the destination lacks `dim`.
struct Reduce {
  Buffer source;
  Buffer destination;
  int dim = 0;
  Op combine = Op::Add;  // Add, Mul, Min, Max, And, Or or Xor
  bool accumulate = false;
  Buffer scratch;  // shared memory for partial results, where the layout needs it
};

struct Role {
  int threads = 0;
  int registers = 0;  // per thread, or 0 to keep what the kernel was launched with
  Block body;
};

// Splits the block's threads, in order, among roles that run side by side. Only at the top level of a kernel.
struct Roles {
  std::vector<Role> roles;
};

struct Stmt {
  std::variant<Let, Store, If, For, Instruction, Parallel, Copy, Gemm, GemmWait, Reduce, Roles, Jump> node;
  Location where;

  template <class Node>
  Node* as() {
    return std::get_if<Node>(&node);
  }
  template <class Node>
  const Node* as() const {
    return std::get_if<Node>(&node);
  }
};

}  // namespace tile
