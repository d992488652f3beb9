#include "ir/builder.h"

#include <numeric>
#include <utility>

namespace tile {
namespace {

For counted_loop(const Expr& begin, const Expr& end, const Expr& step) {
  const bool wide = begin->type == Scalar::I64 || end->type == Scalar::I64 || step->type == Scalar::I64;
  const Scalar scalar = wide ? Scalar::I64 : Scalar::I32;
  const Bounds bounds = {begin->bounds.min, std::max(end->bounds.max - 1, begin->bounds.min),
                         std::gcd(begin->bounds.multiple_of, step->bounds.multiple_of)};
  return {variable("i", scalar, bounds), cast(scalar, begin), cast(scalar, end), cast(scalar, step)};
}

}  // namespace

Expr Builder::let(std::string name, const Expr& value, Here where) {
  if (value->op == Op::Constant || value->op == Op::Variable) return value;
  Expr bound = variable_for(std::move(name), value);
  add(Let{bound, value}, where);
  return bound;
}

Expr Builder::let(std::string name, const Expr& value, Bounds promise, Here where) {
  if (value->op == Op::Constant) return value;
  Expr bound = variable(std::move(name), value->type.scalar, promise);
  add(Let{bound, value}, where);
  return bound;
}

void Builder::store(const Buffer& buffer, Exprs indices, const Expr& value, Here where) {
  const bool is_integer_literal = value->op == Op::Constant && value->type == Scalar::I32;
  const bool folds = is_integer_literal && is_float(buffer->scalar);
  add(Store{buffer, std::move(indices), folds ? constant(buffer->scalar, value->integer) : cast(buffer->scalar, value)},
      where);
}

void Builder::atomic(Op combine, const Buffer& buffer, Exprs indices, const Expr& value, MemoryOrder order,
                     Here where) {
  store(buffer, std::move(indices), value, where);
  block_.back().as<Store>()->atomic = Atomic{combine, order};
}

Expr Builder::fetch_atomic(Op combine, const Buffer& buffer, Exprs indices, const Expr& value, MemoryOrder order,
                           Here where) {
  const Buffer previous = local_buffer("previous", buffer->scalar);
  store(buffer, std::move(indices), value, where);
  block_.back().as<Store>()->atomic = Atomic{combine, order, previous};
  return let("previous", load(previous, {0}), where);
}

void Builder::when(const Expr& condition, Body then, Here where) {
  when(condition, then, [] {}, where);
}

void Builder::when(const Expr& condition, Body then, Body otherwise, Here where) {
  if (const std::optional<int64_t> known = as_integer(condition)) {
    (*known != 0 ? then : otherwise)();
    return;
  }
  add(If{condition, nested(then), nested(otherwise)}, where);
}

void Builder::loop(const Expr& begin, const Expr& end, const Expr& step, LoopBody body, Here where) {
  add_loop(counted_loop(begin, end, step), body, where);
}

void Builder::repeat(Body body, Here where) {
  loop(0, std::numeric_limits<int64_t>::max(), 1, [&](const Expr&) { body(); }, where);
}

void Builder::break_loop(Here where) { add(Jump{true}, where); }

void Builder::continue_loop(Here where) { add(Jump{false}, where); }

void Builder::pipelined(const Expr& begin, const Expr& end, int stages, LoopBody body, Here where) {
  For loop = counted_loop(begin, end, 1);
  loop.kind = LoopKind::Pipelined;
  loop.stages = stages;
  add_loop(std::move(loop), body, where);
}

void Builder::shared_out(const Expr& end, const Expr& blocks, Buffer tickets, int stages, LoopBody body, Here where) {
  For loop = counted_loop(block_index(), end, blocks);
  loop.kind = LoopKind::Pipelined;
  loop.stages = stages;
  loop.tickets = std::move(tickets);
  add_loop(std::move(loop), body, where);
}

void Builder::vectorized(int64_t lanes, LoopBody body, Here where) {
  if (lanes == 1) {
    body(0);
    return;
  }
  For loop = counted_loop(0, lanes, 1);
  loop.kind = LoopKind::Vectorized;
  add_loop(std::move(loop), body, where);
}

void Builder::parallel(const Shape& extents, FunctionRef<void(const Exprs&)> body, Here where) {
  Parallel loop{.extents = extents};
  for (const int64_t extent : extents) loop.variables.push_back(variable("p", Scalar::I32, {0, extent - 1}));
  loop.body = nested([&] { body(loop.variables); });
  add(std::move(loop), where);
}

void Builder::copy(Region source, Region destination, Here where) {
  add(Copy{std::move(source), std::move(destination)}, where);
}

void Builder::fill(const Region& region, const Expr& value, Here where) {
  parallel(
      region.spanned_extents(), [&](const Exprs& at) { store(region.buffer, region.indices(at), value, where); },
      where);
}

void Builder::gemm(Region a, Region b, Buffer c, const GemmOptions& options, Here where) {
  add(Gemm{std::move(a), std::move(b), std::move(c), options.transpose_a, options.transpose_b, options.accumulate,
           options.async, -1, options.tf32},
      where);
}

void Builder::await_gemm(Buffer accumulator, Here where) { add(GemmWait{std::move(accumulator)}, where); }

void Builder::reduce(Op combine, Buffer source, int dim, Buffer destination, bool accumulate, Here where) {
  add(Reduce{std::move(source), std::move(destination), dim, combine, accumulate}, where);
}

void Builder::instruction(Opcode opcode, Exprs inputs, Exprs outputs, Here where) {
  add(Instruction{opcode, std::move(outputs), std::move(inputs)}, where);
}

void Builder::message(Opcode opcode, std::vector<std::string> text, Exprs values, Here where) {
  add(Instruction{opcode, {}, std::move(values), std::move(text)}, where);
}

void Builder::append(Stmt stmt) { block_.push_back(std::move(stmt)); }

void Builder::append(Block block) {
  for (Stmt& stmt : block) append(std::move(stmt));
}

Block Builder::nested(Body body) {
  Block outer = std::exchange(block_, {});
  body();
  return std::exchange(block_, std::move(outer));
}

Block Builder::finish() { return std::exchange(block_, {}); }

void Builder::add(decltype(Stmt::node) node, Location where) {
  append({std::move(node), origin_.line != 0 ? origin_ : where});
}

void Builder::add_loop(For loop, LoopBody body, Location where) {
  loop.body = nested([&] { body(loop.variable); });
  add(std::move(loop), where);
}

}  // namespace tile
