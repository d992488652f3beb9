#include "ir/type.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>

#include "support/format.h"

namespace tile {
namespace {

struct ScalarFacts {
  std::string_view name;
  int bytes;
  int precision = 0;  // significant bits
  int max_exponent = 0;
};

constexpr std::array<ScalarFacts, 17> kScalars = {{{"bool", 1},
                                                   {"i8", 1},
                                                   {"u8", 1},
                                                   {"i16", 2},
                                                   {"u16", 2},
                                                   {"i32", 4},
                                                   {"u32", 4},
                                                   {"i64", 8},
                                                   {"u64", 8},
                                                   {"e4m3", 1},
                                                   {"e5m2", 1},
                                                   {"e4m3fnuz", 1},
                                                   {"e5m2fnuz", 1},
                                                   {"f16", 2, 11, 15},
                                                   {"bf16", 2, 8, 127},
                                                   {"f32", 4, 24, 127},
                                                   {"f64", 8, 53, 1023}}};

const ScalarFacts& facts(Scalar scalar) { return kScalars[static_cast<size_t>(scalar)]; }

}  // namespace

int byte_size(Scalar scalar) { return facts(scalar).bytes; }

std::string_view name_of(Scalar scalar) { return facts(scalar).name; }

std::optional<Scalar> scalar_named(std::string_view name) {
  for (size_t i = 0; i < kScalars.size(); ++i) {
    if (kScalars[i].name == name) return static_cast<Scalar>(i);
  }
  return std::nullopt;
}

Float8Format float8_format(Scalar scalar) {
  constexpr std::array<Float8Format, 4> kFormats = {
      {{3, 7, 0x7E, 0x7F}, {2, 15, 0x7B, 0x7F}, {3, 8, 0x7F, 0x80}, {2, 16, 0x7F, 0x80}}};
  return kFormats.at(static_cast<size_t>(scalar) - static_cast<size_t>(Scalar::E4M3));
}

double float8_value(Scalar scalar, uint8_t bits) {
  const Float8Format format = float8_format(scalar);
  const int magnitude = bits & 0x7F;
  const double sign = bits == magnitude ? 1 : -1;
  if (format.has_infinity() && magnitude == format.largest + 1) return sign * std::numeric_limits<double>::infinity();
  if (bits == format.nan || magnitude > format.largest) return std::numeric_limits<double>::quiet_NaN();
  const int exponent = std::max(magnitude >> format.fraction_bits, 1);
  const int significand = magnitude - ((exponent - 1) << format.fraction_bits);
  return sign * std::ldexp(significand, exponent - format.bias - format.fraction_bits);
}

uint8_t float8_bits(Scalar scalar, double value) {
  const Float8Format format = float8_format(scalar);
  if (std::isnan(value)) return format.nan;
  const double size = std::min(std::abs(value), float8_value(scalar, format.largest));
  const int exponent = std::max(std::ilogb(size), 1 - format.bias);
  const auto significand = static_cast<int>(std::nearbyint(std::ldexp(size, format.fraction_bits - exponent)));
  const int magnitude = ((exponent + format.bias - 1) << format.fraction_bits) + significand;
  const bool is_negative = std::signbit(value) && (magnitude != 0 || format.has_negative_zero());
  return magnitude | (is_negative ? 0x80 : 0);
}

double round_to(Scalar scalar, double value) {
  if (is_float8(scalar)) return float8_value(scalar, float8_bits(scalar, value));
  if (scalar == Scalar::F64 || value == 0 || !std::isfinite(value)) return value;
  const ScalarFacts& type = facts(scalar);
  const int last_place = std::max(std::ilogb(value), 1 - type.max_exponent) - (type.precision - 1);
  const double rounded = std::ldexp(std::nearbyint(std::ldexp(value, -last_place)), last_place);
  const bool overflows = std::abs(rounded) >= std::ldexp(1.0, type.max_exponent + 1);
  return overflows ? std::copysign(std::numeric_limits<double>::infinity(), value) : rounded;
}

int64_t wrap_to(Scalar scalar, int64_t value) {
  if (scalar == Scalar::Bool) return value & 1;
  const int unused = 64 - 8 * byte_size(scalar);
  const uint64_t high = static_cast<uint64_t>(value) << unused;
  return is_signed(scalar) ? static_cast<int64_t>(high) >> unused : static_cast<int64_t>(high >> unused);
}

std::string to_string(Type type) {
  return type.lanes == 1 ? std::string(name_of(type.scalar)) : format("{}x{}", name_of(type.scalar), type.lanes);
}

}  // namespace tile
