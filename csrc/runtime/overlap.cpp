#include "runtime/overlap.h"

#include <algorithm>
#include <functional>
#include <map>

#include "support/arithmetic.h"

namespace tile {
namespace {

constexpr int64_t kMostTries = 1 << 20;

// For each stride in bytes, longest first, how many times it may be taken.
using Steps = std::map<int64_t, int64_t, std::greater<>>;

// The offset of the last byte.
int64_t reach_of(const Footprint& tensor) {
  int64_t elements = 1;
  for (size_t dim = 0; dim < tensor.sizes.size(); ++dim) elements += (tensor.sizes[dim] - 1) * tensor.strides[dim];
  return elements * tensor.element_bytes - 1;
}

void add_steps(const Footprint& tensor, Steps& steps) {
  steps[1] += tensor.element_bytes - 1;
  for (size_t dim = 0; dim < tensor.sizes.size(); ++dim) {
    if (tensor.strides[dim] != 0) steps[tensor.strides[dim] * tensor.element_bytes] += tensor.sizes[dim] - 1;
  }
}

// Whether the steps from `next` on, which go as far as `reach`, can add up to `distance`.
bool can_cover(const Steps& steps, Steps::const_iterator next, int64_t reach, int64_t distance, int64_t& tries) {
  if (next == steps.end()) return distance == 0;
  const auto [stride, most] = *next;
  const int64_t rest = reach - stride * most;
  const int64_t fewest = ceil_div(std::max<int64_t>(distance - rest, 0), stride);
  for (int64_t count = std::min(most, distance / stride); count >= fewest; --count) {
    if (++tries > kMostTries) return true;
    if (can_cover(steps, std::next(next), rest, distance - count * stride, tries)) return true;
  }
  return false;
}

}  // namespace

bool overlap(const Footprint& a, const Footprint& b) {
  // They meet if walking forward from a's first byte and backward from b's last closes the distance.
  const int64_t reach = reach_of(a) + reach_of(b);
  const int64_t distance = b.address + reach_of(b) - a.address;
  if (distance < 0 || distance > reach) return false;
  Steps steps;
  add_steps(a, steps);
  add_steps(b, steps);
  int64_t tries = 0;
  return can_cover(steps, steps.begin(), reach, distance, tries);
}

}  // namespace tile
