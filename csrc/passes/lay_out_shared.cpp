#include <algorithm>

#include "passes/memory_access.h"
#include "passes/parallel_loops.h"
#include "passes/passes.h"

namespace tile {
namespace {

// The dimension of `shared` that a copy pairs with the contiguous one of `global`.
std::optional<int> matching_dim(const Region& shared, const Region& global) {
  const std::vector<int> spanned = global.spanned_dims();
  const std::optional<int> dim = contiguous_dim(global.buffer, spanned);
  if (!dim) return std::nullopt;
  return shared.spanned_dims()[std::ranges::find(spanned, *dim) - spanned.begin()];
}

}  // namespace

void lay_out_shared(Kernel& kernel, const Target& /*target*/) {
  std::unordered_map<Buffer, int> contiguous;
  const auto note = [&](const Region& shared, const Region& global) {
    if (shared.buffer->scope != Scope::Shared || global.buffer->scope != Scope::Global) return;
    if (const std::optional<int> dim = matching_dim(shared, global)) contiguous.emplace(shared.buffer, *dim);
  };
  walk(kernel.body, [&](Stmt& stmt) {
    if (const auto* copy = stmt.as<Copy>()) {
      note(copy->destination, copy->source);
      note(copy->source, copy->destination);
    }
  });

  BufferMap laid_out;
  for (const Buffer& buffer : buffers_in(kernel.body)) {
    if (buffer->scope != Scope::Shared || buffer->layout) continue;
    const int dim = contiguous.emplace(buffer, buffer->rank() - 1).first->second;
    laid_out[buffer] = shared_tile(buffer->name, buffer->scalar, buffer->constant_shape(), dim);
  }
  replace_buffers(kernel.body, laid_out);
}

}  // namespace tile
