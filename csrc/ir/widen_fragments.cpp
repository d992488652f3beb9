#include "ir/widen_fragments.h"

#include <algorithm>
#include <unordered_map>

#include "ir/walk.h"

namespace tile {

void widen_fragments(Kernel& kernel) {
  std::unordered_map<Buffer, Shape> needed;
  walk(kernel.body, [&](Stmt& stmt) {
    const auto* loop = stmt.as<Parallel>();
    if (loop == nullptr) return;
    for (const Access& access : accesses(loop->body)) {
      if (access.buffer->scope != Scope::Fragment || access.buffer->base) continue;
      Shape& shape = needed.try_emplace(access.buffer, access.buffer->constant_shape()).first->second;
      for (size_t dim = 0; dim < std::min(access.indices.size(), shape.size()); ++dim) {
        const auto counter = std::ranges::find(loop->variables, access.indices[dim].get(), &Expr::get);
        if (counter == loop->variables.end()) continue;
        shape[dim] = std::max(shape[dim], loop->extents[counter - loop->variables.begin()]);
      }
    }
  });
  for (const Access& access : accesses(kernel.body)) {
    if (access.indices.empty()) needed.erase(access.buffer);
    needed.erase(access.buffer->base);
  }
  BufferMap wider;
  for (const auto& [fragment, shape] : needed) {
    if (shape != fragment->constant_shape()) wider[fragment] = fragment_buffer(fragment->name, fragment->scalar, shape);
  }
  if (!wider.empty()) replace_buffers(kernel.body, wider);
}

}  // namespace tile
