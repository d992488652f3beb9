// Special functions. They are evaluated in f64, from series that are cut off where an f32 result no longer changes.
#include <cmath>
#include <numbers>

#include "graph/lowering.h"

namespace tile::graph {
namespace {

using std::numbers::egamma;
using std::numbers::inv_sqrtpi;
using std::numbers::pi;
using std::numbers::sqrt2;
using Coefficients = std::vector<double>;  // the lowest power's first

constexpr double kInfinity = std::numeric_limits<double>::infinity();
constexpr double kNan = std::numeric_limits<double>::quiet_NaN();

Expr real(double value) { return real_constant(Scalar::F64, value); }
Expr call(Op op, const Expr& x) { return apply(op, {x}); }

Expr polynomial(Tracer& t, const Coefficients& coefficients, const Expr& at) {
  const Expr x = t.let(at);
  Expr sum = real(coefficients.back());
  for (size_t i = coefficients.size() - 1; i-- > 0;) sum = t.let(apply(Op::Fma, {sum, x, real(coefficients[i])}));
  return sum;
}

// The gamma function's family. Each steps up to where Stirling's series holds, and reflects negative arguments.

constexpr int kGammaSteps = 10;
constexpr std::array kBernoulli = {1.0 / 6, -1.0 / 30, 1.0 / 42, -1.0 / 30, 5.0 / 66, -691.0 / 2730};  // B2, B4 ...
constexpr int kHighestPolygamma = 6;

// pi times the distance from the nearest integer.
Expr turn_of(Tracer& t, const Expr& x) { return t.let((x - call(Op::Round, x)) * pi); }

Expr log_gamma(Tracer& t, const Expr& x) {
  const Expr y = t.let(select(x < 0, 1 - x, x));
  Expr rising = real(1);
  for (int step = 0; step < kGammaSteps; ++step) rising = t.let(rising * (y + step));
  const Expr is_small = y < kGammaSteps;
  const Expr z = t.let(select(is_small, y + kGammaSteps, y));
  Coefficients terms;
  for (int k = 1; const double bernoulli : kBernoulli) terms.push_back(bernoulli / (2 * k * (2 * k - 1))), ++k;
  const Expr stirling = (z - 0.5) * call(Op::Log, z) - z + std::log(2 * pi) / 2 + polynomial(t, terms, 1 / (z * z)) / z;
  const Expr direct = t.let(stirling - call(Op::Log, select(is_small, call(Op::Abs, rising), real(1))));
  const Expr reflected = call(Op::Log, pi / call(Op::Abs, call(Op::Sin, turn_of(t, x)))) - direct;
  const Expr finite = select(equal(x, 1) || equal(x, 2), real(0), select(x < 0, reflected, direct));
  return select(equal(call(Op::Abs, x), kInfinity), real(kInfinity), finite);
}

// The derivative of this order of pi * cot(pi * x), as a polynomial in the cotangent.
Coefficients cotangent_derivative(int order) {
  Coefficients terms = {0, pi};
  while (order-- > 0) {
    Coefficients next(terms.size() + 1);
    for (size_t power = 1; power < terms.size(); ++power) {
      for (const size_t to : {power - 1, power + 1}) next[to] -= pi * static_cast<double>(power) * terms[power];
    }
    terms = next;
  }
  return terms;
}

Expr polygamma(Tracer& t, const Expr& x, int order) {
  const auto inverse_power = [&](const Expr& base, int exponent) {
    const Expr inverse = t.let(1 / base);
    Expr power = real(1);
    while (exponent-- > 0) power = power * inverse;
    return t.let(power);
  };
  const Expr y = t.let(select(x < 0, 1 - x, x));
  const Expr z = t.let(y + kGammaSteps);
  Expr steps = inverse_power(z, order + 1) / 2;
  for (int step = 0; step < kGammaSteps; ++step) steps = t.let(steps + inverse_power(y + step, order + 1));
  Coefficients terms;
  for (int k = 1; const double bernoulli : kBernoulli)
    terms.push_back(bernoulli * std::tgamma(2 * k + order) / std::tgamma(2 * k + 1)), ++k;
  const Expr leading = order == 0 ? -call(Op::Log, z) : inverse_power(z, order) * std::tgamma(order);
  const Expr tail = polynomial(t, terms, inverse_power(z, 2)) * inverse_power(z, order + 2);
  const double sign = order % 2 == 0 ? 1 : -1;
  const Expr direct = t.let((leading + steps * std::tgamma(order + 1) + tail) * -sign);
  const Expr turn = turn_of(t, x);
  const Expr reflected = direct * sign - polynomial(t, cotangent_derivative(order), 1 / call(Op::Tan, turn));
  const Expr at_pole = real(order == 0 ? kNan : -sign * kInfinity);
  return select(x < 0, select(equal(call(Op::Floor, x), x), at_pole, reflected), direct);
}

// The error function's family.

// exp(x * x) * erfc(x).
Expr scaled_erfc(Tracer& t, const Expr& at) {
  constexpr double kFar = 25;
  const Expr x = t.let(at);
  const Expr far = polynomial(t, {1, -1, 3, -15, 105}, 0.5 / (x * x)) * inv_sqrtpi / x;
  return t.let(select(x > kFar, far, call(Op::Exp, x * x) * call(Op::Erfc, x)));
}

Expr log_normal_distribution(Tracer& t, const Expr& x) {
  const Expr y = t.let(x / sqrt2);
  return select(x < 0, call(Op::Log, scaled_erfc(t, -y) / 2) - y * y, call(Op::Log1p, call(Op::Erfc, y) / -2));
}

// The y at which log(erfc(y)) is `target`, at most 0. That function is concave, so Newton's method closes in from
// above.
Expr inverse_log_erfc(Tracer& t, const Expr& at) {
  constexpr int kRounds = 5;
  const Expr target = t.let(at);
  Expr y = t.let(minimum(call(Op::Sqrt, -target), target * (-0.5 / inv_sqrtpi)));
  for (int round = 0; round < kRounds; ++round) {
    const Expr tail = t.let(call(Op::Erfc, y));
    const Expr reached = select(y < 0.5, call(Op::Log1p, -call(Op::Erf, y)), call(Op::Log, tail));
    y = t.let(y + (reached - target) * tail * call(Op::Exp, y * y) * (0.5 / inv_sqrtpi));
  }
  return select(equal(target, -kInfinity), real(kInfinity), y);
}

Expr inverse_erf(Tracer& t, const Expr& x) {
  return apply(Op::CopySign, {inverse_log_erfc(t, call(Op::Log1p, -call(Op::Abs, x))), x});
}

Expr normal_quantile(Tracer& t, const Expr& p) {
  const Expr tail = select(p < 0.5, p, 1 - p);
  return apply(Op::CopySign, {inverse_log_erfc(t, call(Op::Log, tail * 2)) * sqrt2, p - 0.5});
}

// Bessel's functions of order 0 and 1: a power series near zero, and Hankel's expansion further out.

enum class Bessel : uint8_t { J, Y, I, K };

// The first and second kind, or the modified ones, at a positive x.
std::pair<Expr, Expr> bessel_series(Tracer& t, const Expr& x, int order, bool is_modified) {
  constexpr int kTerms = 30;
  Coefficients plain;
  Coefficients weighted;  // with digamma(k + 1) + digamma(k + order + 1)
  double term = 1;
  double digammas = order - 2 * egamma;
  for (int k = 1; k <= kTerms; ++k) {
    plain.push_back(term);
    weighted.push_back(term * digammas);
    term /= k * (k + order);
    digammas += 1.0 / k + 1.0 / (k + order);
  }
  const Expr square = x * x * (is_modified ? 0.25 : -0.25);
  const Expr factor = order == 0 ? real(1) : x / 2;
  const Expr first = t.let(polynomial(t, plain, square) * factor);
  const Expr logarithmic = call(Op::Log, x / 2) * first - polynomial(t, weighted, square) * factor / 2;
  if (!is_modified) return {first, (order == 0 ? logarithmic : logarithmic - 1 / x) * (2 / pi)};
  return {first, order == 0 ? -logarithmic : logarithmic + 1 / x};
}

// Without I's factor exp(x) and K's exp(-x).
Expr bessel_expansion(Tracer& t, const Expr& x, Bessel kind, int order) {
  constexpr int kTerms = 16;
  std::array<Coefficients, 2> by_parity;
  double term = 1;
  for (int k = 0; k < kTerms; ++k) {
    by_parity.at(k % 2).push_back(term);
    term *= (4.0 * order - (2 * k + 1) * (2 * k + 1)) / (8 * (k + 1));
  }
  const Expr square = (kind >= Bessel::I ? 1 : -1) / (x * x);
  const Expr even = polynomial(t, by_parity[0], square);
  const Expr odd = polynomial(t, by_parity[1], square) / x;
  if (kind == Bessel::I) return (even - odd) * call(Op::Rsqrt, x * (2 * pi));
  if (kind == Bessel::K) return (even + odd) * call(Op::Rsqrt, x * (2 / pi));
  const Expr phase = t.let(x - pi * (0.25 + order / 2.0 + (kind == Bessel::Y ? 0.5 : 0)));
  return (even * call(Op::Cos, phase) - odd * call(Op::Sin, phase)) * call(Op::Rsqrt, x * (pi / 2));
}

template <Bessel kKind, int kOrder, bool kScaled = false>
Expr bessel(Tracer& t, const Expr& at) {
  constexpr double kFar = 9;
  constexpr bool kIsFirst = kKind == Bessel::J || kKind == Bessel::I;
  const Expr x = t.let(call(Op::Abs, at));
  const auto [first, second] = bessel_series(t, x, kOrder, kKind >= Bessel::I);
  Expr near = kIsFirst ? first : second;
  Expr far = bessel_expansion(t, x, kKind, kOrder);
  if (kKind >= Bessel::I) {
    const Expr growth = call(Op::Exp, kKind == Bessel::I ? x : -x);
    near = kScaled ? near / growth : near;
    far = kScaled ? far : far * growth;
  }
  const Expr value = t.let(select(x < kFar, near, far));
  if (kIsFirst) return kOrder == 0 ? value : select(at < 0, -value, value);
  return select(equal(at, 0), real(kKind == Bessel::K ? kInfinity : -kInfinity), select(at < 0, real(kNan), value));
}

Expr spherical_bessel(Tracer& /*t*/, const Expr& x) {
  return select(equal(x, 0), real(1), select(equal(call(Op::Abs, x), kInfinity), real(0), call(Op::Sin, x) / x));
}

void define_widely(Lowering& l, const ValueIds& operands, Lowering::Elementwise body) {
  const Scalar scalar = l.result().scalar;
  if (!is_float(scalar) || scalar == Scalar::F64) decline("its kernel is only as accurate as float32");
  l.define(0, l.zip(Scalar::F64, operands, std::move(body), Scalar::F32));
}

template <Expr (*kFunction)(Tracer&, const Expr&)>
void lower_function(Lowering& l) {
  define_widely(l, {l.tensor(0)}, [](Tracer& t, const Exprs& v) { return kFunction(t, t.let(v[0])); });
}

void define_polygamma(Lowering& l, ValueId x, int64_t order) {
  if (order < 0 || order > kHighestPolygamma) decline(format("its order is not from 0 to {}", kHighestPolygamma));
  define_widely(l, {x}, [=](Tracer& t, const Exprs& v) { return polygamma(t, t.let(v[0]), static_cast<int>(order)); });
}

void lower_hypot(Lowering& l) {
  define_widely(l, {l.expand(l.tensor(0), l.result().sizes), l.tensor(1)}, [](Tracer&, const Exprs& v) {
    const Expr is_infinite = equal(call(Op::Abs, v[0]), kInfinity) || equal(call(Op::Abs, v[1]), kInfinity);
    return select(is_infinite, real(kInfinity), call(Op::Sqrt, v[0] * v[0] + v[1] * v[1]));
  });
}

using enum Bessel;

constexpr Rule kRules[] = {
    {"aten.lgamma", "default", lower_function<log_gamma>},
    {"aten.digamma", "default", [](Lowering& l) { define_polygamma(l, l.tensor(0), 0); }},
    {"aten.polygamma", "default", [](Lowering& l) { define_polygamma(l, l.tensor(1), l.integer(0)); }},
    {"aten.erfinv", "default", lower_function<inverse_erf>},
    {"aten.special_ndtri", "default", lower_function<normal_quantile>},
    {"aten.special_log_ndtr", "default", lower_function<log_normal_distribution>},
    {"aten.special_erfcx", "default", lower_function<scaled_erfc>},
    {"aten.hypot", "default", lower_hypot},
    {"aten.i0", "default", lower_function<bessel<I, 0>>},
    {"aten.special_i0e", "default", lower_function<bessel<I, 0, true>>},
    {"aten.special_i1", "default", lower_function<bessel<I, 1>>},
    {"aten.special_i1e", "default", lower_function<bessel<I, 1, true>>},
    {"aten.special_modified_bessel_i0", "default", lower_function<bessel<I, 0>>},
    {"aten.special_modified_bessel_i1", "default", lower_function<bessel<I, 1>>},
    {"aten.special_modified_bessel_k0", "default", lower_function<bessel<K, 0>>},
    {"aten.special_modified_bessel_k1", "default", lower_function<bessel<K, 1>>},
    {"aten.special_scaled_modified_bessel_k0", "default", lower_function<bessel<K, 0, true>>},
    {"aten.special_scaled_modified_bessel_k1", "default", lower_function<bessel<K, 1, true>>},
    {"aten.special_bessel_j0", "default", lower_function<bessel<J, 0>>},
    {"aten.special_bessel_j1", "default", lower_function<bessel<J, 1>>},
    {"aten.special_bessel_y0", "default", lower_function<bessel<Y, 0>>},
    {"aten.special_bessel_y1", "default", lower_function<bessel<Y, 1>>},
    {"aten.special_spherical_bessel_j0", "default", lower_function<spherical_bessel>},
};

}  // namespace

std::span<const Rule> special_rules() { return kRules; }

}  // namespace tile::graph
