#include <algorithm>
#include <map>

#include "ir/walk.h"
#include "passes/passes.h"
#include "passes/shared_lifetimes.h"

namespace tile {

void plan_shared_memory(Kernel& kernel, const Target& target) {
  using Lifetime = SharedLifetimes::Lifetime;
  // The strictest alignment first leaves no gaps; then the largest, which are the hardest to fit.
  std::multimap<std::pair<int64_t, int64_t>, Lifetime, std::greater<>> waiting;
  const SharedLifetimes lifetimes(kernel);
  for (const Lifetime& lifetime : lifetimes.lifetimes()) {
    waiting.emplace(std::pair(shared_alignment(lifetime.buffer), lifetime.buffer->bytes()), lifetime);
  }

  std::vector<Lifetime> placed;  // by address
  BufferMap planned;
  std::string sizes;
  for (const auto& [priority, lifetime] : waiting) {
    const auto& [buffer, live] = lifetime;
    BufferNode node = *buffer;
    node.alignment = shared_alignment(buffer);
    node.address = 0;
    for (const Lifetime& other : placed) {
      const int64_t end = other.buffer->address + other.buffer->bytes();
      const bool overlaps = other.buffer->address < node.address + node.bytes() && node.address < end;
      if (overlaps && other.live.meets(live)) node.address = round_up(end, node.alignment);
    }
    kernel.shared_bytes = std::max(kernel.shared_bytes, node.address + node.bytes());
    sizes += format("{}{} {}", sizes.empty() ? "" : ", ", node.name, node.bytes());
    const auto address = [](const Lifetime& other) { return other.buffer->address; };
    const auto place = std::ranges::upper_bound(placed, node.address, {}, address);
    planned[buffer] = placed.insert(place, {make_buffer(std::move(node)), live})->buffer;
  }
  if (kernel.shared_bytes > target.shared_bytes_per_block) {
    fail("{} needs {} bytes of shared memory ({}), but a block of {} has {}. Use smaller tiles or fewer stages",
         kernel.name, kernel.shared_bytes, sizes, target.name, target.shared_bytes_per_block);
  }
  replace_buffers(kernel.body, planned);
}

}  // namespace tile
