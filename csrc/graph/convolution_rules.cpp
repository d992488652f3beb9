// Convolutions as products of patches and weights, where the patches repeat few elements or none.
#include <algorithm>
#include <numeric>

#include "graph/lowering.h"

namespace tile::graph {
namespace {

// How much larger than its input the matrix of patches may be. ATen is quick on images, and less so on sequences.
constexpr int64_t kMostRepeatsInSequence = 4;

ValueId permuted(Lowering& l, ValueId id, const Dims& order) {
  Sizes sizes;
  Sizes strides;
  for (const int dim : order) {
    sizes.push_back(l[id].sizes[dim]);
    strides.push_back(l[id].strides[dim]);
  }
  return l.view(id, sizes, strides);
}

// With zeros on both sides of each dimension after the channels.
ValueId padded(Lowering& l, ValueId x, const Shape& paddings) {
  if (std::ranges::count(paddings, 0) == std::ssize(paddings)) return x;
  Sizes sizes = l[x].sizes;
  Sizes starts(2);
  for (const int64_t padding : paddings) {
    sizes[starts.size()] = sizes[starts.size()] + 2 * padding;
    starts.emplace_back(padding);
  }
  const auto formula = [=, scalar = l[x].scalar](Tracer& t, const Indices& at) {
    return read_placed(t, x, at, starts, sizes, zero(scalar));
  };
  return l.map(l[x].scalar, sizes, formula, x);
}

// input, weight, bias, stride, padding, dilation, transposed, output padding, groups.
void lower_convolution(Lowering& l) {
  const Scalar scalar = l.result().scalar;
  const ValueId weight = l.tensor(1);
  const int rank = l[weight].rank();
  if (l.flag(6) || l.integer(8) != 1) decline("it is transposed or grouped");
  if (!is_float(scalar) || l[l.tensor(0)].rank() != rank || l[weight].count() == 0) decline("its operands are unusual");
  for (const ValueId id : {l.tensor(0), weight, l.optional_tensor(2).value_or(weight)}) {
    if (l[id].scalar != scalar) decline("its operands differ in dtype");
  }
  if (!l.on_cpu() && !is_narrow_float(scalar)) decline("cuDNN is quicker for this dtype");
  const Shape steps = l.integers(3, rank - 2);
  const Shape dilations = l.integers(5, rank - 2);
  const int64_t window = l.lowered().estimate(product_of({l[weight].sizes.begin() + 2, l[weight].sizes.end()}));
  if (window > element_count(steps) * (rank == 3 ? kMostRepeatsInSequence : 1)) decline("its windows overlap");

  // A patch has its elements in the order of the weight's memory.
  const ValueId x = padded(l, l.tensor(0), l.integers(4, rank - 2));
  const Strided& result = l.result();
  Dims order(rank);
  std::iota(order.begin(), order.end(), 0);
  if (l[weight].strides[1] == 1) std::rotate(order.begin() + 1, order.begin() + 2, order.end());
  Sizes sizes = {result.sizes[0]};
  Sizes strides = {l[x].strides[0]};
  for (int dim = 2; dim < rank; ++dim) {
    sizes.push_back(result.sizes[dim]);
    strides.push_back(l[x].strides[dim] * steps[dim - 2]);
  }
  const Size rows = product_of(sizes);
  for (const int dim : std::span(order).subspan(1)) {
    sizes.push_back(l[weight].sizes[dim]);
    strides.push_back(l[x].strides[dim] * (dim == 1 ? 1 : dilations[dim - 2]));
  }
  const Size& columns = result.sizes[1];
  const Size depth = product_of({l[weight].sizes.begin() + 1, l[weight].sizes.end()});
  const ValueId patches = l.view(x, sizes, strides);
  const ValueId filters = l.reshape(permuted(l, weight, order), {1, columns, depth});
  const std::optional<ValueId> bias = l.optional_tensor(2);

  // Where each channel of an image is a row of the result, pointwise filters read the image as it is.
  if (window == 1 && result.strides[1] != 1) {
    const Sizes shape = {result.sizes[0], columns, product_of({result.sizes.begin() + 2, result.sizes.end()})};
    const ValueId images = permuted(l, l.reshape(patches, {shape[0], shape[2], depth}), {0, 2, 1});
    Product product = {l.expand(filters, {shape[0], columns, depth}), images};
    if (bias) product.bias = l.expand(l.reshape(*bias, {columns, 1}), shape);
    return l.define(0, l.product(scalar, shape, product));
  }
  Product product = {l.reshape(patches, {1, rows, depth}), permuted(l, filters, {0, 2, 1})};
  if (bias) product.bias = l.expand(*bias, {1, rows, columns});
  Dims channels_last(rank);
  std::iota(channels_last.begin(), channels_last.end(), 0);
  std::rotate(channels_last.begin() + 1, channels_last.begin() + 2, channels_last.end());
  const ValueId sums = l.product(scalar, {1, rows, columns}, product);
  l.define(0, l.view(sums, result.sizes, strides_in_order(result.sizes, channels_last)));
}

constexpr Rule kRules[] = {{"aten.convolution", "default", lower_convolution}};

}  // namespace

std::span<const Rule> convolution_rules() { return kRules; }

}  // namespace tile::graph
