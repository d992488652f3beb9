#include "passes/aliases.h"
#include "passes/passes.h"

namespace tile {
namespace {

// The same bytes as narrower elements, so that threads which write neighbours do not write the same one.
Buffer narrowed(const Buffer& buffer, const Buffer& view, Location where) {
  if (buffer->scope == Scope::Global) {
    fail_at(where, "{} cannot be written, since it views the wider elements of the tensor {}. Pass the tensor as {}",
            view->name, buffer->name, name_of(view->scalar));
  }
  BufferNode node = *buffer;
  if (node.shape.empty()) node.shape = {1};
  node.shape.back() = node.shape.back() * (byte_size(buffer->scalar) / byte_size(view->scalar));
  node.scalar = view->scalar;
  node.layout.reset();
  return make_buffer(std::move(node));
}

}  // namespace

void resolve_views(Kernel& kernel, const Target& /*target*/) {
  BufferMap homes;  // by base
  std::vector<Buffer> views;
  walk(kernel.body, [&](const Stmt& stmt) {
    for (const Access& access : own_accesses(stmt)) {
      const Buffer& view = access.buffer;
      if (!view->base) continue;
      views.push_back(view);
      Buffer& home = homes.try_emplace(view->base, view->base).first->second;
      if (access.writes && byte_size(view->scalar) < byte_size(home->scalar)) home = narrowed(home, view, stmt.where);
    }
  });
  BufferMap storage;
  for (const Buffer& view : views) {
    const Buffer& home = storage[view] = homes.at(view->base);
    if (home != view->base) storage[view->base] = home;
  }
  redirect_aliases(kernel.body, storage);
}

}  // namespace tile
