#include <algorithm>
#include <unordered_set>

#include "ir/walk.h"
#include "passes/bulk_copies.h"
#include "passes/passes.h"
#include "passes/team.h"

namespace tile {
namespace {

void copy_alone(Builder& b, const Region& from, const Region& to) {
  const Shape extents = to.spanned_extents();
  b.loop(0, element_count(extents), 1, [&](const Expr& i) {
    const Exprs at = Layout::row_major(extents).coordinates(Axis::Offset, i);
    b.store(to.buffer, to.indices(at), load(from.buffer, from.indices(at)));
  });
  b.instruction(Opcode::AsyncProxyFence);
}

}  // namespace

void select_bulk_loads(Kernel& kernel, const Target& target) {
  std::unordered_set<Buffer> written;
  for (const Access& access : accesses(kernel.body)) {
    if (access.writes) written.insert(access.buffer);
  }
  rewrite_by_team(kernel, target, [&](Stmt& stmt, Block& out, const Team& team) {
    const auto* announced = stmt.as<Copy>();
    if (announced == nullptr || !announced->announced) return out.push_back(std::move(stmt));
    if (!target.bulk_copy) fail_at(stmt.where, "copy: {} has no mbarriers for a copy to report to", target.name);
    const auto& [source, destination, mode, mbarrier, multicast, is_announced] = *announced;
    const Stmt bulk = {Copy{source, destination, CopyMode::Bulk, mbarrier}, stmt.where};
    const int64_t bytes = element_count(destination.extents) * byte_size(destination.buffer->scalar);
    Builder b(stmt.where);
    // The engine's reads are not ordered with the kernel's own writes.
    if (mode == CopyMode::Async || !plan_bulk_copy(*announced) || written.contains(source.buffer)) {
      if (mode == CopyMode::Bulk) {
        copy_alone(b, source, destination);
      } else {
        b.append({Copy{source, destination, mode}, stmt.where});
      }
    } else {
      Block issue = b.nested([&] {
        b.instruction(Opcode::MbarrierExpectOnly, {bulk.as<Copy>()->mbarrier, bytes});
        b.append(bulk);
      });
      // The first thread, since that is the one a kernel picks where only one arrives.
      b.append({If{mode == CopyMode::Bulk ? Expr(true) : equal(team.thread(), 0), std::move(issue)}, stmt.where});
    }
    std::ranges::move(b.finish(), std::back_inserter(out));
  });
}

}  // namespace tile
