// Which block works on which tile of which head, and when.
#pragma once

#include "kernels/arguments.h"
#include "kernels/attention_config.h"

namespace tile {

// How the work of a tile goes with its place in the sequence.
enum class CostTrend : uint8_t { Even, Rising, Falling };

struct AttentionWork {
  Expr batch;
  Expr head;
  Expr tile;  // of a whole cluster
};

// Tiles of a few heads at a time, whose shared operands the cache can hold, are sorted by cost. The blocks are dealt
// them back and forth, so that all finish together without asking each other.
class AttentionSchedule {
 public:
  struct Extent {
    int64_t batch = 1;
    int64_t heads = 1;
    int64_t tiles = 1;
    CostTrend trend = CostTrend::Even;
    int64_t bytes_per_head = 1;  // that all of a head's tiles read
  };

  AttentionSchedule(Arguments& arguments, const Extent& extent, const AttentionConfig& config, const Target& target);

  // The kernel whose blocks run `body` for each piece of their work.
  Kernel kernel(std::string name, FunctionRef<void(Builder&, const AttentionWork&)> body) const;

 private:
  AttentionWork work_at(Builder& k, const Expr& position) const;

  AttentionConfig config_;
  CostTrend trend_;
  Expr total_;
  Expr tiles_;
  Divisor clusters_;
  Divisor heads_;
  Divisor section_tiles_;
  Divisor section_heads_;
  Divisor last_section_heads_;
  Expr last_section_;
};

}  // namespace tile
