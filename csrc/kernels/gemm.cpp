#include "kernels/gemm.h"

#include "kernels/gemm_operands.h"
#include "kernels/gemm_schedule.h"

namespace tile {
namespace {

// Where other work is fused into the product.
struct GemmHooks {
  // Fill a tile in shared memory, from its batch and first row and column in the operand.
  using LoadTile = FunctionRef<void(Builder&, const Exprs& origin, const Buffer& tile)>;

  LoadTile load_a;
  LoadTile load_b;
  // Disposes of one finished sum, given its batch, row and column.
  FunctionRef<void(Builder&, const Exprs& at, const Expr& sum)> store;
};

Kernel gemm_kernel(Scalar operand, Scalar accumulator, const GemmConfig& config, const GemmSchedule& schedule,
                   const GemmHooks& hooks) {
  const Buffer a = shared_buffer("a_tile", operand, {config.tile_m, config.tile_k});
  const Buffer b = shared_buffer("b_tile", operand, {config.tile_k, config.tile_n});
  const Buffer sums = fragment_buffer("sums", accumulator, {config.tile_m, config.tile_n});
  Builder k;
  schedule.for_each_work(k, [&](const GemmWork& work) {
    k.pipelined(work.first_step, work.end_step, config.stages, [&](const Expr& step) {
      hooks.load_a(k, {work.batch, work.row, step * config.tile_k}, a);
      hooks.load_b(k, {work.batch, step * config.tile_k, work.column}, b);
      k.gemm(a, b, sums, {.accumulate = step > work.first_step});
    });
    schedule.complete(k, work, sums, [&] {
      k.parallel({config.tile_m, config.tile_n}, [&](const Exprs& at) {
        hooks.store(k, {work.batch, work.row + at[0], work.column + at[1]}, load(sums, at));
      });
    });
  });
  return {.name = format("gemm_{}_{}x{}x{}", name_of(operand), config.tile_m, config.tile_n, config.tile_k),
          .grid = {schedule.blocks(), 1, 1},
          .threads = config.threads,
          .cluster = schedule.cluster_size(),
          .blocks_per_unit = config.blocks_per_unit,
          .body = k.finish()};
}

auto tiles_of(const Buffer& matrices) {
  return [matrices](Builder& k, const Exprs& origin, const Buffer& tile) {
    k.copy({matrices, {batch_in(matrices, origin[0]), origin[1], origin[2]}, tile->constant_shape()}, tile);
  };
}

Expr broadcast_load(const Buffer& buffer, Exprs at) {
  at[0] = batch_in(buffer, at[0]);
  for (const int dim : {1, 2}) {
    if (is_constant(buffer->shape[dim], 1)) at[dim] = 0;
  }
  return load(buffer, at);
}

}  // namespace

GemmProgram build_gemm(const GemmProblem& problem, const GemmConfig& config, const Target& target,
                       std::optional<GemmEpilogue> epilogue) {
  const GemmProblem p = config.swapped ? transposed(problem) : problem;
  const Scalar accumulator = p.a.scalar == Scalar::F64 ? Scalar::F64 : Scalar::F32;
  GemmProgram result;
  Program& program = result.program;
  Arguments arguments(program, result.scalars);
  OperandBuilder operands(program, arguments, p.batch, target);

  const Buffer a = operands.tensor(config.swapped ? "b" : "a", p.a, p.m, p.k);
  const Buffer b = operands.tensor(config.swapped ? "a" : "b", p.b, p.k, p.n);
  const Buffer c = operands.tensor("c", p.c, p.m, p.n, true);
  const Buffer bias = p.bias ? operands.bias(*p.bias, p.m, p.n) : nullptr;
  program.tensors = {config.swapped ? b : a, config.swapped ? a : b, c};
  if (bias) program.tensors.push_back(bias);

  const auto load_a = tiles_of(operands.readable(a, p.a, p.m, p.k));
  const auto load_b = tiles_of(operands.readable(b, p.b, p.k, p.n));
  const auto store = [&](Builder& k, const Exprs& at, const Expr& sum) {
    const Expr biased = bias ? k.let("biased", sum + cast(accumulator, broadcast_load(bias, at))) : sum;
    const Expr finished = activate(p.activation, biased);
    if (epilogue) return (*epilogue)(k, config.swapped ? Exprs{at[0], at[2], at[1]} : at, finished);
    k.store(c, at, finished);
  };
  const GemmSchedule schedule(program, arguments, GemmTiling(p, config, target), config, accumulator);
  program.kernels.push_back(gemm_kernel(p.a.scalar, accumulator, config, schedule, {load_a, load_b, store}));
  return result;
}

}  // namespace tile
