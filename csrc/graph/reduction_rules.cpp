// Reductions and scans.
#include <cmath>

#include "graph/lowering.h"
#include "ir/bounds.h"

namespace tile::graph {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();
// Each further element of a top-k is two more reductions of the row.
constexpr int64_t kMostSelected = 8;
constexpr int64_t kLongestSelectedRow = 2048;
// Sorts and histograms compare all pairs. Up to these counts that is quicker than ATen's cleverer ways.
constexpr int64_t kMostPairs = 1 << 25;
constexpr int64_t kMostPairsOnCpu = 1 << 16;

Expr is_nan(const Expr& x) { return is_float(x->type.scalar) ? apply(Op::NotEqual, {x, x}) : Expr(false); }

// What sums and products are taken in. Narrow integers wrap the same if they are only narrowed at the end.
Scalar accumulator_for(Scalar scalar) {
  return is_float(scalar) ? math_type(scalar) : scalar == Scalar::I64 ? scalar : Scalar::I32;
}

// Eager converts to the result's dtype first.
ValueId accumulable(Lowering& l, ValueId x) {
  const Scalar scalar = l.result().scalar;
  if (scalar == Scalar::Bool) decline("there is no kernel for its result's dtype");
  if (is_float(l[x].scalar) && !is_float(scalar)) decline("it converts floats to integers");
  return l.zip(scalar, {x}, [](Tracer&, const Exprs& v) { return as_data(v[0]); }, accumulator_for(scalar));
}

// The overloads without dimensions have the dtype in their place.
Dims reduced_dims(const Lowering& l, int position) {
  const int rank = l[l.tensor(0)].rank();
  return l.node().op.ends_with(".default") && l.node().arguments.size() <= 2
             ? l.dims(std::numeric_limits<int>::max(), rank)
             : l.dims(position, rank);
}

template <Op kOp>
void lower_total(Lowering& l) {
  l.define(0, l.reduce(kOp, accumulable(l, l.tensor(0)), reduced_dims(l, 1)));
}

void lower_mean(Lowering& l) {
  if (!is_float(l.result().scalar)) decline("eager refuses this dtype");
  l.define(0, mean_of(l, accumulable(l, l.tensor(0)), reduced_dims(l, 1)));
}

template <Op kOp>
void lower_scan(Lowering& l) {
  const ValueId x = l.tensor(0);
  // Eager's CPU kernel keeps its running totals in f64.
  const ValueId values = accumulable(l, x);
  const bool widens = l.on_cpu() && l.result().scalar == Scalar::F32;
  l.define(0, l.scan(kOp, widens ? l.converted(Scalar::F64, values) : values, l.dim(1, l[x].rank())));
}

// Extremes are taken of integers in the same order as the values, among which a NaN wins.

Scalar key_type(Scalar scalar) { return byte_size(scalar) == 8 ? Scalar::I64 : Scalar::I32; }

// Its own inverse.
Expr flip_negatives(const Expr& bits) {
  return select(bits < zero(bits->type), bits ^ constant(bits->type.scalar, bounds_of(bits->type.scalar).max), bits);
}

ValueId keys_of(Lowering& l, ValueId x, Op op, bool nan_is_largest = false) {
  const Scalar scalar = l[x].scalar;
  const Scalar key = key_type(scalar);
  if (!is_float(scalar)) return l.zip(key, {x}, [](Tracer&, const Exprs& v) { return as_data(v[0]); });
  const Expr winner = constant(key, op == Op::Max || nan_is_largest ? bounds_of(key).max : bounds_of(key).min);
  // Adding zero makes the two zeros equal.
  const auto body = [=](Tracer&, const Exprs& v) {
    return select(is_nan(v[0]), winner, flip_negatives(bitcast(key, v[0] + zero(v[0]->type))));
  };
  return l.zip(math_type(scalar), {x}, body, key);
}

ValueId values_of(Lowering& l, ValueId keys, Scalar scalar) {
  if (!is_float(scalar)) return keys;
  const auto body = [=](Tracer&, const Exprs& v) { return bitcast(math_type(scalar), flip_negatives(v[0])); };
  return l.zip(l[keys].scalar, {keys}, body, math_type(scalar));
}

ValueId extreme_of(Lowering& l, Op op, ValueId x, const Dims& dims) {
  return values_of(l, l.reduce(op, keys_of(l, x, op), dims), l[x].scalar);
}

// The row-major position among `dims`.
ValueId positions_in(Lowering& l, ValueId x, const Dims& dims) {
  const Sizes sizes = l[x].sizes;
  const auto formula = [=](Tracer& t, const Indices& at) {
    Index position;
    for (const int dim : dims) position = position * sizes[dim] + at[dim];
    return as_data(t.value(position));
  };
  return l.map(Scalar::I64, sizes, formula, x);
}

// The first place where `keys` equals `best` and that is not ruled out.
ValueId first_place(Lowering& l, ValueId keys, ValueId best, const Dims& dims, std::optional<ValueId> allowed = {}) {
  ValueIds operands = {keys, best, positions_in(l, keys, dims)};
  if (allowed) operands.push_back(*allowed);
  const Size count = count_of(l[keys], dims);
  const Scalar scalar = count.constant().value_or(int64_t{1} << 31) < int64_t{1} << 31 ? l[keys].scalar : Scalar::I64;
  const auto body = [=](Tracer&, const Exprs& v) {
    const Expr matches = equal(v[0], v[1]) && (v.size() > 3 ? convert(Scalar::Bool, v[3]) : Expr(true));
    return select(matches, v[2], constant(scalar, bounds_of(scalar).max));
  };
  return l.reduce(Op::Min, l.zip(scalar, operands, body), dims);
}

template <Op kOp>
void lower_extreme(Lowering& l) {
  l.define(0, extreme_of(l, kOp, l.tensor(0), reduced_dims(l, 1)));
}

void lower_both_extremes(Lowering& l) {
  const Dims dims = l.dims(1, l[l.tensor(0)].rank());
  l.define(0, extreme_of(l, Op::Min, l.tensor(0), dims));
  l.define(1, extreme_of(l, Op::Max, l.tensor(0), dims));
}

// The last result is the place, and one before it the value.
template <Op kOp>
void lower_placed_extreme(Lowering& l) {
  const ValueId x = l.tensor(0);
  const bool has_value = l.node().results.size() == 2;
  if (l[x].scalar == Scalar::Bool && !has_value) decline("eager refuses this dtype");
  const Dims dims = l.dims(1, l[x].rank());
  const ValueId keys = keys_of(l, x, kOp);
  const ValueId best = l.reduce(kOp, keys, dims);
  if (has_value) l.define(0, values_of(l, best, l[x].scalar));
  l.define(has_value ? 1 : 0, first_place(l, keys, best, dims));
}

// The first result is the elements at the places that the second gives.
void define_chosen(Lowering& l, ValueId x, int dim) {
  l.define(0, [=, chosen = l.node().results[1]](Tracer& t, const Indices& at) {
    Indices from = at;
    from[dim] = t.index(t.read(chosen, at), t.layout(x).sizes[dim]);
    return t.read(x, from);
  });
}

// Each round takes the best of what comes after the last round's element.
void lower_topk(Lowering& l) {
  const ValueId x = l.tensor(0);
  if (l[x].rank() == 0 || l[x].scalar == Scalar::Bool) decline("there is no kernel for this operand");
  const int64_t count = l.integer(1);
  const int dim = l.dim(2, l[x].rank());
  if (count < 1 || count > kMostSelected ||
      l[x].sizes[dim].constant().value_or(kLongestSelectedRow + 1) > kLongestSelectedRow) {
    decline(format("only up to {} elements are selected, from rows of a fixed length up to {}", kMostSelected,
                   kLongestSelectedRow));
  }
  const Op op = l.flag(3) ? Op::Max : Op::Min;
  const ValueId keys = keys_of(l, x, op, true);
  const Scalar key = l[keys].scalar;
  const ValueId positions = positions_in(l, keys, {dim});
  ValueIds bests = {l.reduce(op, keys, {dim})};
  ValueIds places = {first_place(l, keys, bests[0], {dim})};
  while (std::ssize(bests) < count) {
    const auto comes_later = [=](Tracer&, const Exprs& v) {
      return (op == Op::Max ? v[0] < v[1] : v[0] > v[1]) || (equal(v[0], v[1]) && v[2] > v[3]);
    };
    const ValueId left = l.zip(key, {keys, bests.back(), positions, places.back()}, comes_later, Scalar::Bool);
    const Expr loser = constant(key, op == Op::Max ? bounds_of(key).min : bounds_of(key).max);
    const auto or_loser = [=](Tracer&, const Exprs& v) { return select(convert(Scalar::Bool, v[1]), v[0], loser); };
    bests.push_back(l.reduce(op, l.zip(key, {keys, left}, or_loser), {dim}));
    places.push_back(first_place(l, keys, bests.back(), {dim}, left));
  }
  l.define(1, [=](Tracer& t, const Indices& at) {
    Expr place = t.read(places[0], at);
    for (int64_t rank = 1; rank < count; ++rank)
      place = select(equal(t.value(at[dim]), rank), t.read(places[rank], at), place);
    return place;
  });
  define_chosen(l, x, dim);
}

void require_few_pairs(const Lowering& l, const Size& pairs) {
  const int64_t most = l.on_cpu() ? kMostPairsOnCpu : kMostPairs;
  if (pairs.constant().value_or(most + 1) > most)
    decline("only a few elements, and a fixed number, are compared in pairs");
}

// Each element goes to the place that is the count of those before it. The order of equal ones is kept.
void lower_sort(Lowering& l) {
  const ValueId x = l.tensor(0);
  if (l[x].rank() == 0) decline("its operand has no dimensions");
  const int last = static_cast<int>(l.node().arguments.size()) - 1;
  const int dim = l.dim(last - 1, l[x].rank());
  const Sizes sizes = l[x].sizes;
  require_few_pairs(l, l[x].count() * sizes[dim]);
  const ValueId keys = keys_of(l, x, Op::Max);
  Sizes pairs = sizes;
  pairs.push_back(sizes[dim]);
  const auto comes_before = [=, descends = l.flag(last)](Tracer& t, const Indices& pair) {
    Indices at(pair.begin(), pair.end() - 1);
    const Expr own = t.read(keys, at);
    const Expr place = t.value(std::exchange(at[dim], pair.back()));
    const Expr other = t.read(keys, at);
    return (descends ? own < other : other < own) || (equal(own, other) && t.value(pair.back()) < place);
  };
  const ValueId ranks = l.reshape(sum_of(l, l.map(Scalar::I32, pairs, comes_before), {l[x].rank()}), sizes);
  const ValueId blank = l.undefined(Scalar::I64, sizes, l.node().results[1]);
  l.define(1, l.scatter(blank, sizes, std::nullopt, [=](Tracer& t, const Indices& at) {
    Indices where = at;
    where[dim] = t.index(convert(Scalar::I64, t.read(ranks, at)), sizes[dim]);
    return Update{where, as_data(t.value(at[dim]))};
  }));
  define_chosen(l, x, dim);
}

void lower_histogram(Lowering& l) {
  const Scalar scalar = l[l.tensor(0)].scalar;
  const int64_t bins = l.integer(1);
  const double low = l.real(2);
  const double high = l.real(3);
  const bool takes_integers = !l.on_cpu() && (scalar == Scalar::I32 || scalar == Scalar::I64);
  if (scalar != Scalar::F32 && scalar != Scalar::F64 && !takes_integers) decline("there is no kernel for its dtype");
  constexpr double kWidest = 1 << 24;
  if (!(low < high) || low < -kWidest || high > kWidest || std::floor(low) != low || std::floor(high) != high)
    decline("its range is not given in small whole numbers");
  const ValueId x = l.reshape(l.tensor(0), {l[l.tensor(0)].count()});
  require_few_pairs(l, l[x].count() * bins);
  const Scalar math = takes_integers ? Scalar::I64 : scalar;
  const auto is_in_bin = [=](Tracer& t, const Indices& at) {
    const auto number = [&](double whole) { return convert(math, constant(Scalar::I64, static_cast<int64_t>(whole))); };
    const Expr value = convert(math, t.read(x, at));
    const Expr inside = t.let(value >= number(low) && value <= number(high));
    const Expr place =
        select(inside, value - number(low), number(0)) * number(static_cast<double>(bins)) / number(high - low);
    return inside && equal(minimum(cast(Scalar::I64, place), bins - 1), t.value(at[0]));
  };
  l.define(0, sum_of(l, l.map(Scalar::I32, {bins, l[x].count()}, is_in_bin), {1}));
}

template <Op kOp>
void lower_truth(Lowering& l) {
  const ValueId x = l.tensor(0);
  const bool names_none = l.has(1) && l.sizes(1).empty();
  const ValueId truths =
      l.zip(Scalar::Bool, {x}, [](Tracer&, const Exprs& v) { return as_data(cast(Scalar::I32, v[0])); }, Scalar::I32);
  l.define(0, l.reduce(kOp, truths, names_none ? Dims() : l.dims(1, l[x].rank())));
}

ValueId real_operand(Lowering& l) {
  const ValueId x = l.tensor(0);
  if (!is_float(l.result().scalar)) decline("eager refuses this dtype");
  return l.converted(math_type(l.result().scalar), x);
}

template <bool kRoot>
void lower_variance(Lowering& l) {
  const ValueId x = real_operand(l);
  const Dims dims = l.dims(1, l[x].rank());
  const Size count = count_of(l[x], dims);
  const double correction = l.has(2) ? l.real(2) : 1;
  if (count.constant() && static_cast<double>(*count.constant()) <= correction)
    decline("eager warns that it has no degrees of freedom");
  const Moments moments = moments_of(l, x, dims);
  const Scalar math = l[x].scalar;
  l.define(0, l.zip(math, {moments.deviations}, [=](Tracer& t, const Exprs& v) {
    const Expr variance = v[0] / maximum(convert(math, t.size(count)) - correction, zero(math));
    return kRoot ? apply(Op::Sqrt, {variance}) : variance;
  }));
  l.define(1, moments.mean);
}

void lower_logsumexp(Lowering& l) {
  const ValueId x = real_operand(l);
  if (l.sizes(1).empty()) decline("eager refuses to reduce no dimension");
  const Dims dims = l.dims(1, l[x].rank());
  const Scalar math = l[x].scalar;
  const ValueId shift = l.zip(math, {l.reduce(Op::Max, x, dims)}, [=](Tracer&, const Exprs& v) {
    return select(apply(Op::Abs, {v[0]}) < kInfinity, v[0], zero(math));
  });
  const ValueId terms = l.zip(math, {x, shift}, [](Tracer&, const Exprs& v) { return apply(Op::Exp, {v[0] - v[1]}); });
  l.define(0, l.zip(math, {sum_of(l, terms, dims), shift},
                    [](Tracer&, const Exprs& v) { return apply(Op::Log, {v[0]}) + v[1]; }));
}

void lower_vector_norm(Lowering& l) {
  const ValueId x = real_operand(l);
  const double order = l.real(1);
  const Dims dims = l.dims(2, l[x].rank());
  const Scalar math = l[x].scalar;
  const ValueId terms = l.zip(math, {x}, [=](Tracer&, const Exprs& v) {
    const Expr size = apply(Op::Abs, {v[0]});
    if (order == 0) return convert(math, convert(Scalar::Bool, v[0]));
    if (order == 2) return v[0] * v[0];
    return order == 1 || std::isinf(order) ? size : apply(Op::Pow, {size, order});
  });
  if (std::isinf(order)) return l.define(0, extreme_of(l, order > 0 ? Op::Max : Op::Min, terms, dims));
  l.define(0, l.zip(math, {sum_of(l, terms, dims)}, [=](Tracer&, const Exprs& v) {
    if (order == 0 || order == 1) return v[0];
    return order == 2 ? apply(Op::Sqrt, {v[0]}) : apply(Op::Pow, {v[0], 1 / order});
  }));
}

constexpr Rule kRules[] = {
    {"aten.sum", "default dim_IntList", lower_total<Op::Add>},
    {"aten.prod", "default dim_int", lower_total<Op::Mul>},
    {"aten.mean", "default dim", lower_mean},
    {"aten.amax", "default", lower_extreme<Op::Max>},
    {"aten.amin", "default", lower_extreme<Op::Min>},
    {"aten.max", "default", lower_extreme<Op::Max>},
    {"aten.min", "default", lower_extreme<Op::Min>},
    {"aten.aminmax", "default", lower_both_extremes},
    {"aten.max", "dim", lower_placed_extreme<Op::Max>},
    {"aten.min", "dim", lower_placed_extreme<Op::Min>},
    {"aten.argmax", "default", lower_placed_extreme<Op::Max>},
    {"aten.argmin", "default", lower_placed_extreme<Op::Min>},
    {"aten.topk", "default", lower_topk},
    {"aten.sort", "default stable", lower_sort},
    {"aten.histc", "default", lower_histogram},
    {"aten.any", "default dim dims", lower_truth<Op::Max>},
    {"aten.all", "default dim dims", lower_truth<Op::Min>},
    {"aten.var", "correction", lower_variance<false>},
    {"aten.var_mean", "correction", lower_variance<false>},
    {"aten.std", "correction", lower_variance<true>},
    {"aten.std_mean", "correction", lower_variance<true>},
    {"aten.logsumexp", "default", lower_logsumexp},
    {"aten.linalg_vector_norm", "default", lower_vector_norm},
    {"aten.cumsum", "default", lower_scan<Op::Add>},
    {"aten.cumprod", "default", lower_scan<Op::Mul>},
};

}  // namespace

Size count_of(const Strided& tensor, const Dims& dims) {
  Size count = 1;
  for (const int dim : dims) count = count * tensor.sizes[dim];
  return count;
}

ValueId sum_of(Lowering& l, ValueId x, const Dims& dims) { return l.reduce(Op::Add, x, dims); }

namespace {

ValueId divided(Lowering& l, ValueId total, const Size& count) {
  const Scalar math = l[total].scalar;
  return l.zip(math, {total}, [=](Tracer& t, const Exprs& v) { return v[0] / convert(math, t.size(count)); });
}

}  // namespace

ValueId mean_of(Lowering& l, ValueId x, const Dims& dims) {
  return divided(l, sum_of(l, x, dims), count_of(l[x], dims));
}

Moments moments_of(Lowering& l, ValueId x, const Dims& dims) {
  const Scalar math = l[x].scalar;
  const ValueId total = sum_of(l, x, dims);
  const ValueId mean = divided(l, total, count_of(l[x], dims));
  const ValueId centered = l.zip(math, {x, mean}, [](Tracer&, const Exprs& v) { return v[0] - v[1]; });
  const ValueId squares = l.zip(math, {centered}, [](Tracer&, const Exprs& v) { return v[0] * v[0]; });
  return {mean, centered, l.reduce(Op::Add, squares, dims, Nest::Pairing::Deviations, total)};
}

std::span<const Rule> reduction_rules() { return kRules; }

}  // namespace tile::graph
