// Softmax, norms and the likelihood loss, forward and backward. The operators of torch.ops.tile run these rules too.
#include <numbers>
#include <numeric>

#include "graph/lowering.h"

namespace tile::graph {
namespace {

using Optional = std::optional<ValueId>;

constexpr double kInfinity = std::numeric_limits<double>::infinity();

Expr times(Tracer& /*t*/, const Exprs& v) { return v[0] * v[1]; }
Expr plus(Tracer& /*t*/, const Exprs& v) { return v[0] + v[1]; }
Expr minus(Tracer& /*t*/, const Exprs& v) { return v[0] - v[1]; }

// In the type that arithmetic on it is done in.
ValueId widened(Lowering& l, int position) {
  const ValueId x = l.tensor(position);
  if (!is_float(l[x].scalar)) decline("eager refuses this dtype");
  return l.converted(math_type(l[x].scalar), x);
}

Dims dims_from(int first, int end) {
  Dims dims(end - first);
  std::iota(dims.begin(), dims.end(), first);
  return dims;
}

// Softmax.

Dims softmax_dims(const Lowering& l, int position) {
  const int rank = l[l.tensor(0)].rank();
  return rank == 0 ? Dims() : Dims{l.dim(position, rank)};
}

ValueId softmax_operand(Lowering& l) {
  if (l[l.tensor(0)].scalar != l.result().scalar && l.on_cpu() && l.node().op.starts_with("aten."))
    decline("it changes the dtype");
  return widened(l, 0);
}

ValueId softmax_of(Lowering& l, const SoftmaxParts& parts) {
  const Scalar math = l[parts.total].scalar;
  const ValueId scale = l.zip(math, {parts.total}, [=](Tracer&, const Exprs& v) { return constant(math, 1) / v[0]; });
  return l.zip(math, {parts.terms, scale}, times);
}

void lower_softmax(Lowering& l) {
  l.define(0, softmax_of(l, softmax_parts(l, softmax_operand(l), softmax_dims(l, 1))));
}

// A row that is all minus infinity gives zeros.
void lower_safe_softmax(Lowering& l) {
  const Scalar math = math_type(l.result().scalar);
  const ValueId x = l.converted(math, l.converted(l.result().scalar, l.tensor(0)));
  // The maximum would pass over a NaN.
  const auto no_nan = [=](Tracer&, const Exprs& v) {
    return select(equal(v[0], v[0]), v[0], real_constant(math, kInfinity));
  };
  const SoftmaxParts parts = softmax_parts(l, l.zip(math, {x}, no_nan), softmax_dims(l, 1));
  l.define(0, l.zip(math, {softmax_of(l, parts), parts.peak},
                    [=](Tracer&, const Exprs& v) { return select(v[1] > -kInfinity, v[0], zero(math)); }));
}

ValueId logarithm(Lowering& l, ValueId x) {
  return l.zip(l[x].scalar, {x}, [](Tracer&, const Exprs& v) { return apply(Op::Log, {v[0]}); });
}

void lower_log_softmax(Lowering& l) {
  const ValueId x = softmax_operand(l);
  const SoftmaxParts parts = softmax_parts(l, x, softmax_dims(l, 1), false);
  l.define(0, l.zip(l[x].scalar, {parts.shifted, logarithm(l, parts.total)}, minus));
}

void lower_softmax_backward(Lowering& l) {
  const ValueId grad = widened(l, 0);
  const ValueId y = l.tensor(1);
  const Scalar math = l[grad].scalar;
  const ValueId total = sum_of(l, l.zip(math, {grad, y}, times), softmax_dims(l, 2));
  l.define(0, l.zip(math, {grad, y, total}, [](Tracer&, const Exprs& v) { return v[1] * (v[0] - v[2]); }));
}

void lower_log_softmax_backward(Lowering& l) {
  const ValueId grad = widened(l, 0);
  const ValueId odds = exponentials(l, widened(l, 1));
  const ValueId total = sum_of(l, grad, softmax_dims(l, 2));
  l.define(0, l.zip(l[grad].scalar, {grad, odds, total}, [](Tracer&, const Exprs& v) { return v[0] - v[1] * v[2]; }));
}

// Norms.

// 1 / sqrt(total / count + epsilon).
ValueId inverse_deviation(Lowering& l, ValueId total, const Size& count, double epsilon) {
  const Scalar math = l[total].scalar;
  return l.zip(math, {total}, [=](Tracer& t, const Exprs& v) {
    return apply(Op::Rsqrt, {v[0] / convert(math, t.size(count)) + epsilon});
  });
}

ValueId scaled(Lowering& l, ValueId x, Optional weight, Optional bias = {}) {
  if (weight) x = l.zip(l[x].scalar, {x, *weight}, times);
  return bias ? l.zip(l[x].scalar, {x, *bias}, plus) : x;
}

Optional reshaped(Lowering& l, int position, const Sizes& sizes) {
  return l.has(position) ? Optional(l.reshape(l.tensor(position), sizes)) : std::nullopt;
}

// Defines the first three results: the output, the mean and the inverse deviation.
Moments define_normalized(Lowering& l, ValueId x, const Dims& dims, Optional weight, Optional bias, double epsilon) {
  const Moments moments = moments_of(l, x, dims);
  const ValueId scale = inverse_deviation(l, moments.deviations, count_of(l[x], dims), epsilon);
  l.define(0, scaled(l, scaled(l, moments.centered, scale), weight, bias));
  l.define(1, moments.mean);
  l.define(2, scale);
  return moments;
}

struct NormGradients {
  ValueId grad;
  ValueId x;
  Optional mean;  // absent for a norm that does not centre
  ValueId scale;
  Optional weight;
  Dims dims;            // that the statistics are taken over
  Dims parameter_dims;  // that the weight is shared by
  bool has_batch_statistics = true;
};

// The results are the gradients of the input, the weight and the bias, as far as they are wanted.
void define_gradients(Lowering& l, const NormGradients& n) {
  const Scalar math = l[n.x].scalar;
  const ValueId unit = scaled(l, n.mean ? l.zip(math, {n.x, *n.mean}, minus) : n.x, n.scale);
  if (l.has_result(0)) {
    ValueId change = scaled(l, l.zip(math, {n.x, n.grad}, [](Tracer&, const Exprs& v) { return v[1]; }), n.weight);
    if (n.has_batch_statistics) {
      const ValueId along = mean_of(l, l.zip(math, {change, unit}, times), n.dims);
      if (n.mean) change = l.zip(math, {change, mean_of(l, change, n.dims)}, minus);
      change = l.zip(math, {change, unit, along}, [](Tracer&, const Exprs& v) { return v[0] - v[1] * v[2]; });
    }
    l.define(0, scaled(l, change, n.scale));
  }
  // A value that kernels of two shapes share would be stored, so this one has its own.
  const ValueId weighted = l.zip(
      math, {n.x, n.mean.value_or(n.scale), n.scale, n.grad},
      [centres = n.mean.has_value()](Tracer&, const Exprs& v) { return (centres ? v[0] - v[1] : v[0]) * v[2] * v[3]; });
  if (l.has_result(1)) l.define(1, sum_of(l, weighted, n.parameter_dims));
  if (l.has_result(2))
    l.define(2, sum_of(l, l.zip(math, {n.x, n.grad}, [](Tracer&, const Exprs& v) { return v[1]; }), n.parameter_dims));
}

int first_normalized_dim(const Lowering& l, int tensor, int shape) {
  return l[l.tensor(tensor)].rank() - static_cast<int>(l.sizes(shape).size());
}

void lower_layer_norm(Lowering& l) {
  const ValueId x = widened(l, 0);
  define_normalized(l, x, dims_from(first_normalized_dim(l, 0, 1), l[x].rank()), l.optional_tensor(2),
                    l.optional_tensor(3), l.real(4));
}

void lower_layer_norm_backward(Lowering& l) {
  const ValueId x = widened(l, 1);
  const int first = first_normalized_dim(l, 1, 2);
  define_gradients(l, {l.tensor(0), x, l.tensor(3), l.tensor(4), l.optional_tensor(5), dims_from(first, l[x].rank()),
                       dims_from(0, first)});
}

// Returns the inverse deviation.
ValueId define_uncentred(Lowering& l, ValueId x, const Dims& dims, Optional weight, double epsilon) {
  const ValueId squares = sum_of(l, l.zip(l[x].scalar, {x, x}, times), dims);
  const ValueId scale = inverse_deviation(l, squares, count_of(l[x], dims), epsilon);
  l.define(0, scaled(l, scaled(l, x, scale), weight));
  return scale;
}

void lower_rms_norm(Lowering& l) {
  const ValueId x = widened(l, 0);
  const Scalar math = l[x].scalar;
  const Dims dims = dims_from(first_normalized_dim(l, 0, 1), l[x].rank());
  const double epsilon = l.has(3)              ? l.real(3)
                         : math == Scalar::F64 ? std::numeric_limits<double>::epsilon()
                                               : std::numeric_limits<float>::epsilon();
  l.define(1, define_uncentred(l, x, dims, l.optional_tensor(2), epsilon));
}

void lower_rms_norm_backward(Lowering& l) {
  const ValueId x = widened(l, 1);
  const int first = first_normalized_dim(l, 1, 2);
  define_gradients(l, {l.tensor(0), x, std::nullopt, l.tensor(3), l.optional_tensor(4), dims_from(first, l[x].rank()),
                       dims_from(0, first)});
}

// x, weight, bias, how many last dimensions, whether it centres, epsilon. The weight and bias broadcast to x.
void lower_normalize(Lowering& l) {
  const ValueId x = widened(l, 0);
  const Dims dims = dims_from(l[x].rank() - static_cast<int>(l.integer(3)), l[x].rank());
  if (l.flag(4)) {
    define_normalized(l, x, dims, l.optional_tensor(1), l.optional_tensor(2), l.real(5));
  } else {
    l.define(2, define_uncentred(l, x, dims, l.optional_tensor(1), l.real(5)));
  }
}

// The gradient, x, weight, bias, how many last dimensions, any mean, the inverse deviation.
void lower_normalize_backward(Lowering& l) {
  const ValueId x = widened(l, 1);
  const int rank = l[x].rank();
  const Sizes& shared = l[l.tensor(l.has(2) ? 2 : l.has(3) ? 3 : 1)].sizes;
  Dims parameter_dims = dims_from(0, rank);
  std::erase_if(parameter_dims, [&](int dim) {
    const int own = dim - rank + static_cast<int>(shared.size());
    return own >= 0 && shared[own] != 1;
  });
  define_gradients(l, {l.tensor(0), x, l.optional_tensor(5), l.tensor(6), l.optional_tensor(2),
                       dims_from(rank - static_cast<int>(l.integer(4)), rank), parameter_dims});
}

// Batch, groups, channels of a group, places. `position` is that of the argument N.
Sizes grouped_sizes(const Lowering& l, int position) {
  const int64_t groups = l.integer(position + 3);
  const std::optional<Size> channels = l.size(position + 1).over(groups);
  if (!channels) decline("its channels are not provably a multiple of its groups");
  return {l.size(position), groups, *channels, l.size(position + 2)};
}

void lower_group_norm(Lowering& l) {
  const Sizes sizes = grouped_sizes(l, 3);
  const Sizes each = {sizes[1], sizes[2], 1};
  define_normalized(l, l.reshape(widened(l, 0), sizes), {2, 3}, reshaped(l, 1, each), reshaped(l, 2, each), l.real(7));
}

void lower_group_norm_backward(Lowering& l) {
  const Sizes sizes = grouped_sizes(l, 5);
  const Sizes statistics = {sizes[0], sizes[1], 1, 1};
  define_gradients(l, {l.reshape(l.tensor(0), sizes),
                       l.reshape(widened(l, 1), sizes),
                       reshaped(l, 2, statistics),
                       l.reshape(l.tensor(3), statistics),
                       reshaped(l, 4, {sizes[1], sizes[2], 1}),
                       {2, 3},
                       {0, 3}});
}

struct Channels {
  Sizes sizes;  // that broadcast along dimension 1
  Dims others;

  explicit Channels(const Strided& x) : sizes(x.sizes.size(), 1), others(dims_from(1, x.rank())) {
    sizes[1] = x.sizes[1];
    others[0] = 0;
  }
};

ValueId running_scale(Lowering& l, Scalar math, int position, const Channels& channels, double epsilon) {
  return inverse_deviation(l, l.converted(math, l.reshape(l.tensor(position), channels.sizes)), 1, epsilon);
}

// input, weight, bias, running mean, running variance, [training,] momentum, epsilon.
void lower_batch_norm(Lowering& l) {
  const ValueId x = widened(l, 0);
  const Scalar math = l[x].scalar;
  const Channels channels(l[x]);
  const int last = static_cast<int>(l.node().arguments.size()) - 1;
  const bool has_running = last >= 6;
  const bool trains = last != 6 && l.flag(last - 2);
  const Optional weight = reshaped(l, 1, channels.sizes);
  const Optional bias = reshaped(l, 2, channels.sizes);
  if (!trains) {
    if (!has_running) decline("it neither trains nor has running statistics");
    const ValueId mean = l.reshape(l.tensor(3), channels.sizes);
    const ValueId scale = running_scale(l, math, 4, channels, l.real(last));
    l.define(0, scaled(l, l.zip(math, {x, mean}, minus), scaled(l, scale, weight), bias));
    for (const auto& [index, value] : {std::pair(1, mean), {2, scale}}) {
      if (l.result(index).count() == 0) {
        l.define_empty(index);
      } else {
        l.define(index, value);
      }
    }
    for (const int index : {3, 4}) l.define(index, l.tensor(index));
    return;
  }
  const Moments moments = define_normalized(l, x, channels.others, weight, bias, l.real(last));
  if (!has_running) return;
  const double momentum = l.real(last - 1);
  const Size count = count_of(l[x], channels.others);
  l.define(3, l.zip(math, {moments.mean, l.reshape(l.tensor(3), channels.sizes)},
                    [=](Tracer&, const Exprs& v) { return v[0] * momentum + v[1] * (1 - momentum); }));
  l.define(4, l.zip(math, {moments.deviations, l.reshape(l.tensor(4), channels.sizes)}, [=](Tracer& t, const Exprs& v) {
    return v[0] / convert(math, t.size(count - 1)) * momentum + v[1] * (1 - momentum);
  }));
}

void lower_batch_norm_backward(Lowering& l) {
  const ValueId x = widened(l, 1);
  const Channels channels(l[x]);
  const bool trains = l.flag(7);
  const ValueId scale =
      trains ? l.reshape(l.tensor(6), channels.sizes) : running_scale(l, l[x].scalar, 4, channels, l.real(8));
  define_gradients(l, {l.tensor(0), x, l.reshape(l.tensor(trains ? 5 : 3), channels.sizes), scale,
                       reshaped(l, 2, channels.sizes), channels.others, channels.others, trains});
}

// The negative log-likelihood. Classes lie along dimension 1, or along the only one.

enum class Reduction : uint8_t { None, Mean, Sum };

struct Targets {
  ValueId classes;
  Optional weights;
  int64_t ignored = 0;
  Size count;
  Scalar math;

  // body(class, its weight), or zero for a target that is ignored.
  Expr with_class(Tracer& t, const Indices& at, FunctionRef<Expr(const Index&, const Expr&)> body) const {
    const Expr target = convert(Scalar::I64, t.read(classes, at));
    const Expr counts = t.let(!equal(target, constant(Scalar::I64, ignored)));
    return select(counts,
                  t.masked(counts,
                           [&] {
                             const Index chosen = t.checked_index(target, count, false, " for the classes");
                             return body(chosen,
                                         weights ? convert(math, t.read(*weights, {chosen})) : constant(math, 1));
                           }),
                  zero(math));
  }
};

int class_dim(const Strided& scores) { return scores.rank() == 1 ? 0 : 1; }

// `position` is that of the scores, which the targets, weights, reduction and ignored index follow.
Targets targets_of(Lowering& l, int position) {
  const Strided& scores = l[l.tensor(position)];
  const ValueId classes = l.tensor(position + 1);
  if (!is_float(scores.scalar) || (l[classes].scalar != Scalar::I64 && l[classes].scalar != Scalar::U8))
    decline("eager refuses this dtype");
  if (l[classes].rank() != scores.rank() - 1) decline("its targets have another rank than its losses");
  return {classes, l.optional_tensor(position + 2), l.integer(position + 4), scores.sizes[class_dim(scores)],
          math_type(scores.scalar)};
}

void lower_likelihood(Lowering& l) {
  const ValueId scores = l.tensor(0);
  const Targets targets = targets_of(l, 0);
  const int dim = class_dim(l[scores]);
  const Sizes sizes = l[targets.classes].sizes;
  const Scalar math = targets.math;
  const ValueId losses = l.map(math, sizes, [=](Tracer& t, const Indices& at) {
    return targets.with_class(t, at, [&](const Index& chosen, const Expr& weight) {
      Indices from = at;
      from.insert(from.begin() + dim, chosen);
      return -convert(math, t.read(scores, from)) * weight;
    });
  });
  const ValueId weights = l.map(math, sizes, [=](Tracer& t, const Indices& at) {
    return targets.with_class(t, at, [](const Index&, const Expr& weight) { return weight; });
  });
  const auto reduction = static_cast<Reduction>(l.integer(3));
  if (reduction == Reduction::None && !sizes.empty()) {
    l.define(0, losses);
    return l.define(1, [=](Tracer&, const Indices&) { return zero(math); });
  }
  const Dims all = dims_from(0, static_cast<int>(sizes.size()));
  const ValueId loss = sum_of(l, losses, all);
  const ValueId weight = sum_of(l, weights, all);
  l.define(0, reduction == Reduction::Mean
                  ? l.zip(math, {loss, weight}, [](Tracer&, const Exprs& v) { return v[0] / v[1]; })
                  : loss);
  l.define(1, weight);
}

void lower_likelihood_backward(Lowering& l) {
  const ValueId grad = l.tensor(0);
  const ValueId total = l.tensor(6);
  const Targets targets = targets_of(l, 1);
  const int dim = class_dim(l.result());
  const bool is_mean = static_cast<Reduction>(l.integer(4)) == Reduction::Mean;
  const Scalar math = targets.math;
  if (l[grad].rank() > l[targets.classes].rank()) decline("its gradient has another rank than its losses");
  // The forward pass has checked the targets.
  l.define(0, [=](Tracer& t, const Indices& at) {
    Indices row = at;
    row.erase(row.begin() + dim);
    const Expr target = convert(Scalar::I64, t.read(targets.classes, row));
    Expr change = -convert(math, t.read(grad, row));
    if (is_mean) change = change / convert(math, t.read(total, {}));
    if (targets.weights) change = change * convert(math, t.read(*targets.weights, {at[dim]}));
    const Expr counts = t.let(!equal(target, constant(Scalar::I64, targets.ignored)));
    return select(counts && equal(target, t.value(at[dim])), t.let(change), zero(math));
  });
}

constexpr Rule kRules[] = {
    {"tile._softmax", "default", lower_softmax},
    {"tile._softmax_backward", "default", lower_softmax_backward},
    {"tile._normalize", "default", lower_normalize},
    {"tile._normalize_backward", "default", lower_normalize_backward},
    {"aten._softmax", "default", lower_softmax},
    {"aten._safe_softmax", "default", lower_safe_softmax},
    {"aten._log_softmax", "default", lower_log_softmax},
    {"aten._softmax_backward_data", "default", lower_softmax_backward},
    {"aten._log_softmax_backward_data", "default", lower_log_softmax_backward},
    {"aten.native_layer_norm", "default", lower_layer_norm},
    {"aten.native_layer_norm_backward", "default", lower_layer_norm_backward},
    {"aten._fused_rms_norm", "default", lower_rms_norm},
    {"aten._fused_rms_norm_backward", "default", lower_rms_norm_backward},
    {"aten.native_group_norm", "default", lower_group_norm},
    {"aten.native_group_norm_backward", "default", lower_group_norm_backward},
    {"aten._native_batch_norm_legit_no_training", "default", lower_batch_norm},
    {"aten._native_batch_norm_legit_functional", "default", lower_batch_norm},
    {"aten._native_batch_norm_legit", "no_stats", lower_batch_norm},
    {"aten.native_batch_norm_backward", "default", lower_batch_norm_backward},
    {"aten.nll_loss_forward", "default", lower_likelihood},
    {"aten.nll_loss2d_forward", "default", lower_likelihood},
    {"aten.nll_loss_backward", "default", lower_likelihood_backward},
    {"aten.nll_loss2d_backward", "default", lower_likelihood_backward},
};

}  // namespace

// The quick exponential is far more accurate than a 16-bit result. Its error grows only as the exponential shrinks, so
// a sum of them loses nothing.
ValueId exponentials(Lowering& l, ValueId x, bool is_summed) {
  const bool is_quick = l[x].scalar == Scalar::F32 && (is_summed || is_narrow_float(l.result().scalar));
  return l.zip(l[x].scalar, {x}, [=](Tracer&, const Exprs& v) {
    return is_quick ? apply(Op::FastExp2, {v[0] * std::numbers::log2e}) : apply(Op::Exp, {v[0]});
  });
}

SoftmaxParts softmax_parts(Lowering& l, ValueId x, const Dims& dims, bool wants_terms) {
  const ValueId peak = l.reduce(Op::Max, x, dims);
  const ValueId shifted = l.zip(l[x].scalar, {x, peak}, minus);
  const ValueId terms = exponentials(l, shifted, !wants_terms);
  return {peak, shifted, terms, l.reduce(Op::Add, terms, dims, Nest::Pairing::Exponentials, peak)};
}

std::span<const Rule> norm_rules() { return kRules; }

}  // namespace tile::graph
