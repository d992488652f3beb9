#include <algorithm>

#include "passes/memory_access.h"
#include "passes/parallel_loops.h"
#include "passes/passes.h"
#include "passes/products.h"
#include "passes/shared_lifetimes.h"

namespace tile {
namespace {

// The dimension of `shared` that a copy pairs with the contiguous one of `global`.
std::optional<int> matching_dim(const Region& shared, const Region& global) {
  const std::vector<int> spanned = global.spanned_dims();
  const std::optional<int> dim = contiguous_dim(global.buffer, spanned);
  if (!dim) return std::nullopt;
  return shared.spanned_dims()[std::ranges::find(spanned, *dim) - spanned.begin()];
}

void for_each_operand(Block& body, FunctionRef<void(Buffer&, int k_dim)> visitor) {
  walk(body, [&](Stmt& stmt) {
    auto* gemm = stmt.as<Gemm>();
    if (gemm == nullptr) return;
    visitor(gemm->a.buffer, Operand::a(*gemm).k_dim);
    visitor(gemm->b.buffer, Operand::b(*gemm).k_dim);
  });
}

bool fills(const Stmt& stmt, const Buffer& tile) {
  const auto* copy = stmt.as<Copy>();
  return copy != nullptr && copy->mode == CopyMode::Blocking && copy->destination.buffer == tile &&
         copy->source.buffer->scope == Scope::Global;
}

// Gives the products whose K is not `k_dim` a tile of their own, if copies from global memory are all that write it.
bool load_twice(Block& body, const Buffer& tile, int k_dim) {
  bool possible = !tile->layout;
  walk(body, [&](const Stmt& stmt) {
    for (const Access& access : own_accesses(stmt))
      possible &= access.buffer != tile || !access.writes || fills(stmt, tile);
  });
  if (!possible) return false;
  const Buffer twin = make_buffer(*tile);
  rewrite(body, [&](Stmt& stmt, Block& out) {
    if (fills(stmt, tile)) replace_buffers(out.emplace_back(stmt), {{tile, twin}});
    out.push_back(std::move(stmt));
  });
  for_each_operand(body, [&](Buffer& buffer, int dim) {
    if (buffer == tile && dim != k_dim) buffer = twin;
  });
  return true;
}

// The dimension along K of each shared buffer on which the products that read it agree, or can be made to.
std::unordered_map<Buffer, int> k_dims(Kernel& kernel, const Target& target) {
  std::unordered_map<Buffer, int> dims;
  std::vector<Buffer> disputed;
  for_each_operand(kernel.body, [&](Buffer& buffer, int dim) {
    const bool disagrees = buffer->scope == Scope::Shared && dims.emplace(buffer, dim).first->second != dim;
    if (disagrees && !std::ranges::contains(disputed, buffer)) disputed.push_back(buffer);
  });
  // Later passes need some too.
  const int64_t reserve = target.shared_budget(kernel.blocks_per_unit) / 4;
  std::erase_if(disputed, [&](const Buffer& tile) {
    return spare_shared_bytes(kernel, target) - tile->bytes() >= reserve &&
           load_twice(kernel.body, tile, dims.at(tile));
  });
  for_each_operand(kernel.body, [&](Buffer& buffer, int dim) { dims.emplace(buffer, dim); });
  for (const Buffer& buffer : disputed) dims.erase(buffer);
  return dims;
}

}  // namespace

void lay_out_shared(Kernel& kernel, const Target& target) {
  std::unordered_map<Buffer, int> contiguous;
  if (target.loads_operands_plainly()) contiguous = k_dims(kernel, target);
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
