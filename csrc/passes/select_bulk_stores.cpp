#include <unordered_set>

#include "ir/walk.h"
#include "passes/bulk_copies.h"
#include "passes/passes.h"

namespace tile {
namespace {

bool is_bulk_store_candidate(const Stmt& stmt) {
  const auto* copy = stmt.as<Copy>();
  return copy != nullptr && copy->destination.buffer->scope == Scope::Global && plan_bulk_copy(*copy);
}

void note_handed_over(const Roles& split, std::unordered_set<Buffer>& buffers) {
  std::unordered_set<Buffer> seen;
  for (const Role& role : split.roles) {
    for (const Buffer& buffer : buffers_in(role.body)) {
      if (!seen.insert(buffer).second) buffers.insert(buffer);
    }
  }
}

}  // namespace

void select_bulk_stores(Kernel& kernel, const Target& target) {
  if (!target.bulk_copy) return;
  // The engine's writes are not ordered with ordinary accesses, so a buffer gets them only if it has no others.
  std::unordered_set<Buffer> ordinary;
  // A stage is refilled once its readers have passed, which says nothing of the engine's reads.
  std::unordered_set<Buffer> staged;
  walk(kernel.body, [&](Stmt& stmt) {
    const auto* copy = stmt.as<Copy>();
    if (copy != nullptr && copy->mode != CopyMode::Blocking) staged.insert(copy->destination.buffer);
    if (const auto* split = stmt.as<Roles>()) note_handed_over(*split, staged);
    if (stmt.as<Instruction>() != nullptr) {
      for (const Access& access : own_accesses(stmt)) staged.insert(access.buffer);
    }
    const bool candidate = is_bulk_store_candidate(stmt);
    for (const Access& access : own_accesses(stmt)) {
      if (!candidate || !access.writes) ordinary.insert(access.buffer);
    }
  });
  walk(kernel.body, [&](Stmt& stmt) {
    if (!is_bulk_store_candidate(stmt)) return;
    Copy& copy = *stmt.as<Copy>();
    if (!ordinary.contains(copy.destination.buffer) && !staged.contains(copy.source.buffer)) copy.mode = CopyMode::Bulk;
  });
}

}  // namespace tile
