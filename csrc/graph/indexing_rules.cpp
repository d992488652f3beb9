// Operators that move elements: joining, padding, gathering and scattering.
#include <algorithm>
#include <cmath>

#include "graph/lowering.h"

namespace tile::graph {
namespace {

// Each point of a concatenation looks at every part.
constexpr size_t kMostParts = 32;

// A number from the node, in the result's type.
Argument filler(const Lowering& l, int position) {
  const Scalar scalar = l.result().scalar;
  const Argument& given = l.argument(position);
  const double value = l.real(position);
  constexpr double kLargestWhole = 0x1p53;
  const bool is_whole = given.as<double>() == nullptr || std::abs(value) < kLargestWhole;
  const bool fits = is_float(scalar)
                        ? !std::isfinite(value) || std::isfinite(round_to(scalar, value))
                        : scalar == Scalar::Bool || (is_whole && (value >= 0 || is_signed(scalar)) &&
                                                     wrap_to(scalar, l.integer(position)) == l.integer(position));
  if (!fits) decline(format("{} overflows {}", value, name_of(scalar)));
  return given;
}

void define_joined(Lowering& l, ValueIds parts, int dim) {
  std::erase_if(parts, [&](ValueId id) { return l[id].count() == 0; });
  if (parts.size() > kMostParts) decline(format("it joins more than {} tensors", kMostParts));
  l.define(0, [=, whole = l.result().sizes, scalar = l.result().scalar](Tracer& t, const Indices& at) {
    Sizes starts(whole.size());
    Expr element = zero(scalar);
    for (const ValueId part : parts) {
      element = t.let(read_placed(t, part, at, starts, whole, element));
      starts[dim] = starts[dim] + t.layout(part).sizes[dim];
    }
    return element;
  });
}

void lower_cat(Lowering& l) { define_joined(l, l.tensors(0), l.dim(1, l.result().rank())); }

void lower_stack(Lowering& l) {
  const int dim = l.dim(1, l.result().rank());
  Sizes sizes = l.result().sizes;
  sizes[dim] = 1;
  ValueIds parts = l.tensors(0);
  for (ValueId& part : parts) part = l.reshape(part, sizes);
  define_joined(l, parts, dim);
}

void lower_pad(Lowering& l) {
  const ValueId x = l.tensor(0);
  const Sizes pads = l.sizes(1);
  const Argument value = filler(l, 2);
  if (l[x].count() == 0) decline("its operand is empty");
  Sizes starts(l[x].sizes.size());
  for (size_t i = 0; 2 * i < pads.size(); ++i) starts[starts.size() - 1 - i] = pads[2 * i];
  l.define(0, [=, whole = l.result().sizes](Tracer& t, const Indices& at) {
    return read_placed(t, x, at, starts, whole, convert(t.layout(x).scalar, t.number(value)));
  });
}

// Reads `x` with the index along each of `dims` moved.
void define_moved(Lowering& l, ValueId x, const Dims& dims,
                  const std::function<Expr(Tracer&, size_t which, const Expr& position, const Expr& size)>& move) {
  l.define(0, [=](Tracer& t, const Indices& at) {
    Indices from = at;
    for (size_t i = 0; i < dims.size(); ++i) {
      const Size& size = t.layout(x).sizes[dims[i]];
      from[dims[i]] = t.index(move(t, i, t.value(from[dims[i]]), t.size(size)), size);
    }
    return t.read(x, from);
  });
}

void lower_flip(Lowering& l) {
  const ValueId x = l.tensor(0);
  define_moved(l, x, l.sizes(1).empty() ? Dims() : l.dims(1, l[x].rank()),
               [](Tracer&, size_t, const Expr& position, const Expr& size) { return size - 1 - position; });
}

void lower_roll(Lowering& l) {
  const ValueId x = l.tensor(0);
  const Sizes shifts = l.sizes(1);
  Dims dims;
  for (const int64_t dim : l.integers(2)) dims.push_back(static_cast<int>(dim < 0 ? dim + l[x].rank() : dim));
  if (dims.empty() && l[x].rank() == 1) dims = {0};
  if (dims.size() != shifts.size() || l[x].rank() == 0) decline("it rolls a flattened tensor");
  define_moved(l, x, dims, [=](Tracer& t, size_t which, const Expr& position, const Expr& size) {
    return (position - t.size(shifts[which])) % size;
  });
}

template <bool kReflects>
void lower_edge_pad(Lowering& l) {
  const ValueId x = l.tensor(0);
  const Sizes pads = l.sizes(1);
  Dims dims;
  while (2 * dims.size() < pads.size()) dims.push_back(l[x].rank() - 1 - static_cast<int>(dims.size()));
  define_moved(l, x, dims, [=](Tracer& t, size_t which, const Expr& position, const Expr& size) {
    const Expr inner = position - t.size(pads[2 * which]);
    if (!kReflects) return minimum(maximum(inner, 0), size - 1);
    const Expr mirrored = maximum(inner, -inner);
    return minimum(mirrored, (size - 1) * 2 - mirrored);
  });
}

void lower_repeat(Lowering& l) {
  const ValueId x = l.tensor(0);
  const Sizes counts = l.sizes(1);
  const size_t added = counts.size() - l[x].sizes.size();
  Sizes sizes;
  Sizes strides;
  for (size_t dim = 0; dim < counts.size(); ++dim) {
    sizes.insert(sizes.end(), {counts[dim], dim < added ? 1 : l[x].sizes[dim - added]});
    strides.insert(strides.end(), {0, dim < added ? 0 : l[x].strides[dim - added]});
  }
  l.define(0, l.view(x, sizes, strides));
}

template <bool kLower>
void lower_triangle(Lowering& l) {
  l.define(0, [x = l.tensor(0), diagonal = l.size(1)](Tracer& t, const Indices& at) {
    const Expr distance = t.value(at.back()) - t.value(at[at.size() - 2]);
    const Expr element = t.read(x, at);
    return select(kLower ? distance <= t.size(diagonal) : distance >= t.size(diagonal), element, zero(element->type));
  });
}

// Slices.

struct Slice {
  int dim = 0;
  Size start;
  int64_t step = 1;
};

// Where a bound of a slice of `size` elements lies.
Size clamped(const Size& bound, const Size& size) {
  if (bound.is_natural() && (size - bound).is_natural()) return bound;
  if ((bound * -1 - 1).is_natural() && (size + bound).is_natural()) return size + bound;
  const Expr end = size.expr();
  const Expr given = bound.expr();
  return Size::of(minimum(maximum(select(given < 0, given + end, given), 0), end));
}

// `base` is zeros if it is absent.
void define_inserted(Lowering& l, std::optional<ValueId> base, ValueId part, const Slice& slice) {
  const Sizes whole = l.result().sizes;
  if (l[part].count() == 0) decline("its operand is empty");
  const Scalar scalar = l.result().scalar;
  if (is_float(l[part].scalar) && !is_float(scalar)) decline("it converts floats to integers");
  if (base) {
    Insertion insertion = {l[*base], l[*base], part};
    insertion.region.sizes = l[part].sizes;
    insertion.region.offset = insertion.region.offset + slice.start * insertion.region.strides[slice.dim];
    insertion.region.strides[slice.dim] = insertion.region.strides[slice.dim] * slice.step;
    if (l.define_insertion(*base, std::move(insertion))) return;
  }
  l.define(0, [=](Tracer& t, const Indices& at) {
    const Size& length = t.layout(part).sizes[slice.dim];
    const Expr distance = t.value(at[slice.dim]) - t.size(slice.start);
    const Expr inside = distance >= 0 && distance < t.size(length * slice.step) && equal(distance % slice.step, 0);
    Indices from = at;
    if (!is_constant(inside, 1) || slice.start != 0 || slice.step != 1)
      from[slice.dim] = t.index(distance / slice.step, length);
    const Expr inner = convert(scalar, t.masked(inside, [&] { return t.read(part, from); }));
    return select(inside, inner, base ? t.read(*base, at) : zero(scalar));
  });
}

// The slice's arguments start at position 2: dimension, start, end, step.
void define_slice(Lowering& l, std::optional<ValueId> base, ValueId part) {
  const int dim = l.dim(2, l.result().rank());
  if (l[part].rank() != l.result().rank()) decline("its operands differ in rank");
  Sizes sizes = l.result().sizes;
  sizes[dim] = l[part].sizes[dim];
  define_inserted(l, base, l.expand(part, sizes),
                  {dim, l.has(3) ? clamped(l.size(3), l.result().sizes[dim]) : 0, l.integer(5)});
}

void define_selected(Lowering& l, std::optional<ValueId> base, ValueId part) {
  const int dim = l.dim(2, l.result().rank());
  Sizes sizes = l.result().sizes;
  sizes[dim] = 1;
  define_inserted(l, base, l.reshape(part, sizes), {dim, clamped(l.size(3), l.result().sizes[dim])});
}

// The diagonal's arguments start at position 2: offset, rows, columns.
void define_diagonal(Lowering& l, std::optional<ValueId> base, ValueId part) {
  const int rows = l.dim(3, l.result().rank());
  const int columns = l.dim(4, l.result().rank());
  const Scalar scalar = l.result().scalar;
  if (l[part].count() == 0 || l[part].scalar != scalar) decline("its diagonal is empty, or has another dtype");
  l.define(0, [=, offset = l.integer(2)](Tracer& t, const Indices& at) {
    const Expr inside = equal(t.value(at[columns]) - t.value(at[rows]), offset);
    Indices from;
    for (int dim = 0; dim < std::ssize(at); ++dim) {
      if (dim != rows && dim != columns) from.push_back(at[dim]);
    }
    from.push_back(t.index(t.value(at[offset < 0 ? columns : rows]), t.layout(part).sizes.back()));
    return select(inside, t.masked(inside, [&] { return t.read(part, from); }),
                  base ? t.read(*base, at) : zero(scalar));
  });
}

// Gathers.

ValueId index_tensor(const Lowering& l, const Argument& argument) {
  const ValueId id = l.tensor(argument);
  if (l[id].scalar != Scalar::I64 && l[id].scalar != Scalar::I32) decline("it is indexed by a mask");
  return id;
}

std::string along(int dim) { return format(" for dimension {}", dim); }

ValueId non_empty(const Lowering& l, int position) {
  const ValueId x = l.tensor(position);
  if (l[x].count() == 0) decline("its operand is empty");
  return x;
}

ValueId at_least_vector(Lowering& l, ValueId x) { return l[x].rank() == 0 ? l.reshape(x, {1}) : x; }

void lower_embedding(Lowering& l) {
  const ValueId table = non_empty(l, 0);
  l.define(0, [=, ids = index_tensor(l, l.argument(1))](Tracer& t, const Indices& at) {
    const Expr id = t.read(ids, {at.begin(), at.end() - 1});
    return t.read(table, {t.checked_index(id, t.layout(table).sizes[0], false, " for the embedding table"), at.back()});
  });
}

// What index, index_select, index_put and their like have in common.
struct Subscripts {
  std::vector<std::optional<ValueId>> tensors;  // for each dimension of the subscripted tensor
  Sizes extents;                                // of that tensor
  Sizes sizes;                                  // of what they pick
  int first = 0;                                // where their own broadcast dimensions are among those
  int rank = 0;                                 // how many those are
  bool wraps = true;
  bool is_checked = true;

  Subscripts(const Lowering& l, ValueId x, std::vector<std::optional<ValueId>> given)
      : tensors(std::move(given)), extents(l[x].sizes) {
    tensors.resize(extents.size());
    Sizes common;
    Dims used;
    for (int dim = 0; dim < std::ssize(tensors); ++dim) {
      if (!tensors[dim]) {
        sizes.push_back(extents[dim]);
        continue;
      }
      used.push_back(dim);
      const Sizes& own = l[*tensors[dim]].sizes;
      if (own.size() > common.size()) common.insert(common.begin(), own.size() - common.size(), 1);
      for (size_t i = 1; i <= own.size(); ++i) {
        if (own[own.size() - i] != 1) common[common.size() - i] = own[own.size() - i];
      }
    }
    if (used.empty()) decline("it has no index");
    first = used.back() - used.front() + 1 == std::ssize(used) ? used.front() : 0;
    rank = static_cast<int>(common.size());
    sizes.insert(sizes.begin() + first, common.begin(), common.end());
  }

  Indices locate(Tracer& t, Indices at) const {
    const Indices own(at.begin() + first, at.begin() + first + rank);
    at.erase(at.begin() + first, at.begin() + first + rank);
    for (int dim = 0; dim < std::ssize(tensors); ++dim) {
      if (!tensors[dim]) continue;
      const Expr value = convert(Scalar::I64, t.read(*tensors[dim], own));
      const Expr wrapped = select(value < 0, value + t.size(extents[dim]), value);
      at.insert(at.begin() + dim,
                is_checked ? t.checked_index(value, extents[dim], wraps, along(dim)) : t.index(wrapped, extents[dim]));
    }
    return at;
  }
};

Subscripts listed_subscripts(const Lowering& l) {
  std::vector<std::optional<ValueId>> tensors;
  for (const Argument& each : *l.argument(1).as<Argument::List>()) {
    tensors.push_back(each.is_none() ? std::nullopt : std::optional(index_tensor(l, each)));
  }
  Subscripts subscripts(l, non_empty(l, 0), std::move(tensors));
  subscripts.is_checked = !l.node().op.starts_with("aten._unsafe");
  return subscripts;
}

// The tensor, a dimension and a vector of indices.
Subscripts single_subscript(Lowering& l) {
  const ValueId x = non_empty(l, 0);
  if (l[x].rank() == 0) decline("its operand has no dimensions");
  std::vector<std::optional<ValueId>> tensors(l.dim(1, l[x].rank()) + 1);
  tensors.back() = at_least_vector(l, index_tensor(l, l.argument(2)));
  Subscripts subscripts(l, x, std::move(tensors));
  subscripts.wraps = false;
  return subscripts;
}

void define_picked(Lowering& l, const Subscripts& subscripts) {
  l.define(0, [=, x = l.tensor(0)](Tracer& t, const Indices& at) { return t.read(x, subscripts.locate(t, at)); });
}

void lower_gather(Lowering& l) {
  const ValueId x = at_least_vector(l, non_empty(l, 0));
  const ValueId indices = at_least_vector(l, index_tensor(l, l.argument(2)));
  const int dim = l.dim(1, l[x].rank());
  l.define(0, l.map(l[x].scalar, l[indices].sizes, [=](Tracer& t, const Indices& at) {
    Indices from = at;
    from[dim] = t.checked_index(t.read(indices, at), t.layout(x).sizes[dim], false, along(dim));
    return t.read(x, from);
  }));
}

// Scatters.

std::optional<Op> combination(const Lowering& l, bool adds) {
  const Scalar scalar = l.result().scalar;
  if (adds && !is_float(scalar) && byte_size(scalar) < 4) decline("there are no atomic sums of this dtype");
  if (l.graph().deterministic && !l.on_cpu() && (!adds || is_float(scalar))) {
    decline("deterministic algorithms are required, and its indices may repeat");
  }
  return adds ? std::optional(Op::Add) : std::nullopt;
}

// x[at] = 1 keeps its number on the host, wherever x is.
ValueId on_device(Lowering& l, const Argument& given) {
  const TensorType* type = l.graph().tensor(given);
  if (why_not_in_kernel(type) || !comes_from_host(l.graph(), given, l.result().device)) return l.tensor(given);
  return l.map(l.graph().scalar(given), {}, [given](Tracer& t, const Indices&) { return t.number(given); });
}

ValueId source_tensor(Lowering& l, int position) {
  const ValueId source = on_device(l, l.argument(position));
  if (l[source].scalar != l.result().scalar) decline("its operands differ in dtype");
  return source;
}

void define_put(Lowering& l, const Subscripts& subscripts, bool adds, const Formula& value) {
  l.define_scatter(l.tensor(0), subscripts.sizes, combination(l, adds),
                   [=](Tracer& t, const Indices& at) { return Update{subscripts.locate(t, at), value(t, at)}; });
}

Formula broadcast_source(Lowering& l, int position, const Sizes& sizes) {
  const ValueId source = l.expand(source_tensor(l, position), sizes);
  return [source](Tracer& t, const Indices& at) { return t.read(source, at); };
}

// x[mask] = number is a choice, not a scatter.
bool lower_masked_put(Lowering& l) {
  const Argument::List& indices = *l.argument(1).as<Argument::List>();
  if (indices.size() != 1 || indices[0].is_none() || l.flag(3)) return false;
  const ValueId x = l.tensor(0);
  const ValueId mask = l.tensor(indices[0]);
  const ValueId value = source_tensor(l, 2);
  if (l[mask].scalar != Scalar::Bool || l[value].rank() != 0) return false;
  if (!std::equal(l[mask].sizes.begin(), l[mask].sizes.end(), l[x].sizes.begin()))
    decline("its mask does not provably fit");
  l.define(0, [=, rank = l[mask].rank()](Tracer& t, const Indices& at) {
    return select(t.read(mask, {at.begin(), at.begin() + rank}), t.read(value, {}), t.read(x, at));
  });
  return true;
}

void lower_index_put(Lowering& l) {
  if (lower_masked_put(l)) return;
  const Subscripts subscripts = listed_subscripts(l);
  define_put(l, subscripts, l.flag(3), broadcast_source(l, 2, subscripts.sizes));
}

void lower_index_copy(Lowering& l) {
  const Subscripts subscripts = single_subscript(l);
  define_put(l, subscripts, false, broadcast_source(l, 3, subscripts.sizes));
}

void lower_index_add(Lowering& l) {
  const Subscripts subscripts = single_subscript(l);
  const Formula source = broadcast_source(l, 3, subscripts.sizes);
  const Scalar math = math_type(l.result().scalar);
  define_put(l, subscripts, true, [=, alpha = filler(l, 4)](Tracer& t, const Indices& at) {
    return convert(math, as_data(source(t, at))) * convert(math, t.number(alpha));
  });
}

Formula number_source(const Lowering& l, int position) {
  return [value = filler(l, position)](Tracer& t, const Indices&) { return t.number(value); };
}

void lower_index_fill(Lowering& l) {
  Subscripts subscripts = single_subscript(l);
  subscripts.wraps = true;
  const bool is_tensor = l.graph().tensor(l.argument(3)) != nullptr;
  define_put(l, subscripts, false, is_tensor ? broadcast_source(l, 3, subscripts.sizes) : number_source(l, 3));
}

template <bool kAdds>
void lower_scatter(Lowering& l) {
  const ValueId x = non_empty(l, 0);
  const ValueId indices = index_tensor(l, l.argument(2));
  if (l[x].rank() == 0 || l[indices].rank() != l[x].rank()) decline("its operands differ in rank");
  const int dim = l.dim(1, l[x].rank());
  Formula value;
  if (l.graph().tensor(l.argument(3)) == nullptr) {
    value = number_source(l, 3);
  } else {
    const ValueId source = source_tensor(l, 3);
    if (l[source].rank() != l[x].rank()) decline("its operands differ in rank");
    value = [source](Tracer& t, const Indices& at) { return t.read(source, at); };
  }
  l.define_scatter(x, l[indices].sizes, combination(l, kAdds), [=](Tracer& t, const Indices& at) {
    Indices where = at;
    where[dim] = t.checked_index(t.read(indices, at), t.layout(x).sizes[dim], false, along(dim));
    return Update{where, value(t, at)};
  });
}

void lower_embedding_backward(Lowering& l) {
  const ValueId grad = l.tensor(0);
  const ValueId ids = index_tensor(l, l.argument(1));
  if (l.flag(4)) decline("it scales gradients by their frequency");
  const Scalar scalar = l.result().scalar;
  const ValueId zeros = l.map(scalar, l.result().sizes, [=](Tracer&, const Indices&) { return zero(scalar); });
  l.define_scatter(zeros, l[grad].sizes, combination(l, true),
                   [=, rows = l.size(2), padding = l.size(3)](Tracer& t, const Indices& at) {
                     const Expr id = convert(Scalar::I64, t.read(ids, {at.begin(), at.end() - 1}));
                     return Update{{t.checked_index(id, rows, false, " for the embedding table"), at.back()},
                                   t.read(grad, at),
                                   !equal(id, t.size(padding))};
                   });
}

constexpr Rule kRules[] = {
    {"aten.cat", "default", lower_cat},
    {"aten.stack", "default", lower_stack},
    {"aten.constant_pad_nd", "default", lower_pad},
    {"aten.reflection_pad1d", "default", lower_edge_pad<true>},
    {"aten.reflection_pad2d", "default", lower_edge_pad<true>},
    {"aten.reflection_pad3d", "default", lower_edge_pad<true>},
    {"aten.replication_pad1d", "default", lower_edge_pad<false>},
    {"aten.replication_pad2d", "default", lower_edge_pad<false>},
    {"aten.replication_pad3d", "default", lower_edge_pad<false>},
    {"aten.flip", "default", lower_flip},
    {"aten.roll", "default", lower_roll},
    {"aten.repeat", "default", lower_repeat},
    {"aten.tril", "default", lower_triangle<true>},
    {"aten.triu", "default", lower_triangle<false>},
    {"aten.slice_scatter", "default", [](Lowering& l) { define_slice(l, l.tensor(0), l.tensor(1)); }},
    {"aten.slice_backward", "default", [](Lowering& l) { define_slice(l, std::nullopt, l.tensor(0)); }},
    {"aten.select_scatter", "default", [](Lowering& l) { define_selected(l, l.tensor(0), l.tensor(1)); }},
    {"aten.select_backward", "default", [](Lowering& l) { define_selected(l, std::nullopt, l.tensor(0)); }},
    {"aten.diagonal_scatter", "default", [](Lowering& l) { define_diagonal(l, l.tensor(0), l.tensor(1)); }},
    {"aten.diagonal_backward", "default", [](Lowering& l) { define_diagonal(l, std::nullopt, l.tensor(0)); }},
    {"aten.embedding", "default", lower_embedding},
    {"aten.index", "Tensor", [](Lowering& l) { define_picked(l, listed_subscripts(l)); }},
    {"aten._unsafe_index", "Tensor", [](Lowering& l) { define_picked(l, listed_subscripts(l)); }},
    {"aten.index_select", "default", [](Lowering& l) { define_picked(l, single_subscript(l)); }},
    {"aten.gather", "default", lower_gather},
    {"aten.index_put", "default", lower_index_put},
    {"aten._unsafe_index_put", "default", lower_index_put},
    {"aten.index_copy", "default", lower_index_copy},
    {"aten.index_add", "default", lower_index_add},
    {"aten.index_fill", "int_Scalar int_Tensor", lower_index_fill},
    {"aten.scatter", "src value", lower_scatter<false>},
    {"aten.scatter_add", "default", lower_scatter<true>},
    {"aten.embedding_dense_backward", "default", lower_embedding_backward},
};

}  // namespace

Expr read_placed(Tracer& t, ValueId part, const Indices& at, const Sizes& starts, const Sizes& whole,
                 const Expr& outside) {
  const Sizes& sizes = t.layout(part).sizes;
  Indices from = at;
  Expr inside = true;
  for (size_t dim = 0; dim < at.size(); ++dim) {
    if (starts[dim] == 0 && (sizes[dim] - whole[dim]).is_natural()) continue;
    const Expr position = t.value(at[dim]) - t.size(starts[dim]);
    inside = inside && position >= 0 && position < t.size(sizes[dim]);
    from[dim] = t.index(position, sizes[dim]);
  }
  if (is_constant(inside, 0)) return outside;
  return select(inside, convert(outside->type.scalar, t.masked(inside, [&] { return t.read(part, from); })), outside);
}

std::span<const Rule> indexing_rules() { return kRules; }

}  // namespace tile::graph
