#include "passes/team.h"

#include "ir/walk.h"

namespace tile {
namespace {

// Each role's body, and every other top-level statement as a block of its own.
void for_each_part(Kernel& kernel, const Target& target, FunctionRef<void(Block&, const Team&)> process) {
  const Team everyone = Team::of_block(kernel, target);
  Builder result;
  for (Stmt& stmt : kernel.body) {
    Block part;
    part.push_back(std::move(stmt));
    if (auto* split = part[0].as<Roles>()) {
      for (size_t i = 0; i < split->roles.size(); ++i) process(split->roles[i].body, everyone.of_role(*split, i));
    } else {
      process(part, everyone);
    }
    result.append(std::move(part));
  }
  kernel.body = result.finish();
}

}  // namespace

Team Team::of_block(const Kernel& kernel, const Target& target) { return {0, kernel.threads, 0, target.wave_size}; }

Team Team::of_role(const Roles& split, size_t index) const {
  Team role{0, split.roles[index].threads, static_cast<int>(index) + 1, wave_size};
  for (size_t i = 0; i < index; ++i) role.first += split.roles[i].threads;
  return role;
}

Expr Team::thread() const { return (thread_index(first + threads) - first) % threads; }

Expr Team::wave() const { return (wave_index(first / wave_size + waves()) - first / wave_size) % waves(); }

void Team::synchronize(Builder& b) const { b.instruction(Opcode::Barrier, {barrier, threads}); }

void Team::on_leader(Builder& b, Builder::Body body) const {
  if (has_whole_waves()) {
    b.when(equal(wave(), 0), [&] { b.when(elected(), body); });
  } else {
    b.when(equal(thread(), 0), body);
  }
}

void for_each_team(Kernel& kernel, const Target& target, FunctionRef<void(Block&, const Team&)> process) {
  const Team everyone = Team::of_block(kernel, target);
  bool has_roles = false;
  for (Stmt& stmt : kernel.body) {
    auto* split = stmt.as<Roles>();
    has_roles |= split != nullptr;
    for (size_t i = 0; split != nullptr && i < split->roles.size(); ++i)
      process(split->roles[i].body, everyone.of_role(*split, i));
  }
  if (!has_roles) process(kernel.body, everyone);
}

void rewrite_by_team(Kernel& kernel, const Target& target, FunctionRef<void(Stmt&, Block&, const Team&)> replace) {
  for_each_part(kernel, target, [&](Block& part, const Team& team) {
    rewrite(part, [&](Stmt& stmt, Block& out) { replace(stmt, out, team); });
  });
}

void walk_by_team(Kernel& kernel, const Target& target, FunctionRef<void(Stmt&, const Team&)> visitor) {
  const Team everyone = Team::of_block(kernel, target);
  for (Stmt& stmt : kernel.body) {
    visitor(stmt, everyone);
    const std::vector<Block*> blocks = children(stmt);
    for (size_t i = 0; i < blocks.size(); ++i) {
      const auto* split = stmt.as<Roles>();
      const Team team = split != nullptr ? everyone.of_role(*split, i) : everyone;
      walk(*blocks[i], [&](Stmt& inner) { visitor(inner, team); });
    }
  }
}

}  // namespace tile
