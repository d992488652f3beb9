#include "kernels/attention_schedule.h"

#include <algorithm>

namespace tile {
namespace {

constexpr int64_t kCachedBytes = int64_t{24} << 20;

}  // namespace

AttentionSchedule::AttentionSchedule(Arguments& arguments, const Extent& extent, const AttentionConfig& config,
                                     const Target& target)
    : config_(config), trend_(target.is_sequential() ? CostTrend::Even : extent.trend) {
  const int64_t all_heads = extent.batch * extent.heads;
  const int64_t total = all_heads * extent.tiles;
  const int64_t resident = std::max(target.units * config.blocks_per_unit / config.cluster, 1);
  total_ = arguments.size("all_tiles", total);
  clusters_ = arguments.divisor("clusters", config.persistent ? std::min(total, resident) : total);
  heads_ = arguments.divisor("heads", extent.heads);

  const int64_t cached = config.variant >> 8 ? int64_t{config.variant >> 8} << 20 : kCachedBytes;  // TUNING
  const int64_t most = trend_ == CostTrend::Even ? 1 : std::max<int64_t>(cached / extent.bytes_per_head, 1);
  const int64_t section_heads = ceil_div(all_heads, ceil_div(all_heads, most));
  section_tiles_ = arguments.divisor("section_tiles", section_heads * extent.tiles);
  if (trend_ == CostTrend::Even) return;
  const int64_t last_section = (all_heads - 1) / section_heads;
  tiles_ = arguments.size("tiles", extent.tiles);
  section_heads_ = arguments.divisor("section_heads", section_heads);
  last_section_heads_ = arguments.divisor("last_section_heads", all_heads - last_section * section_heads);
  last_section_ = arguments.size("last_section", last_section, 0);
}

AttentionWork AttentionSchedule::work_at(Builder& k, const Expr& position) const {
  if (trend_ == CostTrend::Even) {
    const auto [of_all, tile] = section_tiles_.divide(k, position);
    const auto [batch, head] = heads_.divide(k, of_all);
    return {batch, head, tile};
  }
  // Counted from the end, where the cheapest tiles must come. Costs go up and down in turns, and so never jump.
  const auto [section, within] = section_tiles_.divide(k, total_ - 1 - position);
  const auto [rank, member] =
      select(equal(section, last_section_), last_section_heads_, section_heads_).divide(k, within);
  const auto [batch, head] = heads_.divide(k, section * section_heads_.value + member);
  const Expr forwards = equal(section % 2, trend_ == CostTrend::Rising ? 0 : 1);
  return {batch, head, k.let("tile", select(forwards, rank, tiles_ - 1 - rank), Bounds{0, Arguments::kLargestSize})};
}

Kernel AttentionSchedule::kernel(std::string name, FunctionRef<void(Builder&, const AttentionWork&)> body) const {
  Builder k;
  const Expr own = config_.cluster > 1 ? cluster_index() : block_index();
  if (config_.persistent) {
    const auto seat = [&](const Expr& round) { return select(equal(round % 2, 0), own, clusters_.value - 1 - own); };
    const auto [whole_rounds, left] = clusters_.divide(k, total_);
    const Expr rounds = k.let("rounds", whole_rounds + select(seat(whole_rounds) < left, 1, 0));
    k.pipelined(0, rounds, config_.own_stages,
                [&](const Expr& round) { body(k, work_at(k, round * clusters_.value + seat(round))); });
  } else {
    body(k, work_at(k, own));
  }
  return {.name = std::move(name),
          .grid = {clusters_.value * config_.cluster, 1, 1},
          .threads = config_.threads,
          .cluster = config_.cluster,
          .blocks_per_unit = config_.blocks_per_unit,
          .body = k.finish()};
}

}  // namespace tile
