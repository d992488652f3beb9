// A block owns some queries of one head, and streams past the keys that they may see. The softmax of one step runs
// while the matrix unit still multiplies the weights of the step before.
#include "kernels/attention.h"

#include <cmath>
#include <limits>
#include <numbers>

#include "kernels/arguments.h"

namespace tile {
namespace {

constexpr int64_t kQueries = 128;
constexpr int kThreads = 256;
constexpr int kStages = 2;
constexpr int64_t kMostHeads = 65535;  // the grid's second dimension
constexpr double kInfinity = std::numeric_limits<double>::infinity();

// A softmax over columns that arrive a tile at a time. It works in base 2.
struct OnlineSoftmax {
  Buffer peak = fragment_buffer("peak", Scalar::F32, {kQueries});
  Buffer total = fragment_buffer("total", Scalar::F32, {kQueries});
  Buffer decay = fragment_buffer("decay", Scalar::F32, {kQueries});  // of earlier weights, by the last update

  void start(Builder& k) const {
    k.fill(peak, -kInfinity);
    k.fill(total, 0);
  }

  // Turns scores into weights, relative to the highest score so far.
  void update(Builder& k, const Buffer& scores) const {
    const auto exp2 = [](const Expr& x) { return apply(Op::FastExp2, {x}); };
    k.copy(peak, decay);
    k.reduce(Op::Max, scores, 1, peak, true);
    k.parallel({kQueries}, [&](const Exprs& row) {
      k.store(decay, row, exp2(load(decay, row) - load(peak, row)));
      k.store(total, row, load(total, row) * load(decay, row));
    });
    k.parallel(scores->constant_shape(),
               [&](const Exprs& at) { k.store(scores, at, exp2(load(scores, at) - load(peak, {at[0]}))); });
    k.reduce(Op::Add, scores, 1, total, true);
  }
};

}  // namespace

Program build_causal_attention(Scalar element, int64_t head_size) {
  const Expr heads = variable("heads", Scalar::I32, {1, kMostHeads});
  const Expr length = variable("length", Scalar::I32, {1, Arguments::kLargestSize});
  const auto tensor = [&](const char* name) { return dense_global_buffer(name, element, {heads, length, head_size}); };
  const Buffer queries = tensor("q");
  const Buffer keys = tensor("k");
  const Buffer values = tensor("v");
  const Buffer out = tensor("out");

  // So that the tiles fit the smallest shared memory, 64 KiB.
  const int64_t step_keys = head_size <= 64 ? 64 : 32;
  const Buffer query_tile = shared_buffer("query_tile", element, {kQueries, head_size});
  const Buffer key_tile = shared_buffer("key_tile", element, {step_keys, head_size});
  const Buffer value_tile = shared_buffer("value_tile", element, {step_keys, head_size});
  const Buffer scores = fragment_buffer("scores", Scalar::F32, {kQueries, step_keys});
  const Buffer weights = fragment_buffer("weights", element, {kQueries, step_keys});
  const Buffer sums = fragment_buffer("sums", Scalar::F32, {kQueries, head_size});
  const OnlineSoftmax softmax;

  Builder k;
  const Expr head = block_index(1);
  const Expr first = k.let("first", block_index(0) * kQueries, Bounds{0, Arguments::kLargestSize, kQueries});
  const Expr steps = k.let("steps", ceil_div(minimum(first + kQueries, length), step_keys));
  const auto issue_scores = [&](const Expr& step) {
    k.copy({keys, {head, step * step_keys, 0}, {step_keys, head_size}}, key_tile);
    k.gemm(query_tile, key_tile, scores, {.transpose_b = true, .accumulate = false, .async = true});
  };
  const auto issue_sums = [&](const Expr& step) {
    k.copy({values, {head, step * step_keys, 0}, {step_keys, head_size}}, value_tile);
    k.gemm(weights, value_tile, sums, {.async = true});
  };
  const auto weigh_scores = [&](const Expr& step) {
    const double scale = std::numbers::log2e / std::sqrt(static_cast<double>(head_size));
    k.await_gemm(scores);
    k.parallel({kQueries, step_keys}, [&](const Exprs& at) {
      k.store(scores, at, select(step * step_keys + at[1] <= first + at[0], load(scores, at) * scale, -kInfinity));
    });
    softmax.update(k, scores);
  };

  k.copy({queries, {head, first, 0}, {kQueries, head_size}}, query_tile);
  softmax.start(k);
  k.fill(sums, 0);
  issue_scores(0);
  weigh_scores(0);
  k.copy(scores, weights);
  k.pipelined(1, steps, kStages, [&](const Expr& step) {
    issue_scores(step);
    issue_sums(step - 1);
    weigh_scores(step);
    k.await_gemm(sums);
    k.parallel({kQueries, head_size},
               [&](const Exprs& at) { k.store(sums, at, load(sums, at) * load(softmax.decay, {at[0]})); });
    k.copy(scores, weights);
  });
  issue_sums(steps - 1);
  k.await_gemm(sums);
  k.parallel({kQueries, head_size}, [&](const Exprs& at) {
    k.store(out, {head, first + at[0], at[1]}, load(sums, at) / load(softmax.total, {at[0]}));
  });

  return {.scalars = {heads, length},
          .tensors = {queries, keys, values, out},
          .kernels = {{.name = format("causal_attention_{}_{}", name_of(element), head_size),
                       .grid = {ceil_div(length, kQueries), heads, 1},
                       .threads = kThreads,
                       .body = k.finish()}}};
}

}  // namespace tile
