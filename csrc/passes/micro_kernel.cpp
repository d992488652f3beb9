#include "passes/micro_kernel.h"

#include <algorithm>

#include "passes/serial_loops.h"

namespace tile::serial {
namespace {

// Today's cores start two multiply-adds a cycle and take four cycles over each.
constexpr int64_t kMultiplyAddsInFlight = 8;
constexpr int64_t kMostRows = 8;
constexpr int64_t kMostVectors = 8;

Scalar sum_type(const Gemm& gemm) {
  const Scalar result = gemm.c->scalar;
  return is_float(result) ? std::max({result, gemm.a.buffer->scalar, Scalar::F32}) : result;
}

// For one step along k, in multiply-adds. A load mostly runs beside them, so it counts for a quarter.
int64_t step_cost(int64_t rows, int64_t vectors) {
  if (rows == 0 || vectors == 0) return 0;
  return 4 * std::max(rows * vectors, kMultiplyAddsInFlight) + rows + vectors;
}

Expr element(const Region& matrix, bool is_transposed, const Expr& row, const Expr& column) {
  const int last = matrix.buffer->rank() - 1;
  const Exprs indices = moved(matrix.origin, is_transposed ? last : last - 1, row);
  return load(matrix.buffer, moved(indices, is_transposed ? last - 1 : last, column));
}

Expr multiply_add(const Expr& a, const Expr& b, const Expr& c) {
  return is_float(c->type.scalar) ? apply(Op::Fma, {a, b, c}) : a * b + c;
}

// Sums from zero and adds to c afterwards: over a long k in several tiles, that rounds less than one running sum.
void multiply_patch(Builder& b, const Gemm& gemm, const Expr& row, const Expr& column, const Patch& patch) {
  const Scalar sum = sum_type(gemm);
  const int64_t depth = gemm.a.extents[gemm.a.extents.size() - (gemm.transpose_a ? 2 : 1)];
  std::vector<Buffer> sums(patch.rows * patch.vectors);
  for (Buffer& each : sums) each = local_buffer("sum", sum, {patch.lanes});
  const auto for_each_sum = [&](FunctionRef<void(const Buffer&, const Expr& lane, const Exprs& place)> body) {
    b.vectorized(patch.lanes, [&](const Expr& lane) {
      for (int64_t i = 0; i < std::ssize(sums); ++i) {
        body(sums[i], lane, {row + i / patch.vectors, column + i % patch.vectors * patch.lanes + lane});
      }
    });
  };

  for_each_sum([&](const Buffer& each, const Expr& lane, const Exprs&) { b.store(each, {lane}, zero(sum)); });
  b.loop(0, depth, 1, [&](const Expr& k) {
    b.vectorized(patch.lanes, [&](const Expr& lane) {
      Exprs right;
      for (int64_t v = 0; v < patch.vectors; ++v) {
        right.push_back(b.let("b", cast(sum, element(gemm.b, gemm.transpose_b, k, column + v * patch.lanes + lane))));
      }
      for (int64_t r = 0; r < patch.rows; ++r) {
        const Expr left = b.let("a", cast(sum, element(gemm.a, gemm.transpose_a, row + r, k)));
        for (int64_t v = 0; v < patch.vectors; ++v) {
          const Buffer& each = sums[r * patch.vectors + v];
          b.store(each, {lane}, multiply_add(left, right[v], load(each, {lane})));
        }
      }
    });
  });
  const auto finish = [&](bool adds) {
    for_each_sum([&](const Buffer& each, const Expr& lane, const Exprs& place) {
      b.store(gemm.c, place, adds ? cast(sum, load(gemm.c, place)) + load(each, {lane}) : load(each, {lane}));
    });
  };
  b.when(gemm.accumulate, [&] { finish(true); }, [&] { finish(false); });
}

}  // namespace

Patch choose_patch(int64_t m, int64_t n, Scalar sum, const Target& target) {
  Patch best{.lanes = lanes_of(sum, target)};
  const int64_t across = ceil_div(n, best.lanes);
  int64_t least = std::numeric_limits<int64_t>::max();
  for (int64_t rows = kMostRows; rows >= 1; rows /= 2) {
    for (int64_t vectors = 1; vectors <= std::min(across, kMostVectors); ++vectors) {
      // The patch, a row of b and an element of a.
      if (rows * vectors + vectors + 1 > target.registers_per_unit) continue;
      // A narrower last panel would be a second copy of the code.
      if (across % vectors != 0 && across < 8 * vectors) continue;
      const auto panel = [&](int64_t width) { return m / rows * step_cost(rows, width) + step_cost(m % rows, width); };
      const int64_t cost = across / vectors * panel(vectors) + panel(across % vectors);
      if (cost >= least) continue;
      least = cost;
      best = {rows, vectors, best.lanes};
    }
  }
  return best;
}

Patch choose_patch(const Gemm& gemm, const Target& target) {
  const Shape shape = gemm.c->constant_shape();
  return choose_patch(shape[0], shape[1], sum_type(gemm), target);
}

void multiply(Builder& b, const Gemm& gemm, const Target& target) {
  const Patch patch = choose_patch(gemm, target);
  const Shape shape = gemm.c->constant_shape();
  // One panel of b stays in the nearest cache while all of a passes by.
  const auto multiply_panel = [&](const Expr& column, int64_t count) {
    const int64_t lanes = std::min(count, patch.lanes);
    for_each_run(b, 0, shape[0], patch.rows, [&](const Expr& row, int64_t rows) {
      multiply_patch(b, gemm, row, column, {rows, count / lanes, lanes});
    });
  };
  const int64_t in_whole_vectors = shape[1] - shape[1] % patch.lanes;
  for_each_run(b, 0, in_whole_vectors, patch.columns(), multiply_panel);
  for_each_run(b, in_whole_vectors, shape[1], patch.lanes, multiply_panel);
}

}  // namespace tile::serial
