#pragma once

#include <cstdint>
#include <span>

namespace tile {

// The memory of a tensor that has at least one element. Strides count elements and are not negative.
struct Footprint {
  int64_t address = 0;
  int64_t element_bytes = 1;
  std::span<const int64_t> sizes;
  std::span<const int64_t> strides;
};

// Whether they share a byte. Views that only interleave do not. Strides too tangled to decide quickly count as sharing.
bool overlap(const Footprint& a, const Footprint& b);

}  // namespace tile
