#include "passes/passes.h"
#include "passes/team.h"

namespace tile {
namespace {

// The roles from `index` on, as a chain of branches: register budgets take effect only in that form.
void branch(Builder& b, Roles& split, size_t index, const Team& everyone, int launched_with) {
  Role& role = split.roles[index];
  const auto run = [&] {
    if (role.registers != 0) b.instruction(Opcode::SetRegisters, {role.registers, role.registers > launched_with});
    b.append(std::move(role.body));
  };
  if (index + 1 == split.roles.size()) {
    run();
    return;
  }
  const Team team = everyone.of_role(split, index);
  b.when(everyone.wave() < (team.first + team.threads) / team.wave_size, run,
         [&] { branch(b, split, index + 1, everyone, launched_with); });
}

}  // namespace

void lower_roles(Kernel& kernel, const Target& target) {
  Builder lowered;
  for (Stmt& stmt : kernel.body) {
    if (auto* split = stmt.as<Roles>()) {
      Builder b(stmt.where);
      branch(b, *split, 0, Team::of_block(kernel, target),
             target.register_budget(kernel.threads, kernel.blocks_per_unit));
      lowered.append(b.finish());
    } else {
      lowered.append(std::move(stmt));
    }
  }
  kernel.body = lowered.finish();
}

}  // namespace tile
