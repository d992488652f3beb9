#include "kernels/pointwise.h"

#include <algorithm>
#include <numeric>

namespace tile {
namespace {

using Stride = PointwiseVariant::Stride;

constexpr int kMostLanes = 8;
constexpr int kThreads = 128;
constexpr int kTileElements = kThreads * kMostLanes;
// A block of one thread works through many small tiles, so that little is wasted on a small tensor.
constexpr int kSequentialTileElements = 256;
constexpr int kSequentialTiles = 64;

int tile_elements(const Target& target) { return target.is_sequential() ? kSequentialTileElements : kTileElements; }

// The same elements in as few dimensions as possible, at least one, with the first output's innermost last.
PointwiseProblem coalesce(const PointwiseProblem& problem) {
  std::vector<size_t> order;
  for (size_t dim = 0; dim < problem.sizes.size(); ++dim) {
    if (problem.sizes[dim] != 1) order.push_back(dim);
  }
  const Shape& leading = problem.tensors[problem.inputs].strides;
  std::ranges::sort(order, [&](size_t a, size_t b) { return leading[a] > leading[b]; });

  PointwiseProblem merged = problem;
  merged.sizes.clear();
  for (PointwiseTensor& tensor : merged.tensors) tensor.strides.clear();
  for (const size_t dim : order) {
    bool continues = !merged.sizes.empty();
    for (size_t i = 0; continues && i < problem.tensors.size(); ++i) {
      continues = merged.tensors[i].strides.back() == problem.tensors[i].strides[dim] * problem.sizes[dim];
    }
    if (!continues) merged.sizes.push_back(1);
    merged.sizes.back() *= problem.sizes[dim];
    for (size_t i = 0; i < problem.tensors.size(); ++i) {
      merged.tensors[i].strides.resize(merged.sizes.size());
      merged.tensors[i].strides.back() = problem.tensors[i].strides[dim];
    }
  }
  if (merged.sizes.empty()) {
    merged.sizes = {1};
    for (PointwiseTensor& tensor : merged.tensors) tensor.strides = {1};
  }
  return merged;
}

// If some tensor is contiguous along another dimension than the last, puts that one next to last, where a tile's rows
// follow it, and says so.
bool pair_transposed_dim(PointwiseProblem& problem) {
  for (const PointwiseTensor& tensor : problem.tensors) {
    const auto dim = std::ranges::find(tensor.strides, 1) - tensor.strides.begin();
    if (tensor.strides.back() <= 1 || dim == std::ssize(tensor.strides)) continue;
    const auto move_inward = [dim](Shape& shape) { std::rotate(&shape[dim], &shape[dim + 1], &shape.back()); };
    move_inward(problem.sizes);
    for (PointwiseTensor& each : problem.tensors) move_inward(each.strides);
    return true;
  }
  return false;
}

int aligned_lanes(const PointwiseProblem& problem, const Target& target) {
  if (target.masked_vectors) return 1;
  int64_t lanes = std::gcd<int64_t>(kMostLanes, problem.sizes.back());
  for (const PointwiseTensor& tensor : problem.tensors) {
    if (tensor.strides.back() != 1) continue;
    if (tensor.alignment < 16)
      lanes = std::gcd(lanes, std::max<int64_t>(1, tensor.alignment / byte_size(tensor.scalar)));
    for (size_t dim = 0; dim + 1 < tensor.strides.size(); ++dim) lanes = std::gcd(lanes, tensor.strides[dim]);
  }
  return static_cast<int>(lanes);
}

// The widest of a few widths that wastes at most a quarter of a row.
int tile_columns(int64_t row_length, int widest) {
  int columns = widest;
  while (columns > 4 && round_up(row_length, columns) * 3 > row_length * 4) columns /= 4;
  return columns;
}

// A tensor without the dimensions along which it is broadcast.
struct Operand {
  Buffer buffer;
  std::vector<size_t> dims;

  Exprs indices(const Exprs& position) const {
    if (dims.empty()) return {0};
    Exprs kept;
    for (const size_t dim : dims) kept.push_back(position[dim]);
    return kept;
  }
};

Operand declare_operand(const std::string& name, const PointwiseVariant::Tensor& tensor, const Exprs& sizes, int lanes,
                        const Target& target, Program& program) {
  const int64_t run = tensor.strides.back() == Stride::One ? lanes : 1;
  Operand operand;
  Exprs shape;
  Exprs strides;
  for (size_t dim = 0; dim < sizes.size(); ++dim) {
    if (tensor.strides[dim] == Stride::Zero) continue;
    operand.dims.push_back(dim);
    shape.push_back(sizes[dim]);
    if (tensor.strides[dim] == Stride::One) {
      strides.push_back(constant(Scalar::I64, 1));
      continue;
    }
    const Bounds bounds = {.min = run, .max = int64_t{1} << 48, .multiple_of = run};
    strides.push_back(variable(format("{}_stride{}", name, dim), Scalar::I64, bounds));
    program.scalars.push_back(strides.back());
  }
  if (shape.empty()) {
    shape = {1};
    strides = {constant(Scalar::I64, 1)};
  }
  const int64_t alignment =
      run == 1 ? target.element_alignment(tensor.scalar) : std::min<int64_t>(16, run * byte_size(tensor.scalar));
  operand.buffer = global_buffer(name, tensor.scalar, shape, strides, alignment);
  program.tensors.push_back(operand.buffer);
  return operand;
}

// A row past the end gives a first index past the end.
Exprs position_of(Expr row, const Expr& column, const Exprs& sizes) {
  Exprs position(sizes.size());
  position.back() = column;
  for (size_t dim = sizes.size() - 1; dim-- > 0;) {
    position[dim] = dim == 0 ? row : row % sizes[dim];
    row = row / sizes[dim];
  }
  return position;
}

}  // namespace

PointwiseChoice choose_pointwise(const PointwiseProblem& problem, const Target& target) {
  PointwiseProblem merged = coalesce(problem);
  const bool is_transposed = pair_transposed_dim(merged);
  const int elements = tile_elements(target);

  PointwiseChoice choice{.variant = {.inputs = problem.inputs, .lanes = aligned_lanes(merged, target)},
                         .scalars = merged.sizes};
  PointwiseVariant& variant = choice.variant;
  variant.tile_columns =
      merged.sizes.size() == 1 ? elements : tile_columns(merged.sizes.back(), is_transposed ? elements / 16 : 256);
  variant.tile_rows = elements / variant.tile_columns;
  // Leaves room for the padding of tiles.
  variant.wide_indices = element_count(merged.sizes) > int64_t{1} << 30;
  for (const PointwiseTensor& tensor : merged.tensors) {
    variant.tensors.push_back({tensor.scalar});
    for (const int64_t stride : tensor.strides) {
      variant.tensors.back().strides.push_back(stride == 0 ? Stride::Zero : stride == 1 ? Stride::One : Stride::Other);
      if (stride > 1) choice.scalars.push_back(stride);
    }
  }
  return choice;
}

Program build_pointwise(const std::string& name, const PointwiseVariant& variant, const Target& target,
                        const Exprs& body_scalars, PointwiseBody body) {
  Program program;
  const size_t rank = variant.tensors.front().strides.size();
  const Scalar index_type = variant.wide_indices ? Scalar::I64 : Scalar::I32;
  Exprs sizes;
  Expr rows = constant(index_type, 1);
  for (size_t dim = 0; dim < rank; ++dim) {
    const int64_t multiple = dim + 1 == rank ? variant.lanes : 1;
    const Bounds bounds = {
        .min = multiple, .max = int64_t{1} << (variant.wide_indices ? 48 : 30), .multiple_of = multiple};
    sizes.push_back(variable(format("size{}", dim), index_type, bounds));
    if (dim + 1 < rank) rows = rows * sizes.back();
  }
  program.scalars = sizes;

  std::vector<Operand> inputs;
  std::vector<Operand> outputs;
  for (const PointwiseVariant::Tensor& tensor : variant.tensors) {
    const bool is_input = std::ssize(inputs) < variant.inputs;
    std::vector<Operand>& operands = is_input ? inputs : outputs;
    const std::string operand_name = format("{}{}", is_input ? "in" : "out", operands.size());
    operands.push_back(declare_operand(operand_name, tensor, sizes, variant.lanes, target, program));
  }
  program.scalars.insert(program.scalars.end(), body_scalars.begin(), body_scalars.end());

  Builder k;
  const Expr tiles_per_row = ceil_div(sizes.back(), variant.tile_columns);
  const Expr tiles = ceil_div(rows, variant.tile_rows) * tiles_per_row;
  const auto compute_tile = [&](const Expr& tile) {
    const Expr first_row = k.let("first_row", rank == 1 ? zero(index_type) : tile / tiles_per_row * variant.tile_rows);
    const Expr first_column = k.let("first_column", (rank == 1 ? tile : tile % tiles_per_row) * variant.tile_columns);
    const Shape extents =
        variant.tile_rows == 1 ? Shape{variant.tile_columns} : Shape{variant.tile_rows, variant.tile_columns};
    const auto indices = [&](const Operand& operand, const Exprs& at) {
      const Expr row = at.size() == 1 ? first_row : first_row + cast(index_type, at.front());
      return operand.indices(position_of(row, first_column + cast(index_type, at.back()), sizes));
    };
    const auto load_input = [&](size_t i, const Exprs& at) { return load(inputs[i].buffer, indices(inputs[i], at)); };

    // A GPU's threads stall at their first store, so they load their whole share before it.
    std::vector<Buffer> loaded;
    if (!target.is_sequential() && !inputs.empty()) {
      for (const Operand& input : inputs) loaded.push_back(fragment_buffer("loaded", input.buffer->scalar, extents));
      k.parallel(extents, [&](const Exprs& at) {
        for (size_t i = 0; i < inputs.size(); ++i) k.store(loaded[i], at, load_input(i, at));
      });
    }
    k.parallel(extents, [&](const Exprs& at) {
      Exprs elements;
      for (size_t i = 0; i < inputs.size(); ++i) {
        elements.push_back(k.let("x", loaded.empty() ? load_input(i, at) : load(loaded[i], at)));
      }
      const Exprs results = body(k, elements);
      for (size_t i = 0; i < outputs.size(); ++i) k.store(outputs[i].buffer, indices(outputs[i], at), results[i]);
    });
  };

  const int tiles_per_block = target.is_sequential() ? kSequentialTiles : 1;
  const Expr first_tile = cast(index_type, block_index()) * tiles_per_block;
  if (tiles_per_block == 1) {
    compute_tile(first_tile);
  } else {
    k.loop(first_tile, minimum(first_tile + tiles_per_block, tiles), constant(index_type, 1), compute_tile);
  }
  program.kernels.push_back({.name = name,
                             .grid = {ceil_div(tiles, tiles_per_block), 1, 1},
                             .threads = std::min(kThreads, target.max_threads),
                             .body = k.finish()});
  return program;
}

}  // namespace tile
