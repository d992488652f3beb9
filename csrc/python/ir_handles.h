// How the IR's types cross into Python. Expr, Region and Program do so as themselves.
#pragma once

#include <algorithm>
#include <array>
#include <optional>
#include <span>
#include <string_view>

#include "ir/compose.h"
#include "ir/program.h"

namespace tile {

// torch_tile._C.Buffer.
struct BufferHandle {
  Buffer buffer;
};

inline Scalar known_scalar(std::string_view name) {
  const std::optional<Scalar> scalar = scalar_named(name);
  if (!scalar) fail("there is no type {}", name);
  return *scalar;
}

inline Op known_op(std::string_view name) {
  const std::optional<Op> op = op_named(name);
  if (!op) fail("there is no operation {}", name);
  return *op;
}

template <class Enum>
Enum enumerator(std::span<const std::string_view> names, std::string_view name) {
  const auto found = std::ranges::find(names, name);
  if (found == names.end()) fail("{} is not a known name", name);
  return static_cast<Enum>(found - names.begin());
}

inline Nibble known_nibble(std::string_view name) {
  constexpr std::array<std::string_view, 3> kNames = {"i4", "u4", "e2m1"};
  return enumerator<Nibble>(kNames, name);
}

}  // namespace tile
