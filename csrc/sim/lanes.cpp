#include "sim/lanes.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "support/error.h"

namespace tile::sim {
namespace {

double round_to_bits(double value, int bits) {
  int exponent = 0;
  const double fraction = std::frexp(value, &exponent);
  return std::ldexp(std::nearbyint(std::ldexp(fraction, bits)), exponent - bits);
}

template <class Real>
Real unpack(Word word) {
  if constexpr (sizeof(Real) == 4) {
    return std::bit_cast<float>(static_cast<uint32_t>(word));
  } else {
    return std::bit_cast<double>(word);
  }
}

Word pack(float value) { return std::bit_cast<uint32_t>(value); }
Word pack(double value) { return std::bit_cast<uint64_t>(value); }
Word pack(bool value) { return value ? 1 : 0; }

// An f16's exponent and fraction, moved to where an f32 keeps them, read as a number this much too small.
constexpr double kHalfScale = 0x1p112;

double half_to_real(Word bits) {
  const Word magnitude = bits & 0x7FFF;
  const double value =
      magnitude >= 0x7C00 ? unpack<float>(magnitude << 13 | 0x7F800000) : unpack<float>(magnitude << 13) * kHalfScale;
  return (bits & 0x8000) != 0 ? -value : value;
}

Word half_from_real(double value) {
  if (std::isnan(value)) return 0x7FFF;
  const double rounded = std::abs(round_to(Scalar::F16, value));
  const Word magnitude = std::isinf(rounded) ? 0x7C00 : pack(static_cast<float>(rounded / kHalfScale)) >> 13;
  return magnitude | (std::signbit(value) ? 0x8000 : 0);
}

template <class Real>
void compute_real(Op op, int lanes, Word* out, const Word* a, const Word* b, const Word* c) {
  const auto unary = [&](auto function) {
    for (int i = 0; i < lanes; ++i) out[i] = pack(function(unpack<Real>(a[i])));
  };
  const auto binary = [&](auto function) {
    for (int i = 0; i < lanes; ++i) out[i] = pack(function(unpack<Real>(a[i]), unpack<Real>(b[i])));
  };
  const auto library = [&](double (*function)(double)) {
    unary([&](Real x) { return static_cast<Real>(function(x)); });
  };
  switch (op) {
    case Op::Add: return binary([](Real x, Real y) { return x + y; });
    case Op::Sub: return binary([](Real x, Real y) { return x - y; });
    case Op::Mul: return binary([](Real x, Real y) { return x * y; });
    case Op::FastDiv:
    case Op::Div: return binary([](Real x, Real y) { return x / y; });
    case Op::Min: return binary([](Real x, Real y) { return std::isnan(x) || y < x ? y : x; });
    case Op::Max: return binary([](Real x, Real y) { return std::isnan(x) || y > x ? y : x; });
    case Op::Pow: return binary([](Real x, Real y) { return std::pow(x, y); });
    case Op::Atan2: return binary([](Real x, Real y) { return std::atan2(x, y); });
    case Op::Fmod: return binary([](Real x, Real y) { return std::fmod(x, y); });
    case Op::CopySign: return binary([](Real x, Real y) { return std::copysign(x, y); });
    case Op::Equal: return binary([](Real x, Real y) { return x == y; });
    case Op::NotEqual: return binary([](Real x, Real y) { return x != y; });
    case Op::Less: return binary([](Real x, Real y) { return x < y; });
    case Op::LessEqual: return binary([](Real x, Real y) { return x <= y; });
    case Op::Neg: return unary([](Real x) { return -x; });
    case Op::Abs: return unary([](Real x) { return std::abs(x); });
    case Op::Floor: return library(std::floor);
    case Op::Ceil: return library(std::ceil);
    case Op::Round: return library(std::nearbyint);
    case Op::Trunc: return library(std::trunc);
    case Op::Sqrt: return library(std::sqrt);
    case Op::Rsqrt: return library([](double x) { return 1 / std::sqrt(x); });
    case Op::Exp: return library(std::exp);
    case Op::Exp2: return library(std::exp2);
    case Op::Expm1: return library(std::expm1);
    case Op::Log: return library(std::log);
    case Op::FastLog2:
    case Op::Log2: return library(std::log2);
    case Op::Log1p: return library(std::log1p);
    case Op::Sin: return library(std::sin);
    case Op::Cos: return library(std::cos);
    case Op::Tanh: return library(std::tanh);
    case Op::Erf: return library(std::erf);
    case Op::Tan: return library(std::tan);
    case Op::Asin: return library(std::asin);
    case Op::Acos: return library(std::acos);
    case Op::Atan: return library(std::atan);
    case Op::Sinh: return library(std::sinh);
    case Op::Cosh: return library(std::cosh);
    case Op::Asinh: return library(std::asinh);
    case Op::Acosh: return library(std::acosh);
    case Op::Atanh: return library(std::atanh);
    case Op::Log10: return library(std::log10);
    case Op::Erfc: return library(std::erfc);
    case Op::Exp10: return library([](double x) { return std::pow(10.0, x); });
    // As coarse as the hardware may be.
    case Op::FastTanh: return library([](double x) { return round_to_bits(std::tanh(x), 11); });
    case Op::FastExp2: return library([](double x) { return x < -126 ? 0 : std::exp2(x); });
    case Op::Fma:
      for (int i = 0; i < lanes; ++i) {
        out[i] = pack(std::fma(unpack<Real>(a[i]), unpack<Real>(b[i]), unpack<Real>(c[i])));
      }
      return;
    default: internal_error("the operation is defined on floating-point numbers");
  }
}

// Index arithmetic is most of what kernels do, so its usual operations skip the IR's general evaluator.
template <class Integer>
bool compute_index(Op op, int lanes, Word* out, const Word* a, const Word* b) {
  constexpr Word kShiftMask = sizeof(Integer) * 8 - 1;
  const auto each = [&](auto function) {
    for (int i = 0; i < lanes; ++i) out[i] = static_cast<Word>(static_cast<Integer>(function(a[i], b[i])));
    return true;
  };
  const auto value = [](Word word) { return static_cast<int64_t>(word); };
  switch (op) {
    case Op::Add: return each([](Word x, Word y) { return x + y; });
    case Op::Sub: return each([](Word x, Word y) { return x - y; });
    case Op::Mul: return each([](Word x, Word y) { return x * y; });
    case Op::And: return each([](Word x, Word y) { return x & y; });
    case Op::Or: return each([](Word x, Word y) { return x | y; });
    case Op::Xor: return each([](Word x, Word y) { return x ^ y; });
    case Op::ShiftLeft: return each([](Word x, Word y) { return x << (y & kShiftMask); });
    case Op::ShiftRight: return each([&](Word x, Word y) { return value(x) >> (y & kShiftMask); });
    case Op::Less: return each([&](Word x, Word y) { return value(x) < value(y); });
    default: return false;
  }
}

Word convert_one(Scalar from, Scalar to, Word word) {
  const auto integer = static_cast<int64_t>(word);
  if (!is_float(from)) {
    if (to == Scalar::Bool) return pack(word != 0);
    if (!is_float(to)) return wrap_to(to, integer);
    // By way of double, a 64-bit integer would be rounded twice.
    if (to == Scalar::F32) return pack(from == Scalar::U64 ? static_cast<float>(word) : static_cast<float>(integer));
    return from_real(to, from == Scalar::U64 ? static_cast<double>(word) : static_cast<double>(integer));
  }
  const double real = to_real(from, word);
  if (to == Scalar::Bool) return pack(real != 0);
  if (is_float(to)) return from_real(to, real);
  if (to == Scalar::U64 && real >= 0 && real < 0x1p64) return static_cast<Word>(real);
  return real >= -0x1p63 && real < 0x1p63 ? wrap_to(to, static_cast<int64_t>(real)) : poison(to);
}

}  // namespace

double to_real(Scalar scalar, Word word) {
  switch (scalar) {
    case Scalar::F16: return half_to_real(word);
    case Scalar::BF16: return unpack<float>(word << 16);
    case Scalar::F32: return unpack<float>(word);
    case Scalar::F64: return unpack<double>(word);
    default: return float8_value(scalar, word);
  }
}

Word from_real(Scalar scalar, double value) {
  switch (scalar) {
    case Scalar::F16: return half_from_real(value);
    case Scalar::BF16: return std::isnan(value) ? 0x7FFF : pack(static_cast<float>(round_to(scalar, value))) >> 16;
    case Scalar::F32: return pack(static_cast<float>(value));
    case Scalar::F64: return pack(value);
    default: return float8_bits(scalar, static_cast<float>(value));
  }
}

Word poison(Scalar scalar) {
  if (is_float(scalar)) return from_real(scalar, std::numeric_limits<double>::quiet_NaN());
  return scalar == Scalar::Bool ? 1 : wrap_to(scalar, 0x5A5A5A5A5A5A5A5A);
}

void compute(Op op, Scalar scalar, int lanes, Word* out, const Word* a, const Word* b, const Word* c) {
  if (op == Op::Select) {
    for (int i = 0; i < lanes; ++i) out[i] = a[i] != 0 ? b[i] : c[i];
  } else if (op == Op::Not) {
    for (int i = 0; i < lanes; ++i) out[i] = pack(a[i] == 0);
  } else if (scalar == Scalar::F32) {
    compute_real<float>(op, lanes, out, a, b, c);
  } else if (scalar == Scalar::F64) {
    compute_real<double>(op, lanes, out, a, b, c);
  } else {
    if (scalar == Scalar::I32 && compute_index<int32_t>(op, lanes, out, a, b)) return;
    if (scalar == Scalar::I64 && compute_index<int64_t>(op, lanes, out, a, b)) return;
    ensure(!is_float(scalar), "arithmetic on narrow floats goes through f32");
    for (int i = 0; i < lanes; ++i) {
      out[i] = evaluate(op, scalar, static_cast<int64_t>(a[i]), static_cast<int64_t>(b[i]));
    }
  }
}

void convert(Scalar from, Scalar to, int lanes, Word* out, const Word* in) {
  for (int i = 0; i < lanes; ++i) out[i] = convert_one(from, to, in[i]);
}

bool overflows(Op op, Scalar scalar, int64_t a, int64_t b) {
  int64_t exact = a;
  if (op == Op::Add && __builtin_add_overflow(a, b, &exact)) return true;
  if (op == Op::Sub && __builtin_sub_overflow(a, b, &exact)) return true;
  if (op == Op::Mul && __builtin_mul_overflow(a, b, &exact)) return true;
  if (op == Op::ShiftLeft) {
    exact = a << (b & 63);
    if (exact >> (b & 63) != a) return true;
  }
  return scalar == Scalar::I32 && exact != static_cast<int32_t>(exact);
}

}  // namespace tile::sim
