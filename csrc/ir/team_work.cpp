#include "ir/team_work.h"

#include <algorithm>
#include <iterator>
#include <numeric>
#include <utility>

#include "ir/dependence.h"
#include "ir/operations.h"
#include "ir/walk.h"

namespace tile {
namespace {

using Threads = std::vector<int64_t>;

bool is_private(const Expr& node) {
  return varies_by_thread(node) && (!node->buffer || node->buffer->scope != Scope::Fragment);
}

// Whether the statement does the same, however many threads reach it and whichever they are.
bool is_team_work(const Stmt& stmt, const Dependence& varying, bool in_parallel) {
  const bool acts_in_each_thread = stmt.as<Store>() != nullptr || stmt.as<Jump>() != nullptr;
  if (varying.of(stmt) || stmt.as<Instruction>() != nullptr || (acts_in_each_thread && !in_parallel)) return false;
  if (std::ranges::any_of(own_accesses(stmt), [](const Access& a) { return a.buffer->scope == Scope::Local; })) {
    return false;
  }
  return std::ranges::all_of(children(stmt), [&](const Block* block) {
    return std::ranges::all_of(*block, [&](const Stmt& inner) {
      return is_team_work(inner, varying, in_parallel || stmt.as<Parallel>() != nullptr);
    });
  });
}

bool are_whole_groups(const Threads& threads, int grain) {
  for (size_t i = 0; i < threads.size(); ++i) {
    if (threads[i] % grain != static_cast<int64_t>(i) % grain) return false;
  }
  return threads.size() % grain == 0;
}

void share(Block& block, const Threads& threads, const Dependence& varying, int grain) {
  Block result;
  for (Stmt& stmt : block) {
    auto* branch = stmt.as<If>();
    if (branch == nullptr || !is_thread_test(branch->condition)) {
      if (!is_collective(stmt)) {
        for (Block* child : children(stmt)) share(*child, threads, varying, grain);
      }
      result.push_back(std::move(stmt));
      continue;
    }
    Threads taking;
    Threads others;
    std::ranges::partition_copy(threads, std::back_inserter(taking), std::back_inserter(others), [&](int64_t thread) {
      return evaluate(branch->condition, [&](const Expr&) { return thread; }) != 0;
    });
    if (taking.empty()) branch->then.clear();
    if (others.empty()) branch->otherwise.clear();
    share(branch->then, taking, varying, grain);
    share(branch->otherwise, others, varying, grain);
    const auto is_shareable = [&](const Stmt& inner) { return is_team_work(inner, varying, false); };
    const bool stays = grain != 0 && are_whole_groups(taking, grain);
    if (!stays && std::ranges::all_of(branch->then, is_shareable) &&
        std::ranges::all_of(branch->otherwise, is_shareable)) {
      for (Block* arm : children(stmt)) std::ranges::move(*arm, std::back_inserter(result));
    } else {
      result.push_back(std::move(stmt));
    }
  }
  block = std::move(result);
}

}  // namespace

bool is_thread_test(const Expr& condition) {
  return !contains(condition, [](const Expr& node) {
    return node->op == Op::Variable || node->buffer || is_float(node->type.scalar) || node->op == Op::Bitcast ||
           (is_hardware_index(node->op) && node->op != Op::ThreadIndex);
  });
}

void share_team_work(Kernel& kernel, int grain) {
  Threads threads(kernel.threads);
  std::iota(threads.begin(), threads.end(), 0);
  share(kernel.body, threads, Dependence(kernel.body, is_private), grain);
}

}  // namespace tile
