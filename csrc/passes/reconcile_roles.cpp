#include <algorithm>
#include <unordered_set>

#include "ir/walk.h"
#include "passes/passes.h"
#include "passes/products.h"

namespace tile {
namespace {

bool feeds_other_role(const Roles& split, const Role& writer, const Target& target) {
  std::unordered_set<Buffer> written;
  walk(writer.body, [&](const Stmt& stmt) {
    const auto* copy = stmt.as<Copy>();
    if (copy != nullptr && copy->mode == CopyMode::Bulk) return;
    for (const Access& access : own_accesses(stmt)) {
      if (access.writes) written.insert(access.buffer);
    }
  });
  bool feeds = false;
  for (const Role& reader : split.roles) {
    if (&reader == &writer) continue;
    walk(reader.body, [&](const Stmt& stmt) {
      const auto* gemm = stmt.as<Gemm>();
      feeds |= gemm != nullptr && is_warpgroup_product(*gemm, target) &&
               (written.contains(gemm->a.buffer) || written.contains(gemm->b.buffer));
    });
  }
  return feeds;
}

void fence_before_signals(Block& body) {
  rewrite(body, [](Stmt& stmt, Block& out) {
    constexpr std::array kSignals = {Opcode::Barrier, Opcode::BarrierArrive, Opcode::ClusterBarrier,
                                     Opcode::MbarrierArrive, Opcode::MbarrierArrivePeer};
    const auto* instruction = stmt.as<Instruction>();
    if (instruction != nullptr && std::ranges::contains(kSignals, instruction->opcode)) {
      out.push_back({Instruction{Opcode::AsyncProxyFence}, stmt.where});
    }
    out.push_back(std::move(stmt));
  });
}

// A role that asks for registers which no other gives up would wait for ever.
void fit_registers(Roles& split, const Kernel& kernel, const Target& target) {
  constexpr int kWarpgroupThreads = 128;
  const int launched_with = target.register_budget(kernel.threads, kernel.blocks_per_unit);
  const auto held = [&](const Role& role) { return role.registers != 0 ? role.registers : launched_with; };
  const auto spare = [&] {
    int registers = 0;
    for (const Role& role : split.roles) registers += (launched_with - held(role)) * role.threads;
    return registers;
  };
  while (spare() < 0) std::ranges::max_element(split.roles, {}, held)->registers -= Target::kRegisterGranule;
  const auto is_warpgroups = [](const Role& role) { return role.threads % kWarpgroupThreads == 0; };
  if (target.movable_registers && std::ranges::all_of(split.roles, is_warpgroups) &&
      held(*std::ranges::max_element(split.roles, {}, held)) > launched_with) {
    return;
  }
  for (Role& role : split.roles) role.registers = 0;
}

}  // namespace

void reconcile_roles(Kernel& kernel, const Target& target) {
  for (Stmt& stmt : kernel.body) {
    auto* split = stmt.as<Roles>();
    if (split == nullptr) continue;
    fit_registers(*split, kernel, target);
    for (Role& role : split->roles) {
      if (feeds_other_role(*split, role, target)) fence_before_signals(role.body);
    }
  }
}

}  // namespace tile
