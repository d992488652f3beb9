// Every thread runs a scalar statement, so a fragment that one writes is best kept whole in each thread's registers.
// Where threads have to see each other's stores, or the fragment is large, it moves to shared memory instead.
#include <algorithm>
#include <unordered_set>

#include "ir/divergence.h"
#include "passes/aliases.h"
#include "passes/passes.h"
#include "passes/team.h"

namespace tile {
namespace {

constexpr int64_t kMostReplicated = 128;

Layout whole_in_each(const Shape& shape, int threads) {
  std::vector<Digit> digits = {{Axis::Thread, threads}};
  for (auto dim = static_cast<int>(shape.size()); dim-- > 0;) digits.push_back({Axis::Register, shape[dim], dim, 1});
  return {shape, digits};
}

}  // namespace

void replicate_fragments(Kernel& kernel, const Target& target) {
  std::unordered_set<const Stmt*> in_tile_operation;
  std::unordered_set<Buffer> read_as_tile;
  std::vector<std::pair<const Stmt*, int>> stores;  // with the number of threads that run each
  walk_by_team(kernel, target, [&](Stmt& stmt, const Team& team) {
    if (is_collective(stmt)) {
      walk(stmt, [&](const Stmt& inner) { in_tile_operation.insert(&inner); });
      for (const Access& access : accesses(stmt)) {
        if (!access.writes) read_as_tile.insert(access.buffer);
      }
    }
    const auto* store = stmt.as<Store>();
    if (store != nullptr && store->buffer->scope == Scope::Fragment && !in_tile_operation.contains(&stmt)) {
      stores.emplace_back(&stmt, team.threads);
    }
  });
  if (stores.empty()) return;

  const Divergence divergence(kernel.body);
  BufferMap shared;
  BufferMap replicated;
  for (const auto& [stmt, threads] : stores) {
    const Store& store = *stmt->as<Store>();
    const Buffer& fragment = store.buffer;
    if (fragment->spans_cluster)
      fail_at(stmt->where, "{} spans a cluster, so only tile operations can write it", fragment->name);
    const Shape shape = fragment->constant_shape();
    const bool is_scattered =
        std::ranges::any_of(store.indices, [&](const Expr& index) { return divergence.of(index); });
    if (is_scattered ||
        (divergence.of(fragment) ? read_as_tile.contains(fragment) : element_count(shape) > kMostReplicated)) {
      shared.try_emplace(fragment, shared_buffer(fragment->name, fragment->scalar, shape));
    } else {
      replicated.try_emplace(fragment, with_layout(fragment, whole_in_each(shape, threads)));
    }
  }
  // With the reading a statement of its own, a barrier can keep every thread's read ahead of the first one's store.
  rewrite(kernel.body, [&](Stmt& stmt, Block& out) {
    auto* store = stmt.as<Store>();
    if (store != nullptr && shared.contains(store->buffer) && !in_tile_operation.contains(&stmt)) {
      const Expr value = variable_for("value", store->value);
      out.push_back({Let{value, store->value}, stmt.where});
      store->value = value;
    }
    out.push_back(std::move(stmt));
  });
  redirect_aliases(kernel.body, shared);
  replace_buffers(kernel.body, replicated);
}

}  // namespace tile
