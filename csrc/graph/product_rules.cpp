// Matrix products.
#include "graph/probe.h"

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

// The same matrices with rows and columns exchanged.
ValueId transposed(Lowering& l, ValueId id) {
  const Strided& tensor = l[id];
  return l.view(id, {tensor.sizes[0], tensor.sizes[2], tensor.sizes[1]},
                {tensor.strides[0], tensor.strides[2], tensor.strides[1]});
}

// A copy is of no use if the GEMM can read what it was made from, and that is in memory anyway.
ValueId without_copy(Lowering& l, ValueId id) {
  const std::optional<ValueId> original = original_of(l, id);
  if (!original || l.definition(l[*original].storage).kind == Definition::Kind::Map) return id;
  const Strided& tensor = l[*original];
  const int across = tensor.strides[2] == 1 ? 2 : 1;
  return lies_in_vectors(tensor, across) && (tensor.sizes[3 - across] == 1 || tensor.strides[3 - across] != 0)
             ? *original
             : id;
}

// A storage as a matrix whose rows of `length` lie `pitch` apart.
ValueId padded(Lowering& l, ValueId storage, const Size& length, const Size& pitch) {
  const Size rows = l[storage].count().over(length).value();
  const ValueId matrix = l.view(storage, {rows, length}, {length, 1});
  const auto formula = [=, scalar = l[storage].scalar](Tracer& t, const Indices& at) {
    const Expr inside = t.value(at[1]) < t.size(length);
    const Index column = t.index(t.value(at[1]), length);
    return select(inside, t.masked(inside, [&] { return t.read(matrix, {at[0], column}); }), zero(scalar));
  };
  return l.shared("padded", matrix, [&] { return l.map(l[storage].scalar, {rows, pitch}, formula); });
}

// The GEMM would copy matrices whose rows are not aligned. Those that the graph computes are stored with padding
// instead.
ValueId with_aligned_rows(Lowering& l, ValueId id) {
  constexpr int64_t kVectorBytes = 16;
  constexpr int64_t kLineBytes = 128;
  // Fewer rows are better left to be computed within the product.
  constexpr int64_t kFewestRows = 16;
  const Strided& tensor = l[id];
  const int across = tensor.strides[2] == 1 ? 2 : 1;
  const int down = 3 - across;
  const Size& length = tensor.sizes[across];
  const int64_t bytes = length.constant().value_or(0) * byte_size(tensor.scalar);
  const bool is_whole = tensor.offset == 0 && tensor.count() == l[tensor.storage].count() && tensor.dense_order() &&
                        tensor.strides[across] == 1 && tensor.strides[down] == length;
  const bool is_large = bytes > kVectorBytes && l.lowered().estimate(tensor.sizes[down]) >= kFewestRows;
  if (bytes % kVectorBytes == 0 || !is_large || !is_whole || !l.can_look_through(tensor.storage)) return id;
  const Size pitch = round_up(bytes, bytes > kLineBytes ? kLineBytes : kVectorBytes) / byte_size(tensor.scalar);
  Sizes strides = {tensor.sizes[down] * pitch, 1, 1};
  strides[down] = pitch;
  return l.view(padded(l, tensor.storage, length, pitch), tensor.sizes, strides);
}

// If b's matrices were gathered from a stack, as experts' weights are, the product reads them where they lie.
void pick_in_place(Lowering& l, Product& product) {
  const Strided& b = l[product.b];
  if (!l.can_look_through(b.storage)) return;
  const Node& gather = l.graph().nodes[l.definition(b.storage).node];
  const auto* list = gather.op == "aten.index.Tensor" ? gather.arguments[1].as<Argument::List>() : nullptr;
  const bool selects = gather.op == "aten.index_select.default" && gather.arguments[1].literal() == 0;
  if (!selects && (list == nullptr || list->size() != 1)) return;
  const ValueId stack = l.tensor(gather.arguments[0]);
  const ValueId indices = l.tensor(selects ? gather.arguments[2] : list->front());
  const Strided& gathered = l[b.storage];
  if (l[stack].rank() != 3 || l[indices].count() != b.sizes[0] || b.offset != 0 || gathered.rank() < 3) return;
  // Each of b's dimensions must be one of the gathered matrices', and the gather's own must count batches.
  Sizes strides = {l[stack].strides[0], 0, 0};
  for (const int dim : {1, 2}) {
    for (const int from : {1, 2}) {
      const int own = gathered.rank() - 3 + from;
      if (b.sizes[dim] == gathered.sizes[own] && b.strides[dim] == gathered.strides[own])
        strides[dim] = l[stack].strides[from];
    }
  }
  Size stride = b.strides[0];
  for (int dim = gathered.rank() - 3; dim >= 0; stride = stride * gathered.sizes[dim--]) {
    if (gathered.sizes[dim] != 1 && gathered.strides[dim] != stride) return;
  }
  if (strides[1] == 0 || strides[2] == 0) return;
  const Size count = l[stack].sizes[0];
  const auto formula = [=, flat = l.reshape(indices, {b.sizes[0]})](Tracer& t, const Indices& at) {
    return t.value(t.checked_index(t.read(flat, at), count, !selects, " for dimension 0"));
  };
  product.picks = l.map(Scalar::I32, {b.sizes[0]}, formula);
  product.b = l.view(stack, {count, b.sizes[1], b.sizes[2]}, strides);
}

// As torch.matmul, by default in the result's dtype.
ValueId multiply(Lowering& l, Factors f, std::optional<Scalar> scalar = std::nullopt) {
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
  Sizes sizes = {product_of(batch), rows, columns};
  // One column lies in memory as one row does, and few rows are what fusion looks for.
  if (columns == 1 && rows != 1) {
    product = {transposed(l, product.b), transposed(l, product.a), {}, f.activation};
    std::swap(sizes[1], sizes[2]);
  }
  pick_in_place(l, product);
  product.a = with_aligned_rows(l, without_copy(l, product.a));
  if (!product.picks) product.b = with_aligned_rows(l, without_copy(l, product.b));
  if (f.bias) product.bias = l.reshape(*f.bias, sizes);
  return l.product(scalar.value_or(l.result().scalar), sizes, product);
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
  if (alpha == 0) decline("eager may skip a product whose alpha is 0");
  const Scalar math = math_type(l.result().scalar);
  const ValueId product = l.reshape(multiply(l, {l.tensor(1), l.tensor(2)}, math), l.result().sizes);
  l.define(0, l.zip(math, {product, l.tensor(0)},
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
