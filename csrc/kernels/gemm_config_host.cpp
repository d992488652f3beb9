#include <algorithm>
#include <array>

#include "kernels/gemm_config.h"

namespace tile {
namespace {

// Few sizes make few kernels. Tiles of a, b and c at the largest stay within a megabyte of cache.
constexpr std::array kTileRows = {1, 2, 4, 8, 16, 32, 64, 128, 256};
constexpr std::array kTileColumns = {16, 64, 128, 256};
constexpr std::array kTileDepths = {16, 64, 128};

// Moving one vector from memory into a tile takes about as long as this many multiply-adds.
constexpr double kPackingCost = 8;

// In multiply-adds of whole vectors, on the busiest thread.
double cost(const GemmConfig& config, const GemmProblem& problem, const Target& target) {
  const int64_t m = config.swapped ? problem.n : problem.m;
  const int64_t n = config.swapped ? problem.m : problem.n;
  const int64_t blocks = problem.batch * ceil_div(m, config.tile_m) * ceil_div(n, config.tile_n);
  const double step = config.tile_m * config.tile_n + kPackingCost * (config.tile_m + config.tile_n);
  return static_cast<double>(ceil_div(blocks, target.units)) * step;
}

}  // namespace

GemmConfig choose_host_gemm_config(const GemmProblem& problem, const Target& target) {
  GemmConfig config{.stages = 1, .threads = 1};
  config.tile_k = *std::ranges::lower_bound(kTileDepths, std::min<int64_t>(problem.k, kTileDepths.back()));
  GemmConfig best = config;
  for (const int rows : kTileRows) {
    for (const int columns : kTileColumns) {
      config.tile_m = rows;
      config.tile_n = columns;
      if (cost(config, problem, target) < cost(best, problem, target)) best = config;
    }
  }
  return best;
}

}  // namespace tile
