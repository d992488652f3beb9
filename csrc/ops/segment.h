// Consecutive kernels of a plan, on one device. Between them there are only addresses, and no tensors.
#pragma once

#include <list>
#include <mutex>

#include "graph/plan.h"
#include "ops/executor.h"

namespace tile {

class Executor::Segment final : public Runner {
 public:
  Segment(const Executor& executor, std::span<const graph::Step> steps);
  ~Segment() override;

  void run(Frame& frame) const override;
  // What a step meets if every storage is aligned and every number zero.
  static graph::Situation usual_situation(const Frame& frame, const graph::KernelCall& call);

 private:
  enum class Role : uint8_t { Operand, Temporary, Result };

  // A storage.
  struct Slot {
    graph::ValueId id;
    Role role = Role::Operand;
    bool is_written = false;
    bool needs_alignment = false;
  };

  // The slots that begin and end with a step.
  struct Turnover {
    std::vector<size_t> allocated;
    std::vector<size_t> freed;
  };

  struct Bound;
  using Addresses = c10::SmallVector<char*, 16>;
  using Key = c10::SmallVector<int64_t, 32>;

  size_t slot_of(graph::ValueId id) const { return slot_by_value_.at(id.index); }
  std::shared_ptr<Bound> bound_for(Frame& frame, const Key& key, const Addresses& addresses) const;
  std::shared_ptr<Bound> bind(Frame& frame, const Addresses& addresses) const;
  void plan_arena(Bound& bound) const;
  char* allocate_result(Frame& frame, const Bound& bound, size_t slot) const;
  void launch(const Bound& bound, size_t step, const Addresses& addresses) const;
  void run_step_by_step(Frame& frame, const Bound& bound, Addresses& addresses) const;
  void run_in_arena(Frame& frame, Bound& bound, Addresses& addresses) const;
  bool replay(Bound& bound, const Addresses& addresses) const;

  const Executor& executor_;
  std::span<const graph::Step> steps_;
  c10::Device place_;
  std::vector<Slot> slots_;  // the operands come first
  size_t operands_ = 0;
  std::map<int, size_t> slot_by_value_;
  std::vector<Turnover> turnovers_;  // by step
  graph::ValueIds numbers_;
  graph::ValueIds last_uses_;  // of operands and numbers

  mutable std::mutex mutex_;
  mutable std::list<std::pair<Key, std::shared_ptr<Bound>>> bounds_;  // the most recently used first
};

}  // namespace tile
