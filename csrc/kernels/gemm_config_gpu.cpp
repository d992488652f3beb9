// Each kind of chip has a short menu of tiles, so that one weight needs few kernels whatever the rows. Every entry is
// priced with each way of sharing its last wave, and the cheapest wins.
#include <algorithm>
#include <limits>

#include "kernels/gemm_config.h"
#include "kernels/gemm_operands.h"
#include "kernels/gemm_schedule.h"

namespace tile {
namespace {

std::vector<GemmConfig> menu(const GemmProblem& problem, const Target& target) {
  const int bytes = byte_size(problem.a.scalar);
  const int wave = target.wave_size;
  if (bytes > 2) {
    const int depth = 64 / bytes;
    return {
        {.tile_m = bytes == 8 ? 64 : 128, .tile_n = 128, .tile_k = depth, .stages = 3, .threads = 256},
        {.tile_m = 64, .tile_n = 64, .tile_k = depth * 2, .stages = 3, .threads = 256, .sharers = 1},
        {.tile_m = 64, .tile_n = 16, .tile_k = depth * 2, .stages = 4, .threads = 128, .swapped = true, .sharers = 1}};
  }
  if (!target.bulk_copy) {
    return {
        {.tile_m = 128, .tile_n = 128, .tile_k = 32, .stages = 3, .threads = 4 * wave},
        {.tile_m = 64, .tile_n = 64, .tile_k = 64, .stages = 3, .threads = 4 * wave, .sharers = 1},
        {.tile_m = 64, .tile_n = 16, .tile_k = 64, .stages = 4, .threads = 4 * wave, .swapped = true, .sharers = 1}};
  }
  return {{.tile_m = 128, .tile_n = 256, .stages = 4, .threads = 256, .cluster_m = 2},
          {.tile_m = 128, .tile_n = 128, .stages = 6, .threads = 256, .sharers = 1},
          {.tile_m = 64, .tile_n = 64, .stages = 8, .threads = 128, .sharers = 1},
          {.tile_m = 64, .tile_n = 16, .stages = 8, .threads = 128, .swapped = true, .sharers = 1}};
}

double cost(const GemmProblem& problem, const GemmConfig& config, const Target& target) {
  const GemmTiling tiling(problem, config, target);
  const double step = std::max(config.tile_m * config.tile_n / 64.0, 1.5 * (config.tile_m + config.tile_n));
  const int64_t whole = ceil_div(tiling.tiles - tiling.shared_tiles, tiling.clusters) * tiling.steps;
  if (tiling.shared_tiles == 0) return static_cast<double>(whole) * step;
  const int64_t shared = ceil_div(tiling.shared_tiles * tiling.steps, tiling.sharers);
  const int64_t others = ceil_div(tiling.sharers, tiling.shared_tiles) - 1;
  return static_cast<double>(whole + shared) * step + (others == 0 ? 0 : 2000 + static_cast<double>(others) * 8 * step);
}

}  // namespace

GemmConfig choose_gpu_gemm_config(const GemmProblem& problem, const Target& target) {
  GemmConfig best;
  double lowest = std::numeric_limits<double>::infinity();
  for (GemmConfig config : menu(problem, target)) {
    const GemmProblem oriented = config.swapped ? transposed(problem) : problem;
    const int most_sharers = config.sharers == 0 ? 0 : target.units;
    for (; config.sharers <= most_sharers; ++config.sharers) {
      const double estimate = cost(oriented, config, target);
      if (estimate < lowest) std::tie(best, lowest) = std::tie(config, estimate);
    }
  }
  return best;
}

}  // namespace tile
