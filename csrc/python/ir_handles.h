// How the IR's types cross into Python. Expr, Region and Program do so as themselves.
#pragma once

#include <optional>
#include <string_view>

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

}  // namespace tile
