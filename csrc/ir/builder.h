#pragma once

#include <string>
#include <vector>

#include "ir/program.h"

namespace tile {

struct GemmOptions {
  bool transpose_a = false;
  bool transpose_b = false;
  Expr accumulate = true;
  bool async = false;
  bool tf32 = false;
};

// Appends statements to a block. Each records its caller's line, for errors and for the simulator's reports.
class Builder {
 public:
  using Body = FunctionRef<void()>;
  using LoopBody = FunctionRef<void(const Expr&)>;
  using Here = Location;

  Builder() = default;
  // For passes and front ends: every statement is put down to `origin`.
  explicit Builder(Location origin) : origin_(origin) {}

  // Evaluates `value` here and now. Constants and variables come back as they are.
  Expr let(std::string name, const Expr& value, Here where = Location::current());
  // The same for an index that the caller knows more about than its expression shows.
  Expr let(std::string name, const Expr& value, Bounds promise, Here where = Location::current());
  // Converts `value` to the buffer's type.
  void store(const Buffer& buffer, Exprs indices, const Expr& value, Here where = Location::current());
  // The same, as an atomic update of the element. The second gives the value that the element had.
  void atomic(Op combine, const Buffer& buffer, Exprs indices, const Expr& value,
              MemoryOrder order = MemoryOrder::Relaxed, Here where = Location::current());
  Expr fetch_atomic(Op combine, const Buffer& buffer, Exprs indices, const Expr& value,
                    MemoryOrder order = MemoryOrder::Relaxed, Here where = Location::current());

  void when(const Expr& condition, Body then, Here where = Location::current());
  void when(const Expr& condition, Body then, Body otherwise, Here where = Location::current());
  void loop(const Expr& begin, const Expr& end, const Expr& step, LoopBody body, Here where = Location::current());
  // Runs `body` again and again, until it breaks.
  void repeat(Body body, Here where = Location::current());
  void break_loop(Here where = Location::current());
  void continue_loop(Here where = Location::current());
  void pipelined(const Expr& begin, const Expr& end, int stages, LoopBody body, Here where = Location::current());
  // A pipelined loop from 0 to `end` whose iterations the grid's `blocks` blocks share. See For::tickets.
  void shared_out(const Expr& end, const Expr& blocks, Buffer tickets, int stages, LoopBody body,
                  Here where = Location::current());
  void vectorized(int64_t lanes, LoopBody body, Here where = Location::current());
  void parallel(const Shape& extents, FunctionRef<void(const Exprs&)> body, Here where = Location::current());

  void copy(Region source, Region destination, Here where = Location::current());
  void fill(const Region& region, const Expr& value, Here where = Location::current());
  void gemm(Region a, Region b, Buffer c, const GemmOptions& options = {}, Here where = Location::current());
  void await_gemm(Buffer accumulator, Here where = Location::current());
  void reduce(Op combine, Buffer source, int dim, Buffer destination, bool accumulate = false,
              Here where = Location::current());

  void instruction(Opcode opcode, Exprs inputs = {}, Exprs outputs = {}, Here where = Location::current());
  // Print or Abort. `text` has one piece more than there are values.
  void message(Opcode opcode, std::vector<std::string> text, Exprs values = {}, Here where = Location::current());
  void append(Stmt stmt);
  void append(Block block);
  // What `body` appends, as a block of its own.
  Block nested(Body body);

  Block finish();

 private:
  void add(decltype(Stmt::node) node, Location where);
  void add_loop(For loop, LoopBody body, Location where);

  Block block_;
  Location origin_;
};

}  // namespace tile
