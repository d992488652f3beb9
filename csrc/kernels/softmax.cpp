#include "kernels/softmax.h"

#include "kernels/arguments.h"

namespace tile {

Program build_softmax(Scalar element, int64_t columns, int cluster) {
  constexpr int kThreads = 256;
  if (cluster < 1) fail("a cluster needs at least one block, not {}", cluster);
  const Expr rows = variable("rows", Scalar::I32, {1, Arguments::kLargestSize / cluster});
  const Buffer x = dense_global_buffer("x", element, {rows, columns});
  const Buffer out = dense_global_buffer("out", element, {rows, columns});

  BufferNode spanning = *fragment_buffer("row", Scalar::F32, {columns});
  spanning.spans_cluster = true;
  const Buffer row = make_buffer(std::move(spanning));
  const Buffer peak = fragment_buffer("peak", Scalar::F32, {});
  const Buffer total = fragment_buffer("total", Scalar::F32, {});

  Builder k;
  const Expr index = k.let("index", block_index() / cluster);
  k.copy({x, {index, 0}, {columns}}, row);
  k.reduce(Op::Max, row, 0, peak);
  k.parallel({columns}, [&](const Exprs& at) { k.store(row, at, apply(Op::Exp, {load(row, at) - load(peak, {})})); });
  k.reduce(Op::Add, row, 0, total);
  k.parallel({columns}, [&](const Exprs& at) { k.store(out, {index, at[0]}, load(row, at) / load(total, {})); });

  return {.scalars = {rows},
          .tensors = {x, out},
          .kernels = {{.name = format("softmax_{}_{}", name_of(element), columns),
                       .grid = {rows * cluster, 1, 1},
                       .threads = kThreads,
                       .cluster = cluster,
                       .body = k.finish()}}};
}

}  // namespace tile
