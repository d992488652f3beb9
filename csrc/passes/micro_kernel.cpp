#include "passes/micro_kernel.h"

#include <algorithm>

#include "passes/memory_access.h"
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
  if (rows == 0) return 0;
  return 4 * std::max(rows * vectors, kMultiplyAddsInFlight) + rows + vectors;
}

Expr element(const Region& matrix, bool is_transposed, const Expr& row, const Expr& column) {
  const int last = matrix.buffer->rank() - 1;
  const Exprs indices = moved(matrix.origin, is_transposed ? last : last - 1, row);
  return load(matrix.buffer, moved(indices, is_transposed ? last - 1 : last, column));
}

int64_t depth_of(const Gemm& gemm) { return gemm.a.extents[gemm.a.extents.size() - (gemm.transpose_a ? 2 : 1)]; }

Expr multiply_add(const Expr& a, const Expr& b, const Expr& c) {
  return is_float(c->type.scalar) ? apply(Op::Fma, {a, b, c}) : a * b + c;
}

// Vectors in registers, one for each pair of a left and a right factor. They sum from zero and are added to c
// afterwards: over a long k in several tiles, that rounds less than one running sum.
class Sums {
 public:
  using Factor = FunctionRef<Expr(int64_t index, const Expr& lane)>;

  Sums(Builder& b, Scalar scalar, const Patch& patch) : b_(b), scalar_(scalar), patch_(patch) {
    b.vectorized(patch.lanes, [&](const Expr& lane) {
      for (int64_t i = 0; i < patch.rows * patch.vectors; ++i) {
        b.store(vectors_.emplace_back(local_buffer("sum", scalar, {patch.lanes})), {lane}, zero(scalar));
      }
    });
  }

  const std::vector<Buffer>& vectors() const { return vectors_; }

  void add_products(int64_t lanes, Factor left, Factor right) const {
    b_.vectorized(lanes, [&](const Expr& lane) {
      Exprs rights;
      for (int64_t v = 0; v < patch_.vectors; ++v) rights.push_back(b_.let("b", cast(scalar_, right(v, lane))));
      for (int64_t r = 0; r < patch_.rows; ++r) {
        const Expr factor = b_.let("a", cast(scalar_, left(r, lane)));
        for (int64_t v = 0; v < patch_.vectors; ++v) {
          const Buffer& sum = vectors_[r * patch_.vectors + v];
          b_.store(sum, {lane}, multiply_add(factor, rights[v], load(sum, {lane})));
        }
      }
    });
  }

 private:
  Builder& b_;
  Scalar scalar_;
  Patch patch_;
  std::vector<Buffer> vectors_;
};

// Puts a patch into c. `result` gives its vectors, row by row.
void finish(Builder& b, const Gemm& gemm, const Expr& row, const Expr& column, const Patch& patch,
            Sums::Factor result) {
  const auto store = [&](bool adds) {
    b.vectorized(patch.lanes, [&](const Expr& lane) {
      for (int64_t i = 0; i < patch.rows * patch.vectors; ++i) {
        const Exprs place = {row + i / patch.vectors, column + i % patch.vectors * patch.lanes + lane};
        const Expr sum = result(i, lane);
        b.store(gemm.c, place, adds ? cast(sum->type.scalar, load(gemm.c, place)) + sum : sum);
      }
    });
  };
  b.when(gemm.accumulate, [&] { store(true); }, [&] { store(false); });
}

void outer_products(Builder& b, const Gemm& gemm, const Expr& row, const Expr& column, const Patch& patch) {
  // A product that is not one tile of a longer sum is cut up here instead.
  constexpr int64_t kRun = 32;
  const int64_t depth = depth_of(gemm);
  const bool is_whole = is_constant(gemm.accumulate, 0) && gemm.c->scalar == sum_type(gemm);
  const int64_t run = is_whole && depth > 2 * kRun ? kRun : depth;
  b.loop(0, depth, run, [&](const Expr& first) {
    const Sums sums(b, sum_type(gemm), patch);
    b.loop(first, minimum(first + run, depth), 1, [&](const Expr& k) {
      sums.add_products(
          patch.lanes, [&](int64_t r, const Expr&) { return element(gemm.a, gemm.transpose_a, row + r, k); },
          [&](int64_t v, const Expr& lane) {
            return element(gemm.b, gemm.transpose_b, k, column + v * patch.lanes + lane);
          });
    });
    Gemm part = gemm;
    part.accumulate = gemm.accumulate || first > 0;
    finish(b, part, row, column, patch, [&](int64_t i, const Expr& lane) { return load(sums.vectors()[i], {lane}); });
  });
}

// Here each of the patch's vectors stands for one column.
void dot_products(Builder& b, const Gemm& gemm, const Expr& row, const Expr& column, const Patch& patch) {
  const Scalar scalar = sum_type(gemm);
  const auto lanes = static_cast<int>(patch.lanes);
  const Sums sums(b, scalar, patch);
  for_each_run(b, 0, depth_of(gemm), lanes, [&](const Expr& k, int64_t count) {
    sums.add_products(
        count, [&](int64_t r, const Expr& lane) { return element(gemm.a, gemm.transpose_a, row + r, k + lane); },
        [&](int64_t v, const Expr& lane) { return element(gemm.b, gemm.transpose_b, k + lane, column + v); });
  });

  Exprs partial;
  for (const Buffer& sum : sums.vectors()) partial.push_back(b.let("partial", load(sum, {0}, true, lanes)));
  partial.resize(round_up(std::ssize(partial), lanes), zero({scalar, lanes}));
  const Buffer totals = local_buffer("totals", scalar, {std::ssize(partial)});
  for (auto group = partial.begin(); group != partial.end(); group += lanes) {
    b.store(totals, {group - partial.begin()}, row_sums(b, Exprs(group, group + lanes)));
  }
  finish(b, gemm, row, column, {patch.rows, 1, patch.vectors},
         [&](int64_t r, const Expr& lane) { return load(totals, {r * patch.vectors + lane}); });
}

}  // namespace

Patch choose_patch(const Gemm& gemm, const Target& target) {
  const int64_t m = gemm.c->constant_shape()[0];
  const int64_t n = gemm.c->constant_shape()[1];
  Patch best{.lanes = lanes_of(sum_type(gemm), target)};
  const int64_t across = takes_dot_products(gemm) ? n : ceil_div(n, best.lanes);
  int64_t least = std::numeric_limits<int64_t>::max();
  for (int64_t rows = kMostRows; rows >= 1; rows /= 2) {
    for (int64_t vectors = 1; vectors <= std::min(across, kMostVectors); ++vectors) {
      // The patch, a row of b and an element of a. A narrower last panel would be a second copy of the code.
      if (rows * vectors + vectors + 1 > target.registers_per_unit || across % vectors != 0) continue;
      const int64_t cost = across / vectors * (m / rows * step_cost(rows, vectors) + step_cost(m % rows, vectors));
      if (cost >= least) continue;
      least = cost;
      best = {rows, vectors, best.lanes};
    }
  }
  return best;
}

bool takes_dot_products(const Gemm& gemm) {
  const Buffer& b = gemm.b.buffer;
  return b->scope == Scope::Global &&
         contiguous_dim(b, gemm.b.spanned_dims()) == b->rank() - (gemm.transpose_b ? 1 : 2);
}

void multiply(Builder& b, const Gemm& gemm, const Target& target) {
  const Patch patch = choose_patch(gemm, target);
  const Shape shape = gemm.c->constant_shape();
  if (takes_dot_products(gemm)) {
    return for_each_box(b, shape, {patch.rows, patch.vectors}, 0, [&](const Exprs& origin, const Shape& counts) {
      dot_products(b, gemm, origin[0], origin[1], {counts[0], counts[1], patch.lanes});
    });
  }
  // One panel of b stays in the nearest cache while all of a passes by.
  const auto multiply_panel = [&](const Expr& column, int64_t count) {
    const int64_t lanes = std::min(count, patch.lanes);
    for_each_run(b, 0, shape[0], patch.rows, [&](const Expr& row, int64_t rows) {
      outer_products(b, gemm, row, column, {rows, count / lanes, lanes});
    });
  };
  const int64_t in_whole_vectors = shape[1] - shape[1] % patch.lanes;
  for_each_run(b, 0, in_whole_vectors, patch.columns(), multiply_panel);
  for_each_run(b, in_whole_vectors, shape[1], patch.lanes, multiply_panel);
}

}  // namespace tile::serial
