// Pooling. A window's points are unrolled into the formula.
#include <algorithm>

#include "graph/lowering.h"

namespace tile::graph {
namespace {

constexpr int64_t kLargestWindow = 32;

struct Window {
  Shape sizes;
  Shape steps;
  Shape paddings;
  Shape dilations;

  // `position` is that of the kernel's size, which the stride and padding follow.
  Window(const Lowering& l, int position, size_t rank, bool dilates)
      : sizes(l.integers(position, rank)),
        steps(l.integers(position + 1, rank)),
        paddings(l.integers(position + 2, rank)),
        dilations(dilates ? l.integers(position + 3, rank) : Shape(rank, 1)) {
    if (steps.empty()) steps = sizes;
    if (element_count(sizes) > kLargestWindow) decline(format("its window has more than {} points", kLargestWindow));
  }

  size_t rank() const { return sizes.size(); }
};

void for_each_point(const Shape& extents, FunctionRef<void(const Shape&)> body) {
  for (int64_t flat = 0; flat < element_count(extents); ++flat) {
    Shape point(extents.size());
    int64_t rest = flat;
    for (size_t dim = extents.size(); dim-- > 0; rest /= extents[dim]) point[dim] = rest % extents[dim];
    body(point);
  }
}

// A place in the pooled dimensions of a tensor, which are its last.
struct Tap {
  Indices at;
  Expr inside = true;
  Expr offset = constant(Scalar::I64, 0);  // row-major among those dimensions

  Tap(Tracer& t, ValueId id, Indices outer, const Exprs& positions) : at(std::move(outer)) {
    const Sizes& sizes = t.layout(id).sizes;
    for (size_t i = 0; i < positions.size(); ++i) {
      const size_t dim = sizes.size() - positions.size() + i;
      inside = inside && positions[i] >= 0 && positions[i] < t.size(sizes[dim]);
      offset = offset * t.size(sizes[dim]) + positions[i];
      at[dim] = t.index(positions[i], sizes[dim]);
    }
  }

  Expr read(Tracer& t, ValueId id) const {
    return convert(math_type(t.layout(id).scalar), t.masked(inside, [&] { return t.read(id, at); }));
  }
};

Exprs pooled_positions(Tracer& t, const Indices& at, size_t rank) {
  Exprs positions;
  for (size_t dim = at.size() - rank; dim < at.size(); ++dim) positions.push_back(t.value(at[dim]));
  return positions;
}

// The points of `x` under the window of the output at `at`.
void for_each_input(Tracer& t, ValueId x, const Window& w, const Indices& at, FunctionRef<void(const Tap&)> body) {
  for_each_point(w.sizes, [&](const Shape& point) {
    Exprs positions = pooled_positions(t, at, w.rank());
    for (size_t i = 0; i < w.rank(); ++i)
      positions[i] = positions[i] * w.steps[i] + (point[i] * w.dilations[i] - w.paddings[i]);
    body(Tap(t, x, at, positions));
  });
}

// The points of `y` whose windows span the input at `at`.
void for_each_output(Tracer& t, ValueId y, const Window& w, const Indices& at,
                     FunctionRef<void(const Tap&, const Exprs&)> body) {
  Shape counts;
  for (size_t i = 0; i < w.rank(); ++i) counts.push_back((w.sizes[i] - 1) * w.dilations[i] / w.steps[i] + 1);
  for_each_point(counts, [&](const Shape& point) {
    Exprs positions = pooled_positions(t, at, w.rank());
    Expr spans = true;
    for (size_t i = 0; i < w.rank(); ++i) {
      const Expr padded = positions[i] + w.paddings[i];
      positions[i] = padded / w.steps[i] - point[i];
      spans = spans && padded % w.steps[i] + point[i] * w.steps[i] <= (w.sizes[i] - 1) * w.dilations[i];
    }
    Tap tap(t, y, at, positions);
    tap.inside = tap.inside && spans;
    body(tap, positions);
  });
}

ValueId real_tensor(const Lowering& l, int position) {
  if (!is_float(l[l.tensor(position)].scalar)) decline("there is no kernel for its operand's dtype");
  return l.tensor(position);
}

template <size_t kRank>
void lower_max_pool(Lowering& l) {
  const ValueId x = real_tensor(l, 0);
  const Window window(l, 1, kRank, true);
  // The first of the largest, or the last NaN.
  const auto largest = [=](Tracer& t, const Indices& at) {
    Expr best = real_constant(math_type(t.layout(x).scalar), -std::numeric_limits<double>::infinity());
    Expr place = constant(Scalar::I64, -1);
    for_each_input(t, x, window, at, [&](const Tap& tap) {
      const Expr value = tap.read(t, x);
      const Expr wins = t.let(tap.inside && (value > best || !equal(value, value)));
      best = t.let(select(wins, value, best));
      place = t.let(select(wins || (tap.inside && place < 0), as_data(tap.offset), place));
    });
    return std::pair(best, place);
  };
  l.define(0, [=](Tracer& t, const Indices& at) { return largest(t, at).first; });
  l.define(1, [=](Tracer& t, const Indices& at) { return largest(t, at).second; });
}

template <size_t kRank>
void lower_max_pool_backward(Lowering& l) {
  const ValueId grad = real_tensor(l, 0);
  const ValueId places = l.tensor(7);
  const Window window(l, 2, kRank, true);
  if (std::ranges::count(window.dilations, 1) != kRank) decline("its window is dilated");
  l.define(0, [=, result = l.node().results[0]](Tracer& t, const Indices& at) {
    const Expr own = Tap(t, result, at, pooled_positions(t, at, kRank)).offset;
    Expr sum = zero(math_type(t.layout(grad).scalar));
    for_each_output(t, grad, window, at, [&](const Tap& tap, const Exprs&) {
      sum = t.let(select(tap.inside && equal(tap.read(t, places), own), sum + tap.read(t, grad), sum));
    });
    return sum;
  });
}

// What the sum of the window at `positions` is divided by.
using Divisor = std::function<Expr(Tracer&, const Exprs& positions)>;

// `position` is that of count_include_pad.
Divisor divisor_of(const Lowering& l, const Window& w, const Sizes& sizes, int position) {
  const int64_t given = l.has(position + 1) ? l.integer(position + 1) : 0;
  return [=, counts_padding = l.flag(position)](Tracer& t, const Exprs& positions) {
    Expr count = constant(Scalar::I64, given != 0 ? given : 1);
    for (size_t i = 0; given == 0 && i < w.rank(); ++i) {
      const int64_t margin = counts_padding ? w.paddings[i] : 0;
      const Expr start = positions[i] * w.steps[i] - w.paddings[i];
      const Expr end = t.size(sizes[sizes.size() - w.rank() + i] + margin);
      count = count * (minimum(start + w.sizes[i], end) - maximum(start, -margin));
    }
    return count;
  };
}

template <size_t kRank>
void lower_average_pool(Lowering& l) {
  const ValueId x = real_tensor(l, 0);
  const Window window(l, 1, kRank, false);
  const Scalar math = math_type(l[x].scalar);
  l.define(0, [=, divisor = divisor_of(l, window, l[x].sizes, 5)](Tracer& t, const Indices& at) {
    Expr sum = zero(math);
    for_each_input(t, x, window, at,
                   [&](const Tap& tap) { sum = t.let(select(tap.inside, sum + tap.read(t, x), sum)); });
    return sum / convert(math, divisor(t, pooled_positions(t, at, kRank)));
  });
}

template <size_t kRank>
void lower_average_pool_backward(Lowering& l) {
  const ValueId grad = real_tensor(l, 0);
  const Window window(l, 2, kRank, false);
  const Scalar math = math_type(l[grad].scalar);
  l.define(0, [=, divisor = divisor_of(l, window, l.result().sizes, 6)](Tracer& t, const Indices& at) {
    Expr sum = zero(math);
    for_each_output(t, grad, window, at, [&](const Tap& tap, const Exprs& positions) {
      sum = t.let(select(tap.inside, sum + tap.read(t, grad) / convert(math, divisor(t, positions)), sum));
    });
    return sum;
  });
}

// Each pooled dimension becomes two: the window, and the place in it.
Sizes windowed(const Sizes& large, const Sizes& small, size_t rank, Dims& inner) {
  Sizes sizes(large.begin(), large.end() - static_cast<int>(rank));
  for (size_t dim = large.size() - rank; dim < large.size(); ++dim) {
    const std::optional<Size> length = large[dim].over(small[dim]);
    if (!length) decline("its windows differ in size");
    sizes.insert(sizes.end(), {small[dim], *length});
    inner.push_back(static_cast<int>(sizes.size()) - 1);
  }
  return sizes;
}

template <size_t kRank>
void lower_adaptive_pool(Lowering& l) {
  const ValueId x = real_tensor(l, 0);
  Dims inner;
  const Sizes sizes = windowed(l[x].sizes, l.result().sizes, kRank, inner);
  l.define(0, mean_of(l, l.converted(math_type(l[x].scalar), l.reshape(x, sizes)), inner));
}

template <size_t kRank>
void lower_adaptive_pool_backward(Lowering& l) {
  const ValueId grad = real_tensor(l, 0);
  Dims inner;
  const Sizes sizes = windowed(l.result().sizes, l[grad].sizes, kRank, inner);
  Sizes outer = sizes;
  Size count = 1;
  for (const int dim : inner) count = count * std::exchange(outer[dim], 1);
  const Scalar math = math_type(l[grad].scalar);
  const ValueId share = l.zip(math, {l.reshape(grad, outer)},
                              [=](Tracer& t, const Exprs& v) { return v[0] / convert(math, t.size(count)); });
  l.define(0, l.expand(share, sizes));
}

constexpr Rule kRules[] = {
    {"aten.max_pool2d_with_indices", "default", lower_max_pool<2>},
    {"aten.max_pool3d_with_indices", "default", lower_max_pool<3>},
    {"aten.max_pool2d_with_indices_backward", "default", lower_max_pool_backward<2>},
    {"aten.max_pool3d_with_indices_backward", "default", lower_max_pool_backward<3>},
    {"aten.avg_pool2d", "default", lower_average_pool<2>},
    {"aten.avg_pool3d", "default", lower_average_pool<3>},
    {"aten.avg_pool2d_backward", "default", lower_average_pool_backward<2>},
    {"aten.avg_pool3d_backward", "default", lower_average_pool_backward<3>},
    {"aten._adaptive_avg_pool2d", "default", lower_adaptive_pool<2>},
    {"aten._adaptive_avg_pool3d", "default", lower_adaptive_pool<3>},
    {"aten._adaptive_avg_pool2d_backward", "default", lower_adaptive_pool_backward<2>},
    {"aten._adaptive_avg_pool3d_backward", "default", lower_adaptive_pool_backward<3>},
};

}  // namespace

std::span<const Rule> window_rules() { return kRules; }

}  // namespace tile::graph
