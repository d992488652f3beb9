// Each role gets its own copy of the statements that are split among warps, with its tests of the thread's index
// decided. A tile operation that several roles reach is run by one of them, while the others wait.
#include "ir/roles.h"

#include <algorithm>
#include <bit>
#include <map>
#include <numeric>
#include <span>
#include <unordered_set>
#include <utility>

#include "ir/builder.h"
#include "ir/divergence.h"
#include "ir/team_work.h"
#include "ir/walk.h"

namespace tile {
namespace {

constexpr int kWarp = 32;
constexpr int kMostWarps = 32;
constexpr int kBarriers = 16;

using Warps = uint64_t;  // a bit for each

int threads_in(Warps warps) { return std::popcount(warps) * kWarp; }
Warps warps_below(int count) { return (Warps{1} << count) - 1; }

bool uses_thread_index(const Expr& expr) {
  return contains(expr, [](const Expr& node) { return node->op == Op::ThreadIndex; });
}

int64_t in_thread(const Expr& test, int64_t thread) {
  return evaluate(test, [&](const Expr&) { return thread; });
}

// A constant, if the node is the same in all threads of these consecutive warps.
Expr decided(const Expr& node, Warps warps) {
  if (node->args.empty() || node->type.lanes != 1 || !is_thread_test(node)) return node;
  const int first = std::countr_zero(warps) * kWarp;
  const int64_t value = in_thread(node, first);
  for (int thread = first + threads_in(warps); --thread > first;) {
    if (in_thread(node, thread) != value) return node;
  }
  return constant(node->type.scalar, value);
}

// Who may take each arm of a branch that parts whole warps.
std::optional<std::array<Warps, 2>> parting(const Stmt& stmt, Warps team) {
  const auto* branch = stmt.as<If>();
  if (branch == nullptr || !uses_thread_index(branch->condition)) return std::nullopt;
  std::array<Warps, 2> arms = {};
  for (Warps rest = team; rest != 0; rest &= rest - 1) {
    const Warps warp = rest & -rest;
    const Expr condition = transform(branch->condition, [&](const Expr& node) { return decided(node, warp); });
    if (uses_thread_index(condition)) return std::nullopt;
    if (!is_constant(condition, 0)) arms[0] |= warp;
    if (!is_constant(condition, 1)) arms[1] |= warp;
  }
  return arms;
}

using TeamVisitor = FunctionRef<void(const Stmt&, Warps)>;

// Every statement outside tile operations, with the warps that reach it.
void walk_teams(const Stmt& stmt, Warps team, TeamVisitor visitor) {
  if (team == 0) return;
  visitor(stmt, team);
  if (is_collective(stmt)) return;
  const std::optional<std::array<Warps, 2>> arms = parting(stmt, team);
  const std::vector<const Block*> blocks = children(stmt);
  for (size_t i = 0; i < blocks.size(); ++i) {
    for (const Stmt& inner : *blocks[i]) walk_teams(inner, arms ? arms->at(i) : team, visitor);
  }
}

bool is_any(const Stmt& stmt, std::initializer_list<Opcode> opcodes) {
  const auto* instruction = stmt.as<Instruction>();
  return instruction != nullptr && std::ranges::contains(opcodes, instruction->opcode);
}

bool holds_any(const Stmt& stmt, std::initializer_list<Opcode> opcodes) {
  bool found = false;
  walk(stmt, [&](const Stmt& inner) { found |= is_any(inner, opcodes); });
  return found;
}

bool is_block_barrier(const Stmt& stmt) {
  return is_any(stmt, {Opcode::Barrier}) && is_constant(stmt.as<Instruction>()->inputs[0], 0);
}

bool synchronises_by_hand(const Stmt& stmt) {
  bool found = holds_any(stmt, {Opcode::MbarrierWait, Opcode::MbarrierArrive, Opcode::BarrierArrive});
  walk(stmt, [&](const Stmt& inner) { found |= is_any(inner, {Opcode::Barrier}) && !is_block_barrier(inner); });
  return found;
}

// An announced load can do with one thread.
bool needs_team(const Stmt& stmt) { return is_collective(stmt) && !(stmt.as<Copy>() && stmt.as<Copy>()->announced); }

std::vector<Buffer> storage_touched(const std::vector<Access>& touched, bool fragments) {
  std::vector<Buffer> buffers;
  for (const Access& access : touched) {
    const Buffer& buffer = access.buffer->base ? access.buffer->base : access.buffer;
    if (buffer->scope != Scope::Local && (buffer->scope == Scope::Fragment) == fragments) buffers.push_back(buffer);
  }
  return buffers;
}

// Consecutive warps, each range running one role.
std::vector<Warps> find_roles(const Kernel& kernel, Warps everyone) {
  const auto edges = [&](Warps team) { return (team ^ team << 1) & everyone; };
  Warps cuts = 1;
  Warps waiting = 0;  // would also part warps that wait for each other
  Warps inside = 0;   // would part the threads of a tile operation
  for (const Stmt& top : kernel.body) {
    bool is_parted = false;
    Warps joined = 0;
    walk_teams(top, everyone, [&](const Stmt& stmt, Warps team) {
      if (needs_team(stmt)) {
        cuts |= edges(team);
        joined |= team & team << 1;
      } else if (is_collective(stmt) || is_any(stmt, {Opcode::MbarrierWait, Opcode::Barrier})) {
        waiting |= edges(team);
      } else {
        return;
      }
      is_parted |= team != everyone;
    });
    if (is_parted) inside |= joined;
  }
  cuts |= waiting & ~inside;
  std::vector<Warps> roles;
  for (Warps rest = everyone; rest != 0; rest &= ~roles.back()) {
    cuts &= cuts - 1;
    roles.push_back(cuts == 0 ? rest : rest & warps_below(std::countr_zero(cuts)));
  }
  return roles;
}

class Splitter {
 public:
  Splitter(const Kernel& kernel, std::vector<Warps> roles, Warps everyone)
      : body_(kernel.body), roles_(std::move(roles)), everyone_(everyone), divergence_(kernel.body) {
    walk(body_, [&](const Stmt& stmt) {
      if (!is_any(stmt, {Opcode::Barrier, Opcode::BarrierArrive}) || is_block_barrier(stmt)) return;
      barriers_left_ = std::min(barriers_left_, stmt.as<Instruction>()->inputs[0]->bounds.min);
    });
  }

  Block run() {
    if (roles_.size() == 1) return part_of(body_, everyone_, everyone_);
    const std::span<const Stmt> split = split_statements();
    choose_runners(split);
    find_contested(split);
    Roles roles;
    for (const Warps role : roles_) {
      Block body = part_of(split, everyone_, role);
      transform(body, [&](const Expr& node) { return decided(node, role); });
      roles.roles.push_back({threads_in(role), 0, std::move(body)});
    }
    check_fragments(roles);
    Builder b;
    b.append(part_of({body_.data(), split.data()}, everyone_, everyone_));
    b.append({std::move(roles), split.front().where});
    b.append(part_of({split.data() + split.size(), body_.data() + body_.size()}, everyone_, everyone_));
    return b.finish();
  }

 private:
  // From the first that treats roles differently to the last, and any that share fragments or variables with those.
  std::span<const Stmt> split_statements() const {
    size_t first = body_.size();
    size_t end = 0;
    std::unordered_set<const void*> held;
    std::vector<bool> taken(body_.size());
    for (bool grew = true; std::exchange(grew, false);) {
      for (size_t i = 0; i < body_.size(); ++i) {
        const Stmt& top = body_[i];
        const std::vector<Buffer> fragments = storage_touched(accesses(top), true);
        bool belongs = (i >= first && i < end) ||
                       std::ranges::any_of(fragments, [&](const Buffer& f) { return held.contains(f.get()); });
        walk_teams(top, everyone_, [&](const Stmt& stmt, Warps team) {
          belongs |= team != everyone_ && (is_collective(stmt) || stmt.as<Instruction>() != nullptr) &&
                     !is_any(stmt, {Opcode::MbarrierInit, Opcode::MbarrierInitFence});
        });
        walk(top, [&](const Stmt& stmt) {
          for_each_expr(stmt, [&](const Expr& expr) {
            belongs |= contains(expr, [&](const Expr& node) { return held.contains(node.get()); });
          });
        });
        if (!belongs || taken[i]) continue;
        taken[i] = grew = true;
        first = std::min(first, i);
        end = std::max(end, i + 1);
        for (const Buffer& fragment : fragments) held.insert(fragment.get());
        if (const auto* let = top.as<Let>()) held.insert(let->variable.get());
      }
    }
    return std::span(body_).subspan(first, end - first);
  }

  bool spans_roles(Warps team) const {
    return std::ranges::count_if(roles_, [&](Warps role) { return (role & team) != 0; }) > 1;
  }

  void find_contested(std::span<const Stmt> split) {
    std::unordered_map<Buffer, Warps> users;
    for (const Stmt& top : split) {
      walk_teams(top, everyone_, [&](const Stmt& stmt, Warps team) {
        const bool is_tile = is_collective(stmt);
        std::vector<Access> touched = is_tile ? accesses(stmt) : own_accesses(stmt);
        for (const Buffer& buffer : storage_touched(touched, false))
          users[buffer] |= is_tile ? runners_.at(&stmt) : team;
        std::erase_if(touched, [](const Access& access) { return !access.writes; });
        for (const Buffer& buffer : storage_touched(touched, false)) contested_.insert(buffer);
      });
    }
    std::erase_if(contested_, [&](const Buffer& buffer) { return !spans_roles(users[buffer]); });
  }

  // A tile operation goes to the role that has its fragments.
  void choose_runners(std::span<const Stmt> split) {
    std::vector<std::pair<const Stmt*, Warps>> operations;
    for (const Stmt& top : split) {
      walk_teams(top, everyone_, [&](const Stmt& stmt, Warps team) {
        if (is_collective(stmt)) operations.emplace_back(&stmt, team);
      });
    }
    std::unordered_map<Buffer, Warps> owners;
    const auto fragments_of = [](const Stmt* stmt) { return storage_touched(accesses(*stmt), true); };
    const auto natural_runner = [&](const std::pair<const Stmt*, Warps>& operation) -> Warps {
      for (const Buffer& fragment : fragments_of(operation.first)) {
        if (owners.contains(fragment) && (owners[fragment] & operation.second) != 0) return owners[fragment];
      }
      return spans_roles(operation.second) ? 0 : largest_role(operation.second);
    };
    while (!operations.empty()) {
      auto next = std::ranges::find_if(operations, natural_runner);
      const Warps runner = next != operations.end() ? natural_runner(*next) : largest_role(operations[0].second);
      if (next == operations.end()) next = operations.begin();
      runners_[next->first] = runner;
      for (const Buffer& fragment : fragments_of(next->first)) {
        owners.try_emplace(fragment, runner);
        tiles_.insert(fragment);
      }
      operations.erase(next);
    }
  }

  Warps largest_role(Warps team) const {
    return *std::ranges::max_element(roles_, {}, [&](Warps role) { return std::popcount(role & team); });
  }

  void check_fragments(const Roles& split) const {
    std::unordered_map<Buffer, Warps> owners;
    const auto names = [](Warps role) {
      return format("{} to {}", std::countr_zero(role) * kWarp, std::bit_width(role) * kWarp - 1);
    };
    for (size_t i = 0; i < roles_.size(); ++i) {
      walk(split.roles[i].body, [&](const Stmt& stmt) {
        for (const Buffer& fragment : storage_touched(own_accesses(stmt), true)) {
          const Warps owner = owners.try_emplace(fragment, roles_[i]).first->second;
          if (owner == roles_[i] || !tiles_.contains(fragment)) continue;
          fail_at(stmt.where,
                  "{} is in the registers of threads {}, so threads {} cannot use it. Give each group its own "
                  "fragment, or go through shared memory",
                  fragment->name, names(owner), names(roles_[i]));
        }
      });
    }
  }

  void synchronize(Block& out, Warps team, Location where) {
    // Later passes number each role's barrier from 1, and may split a kernel that has none in two.
    const auto role = std::ranges::find(roles_, team);
    int64_t id = role - roles_.begin() + 1;
    if (role == roles_.end()) {
      id = barriers_.try_emplace(team, std::max<int64_t>(id, 3) + std::ssize(barriers_)).first->second;
    }
    if (std::max(id, std::ssize(roles_)) >= barriers_left_) {
      fail_at(where, "the groups of this kernel's threads need more than the {} barriers of a block", kBarriers);
    }
    out.push_back({Instruction{Opcode::Barrier, {}, {team == everyone_ ? 0 : id, threads_in(team)}}, where});
  }

  bool is_contested(const std::vector<Access>& touched) const {
    return std::ranges::any_of(storage_touched(touched, false),
                               [&](const Buffer& b) { return contested_.contains(b); });
  }

  // What `role` does of statements that `team` reaches. With `in_step`, none of the team is elsewhere.
  Block part_of(std::span<const Stmt> block, Warps team, Warps role, bool in_step = true) {
    Block out;
    bool has_met = false;  // since the last statement
    for (const Stmt& stmt : block) {
      if (is_block_barrier(stmt)) {
        if (!std::exchange(has_met, true)) synchronize(out, team, stmt.where);
        continue;
      }
      const std::optional<std::array<Warps, 2>> arms = parting(stmt, team);
      const bool is_unit = is_collective(stmt) || divergence_.of(stmt);
      const bool is_ordered = in_step && role != everyone_ && spans_roles(team) &&
                              is_contested(is_unit ? accesses(stmt) : own_accesses(stmt)) &&
                              !synchronises_by_hand(stmt);
      // Where a few threads arrive for all, the others must have done their share of the tiles first.
      const bool is_delegated = in_step && !arms && is_unit && !holds_any(stmt, {Opcode::MbarrierWait}) &&
                                !children(stmt).empty() &&
                                holds_any(stmt, {Opcode::MbarrierArrive, Opcode::MbarrierArrivePeer});
      if ((is_ordered || is_delegated) && !has_met) synchronize(out, team, stmt.where);
      if (!is_collective(stmt)) {
        append_control(out, stmt, arms.value_or(std::array{team, team}), role, in_step && (arms || !is_unit));
      } else if (role == everyone_ || runners_.at(&stmt) == role) {
        out.push_back(stmt);
      }
      if (is_ordered) synchronize(out, team, stmt.where);
      has_met = is_ordered;
    }
    return out;
  }

  void append_control(Block& out, const Stmt& stmt, std::array<Warps, 2> teams, Warps role, bool in_step) {
    Stmt own = stmt;
    const std::vector<const Block*> blocks = children(stmt);
    for (size_t i = 0; i < blocks.size(); ++i) {
      *children(own)[i] = (teams.at(i) & role) != 0 ? part_of(*blocks[i], teams.at(i), role, in_step) : Block();
    }
    if (auto* branch = own.as<If>(); branch != nullptr && ((teams[0] & role) == 0 || (teams[1] & role) == 0)) {
      std::ranges::move((teams[0] & role) != 0 ? branch->then : branch->otherwise, std::back_inserter(out));
    } else {
      out.push_back(std::move(own));
    }
  }

  const Block& body_;
  std::vector<Warps> roles_;
  Warps everyone_;
  Divergence divergence_;
  std::unordered_set<Buffer> contested_;  // written, and used by several roles
  std::unordered_set<Buffer> tiles_;      // the fragments of tile operations
  std::unordered_map<const Stmt*, Warps> runners_;
  std::map<Warps, int64_t> barriers_;
  int64_t barriers_left_ = kBarriers;
};

// An announced load that only some of `threads` reach, or that differs among them, is the first one's to issue.
void delegate_loads(Block& block, const std::vector<int64_t>& threads, const Divergence& divergence) {
  for (Stmt& stmt : block) {
    if (auto* copy = stmt.as<Copy>(); copy != nullptr && copy->announced && is_collective(stmt)) {
      if (threads.empty() || (!divergence.of(stmt) && !divergence.obstacle(stmt).defined())) continue;
      copy->mode = CopyMode::Bulk;
      stmt = {If{equal(thread_index(kWarp * kMostWarps), threads[0]), {stmt}}, stmt.where};
      continue;
    }
    const auto* branch = stmt.as<If>();
    const std::vector<Block*> blocks = children(stmt);
    for (size_t i = 0, first = 0; i < blocks.size(); ++i) {
      std::vector<int64_t> taking = threads;
      if (const auto* split = stmt.as<Roles>()) {
        taking.erase(taking.begin(), taking.begin() + static_cast<ptrdiff_t>(first));
        taking.resize(split->roles[i].threads);
        first += taking.size();
      } else if (branch != nullptr && uses_thread_index(branch->condition)) {
        std::erase_if(taking, [&](int64_t thread) {
          const auto fixed = [&](const Expr& node) { return node->op == Op::ThreadIndex ? Expr(thread) : node; };
          return is_constant(transform(branch->condition, fixed), static_cast<int64_t>(i));
        });
      }
      delegate_loads(*blocks[i], taking, divergence);
    }
  }
}

// Removes the requests, and returns the first.
int take_register_budget(Block& body) {
  int registers = 0;
  rewrite(body, [&](Stmt& stmt, Block& out) {
    if (!is_any(stmt, {Opcode::SetRegisters})) return out.push_back(std::move(stmt));
    if (registers == 0) registers = static_cast<int>(stmt.as<Instruction>()->inputs[0]->integer);
  });
  return registers;
}

}  // namespace

void assign_roles(Kernel& kernel) {
  Kernel shared = kernel;
  take_register_budget(shared.body);
  share_team_work(shared);
  if (kernel.threads % kWarp != 0 || kernel.threads > kWarp * kMostWarps) {
    kernel = std::move(shared);
  } else {
    const Warps everyone = warps_below(kernel.threads / kWarp);
    if (find_roles(shared, everyone).size() == 1) {
      kernel = std::move(shared);
    } else {
      share_team_work(kernel, kWarp);
    }
    kernel.body = Splitter(kernel, find_roles(kernel, everyone), everyone).run();
  }
  // Whatever follows the roles needs its registers back.
  if (auto* split = kernel.body.empty() ? nullptr : kernel.body.back().as<Roles>()) {
    for (Role& role : split->roles) role.registers = take_register_budget(role.body);
  }
  take_register_budget(kernel.body);
  bool has_loads = false;
  walk(kernel.body, [&](const Stmt& stmt) { has_loads |= is_collective(stmt) && !needs_team(stmt); });
  if (!has_loads) return;
  std::vector<int64_t> threads(kernel.threads);
  std::iota(threads.begin(), threads.end(), 0);
  delegate_loads(kernel.body, threads, Divergence(kernel.body));
}

}  // namespace tile
