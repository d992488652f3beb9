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

constexpr std::array<ScalarFacts, 13> kScalars = {{{"bool", 1},
                                                   {"i8", 1},
                                                   {"u8", 1},
                                                   {"i16", 2},
                                                   {"u16", 2},
                                                   {"i32", 4},
                                                   {"u32", 4},
                                                   {"i64", 8},
                                                   {"u64", 8},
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

double round_to(Scalar scalar, double value) {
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
