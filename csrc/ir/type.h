#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace tile {

// Bool takes one byte in memory, holding 0 or 1. E4M3 and E5M2 are the OCP's 8-bit floats, of which only the second has
// infinities. Their FNUZ forms have neither infinities nor a negative zero, whose bits are their NaN.
// clang-format off
enum class Scalar : uint8_t {
  Bool, I8, U8, I16, U16, I32, U32, I64, U64, E4M3, E5M2, E4M3FNUZ, E5M2FNUZ, F16, BF16, F32, F64
};
// clang-format on

constexpr bool is_float(Scalar scalar) { return scalar >= Scalar::E4M3; }
constexpr bool is_float8(Scalar scalar) { return is_float(scalar) && scalar < Scalar::F16; }
// Those that are only stored and converted: arithmetic on them is done in f32.
constexpr bool is_narrow_float(Scalar scalar) { return is_float(scalar) && scalar < Scalar::F32; }
constexpr bool is_integer(Scalar scalar) { return scalar != Scalar::Bool && !is_float(scalar); }
constexpr bool is_signed(Scalar scalar) {
  return scalar == Scalar::I8 || scalar == Scalar::I16 || scalar == Scalar::I32 || scalar == Scalar::I64;
}
int byte_size(Scalar scalar);
std::string_view name_of(Scalar scalar);  // "bool", "i32", "bf16" ...
std::optional<Scalar> scalar_named(std::string_view name);

struct Float8Format {
  int fraction_bits = 0;
  int bias = 0;
  uint8_t largest = 0;  // the bits of the largest finite value
  uint8_t nan = 0;

  bool has_negative_zero() const { return nan != 0x80; }
  bool has_infinity() const { return largest == 0x7B; }
};

Float8Format float8_format(Scalar scalar);
double float8_value(Scalar scalar, uint8_t bits);
// Rounds as round_to does.
uint8_t float8_bits(Scalar scalar, double value);

// The nearest value of a floating-point type, ties to even. For 8-bit floats, the nearest finite one.
double round_to(Scalar scalar, double value);
// The low bits of `value`, extended as the integer type does. A U64 keeps its bit pattern.
int64_t wrap_to(Scalar scalar, int64_t value);

struct Type {
  Scalar scalar = Scalar::I32;
  int lanes = 1;

  constexpr Type() = default;
  constexpr Type(Scalar scalar, int lanes = 1) : scalar(scalar), lanes(lanes) {}
  bool operator==(const Type&) const = default;
  int bytes() const { return byte_size(scalar) * lanes; }
};

std::string to_string(Type type);  // "f32", "bf16x8"

}  // namespace tile
