#include "kernels/attention_schedule.h"

#include <algorithm>

namespace tile {
namespace {

bool always_runs(const Kernel& kernel) {
  return std::ranges::all_of(kernel.grid, [](const Expr& blocks) { return blocks->bounds.min > 0; });
}

// Zeroes the tickets in a kernel that runs anyway, or else in one of their own.
void clear(Program& program, const Buffer& tickets, const Expr& is_needed) {
  if (program.kernels.empty() || !always_runs(program.kernels.front())) {
    program.kernels.insert(program.kernels.begin(),
                           {.name = "attention_clear_tickets", .grid = {select(is_needed, 1, 0), 1, 1}, .threads = 64});
  }
  Builder k;
  k.when(equal(block_index(0), 0) && equal(block_index(1), 0) && equal(block_index(2), 0), [&] { k.fill(tickets, 0); });
  k.append(std::move(program.kernels.front().body));
  program.kernels.front().body = k.finish();
}

}  // namespace

CostTrend cost_trend(const AttentionHooks& hooks) {
  if (hooks.band.after.defined() != hooks.band.before.defined())
    return hooks.band.after.defined() ? CostTrend::Rising : CostTrend::Falling;
  return hooks.mask_mod.sees || hooks.band.after.defined() || hooks.is_ragged ? CostTrend::Unknown : CostTrend::Even;
}

CostTrend reversed(CostTrend trend) {
  return trend == CostTrend::Rising ? CostTrend::Falling : trend == CostTrend::Falling ? CostTrend::Rising : trend;
}

AttentionSchedule::AttentionSchedule(Arguments& arguments, const Extent& extent, const AttentionConfig& config,
                                     const Target& target)
    : config_(config),
      trend_(target.is_sequential() ? CostTrend::Even : extent.trend),
      alternates_(target.is_sequential() && extent.trend != CostTrend::Even),
      dies_(target.dies) {
  const int64_t all_heads = extent.batch * extent.heads;
  const int64_t total = all_heads * extent.tiles;
  const int64_t resident = std::max(target.units * config.blocks_per_unit / config.cluster, 1);
  total_ = arguments.size("all_tiles", total);
  clusters_ = config.persistent ? arguments.size("clusters", std::min(total, resident)) : total_;
  heads_ = arguments.divisor("heads", extent.heads);
  tiles_ = arguments.divisor("tiles", extent.tiles);
  if (!is_sorted()) return;
  // Enough to outlast the costliest tile that starts before them. With few tiles to a head, the cache matters more.
  int64_t rounds = std::clamp<int64_t>(extent.tiles / 8, 1, 3);
  const int64_t last_heads = std::min(ceil_div(rounds * resident, extent.tiles), all_heads);
  last_heads_ = arguments.divisor("last_heads", last_heads);
  earlier_heads_ = arguments.size("earlier_heads", all_heads - last_heads, 0);
}

AttentionWork AttentionSchedule::work_at(Builder& k, const Expr& position) const {
  auto [of_all, tile] = tiles_.divide(k, position);
  if (alternates_) {
    tile = k.let("tile", select(equal(tile % 2, 0), tile / 2, tiles_.value - 1 - tile / 2),
                 Bounds{0, Arguments::kLargestSize});
  }
  if (is_sorted()) {
    const Expr among_last = k.let("among_last", position - earlier_heads_ * tiles_.value);
    const auto [rank, member] = last_heads_.divide(k, maximum(among_last, 0));
    const Bounds natural = {0, Arguments::kLargestSize};
    of_all = k.let("of_all", select(among_last < 0, of_all, earlier_heads_ + member), natural);
    tile = select(among_last < 0, tile, rank);
    tile = k.let("tile", trend_ == CostTrend::Rising ? tiles_.value - 1 - tile : tile, natural);
  }
  const auto [batch, head] = heads_.divide(k, of_all);
  return {batch, head, tile};
}

// The tiles of a head then mostly fall to one die, whose cache has its keys. The order changes only within short runs.
Expr AttentionSchedule::among_dies(Builder& k, const Expr& block) const {
  constexpr int kTilesPerDie = 8;
  const int run = kTilesPerDie * dies_;
  const Expr start = block / run * run;
  return k.let("position", start + grouped_by_die(k, block % run, minimum(total_ - start, run), dies_),
               Bounds{0, Arguments::kLargestSize});
}

void AttentionSchedule::add(Program& program, std::string name,
                            FunctionRef<void(Builder&, const AttentionWork&)> body) const {
  Builder k;
  const auto work = [&](const Expr& position) { body(k, work_at(k, position)); };
  const Expr own = config_.cluster > 1 ? cluster_index() : block_index();
  if (!config_.persistent) {
    work(dies_ == 1 ? own : among_dies(k, own));
  } else if (trend_ == CostTrend::Even || config_.cluster > 1) {
    k.pipelined(0, ceil_div(total_ - own, clusters_), config_.own_stages,
                [&](const Expr& round) { work(round * clusters_ + own); });
  } else {
    const Buffer tickets = program.workspaces.emplace_back(dense_global_buffer("tickets", Scalar::I32, {1}));
    clear(program, tickets, clusters_ < total_);
    k.shared_out(total_, clusters_, tickets, config_.own_stages, work);
  }
  program.kernels.push_back({.name = std::move(name),
                             .grid = {clusters_ * config_.cluster, 1, 1},
                             .threads = config_.threads,
                             .cluster = config_.cluster,
                             .blocks_per_unit = config_.blocks_per_unit,
                             .body = k.finish()});
}

}  // namespace tile
