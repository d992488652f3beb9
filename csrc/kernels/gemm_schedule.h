// Which block computes what, and in which order.
//
// Blocks stay resident and take whole tiles in turn, walking the output in bands so that neighbours in time share
// operands in the cache. The tiles that would not fill a last wave may instead be dealt out by steps along k, in equal
// consecutive shares. A block that computes the start of such a tile hands its sums on through a workspace; the block
// that computes the end adds them up in a fixed order, so results repeat bit for bit.
#pragma once

#include "kernels/arguments.h"
#include "kernels/gemm.h"

namespace tile {

// The counts behind a schedule. A tile here is that of a whole cluster.
struct GemmTiling {
  int64_t rows = 0;
  int64_t columns = 0;
  int64_t tiles = 0;
  int64_t steps = 0;         // along k, in each tile
  int64_t resident = 0;      // clusters that the chip holds at once
  int dies = 1;              // that each get a patch of tiles. Sharers must keep the order in which they start
  int64_t clusters = 0;      // at work together
  bool persistent = true;    // only those are launched, and each takes tile after tile
  int64_t shared_tiles = 0;  // dealt out by steps
  int64_t sharers = 0;
  int64_t band_height = 0;
  // The copy engine is several times slower outside a tensor than inside, so edge tiles move back to start here at the
  // latest. They store part of their neighbour's results again, with the same bits, which sharing would not give.
  std::optional<int64_t> last_row;
  std::optional<int64_t> last_column;

  // `problem` is already transposed if the configuration is swapped.
  GemmTiling(const GemmProblem& problem, const GemmConfig& config, const Target& target);
};

// How many other blocks' sums are fetched in one trip to memory.
int partial_sums_read_together(const GemmConfig& config);

// Part or all of one block's tile.
struct GemmWork {
  Expr tile;
  Expr batch;
  Expr row;
  Expr column;
  Expr first_step;
  Expr end_step;
  // In tiles of a cluster, so the same for all its blocks.
  Expr cluster_row;
  Expr cluster_column;
};

class GemmSchedule {
 public:
  // `config` says how far apart tiles are. `sums` is twice as large if it holds two products.
  GemmSchedule(Program& program, Arguments& arguments, const GemmTiling& tiling, const GemmConfig& config,
               const Buffer& sums);

  Expr blocks() const { return (persistent_ ? clusters_ : tiles_) * cluster_size(); }
  int cluster_size() const { return config_.cluster_m * config_.cluster_n; }

  void for_each_work(Builder& b, FunctionRef<void(const GemmWork&)> body) const;
  // Runs `store` once `sums` holds the whole product, if that is this block's to do.
  void complete(Builder& b, const GemmWork& work, const Buffer& sums, Builder::Body store) const;

 private:
  Expr own_cluster() const { return cluster_size() == 1 ? block_index() : cluster_index(); }
  Expr share_start(Builder& b, const Expr& cluster) const;
  GemmWork place(Builder& b, const Expr& tile, const Expr& first_step, const Expr& end_step) const;
  Expr as_sharer(Builder& b, const Expr& cluster) const;
  Exprs slot(const Expr& cluster, const Exprs& element) const;
  Expr flag(const Expr& cluster) const;
  void hand_on(Builder& b, const Buffer& sums) const;
  void collect(Builder& b, const GemmWork& work, const Buffer& sums) const;

  GemmConfig config_;
  int dies_;
  bool persistent_;
  Expr tiles_;
  Expr clusters_;
  Divisor per_batch_;
  Divisor per_band_;
  Divisor band_height_;
  Divisor last_band_height_;
  Expr full_bands_;
  Divisor steps_;
  Expr last_row_;
  Expr last_column_;

  // Only with sharing.
  int64_t resident_ = 0;
  int together_ = 1;  // partial sums that are read at once
  Divisor round_;     // the clusters again
  Divisor sharers_;
  Expr shared_tiles_;
  Expr share_;       // steps each, rounded down
  Expr share_rest_;  // and what that leaves over
  Buffer partial_sums_;
  Buffer flags_;
  Expr nonce_;
};

}  // namespace tile
