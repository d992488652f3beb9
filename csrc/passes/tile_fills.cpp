#include "passes/tile_fills.h"

#include <algorithm>

#include "passes/parallel_loops.h"

namespace tile {

bool are_apart(const Region& a, const Region& b) {
  for (size_t dim = 0; dim < a.origin.size(); ++dim) {
    if (a.origin[dim]->is_data || b.origin[dim]->is_data) continue;
    const Bounds gap = (b.origin[dim] - a.origin[dim])->bounds;
    if (gap.min >= a.extents[dim] || gap.max <= -b.extents[dim]) return true;
  }
  return false;
}

std::vector<size_t> filling_copies(const Block& block, size_t first) {
  const auto* opening = block[first].as<Copy>();
  if (opening == nullptr || opening->destination.buffer->scope != Scope::Shared) return {};
  const Buffer& tile = opening->destination.buffer;
  int64_t missing = element_count(tile->constant_shape());
  std::vector<size_t> positions;
  for (size_t position = first; position < block.size(); ++position) {
    if (!touches(block[position], tile)) continue;
    const auto* copy = block[position].as<Copy>();
    if (copy == nullptr || copy->mode != CopyMode::Blocking || copy->source.buffer->scope != Scope::Global ||
        copy->destination.buffer != tile) {
      return {};
    }
    const auto is_apart = [&](size_t other) {
      return are_apart(block[other].as<Copy>()->destination, copy->destination);
    };
    if (!std::ranges::all_of(positions, is_apart)) return {};
    positions.push_back(position);
    missing -= element_count(copy->destination.extents);
    if (missing == 0) return positions;
  }
  return {};
}

const Store* gathering_store(const Stmt& stmt) {
  const auto* loop = stmt.as<Parallel>();
  if (loop == nullptr || loop->body.empty()) return nullptr;
  const auto is_let = [](const Stmt& inner) { return inner.as<Let>() != nullptr; };
  const auto* store = loop->body.back().as<Store>();
  if (store == nullptr || !std::all_of(loop->body.begin(), loop->body.end() - 1, is_let)) return nullptr;
  const bool moves = store->buffer->scope == Scope::Shared && store->value->op == Op::Load &&
                     store->value->buffer->scope == Scope::Global && is_constant(store->mask, 1) && !store->atomic;
  if (!moves) return nullptr;
  const std::optional<BoxAccess> box = box_access(*loop, store->indices);
  return box && box->covers(*loop, store->buffer) ? store : nullptr;
}

bool is_prefetch(const Stmt& stmt) {
  if (const auto* copy = stmt.as<Copy>()) return copy->mode == CopyMode::Async;
  const auto* loop = stmt.as<Parallel>();
  const auto* store = loop != nullptr && !loop->body.empty() ? loop->body.back().as<Store>() : nullptr;
  return store != nullptr && store->may_defer;
}

}  // namespace tile
