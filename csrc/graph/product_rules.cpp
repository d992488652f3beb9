// Matrix products.
#include "graph/lowering.h"

namespace tile::graph {
namespace {

struct Factors {
  ValueId a;
  ValueId b;
  std::optional<ValueId> bias;
  Activation activation = Activation::None;
};

// As a batch of `rows` x `columns` matrices.
ValueId batched(Lowering& l, ValueId id, const Sizes& batch, const Size& rows, const Size& columns) {
  Sizes sizes = batch;
  sizes.insert(sizes.end(), {rows, columns});
  return l.reshape(l.expand(id, sizes), {product_of(batch), rows, columns});
}

// As torch.matmul, in the result's dtype.
ValueId multiply(Lowering& l, Factors f) {
  for (const ValueId id : {f.a, f.b, f.bias.value_or(f.a)}) {
    if (!is_float(l[id].scalar)) decline("the GEMM takes only floating-point types");
  }
  if (l[f.a].scalar != l[f.b].scalar) decline("its operands differ in dtype");
  const Sizes& result = l.result().sizes;
  const Size depth = l[f.a].sizes.back();
  if (depth == 0) decline("its operands are empty");
  const int matrix_dims = static_cast<int>(l[f.a].rank() > 1) + static_cast<int>(l[f.b].rank() > 1);
  Sizes batch(result.begin(), result.end() - matrix_dims);
  Size rows = l[f.a].rank() > 1 ? result[batch.size()] : 1;
  const Size columns = l[f.b].rank() > 1 ? result.back() : 1;
  if (l[f.b].rank() == 1) f.b = l.reshape(f.b, {depth, 1});
  if (f.bias) f.bias = l.expand(*f.bias, result);
  // Batches that share b become further rows.
  if (l[f.b].rank() == 2) {
    rows = rows * product_of(batch);
    batch.clear();
    f.a = l.reshape(f.a, {rows, depth});
  }
  Product product = {batched(l, f.a, batch, rows, depth), batched(l, f.b, batch, depth, columns), {}, f.activation};
  const Sizes sizes = {product_of(batch), rows, columns};
  if (f.bias) product.bias = l.reshape(*f.bias, sizes);
  return l.product(l.result().scalar, sizes, product);
}

void require_result_dtype(const Lowering& l) {
  for (const ValueId id : values_in(l.node().arguments)) {
    if (l.graph().tensor({id}) != nullptr && l[l.tensor({id})].scalar != l.result().scalar)
      decline("its operands differ in dtype");
  }
}

void lower_product(Lowering& l) {
  require_result_dtype(l);
  l.define(0, multiply(l, {l.tensor(0), l.tensor(1)}));
}

// beta * self + alpha * (a @ b).
void lower_added_product(Lowering& l) {
  require_result_dtype(l);
  const double beta = l.real(3);
  const double alpha = l.real(4);
  if (alpha == 1 && beta == 1) return l.define(0, multiply(l, {l.tensor(1), l.tensor(2), l.tensor(0)}));
  if (is_narrow_float(l.result().scalar) || alpha == 0) decline("alpha or beta is not 1");
  const ValueId product = l.reshape(multiply(l, {l.tensor(1), l.tensor(2)}), l.result().sizes);
  l.define(0, l.zip(l.result().scalar, {product, l.tensor(0)},
                    [=](Tracer&, const Exprs& v) { return beta == 0 ? v[0] * alpha : v[0] * alpha + v[1] * beta; }));
}

void lower_gemm(Lowering& l) {
  const std::optional<Activation> activation = activation_named(*l.argument(3).as<std::string>());
  if (!activation) decline("its activation is unknown");
  l.define(0, multiply(l, {l.tensor(0), l.tensor(1), l.optional_tensor(2), *activation}));
}

constexpr Rule kRules[] = {
    {"aten.mm", "default", lower_product},          {"aten.bmm", "default", lower_product},
    {"aten.mv", "default", lower_product},          {"aten.dot", "default", lower_product},
    {"aten.addmm", "default", lower_added_product}, {"aten.baddbmm", "default", lower_added_product},
    {"aten.addmv", "default", lower_added_product}, {"tile.gemm", "default", lower_gemm},
};

}  // namespace

std::span<const Rule> product_rules() { return kRules; }

}  // namespace tile::graph
