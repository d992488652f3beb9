#include "ir/split_at_barriers.h"

#include <algorithm>

#include "ir/walk.h"

namespace tile {
namespace {

bool is_barrier(const Stmt& stmt) {
  constexpr std::array kBarriers = {Opcode::Barrier, Opcode::BarrierArrive, Opcode::ClusterBarrier,
                                    Opcode::GridBarrier};
  const auto* instruction = stmt.as<Instruction>();
  return instruction != nullptr && std::ranges::contains(kBarriers, instruction->opcode);
}

bool is_used(const Expr& variable, const Block& block) {
  bool used = false;
  walk(block, [&](const Stmt& stmt) { for_each_expr(stmt, [&](const Expr& expr) { used |= uses(expr, variable); }); });
  return used;
}

void split(Parallel loop, Location where, Block& out) {
  const auto barrier = std::ranges::find_if(loop.body, is_barrier);
  Parallel first{loop.variables, loop.extents, Block(loop.body.begin(), barrier)};
  walk(first.body, [](const Stmt& stmt) {
    if (!is_barrier(stmt)) return;
    fail_at(stmt.where, "a barrier in a parallel loop cannot be inside a branch or another loop. Move it out");
  });
  if (barrier == loop.body.end()) return out.push_back({std::move(first), where});

  Block rest(barrier + 1, loop.body.end());
  for (const Buffer& buffer : buffers_in(rest)) {
    if (buffer->scope != Scope::Local || !writes(first.body, buffer)) continue;
    fail_at(barrier->where, "{} is each thread's own, so it carries nothing across a barrier in a parallel loop",
            buffer->name);
  }
  for (auto stmt = loop.body.begin(); stmt != barrier; ++stmt) {
    const auto* let = stmt->as<Let>();
    if (let == nullptr || !is_used(let->variable, rest)) continue;
    const Buffer kept = fragment_buffer(let->variable->name, let->variable->type.scalar, loop.extents);
    first.body.push_back({Store{kept, loop.variables, let->variable}, stmt->where});
    rest.insert(rest.begin(), {Let{let->variable, load(kept, loop.variables)}, stmt->where});
  }
  out.push_back({std::move(first), where});
  out.push_back(*barrier);
  split({loop.variables, loop.extents, std::move(rest)}, where, out);
}

}  // namespace

void split_at_barriers(Kernel& kernel) {
  rewrite(kernel.body, [](Stmt& stmt, Block& out) {
    if (auto* loop = stmt.as<Parallel>()) return split(std::move(*loop), stmt.where, out);
    out.push_back(std::move(stmt));
  });
}

}  // namespace tile
