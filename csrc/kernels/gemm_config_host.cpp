// The height of a tile decides its other sizes without regard to m, so one weight meets a dozen kernels at most.
#include <algorithm>
#include <array>

#include "kernels/gemm_config.h"
#include "kernels/gemm_operands.h"
#include "passes/micro_kernel.h"
#include "passes/serial_loops.h"

namespace tile {
namespace {

constexpr std::array kHeights = {1, 2, 4, 8, 16, 32, 64, 96, 128, 256};
constexpr std::array kWidths = {16, 32, 64, 128, 256, 384, 512, 1024};
constexpr std::array kDepths = {8, 16, 32, 64, 128, 256, 384, 512, 768, 1024};

// Up to this height, fetching b takes much of the time, and a tile is long in the direction that b lies in memory.
constexpr int kStreamingHeight = 64;
constexpr int kWidestStreamAlongK = 128;
// With these, the three tiles of a block fit in a megabyte of cache.
constexpr int kWidestTallTile = 384;
constexpr int kPackedBytes = 192 * 1024;
// Rounding errors grow with the depth of a tile and with the number of tiles, so a long k rules out the shallow ones.
constexpr int kDeepestTile = 128;
constexpr int64_t kLongK = 8192;

// In multiply-adds: fetching an element of a or b, and adding a tile's sum to an element of c.
constexpr int64_t kFetchCost = 8;
constexpr int64_t kUpdateCost = 4;
constexpr int64_t kDotProductUpdateCost = 64;

// The first of the cheapest sizes up to `limit`.
template <size_t kCount>
int cheapest(const std::array<int, kCount>& sizes, int limit, FunctionRef<double(int)> cost) {
  return *std::ranges::min_element(sizes.begin(), std::ranges::upper_bound(sizes, limit), {}, cost);
}

// For one element of k, on the busiest thread.
double cost(const GemmProblem& problem, int64_t m, int64_t height, int64_t width, const Target& target) {
  const int64_t blocks = problem.batch * ceil_div(m, height) * ceil_div(problem.n, width);
  return static_cast<double>(ceil_div(blocks, target.units)) *
         static_cast<double>(height * width + kFetchCost * (height + width));
}

// Short tiles must keep all threads busy with a single row of them. Tall ones are chosen where there are many rows.
int width_for(int height, const GemmProblem& problem, const Target& target) {
  const bool streams = height <= kStreamingHeight;
  int widest = streams && problem.k <= kLongK ? kWidths.back() : kWidestTallTile;
  if (streams && is_column_major(problem.b)) widest = kWidestStreamAlongK;
  const int64_t m = int64_t{height} * (streams ? 1 : target.units);
  return cheapest(kWidths, widest, [&](int width) { return cost(problem, m, height, width, target); });
}

int depth_for(int height, int width, const GemmProblem& problem) {
  if (problem.longest_step != 0) return static_cast<int>(problem.longest_step);
  const bool b_follows_k = is_column_major(problem.b);
  const bool takes_dot_products = b_follows_k && height <= serial::kFewRows;
  int deepest = kPackedBytes / (width * std::max(byte_size(problem.b.scalar), 4));
  deepest = std::min(deepest, b_follows_k && height <= kStreamingHeight ? 2 * kDeepestTile : kDeepestTile);
  if (takes_dot_products) deepest = kDepths.back();
  const int64_t update = takes_dot_products ? kDotProductUpdateCost : kUpdateCost;
  return cheapest(kDepths, deepest,
                  [&](int depth) { return static_cast<double>(ceil_div(problem.k, depth) * (depth + update)); });
}

}  // namespace

GemmConfig choose_host_gemm_config(const GemmProblem& problem, const Target& target) {
  const Scalar sums = byte_size(problem.a.scalar) == 1 ? Scalar::F32 : problem.a.scalar;
  // Lanes lie along n, and too few columns would leave most of them idle.
  const bool swapped = problem.width_unit == 1 && problem.n < std::min(problem.m, serial::lanes_of(sums, target));
  const GemmProblem p = swapped ? transposed(problem) : problem;
  const int height = cheapest(kHeights, kHeights.back(),
                              [&](int rows) { return cost(p, p.m, rows, width_for(rows, p, target), target); });
  const int width = std::max(width_for(height, p, target), problem.width_unit);
  return {.tile_m = height,
          .tile_n = width,
          .tile_k = depth_for(height, width, p),
          .stages = 1,
          .threads = 1,
          .swapped = swapped};
}

// The chosen tile, and those that are one step away from it in height or width.
std::vector<GemmConfig> rank_host_gemm_configs(const GemmProblem& problem, const Target& target) {
  const GemmConfig chosen = choose_host_gemm_config(problem, target);
  const GemmProblem p = chosen.swapped ? transposed(problem) : problem;
  std::vector<GemmConfig> configs;
  const auto vary = [&](const auto& sizes, int GemmConfig::* side) {
    const auto at = std::ranges::lower_bound(sizes, chosen.*side) - sizes.begin();
    for (auto index = std::max<int64_t>(at - 1, 0); index <= at + 1 && index < std::ssize(sizes); ++index) {
      GemmConfig config = chosen;
      config.*side = sizes[index];
      config.tile_k = depth_for(config.tile_m, config.tile_n, p);
      if (config.tile_n % problem.width_unit == 0) configs.push_back(config);
    }
  };
  vary(kHeights, &GemmConfig::tile_m);
  vary(kWidths, &GemmConfig::tile_n);
  return configs;
}

}  // namespace tile
