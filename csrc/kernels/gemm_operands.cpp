#include "kernels/gemm_operands.h"

#include <numeric>

#include <algorithm>
#include <ranges>
#include <utility>

#include "kernels/gemm_pieces.h"

namespace tile {
namespace {

constexpr int64_t kAlignment = 16;

int64_t elements_per_vector(Scalar scalar) { return kAlignment / byte_size(scalar); }

Matrices flipped(Matrices matrices) {
  std::swap(matrices.row_stride, matrices.column_stride);
  return matrices;
}

// `sizes` are those of `from`, with the padding that `to` has. `inner` is the contiguous dimension of each.
Kernel repack(const Buffer& from, const Buffer& to, const Exprs& sizes, std::pair<int, int> inner,
              const OperandForm& form) {
  const bool turns = inner.first != inner.second;
  const int along = inner.second;
  const int outer = 3 - along;
  Shape extents(3, 1);
  extents[outer] = turns ? 128 : 4;
  extents[along] = turns ? 128 : 512;
  const Expr across = ceil_div(sizes[along], extents[along]);
  const Expr down = ceil_div(sizes[outer], extents[outer]);
  Exprs origin = {block_index() / across / down, 0, 0};
  origin[outer] = block_index() / across % down * extents[outer];
  origin[along] = block_index() % across * extents[along];
  Builder b;
  if (form.piece_depth != 0) {
    b.parallel({extents[outer], extents[along]}, [&](const Exprs& own) {
      Exprs at = origin;
      at[outer] = at[outer] + own[0];
      at[along] = at[along] + own[1];
      const Expr depth = at[form.k_dim];
      for (const auto& [index, piece] : std::views::enumerate(pieces_of(b, load(from, at)))) {
        at[form.k_dim] = depth + (depth / form.piece_depth * (kPieces - 1) + index) * form.piece_depth;
        b.store(to, at, piece);
      }
    });
  } else if (turns) {
    const Buffer tile = shared_buffer("tile", from->scalar, {extents[1], extents[2]});
    b.copy({from, origin, extents}, tile);
    b.copy(tile, {to, origin, extents});
  } else {
    b.copy({from, origin, extents}, {to, origin, extents});
  }
  return {.name = "gemm_repack", .grid = {sizes[0] * down * across, 1, 1}, .threads = 256, .body = b.finish()};
}

}  // namespace

GemmProblem transposed(const GemmProblem& problem) {
  GemmProblem result = problem;
  std::swap(result.m, result.n);
  result.a = flipped(problem.b);
  result.b = flipped(problem.a);
  result.c = flipped(problem.c);
  if (problem.bias) result.bias = flipped(*problem.bias);
  return result;
}

void settle_unused_strides(GemmProblem& problem) {
  const auto settle = [](Matrices& matrices, int64_t rows, int64_t columns) {
    const int64_t unit = std::max<int64_t>(elements_per_vector(matrices.scalar), 8);
    if (columns == 1) matrices.column_stride = rows > 1 && matrices.row_stride == 1 ? round_up(rows, unit) : 1;
    if (rows == 1) matrices.row_stride = matrices.column_stride == 1 ? round_up(columns, unit) : 1;
  };
  settle(problem.a, problem.m, problem.k);
  settle(problem.b, problem.k, problem.n);
  settle(problem.c, problem.m, problem.n);
}

bool is_column_major(const Matrices& matrices) {
  return matrices.column_stride != 1 && matrices.row_stride != 0 &&
         (matrices.row_stride < matrices.column_stride || matrices.column_stride == 0);
}

bool is_aligned(const Matrices& matrices, int64_t rows, int64_t columns, bool is_output, const Target& target) {
  const bool column_major = is_column_major(matrices);
  const Matrices by_rows = column_major ? flipped(matrices) : matrices;
  const int64_t unit = elements_per_vector(matrices.scalar);
  // The copy engine stops a load at any element. Everything else moves whole vectors.
  const bool ends_well = (column_major ? rows : columns) % unit == 0 || (target.bulk_copy && !is_output);
  return rows > 0 && columns > 0 && ends_well && matrices.alignment % kAlignment == 0 && by_rows.column_stride == 1 &&
         by_rows.row_stride != 0 && by_rows.row_stride % unit == 0 && matrices.batch_stride % unit == 0;
}

Scalar multiplied_as(const GemmProblem& problem, const Target& target) {
  const Scalar scalar = problem.a.scalar;
  const bool is_native = problem.b.scalar == scalar &&
                         std::ranges::contains(target.matrix_instructions, scalar, &MatrixInstruction::operand);
  if (!is_float8(scalar) || is_native) return scalar;
  return target.is_sequential() ? Scalar::F32 : Scalar::BF16;
}

Buffer OperandBuilder::tensor(const std::string& name, const Matrices& matrices, int64_t rows, int64_t columns,
                              bool is_output, const OperandForm& form) {
  const bool aligned = !target_.masked_vectors && is_aligned(matrices, rows, columns, is_output, target_);
  const int64_t unit = aligned ? elements_per_vector(matrices.scalar) : 1;
  const int inner = is_column_major(matrices) ? 1 : 2;
  const Shape sizes = {matrices.batch_stride == 0 ? 1 : batch_, rows, columns};
  // The copy engine is promised a real stride even for a single matrix.
  const Shape steps = {matrices.batch_stride == 0 ? unit : matrices.batch_stride, matrices.row_stride,
                       matrices.column_stride};
  Exprs shape;
  Exprs strides;
  for (int dim = 0; dim < 3; ++dim) {
    const bool in_vectors = dim == inner && (is_output || !target_.bulk_copy);
    // All lanes of a buffer access then share the test against the end, which keeps it out of their arithmetic.
    const bool in_steps = target_.buffer_accesses && aligned && dim == form.k_dim && sizes[dim] % form.step == 0;
    shape.push_back(arguments_.size(format("{}_size{}", name, dim), sizes[dim], aligned ? 1 : 0,
                                    std::lcm(in_vectors ? unit : 1, in_steps ? form.step : 1)));
    const bool is_unit = dim == inner && steps[dim] == 1;
    const std::string stride = format("{}_stride{}", name, dim);
    strides.push_back(is_unit    ? Expr(1)
                      : dim == 0 ? arguments_.stride(stride, steps[dim], unit)
                                 : arguments_.row_stride(stride, steps[dim], unit, target_));
  }
  return global_buffer(name, matrices.scalar, shape, strides,
                       aligned ? kAlignment : target_.element_alignment(matrices.scalar));
}

Buffer OperandBuilder::bias(const Matrices& matrices, int64_t rows, int64_t columns) {
  const bool is_row = matrices.row_stride == 0 && matrices.column_stride == 1;
  const bool is_column = matrices.row_stride == 1 && matrices.column_stride == 0;
  if (matrices.batch_stride != 0 || (!is_row && !is_column)) return tensor("bias", matrices, rows, columns, true);
  const int64_t length = is_row ? columns : rows;
  const int64_t unit = elements_per_vector(matrices.scalar);
  const bool aligned = !target_.masked_vectors && matrices.alignment % kAlignment == 0 && length % unit == 0;
  const Expr size = arguments_.size("bias_size", length, 1, aligned ? unit : 1);
  return global_buffer("bias", matrices.scalar, {1, is_row ? 1 : size, is_row ? size : 1},
                       {0, matrices.row_stride, matrices.column_stride},
                       aligned ? kAlignment : target_.element_alignment(matrices.scalar));
}

Buffer OperandBuilder::readable(const std::string& given_name, const Matrices& matrices, int64_t rows, int64_t columns,
                                const OperandForm& form) {
  const bool in_pieces = form.piece_depth != 0;
  const int given_inner = is_column_major(matrices) ? 1 : 2;
  // Only wider elements can be turned on their way to a matrix unit.
  const int inner = byte_size(form.scalar) == 1 ? form.k_dim : given_inner;
  const bool serves = form.scalar == matrices.scalar && inner == given_inner;
  Buffer given = program_.tensors.emplace_back(tensor(given_name, matrices, rows, columns, !serves, form));
  if (target_.masked_vectors || (serves && is_aligned(matrices, rows, columns, false, target_))) return given;

  // Padded with zeros to whole lines of the cache, and never empty.
  constexpr int64_t kVectorsPerLine = 8;
  const int64_t unit = elements_per_vector(form.scalar);
  Shape padded = {1, std::max<int64_t>(rows, 1), std::max<int64_t>(columns, 1)};
  padded[inner] = round_up(padded[inner], padded[inner] > kVectorsPerLine * unit ? kVectorsPerLine * unit : unit);
  if (in_pieces) padded[form.k_dim] = round_up(padded[form.k_dim], form.piece_depth);
  const std::string name = given_name + "_aligned";
  Exprs sizes(3, arguments_.size(name + "_batches", matrices.batch_stride == 0 ? 1 : batch_));
  sizes[3 - inner] = arguments_.size(name + "_lines", padded[3 - inner]);
  sizes[inner] = arguments_.size(name + "_length", padded[inner], unit, unit);
  Exprs shape = sizes;
  if (in_pieces) shape[form.k_dim] = arguments_.size(name + "_depth", kPieces * padded[form.k_dim], unit, unit);
  BufferNode copy = *dense_global_buffer(name, form.scalar, {shape[0], shape[3 - inner], shape[inner]});
  if (inner == 1) {
    std::swap(copy.shape[1], copy.shape[2]);
    std::swap(copy.strides[1], copy.strides[2]);
  }
  const Buffer& workspace = program_.workspaces.emplace_back(make_buffer(std::move(copy)));
  program_.kernels.push_back(repack(given, workspace, sizes, {given_inner, inner}, form));
  return workspace;
}

Expr batch_in(const Buffer& buffer, const Expr& batch) { return select(equal(buffer->shape[0], 1), 0, batch); }

}  // namespace tile
