#include <algorithm>
#include <unordered_map>

#include "ir/dependence.h"
#include "ir/walk.h"
#include "passes/passes.h"

namespace tile {
namespace {

// Whether what the block does depends on how many threads run it.
bool counts_on_threads(const Block& block, bool in_parallel) {
  return std::ranges::any_of(block, [&](const Stmt& stmt) {
    const auto* store = stmt.as<Store>();
    const auto* loop = stmt.as<Parallel>();
    bool counts = stmt.as<Instruction>() != nullptr || stmt.as<Roles>() != nullptr ||
                  (loop != nullptr && loop->layout) || (store != nullptr && store->atomic && !in_parallel);
    for_each_expr(stmt, [&](const Expr& expr) {
      counts |= contains(expr, [](const Expr& node) { return node->op != Op::Load && varies_by_thread(node); });
    });
    for (const Access& access : own_accesses(stmt))
      counts |= access.buffer->scope == Scope::Fragment && access.buffer->layout;
    return counts || std::ranges::any_of(children(stmt), [&](const Block* child) {
             return counts_on_threads(*child, in_parallel || loop != nullptr);
           });
  });
}

// The most bytes of fragments that are in use together. One from before a loop is in use throughout that loop.
class Pressure {
 public:
  explicit Pressure(const Block& body) { visit(body); }

  int64_t peak() const {
    int64_t most = 0;
    for (const auto& [fragment, own] : spans_) {
      int64_t bytes = 0;
      for (const auto& [other, span] : spans_) {
        if (span.first <= own.first && own.first <= span.second)
          bytes += element_count(other->constant_shape()) * byte_size(other->scalar);
      }
      most = std::max(most, bytes);
    }
    return most;
  }

 private:
  void visit(const Block& block) {
    for (const Stmt& stmt : block) {
      const int start = clock_++;
      for (const Access& access : own_accesses(stmt)) {
        if (access.buffer->scope == Scope::Fragment)
          spans_.try_emplace(access.buffer, start, start).first->second.second = start;
      }
      for (const Block* child : children(stmt)) visit(*child);
      if (stmt.as<For>() == nullptr) continue;
      for (auto& [fragment, span] : spans_) {
        if (span.first < start && start < span.second) span.second = clock_ - 1;
      }
    }
  }

  int clock_ = 0;
  std::unordered_map<Buffer, std::pair<int, int>> spans_;
};

}  // namespace

void add_threads(Kernel& kernel, const Target& target) {
  constexpr int kRegisterBytes = 4;
  constexpr int kRegistersBesideFragments = 16;
  const auto room = [&](int threads) {
    const int registers = target.register_budget(threads, kernel.blocks_per_unit) - kRegistersBesideFragments;
    return int64_t{threads} * registers * kRegisterBytes;
  };
  const int64_t needed = Pressure(kernel.body).peak();
  if (needed <= room(kernel.threads) || counts_on_threads(kernel.body, false)) return;
  while (needed > room(kernel.threads) && 2 * kernel.threads <= target.max_threads &&
         room(2 * kernel.threads) > room(kernel.threads)) {
    kernel.threads *= 2;
  }
}

}  // namespace tile
