// Tensors that follow from their indices: ranges and random numbers.
#include <cmath>

#include "graph/lowering.h"
#include "kernels/random.h"

namespace tile::graph {
namespace {

void refuse_pinned(const Lowering& l, int position) {
  if (l.flag(position)) decline("its result is in pinned memory");
}

void lower_arange(Lowering& l) {
  // [start,] end, [step,] and four options.
  const int given = static_cast<int>(l.node().arguments.size()) - 4;
  refuse_pinned(l, given + 3);
  const Argument start = given > 1 ? l.argument(0) : Argument{int64_t{0}};
  const Argument step = given > 2 ? l.argument(2) : Argument{int64_t{1}};
  const Scalar scalar = l.result().scalar;
  const auto is_whole = [](const Argument& each) {
    return each.as<int64_t>() != nullptr || each.as<Expr>() != nullptr;
  };
  if (is_whole(start) && is_whole(step)) {
    const bool is_small =
        std::abs(start.literal().value_or(0)) < 1 << 30 && std::abs(step.literal().value_or(1e9)) <= 256;
    return l.define(0, [=](Tracer& t, const Indices& at) {
      if (!is_small || scalar != Scalar::I64) return t.number(start) + as_data(t.value(at[0])) * t.number(step);
      return (start.is_fixed() ? t.number(start) : t.size(Size::of(*start.as<Expr>()))) +
             t.value(at[0]) * t.number(step);
    });
  }
  if (!is_float(scalar)) decline("eager truncates its bounds");
  const Scalar math = l.on_cpu() && !is_narrow_float(scalar) ? Scalar::F64 : math_type(scalar);
  l.define(0, [=](Tracer& t, const Indices& at) {
    return convert(math, t.number(start)) + convert(math, t.value(at[0])) * convert(math, t.number(step));
  });
}

void lower_eye(Lowering& l) {
  refuse_pinned(l, static_cast<int>(l.node().arguments.size()) - 1);
  l.define(0, [](Tracer& t, const Indices& at) { return equal(t.value(at[0]), t.value(at[1])); });
}

template <int kPinned>
void lower_empty(Lowering& l) {
  refuse_pinned(l, kPinned);
  l.define_undefined(0);
}

// The generator emits statements, which become terms.
Expr traced(Tracer& t, FunctionRef<Expr(Builder&)> emit) {
  Builder b;
  const Expr result = emit(b);
  Exprs variables;
  Exprs values;
  for (const Stmt& stmt : b.finish()) {
    const Let& let = std::get<Let>(stmt.node);
    values.push_back(t.let(substitute(let.value, variables, values)));
    variables.push_back(let.variable);
  }
  return substitute(result, variables, values);
}

// A tensor of the result's shape, from a fresh u64 for each element.
using Distribution = std::function<Expr(Tracer&, Builder&, const Expr& bits)>;

ValueId random_tensor(Lowering& l, Scalar scalar, Distribution distribution) {
  const ValueId seed = l.seed();
  const Sizes strides = l.result().strides;
  const auto formula = [=](Tracer& t, const Indices& at) {
    Index offset;
    for (size_t dim = 0; dim < at.size(); ++dim) offset = offset + at[dim] * strides[dim];
    return traced(t, [&](Builder& b) { return distribution(t, b, random_bits(b, t.read(seed, {}), t.value(offset))); });
  };
  return l.map(scalar, l.result().sizes, formula, l.node().results.front());
}

void refuse_generator(const Lowering& l, int position) {
  if (l.has(position)) decline("it has a generator of its own");
}

Scalar real_result(const Lowering& l) {
  if (!is_float(l.result().scalar)) decline("eager refuses this dtype");
  return l.result().scalar;
}

void define_uniform(Lowering& l, double from, double to) {
  const Scalar scalar = real_result(l);
  l.define(0, random_tensor(l, scalar, [=](Tracer&, Builder&, const Expr& bits) {
             Expr unit = random_uniform(scalar, bits);
             if (from == 0 && to == 1) return unit;
             const Expr value = convert(scalar, unit * (to - from) + from);
             // Rounding may reach the open end.
             return select(value < real_constant(scalar, to), value, real_constant(scalar, from));
           }));
}

void define_normal(Lowering& l, double mean, double deviation) {
  const Scalar scalar = real_result(l);
  l.define(0, random_tensor(l, scalar, [=](Tracer&, Builder& b, const Expr& bits) {
             return random_normal(b, scalar, bits) * deviation + mean;
           }));
}

void lower_rand(Lowering& l) {
  refuse_pinned(l, 4);
  define_uniform(l, 0, 1);
}

void lower_randn(Lowering& l) {
  refuse_pinned(l, 4);
  define_normal(l, 0, 1);
}

void lower_uniform(Lowering& l) {
  refuse_generator(l, 3);
  if (!(l.real(1) <= l.real(2)) || !std::isfinite(round_to(real_result(l), l.real(2) - l.real(1))))
    decline("eager refuses its bounds");
  define_uniform(l, l.real(1), l.real(2));
}

void lower_normal(Lowering& l) {
  refuse_generator(l, 3);
  if (!(l.real(2) >= 0)) decline("eager refuses its deviation");
  define_normal(l, l.real(1), l.real(2));
}

// The bounds are at `kHigh` and, if there is a lower one, before it.
template <int kHigh, bool kHasLow, int kPinned>
void lower_randint(Lowering& l) {
  refuse_pinned(l, kPinned);
  const int64_t low = kHasLow ? l.integer(kHigh - 1) : 0;
  const int64_t high = l.integer(kHigh);
  const Scalar scalar = l.result().scalar;
  if (!is_integer(scalar) || low >= high || wrap_to(scalar, low) != low || wrap_to(scalar, high - 1) != high - 1) {
    decline("eager checks these bounds against the dtype");
  }
  const auto span = static_cast<int64_t>(static_cast<uint64_t>(high) - static_cast<uint64_t>(low));
  l.define(0, random_tensor(l, Scalar::U64, [=](Tracer&, Builder&, const Expr& bits) {
             return bits % constant(Scalar::U64, span) + constant(Scalar::U64, low);
           }));
}

ValueId coin_flips(Lowering& l, double probability) {
  const bool is_probability = probability >= 0 && probability <= 1;
  if (!is_probability) decline("eager refuses its probability");
  return random_tensor(l, Scalar::Bool, [=](Tracer&, Builder&, const Expr& bits) {
    return random_uniform(Scalar::F32, bits) < probability;
  });
}

void lower_bernoulli(Lowering& l) {
  refuse_generator(l, 2);
  l.define(0, coin_flips(l, l.real(1)));
}

void lower_dropout(Lowering& l) {
  const ValueId x = l.tensor(0);
  const Scalar math = math_type(real_result(l));
  const double kept = l.has(2) && !l.flag(2) ? 1 : 1 - l.real(1);
  l.define(1, coin_flips(l, kept));
  const ValueId mask = l.node().results[1];
  l.define(0,
           l.zip(math, {x, mask}, [=](Tracer&, const Exprs& v) { return v[0] * v[1] * (kept == 0 ? 0.0 : 1 / kept); }));
}

constexpr Rule kRules[] = {
    {"aten.arange", "default start start_step", lower_arange},
    {"aten.eye", "default m", lower_eye},
    {"aten.empty", "memory_format", lower_empty<4>},
    {"aten.empty_like", "default", lower_empty<4>},
    {"aten.empty_strided", "default", lower_empty<5>},
    {"aten.empty_permuted", "default", lower_empty<5>},
    {"aten.new_empty", "default", lower_empty<5>},
    {"aten.new_empty_strided", "default", lower_empty<6>},
    {"aten.rand", "default", lower_rand},
    {"aten.rand_like", "default", lower_rand},
    {"aten.randn", "default", lower_randn},
    {"aten.randn_like", "default", lower_randn},
    {"aten.uniform", "default", lower_uniform},
    {"aten.normal_functional", "default", lower_normal},
    {"aten.randint", "default", lower_randint<0, false, 5>},
    {"aten.randint", "low", lower_randint<1, true, 6>},
    {"aten.randint_like", "default", lower_randint<1, false, 5>},
    {"aten.randint_like", "low_dtype", lower_randint<2, true, 6>},
    {"aten.bernoulli", "p", lower_bernoulli},
    {"aten.native_dropout", "default", lower_dropout},
};

}  // namespace

std::span<const Rule> creation_rules() { return kRules; }

}  // namespace tile::graph
