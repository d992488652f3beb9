#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace tile {

// Bool takes one byte in memory, holding 0 or 1.
enum class Scalar : uint8_t { Bool, I8, U8, I16, U16, I32, U32, I64, U64, F16, BF16, F32, F64 };

constexpr bool is_float(Scalar scalar) { return scalar >= Scalar::F16; }
constexpr bool is_integer(Scalar scalar) { return scalar != Scalar::Bool && !is_float(scalar); }
constexpr bool is_signed(Scalar scalar) {
  return scalar == Scalar::I8 || scalar == Scalar::I16 || scalar == Scalar::I32 || scalar == Scalar::I64;
}
int byte_size(Scalar scalar);
std::string_view name_of(Scalar scalar);  // "bool", "i32", "bf16" ...
std::optional<Scalar> scalar_named(std::string_view name);

// The nearest value of a floating-point type, ties to even.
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
