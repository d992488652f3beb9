// A token goes round the warpgroups, and only its holder issues products. Each warpgroup has a barrier, at which it
// waits for the token and the one before it arrives.
#include <algorithm>

#include "ir/walk.h"
#include "passes/passes.h"
#include "passes/team.h"

namespace tile {
namespace {

constexpr int kWarpgroupThreads = 128;
constexpr int kBarriers = 16;

const Instruction* instruction_of(const Stmt& stmt, Opcode opcode) {
  const auto* instruction = stmt.as<Instruction>();
  return instruction != nullptr && instruction->opcode == opcode ? instruction : nullptr;
}

bool is_async_product(const Stmt& stmt) {
  const auto* gemm = stmt.as<Gemm>();
  return gemm != nullptr && gemm->async;
}

// The lowest barrier above all that the kernel names.
int64_t first_free_barrier(const Kernel& kernel) {
  int64_t free = 1;
  walk(kernel.body, [&](const Stmt& stmt) {
    for (const Opcode opcode : {Opcode::Barrier, Opcode::BarrierArrive}) {
      if (const Instruction* barrier = instruction_of(stmt, opcode))
        free = std::max(free, barrier->inputs[0]->bounds.max + 1);
    }
    // Passes that come later give each role's barrier a use.
    if (const auto* split = stmt.as<Roles>()) free = std::max(free, std::ssize(split->roles) + 1);
  });
  return free;
}

// Warpgroups that meet in every step cannot drift apart, and without exponentials there is little to hide.
bool gains_from_turns(const Block& body) {
  bool meets = false;
  bool has_exponentials = false;
  walk(body, [&](const Stmt& stmt) {
    const auto* reduce = stmt.as<Reduce>();
    meets |= instruction_of(stmt, Opcode::Barrier) != nullptr || (reduce != nullptr && reduce->scratch);
    for_each_expr(stmt, [&](const Expr& expr) {
      has_exponentials |= contains(expr, [](const Expr& node) {
        return node->op == Op::FastExp2 || node->op == Op::Exp2 || node->op == Op::Exp;
      });
    });
  });
  return has_exponentials && !meets;
}

// The holder may wait for loads, but for nothing that another warpgroup does with the token.
bool may_hold_token(const Stmt& stmt) {
  return is_async_product(stmt) || stmt.as<Let>() != nullptr || stmt.as<Parallel>() != nullptr ||
         instruction_of(stmt, Opcode::MbarrierWait) != nullptr;
}

class Token {
 public:
  Token(const Team& team, int64_t first_barrier)
      : groups_(team.threads / kWarpgroupThreads),
        group_(team.wave() / (kWarpgroupThreads / team.wave_size)),
        first_barrier_(first_barrier) {}

  void circulate(Block& body) const {
    bool is_used = false;
    walk(body, [&](Stmt& stmt) {
      if (auto* loop = stmt.as<For>(); loop != nullptr && gains_from_turns(loop->body)) is_used |= guard(loop->body);
    });
    if (!is_used) return;
    Builder b(body.front().where);
    b.when(equal(group_, groups_ - 1), [&] { b.append(pass(body.front().where)); });
    const Location end = body.back().where;
    b.append(std::move(body));
    b.when(equal(group_, 0), [&] { b.append(take(end)); });
    body = b.finish();
  }

 private:
  // Holds the token over the first run of several products.
  bool guard(Block& body) const {
    const auto first = std::ranges::find_if(body, is_async_product);
    auto end = std::find_if_not(first, body.end(), may_hold_token);
    if (std::count_if(first, end, is_async_product) < 2) return false;
    while (!is_async_product(end[-1])) --end;
    const ptrdiff_t start = first - body.begin();
    const Location where = first->where;
    body.insert(end, pass(where));
    body.insert(body.begin() + start, take(where));
    return true;
  }

  Stmt take(Location where) const { return at_barrier(Opcode::Barrier, group_, where); }
  Stmt pass(Location where) const { return at_barrier(Opcode::BarrierArrive, (group_ + 1) % groups_, where); }
  Stmt at_barrier(Opcode opcode, const Expr& group, Location where) const {
    return {Instruction{opcode, {}, {group + first_barrier_, 2 * kWarpgroupThreads}}, where};
  }

  int groups_;
  Expr group_;
  int64_t first_barrier_;
};

}  // namespace

void take_turns(Kernel& kernel, const Target& target) {
  int64_t barrier = first_free_barrier(kernel);
  for_each_team(kernel, target, [&](Block& body, const Team& team) {
    const int groups = team.threads / kWarpgroupThreads;
    if (groups < 2 || team.threads % kWarpgroupThreads != 0 || barrier + groups > kBarriers) return;
    Token(team, barrier).circulate(body);
    barrier += groups;
  });
}

}  // namespace tile
