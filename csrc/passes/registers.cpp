#include "passes/registers.h"

#include <algorithm>
#include <unordered_map>

#include "ir/walk.h"
#include "passes/shared_lifetimes.h"

namespace tile {
namespace {

constexpr int kFewestRegisters = 24;  // that a role can keep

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

int whole(int registers) { return registers / Target::kRegisterGranule * Target::kRegisterGranule; }

// Each consumer's registers with `blocks` blocks on a unit, if the producer's threads keep `kept`.
int left_for_consumers(const Roles& split, int blocks, int kept, const Target& target) {
  constexpr int kMostRegisters = 240;
  const int consumers = split.roles[0].threads;
  const int producers = split.roles[1].threads;
  const int pool = target.register_budget(consumers + producers, blocks) * (consumers + producers);
  return std::min(kMostRegisters, whole((pool - kept * producers) / consumers));
}

}  // namespace

int64_t peak_fragment_bytes(const Block& body) { return Pressure(body).peak(); }

void budget_registers(Kernel& kernel, const Target& target) {
  constexpr int kBesideFragments = 48;
  constexpr int kWarpgroupThreads = 128;
  if (!target.movable_registers) return;
  Roles& split = *kernel.body.back().as<Roles>();
  Role& consumers = split.roles[0];
  Role& producer = split.roles[1];
  const int64_t needed = peak_fragment_bytes(consumers.body) / kRegisterBytes / consumers.threads + kBesideFragments;

  // A lone warpgroup leaves the matrix units idle whenever it does anything else.
  if (kernel.blocks_per_unit == 1 && consumers.threads == kWarpgroupThreads &&
      SharedLifetimes(kernel).plan().bytes <= target.shared_budget(2) &&
      needed <= left_for_consumers(split, 2, kFewestRegisters, target)) {
    kernel.blocks_per_unit = 2;
  }

  const int launched_with = target.register_budget(kernel.threads, kernel.blocks_per_unit);
  const auto left_with = [&](int kept) { return left_for_consumers(split, kernel.blocks_per_unit, kept, target); };
  const int roomy = left_with(kFewestRegisters + Target::kRegisterGranule);
  const int granted = needed + Target::kRegisterGranule <= roomy ? roomy : left_with(kFewestRegisters);
  if (needed + kBesideFragments / 2 <= launched_with || granted <= launched_with) return;
  consumers.registers = granted;
  producer.registers = whole((launched_with * kernel.threads - granted * consumers.threads) / producer.threads);
}

}  // namespace tile
