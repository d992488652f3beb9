#include <algorithm>

#include "ir/walk.h"
#include "passes/passes.h"
#include "passes/shared_lifetimes.h"

namespace tile {

void plan_shared_memory(Kernel& kernel, const Target& target) {
  const SharedLifetimes::Plan plan = SharedLifetimes(kernel).plan();
  BufferMap planned;
  std::string sizes;
  for (const auto& [buffer, address] : plan.addresses) {
    BufferNode node = *buffer;
    node.alignment = shared_alignment(buffer);
    node.address = address;
    sizes += format("{}{} {}", sizes.empty() ? "" : ", ", node.name, node.bytes());
    planned[buffer] = make_buffer(std::move(node));
  }
  kernel.shared_bytes = std::max(kernel.shared_bytes, plan.bytes);
  if (kernel.shared_bytes > target.shared_bytes_per_block) {
    fail("{} needs {} bytes of shared memory ({}), but a block of {} has {}. Use smaller tiles or fewer stages",
         kernel.name, kernel.shared_bytes, sizes, target.name, target.shared_bytes_per_block);
  }
  replace_buffers(kernel.body, planned);
}

}  // namespace tile
