#include "kernels/scaled_gemm.h"

#include "kernels/arguments.h"
#include "kernels/nest_hosting.h"

namespace tile {
namespace {

class Scales {
 public:
  // `outer` counts a's rows or b's columns.
  Scales(const std::string& name, const GemmScales& given, int64_t outer, int64_t depth, Program& program,
         Arguments& arguments, const Target& target)
      : given_(given), outer_(outer) {
    const auto declare = [&](const char* dim, int64_t count, int64_t stride) {
      const Expr size = stride == 0 ? Expr(1) : arguments.size(format("{}_{}s", name, dim), count, 0);
      return std::pair(size, stride == 0 ? zero(Scalar::I64) : arguments.stride(format("{}_{}", name, dim), stride));
    };
    const auto [lines, line_stride] =
        declare("line", given.by_outer_blocks ? ceil_div(outer, kScaleBlock) : outer, given.outer_stride);
    const auto [steps, step_stride] = declare("step", ceil_div(depth, kScaleBlock), given.depth_stride);
    buffer_ = program.tensors.emplace_back(global_buffer(name, Scalar::F32, {lines, steps}, {line_stride, step_stride},
                                                         target.element_alignment(Scalar::F32)));
  }

  bool varies_along_k() const { return given_.depth_stride != 0; }

  Expr at(const Expr& outer, const Expr& depth = 0) const {
    const Expr line = given_.by_outer_blocks ? outer / kScaleBlock : outer;
    return load(buffer_, {given_.outer_stride == 0 ? 0 : line, varies_along_k() ? depth / kScaleBlock : 0});
  }

  // Fetches those that vary along k for one step, and gives them by the place in the tile.
  std::function<Expr(const Expr&)> fetch(Builder& k, const Expr& first, int64_t extent, const Expr& depth) const {
    const bool in_one_block = given_.by_outer_blocks && kScaleBlock % extent == 0 && outer_ % kScaleBlock == 0;
    if (!varies_along_k() || given_.outer_stride == 0 || in_one_block) {
      Expr scale = varies_along_k() ? k.let("scale", at(first, depth)) : real_constant(Scalar::F32, 1);
      return [=](const Expr&) { return scale; };
    }
    const Buffer scales = fragment_buffer("scales", Scalar::F32, {extent});
    k.parallel({extent}, [&](const Exprs& own) { k.store(scales, own, at(first + own[0], depth)); });
    return [=](const Expr& place) { return load(scales, {place}); };
  }

  // What fetch() leaves out.
  Expr for_all_of_k(const Expr& outer) const { return varies_along_k() ? real_constant(Scalar::F32, 1) : at(outer); }

 private:
  GemmScales given_;
  int64_t outer_;
  Buffer buffer_;
};

void multiply_and_scale(Builder& k, const GemmStep& step, const Scales& a, const Scales& b) {
  const Shape shape = step.sums->constant_shape();
  const Buffer partial = fragment_buffer("partial", is_float(step.left->scalar) ? Scalar::F32 : Scalar::I32, shape);
  k.gemm(step.left, step.right, partial, {.accumulate = false, .async = true});
  const auto of_row = a.fetch(k, step.origin[1], shape[step.row_dim], step.depth);
  const auto of_column = b.fetch(k, step.origin[2], shape[1 - step.row_dim], step.depth);
  k.when(!step.continues, [&] { k.fill(step.sums, 0); });
  k.await_gemm(partial);
  k.parallel(shape, [&](const Exprs& at) {
    const Expr scale = of_row(at[step.row_dim]) * of_column(at[1 - step.row_dim]);
    k.store(step.sums, at, apply(Op::Fma, {cast(Scalar::F32, load(partial, at)), scale, load(step.sums, at)}));
  });
}

}  // namespace

GemmProgram build_scaled_gemm(const ScaledGemmProblem& problem, ChooseGemmConfig choose, const Target& target) {
  // So many products of two i8 cannot overflow an i32.
  constexpr int64_t kLongestIntegerSum = (int64_t{1} << 17) - 1;
  GemmProblem product = problem.product;
  Program added;
  Shape values;
  Arguments arguments(added, values);
  const Scales a("a_scales", problem.a, product.m, product.k, added, arguments, target);
  const Scales b("b_scales", problem.b, product.n, product.k, added, arguments, target);

  const bool is_coarse = is_float8(product.a.scalar) ? !problem.sums_quickly : product.k > kLongestIntegerSum;
  if (is_coarse || a.varies_along_k() || b.varies_along_k()) product.longest_step = kScaleBlock;
  // A large tile has no registers for a scale in each column, so it should lie within one block.
  constexpr int64_t kFewRows = 64;
  if (b.varies_along_k() && product.m > kFewRows && !target.is_sequential()) product.width_unit = kScaleBlock;
  const GemmConfig config = choose(product, target);
  if (product.longest_step % config.tile_k != 0) {
    fail("tile_k is {}, but must divide the {} that share a scale", config.tile_k, product.longest_step);
  }
  GemmFusion fusion = {.parts = {{.products = {product}}}};
  fusion.factor = [&](const Expr& row, const Expr& column) { return a.for_all_of_k(row) * b.for_all_of_k(column); };
  if (product.longest_step != 0) {
    fusion.multiply = [&](Builder& k, const GemmStep& step) { multiply_and_scale(k, step, a, b); };
  }
  GemmProgram gemm = build_gemm(fusion, config, target);
  append_arguments(gemm.program, added);
  gemm.scalars.append_range(values);
  return gemm;
}

}  // namespace tile
