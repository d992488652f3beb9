// Which block works on which tile of which head, and when.
#pragma once

#include "kernels/arguments.h"
#include "kernels/attention_config.h"

namespace tile {

// How the work of a tile goes with its place in the sequence.
enum class CostTrend : uint8_t { Even, Unknown, Rising, Falling };

// Of tiles of queries. That of tiles of keys is the reverse.
CostTrend cost_trend(const AttentionHooks& hooks);
CostTrend reversed(CostTrend trend);

struct AttentionWork {
  Expr batch;
  Expr head;
  Expr tile;  // of a whole cluster
};

// Heads are worked off one after another, so that the cache holds what their tiles share. Where costs differ, a block
// takes the next tile when it is ready, and the last heads' tiles come in order of cost, so that all finish together.
class AttentionSchedule {
 public:
  struct Extent {
    int64_t batch = 1;
    int64_t heads = 1;
    int64_t tiles = 1;
    CostTrend trend = CostTrend::Even;
  };

  AttentionSchedule(Arguments& arguments, const Extent& extent, const AttentionConfig& config, const Target& target);

  // Adds the kernel whose blocks run `body` for each piece of their work.
  void add(Program& program, std::string name, FunctionRef<void(Builder&, const AttentionWork&)> body) const;

 private:
  bool is_sorted() const { return trend_ == CostTrend::Rising || trend_ == CostTrend::Falling; }
  AttentionWork work_at(Builder& k, const Expr& position) const;
  Expr among_dies(Builder& k, const Expr& block) const;

  AttentionConfig config_;
  CostTrend trend_;
  bool alternates_;  // between a head's two ends, since each of the host's threads takes a run of blocks
  int dies_;
  Expr total_;
  Expr clusters_;
  Divisor heads_;
  Divisor tiles_;
  Divisor last_heads_;
  Expr earlier_heads_;
};

}  // namespace tile
