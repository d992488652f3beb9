// Prices each tile of a catalogue with each way of sharing its last wave, and takes the cheapest. So that one weight
// needs few kernels whatever the rows, only those that win at some usual row count take part.
#include <algorithm>
#include <array>
#include <limits>
#include <span>

#include "kernels/gemm_config.h"
#include "kernels/gemm_operands.h"
#include "kernels/gemm_pieces.h"
#include "kernels/gemm_schedule.h"

namespace tile {
namespace {

constexpr size_t kMostKernelsPerWeight = 12;
// The likeliest first.
constexpr std::array kUsualRows = {8,    16,    32,   64,  128,  256,  512, 1024, 2048, 4096,
                                   8192, 16384, 3072, 768, 1536, 6144, 384, 192,  96,   12288};

enum Trait : uint8_t {
  kPlain = 0,
  kPairDown = 1,    // two blocks, one above the other, share b
  kPairAcross = 2,  // two blocks side by side share a
  kSwapped = 4,
  kLean = 8,      // leaves half the shared memory for another block, or for the next kernel to start in
  kSharing = 16,  // has the code for split-K and stream-K, which is too slow to compile for the largest tiles
};

struct Tile {
  int m;
  int n;
  int k;
  int traits = kPlain;
};

// These two are for 16-bit operands. 8-bit ones are twice as deep.
constexpr auto kWarpgroupTiles = std::to_array<Tile>({
    {128, 256, 64, kPairDown},
    {128, 240, 64, kPairDown},
    {192, 128, 64, kPairAcross},
    {128, 192, 64, kPairAcross},
    {128, 192, 64, kPairDown},
    {128, 192, 64, kPairDown | kSharing},
    {128, 176, 64, kPairDown},
    {128, 160, 64, kPairDown},
    {128, 160, 64},
    {128, 160, 64, kPairDown | kSharing},
    {128, 128, 64, kPairAcross},
    {128, 128, 64, kPairDown},
    {128, 128, 64, kPairAcross | kSharing},
    {128, 128, 64, kPairDown | kSharing},
    {128, 112, 64, kPairDown},
    {128, 96, 64, kPairAcross},
    {128, 96, 64, kPairDown},
    {64, 192, 64, kPairDown},
    {64, 192, 64},
    {64, 192, 64, kPairDown | kSharing},
    {128, 80, 64, kPairDown},
    {128, 80, 64},
    {128, 64, 64, kPairDown},
    {64, 128, 64},
    {64, 128, 64, kPairDown | kSharing},
    {64, 128, 64, kSharing},
    {128, 48, 64},
    {64, 96, 64},
    {64, 64, 128, kSharing},
    {64, 48, 128},
    {64, 32, 128, kSharing},
    {128, 16, 64, kSwapped | kLean | kSharing},
    {64, 32, 128, kSwapped},
    {64, 32, 128, kSwapped | kSharing},
    {64, 16, 128, kSwapped | kLean},
    {64, 16, 128, kSwapped | kSharing},
    {64, 8, 64, kSwapped | kSharing},
    {64, 8, 128, kSwapped | kLean},
});
constexpr auto kWaveTiles =
    std::to_array<Tile>({{128, 128, 64}, {64, 64, 64, kSharing}, {64, 16, 64, kSwapped | kSharing}});
constexpr auto kFloatTiles =
    std::to_array<Tile>({{128, 128, 16}, {64, 64, 32, kSharing}, {64, 16, 32, kSwapped | kSharing}});
constexpr auto kDoubleTiles =
    std::to_array<Tile>({{64, 128, 8}, {64, 64, 16, kSharing}, {64, 16, 16, kSwapped | kSharing}});

constexpr auto kPieceTiles = std::to_array<Tile>(
    {{128, 128, 32, kPairDown}, {128, 128, 32, kPairDown | kSharing}, {64, 128, 32, kSharing}, {64, 64, 32, kSharing}});

// For operands that pass through registers, with k in bytes. 224 columns cut 4096 x 4096 into 304 tiles.
constexpr auto kRegisterTiles = std::to_array<Tile>({{256, 256, 128},
                                                     {256, 224, 128},
                                                     {256, 128, 128},
                                                     {128, 128, 128, kLean},
                                                     {128, 128, 128, kLean | kSharing},
                                                     {128, 64, 128, kLean | kSharing},
                                                     {64, 64, 256, kLean | kSharing},
                                                     {64, 32, 256, kSwapped | kLean | kSharing},
                                                     {64, 16, 256, kSwapped | kLean | kSharing}});

// Two waves share each matrix unit, so that one multiplies while the other waits.
std::vector<GemmConfig> register_catalogue(const GemmProblem& problem, const Target& target) {
  constexpr int kWavesPerUnit = 8;
  constexpr int64_t kMostSumBytesPerThread = 512;
  constexpr int64_t kFewRows = 64;
  const int element = byte_size(problem.a.scalar);
  std::vector<GemmConfig> configs;
  for (Tile tile : kRegisterTiles) {
    const auto has = [&](Trait trait) { return (tile.traits & trait) != 0; };
    if (has(kSwapped)) tile.m = std::max(tile.m, problem.width_unit);
    if (!has(kSwapped) && tile.n % problem.width_unit != 0) continue;
    const int blocks = has(kLean) ? 2 : 1;
    const int threads = kWavesPerUnit / blocks * target.wave_size;
    const int64_t sum_bytes = int64_t{tile.m} * tile.n * std::max(element, 4);
    if (sum_bytes / threads > kMostSumBytesPerThread / (has(kSharing) ? 2 : 1)) continue;
    // With few rows, an epilogue may read across columns, and gets them through shared memory.
    if (problem.width_unit > 1 && problem.m <= kFewRows && 2 * sum_bytes > target.shared_bytes_per_block) continue;
    const auto stages_that_fit = [&] { return target.shared_budget(blocks) / (int64_t{tile.m + tile.n} * tile.k); };
    while (stages_that_fit() == 0) tile.k /= 2;
    // Steps twice as long halve the cost of barriers and branches, but leave no registers for masks or more sums.
    const bool is_plain =
        element == 2 && problem.k * element % (2 * tile.k) == 0 && problem.longest_step == 0 && problem.width_unit == 1;
    if (!has(kLean) && stages_that_fit() > 1 && is_plain) tile.k *= 2;
    configs.push_back({.tile_m = tile.m,
                       .tile_n = tile.n,
                       .tile_k = tile.k / element,
                       .stages = stages_that_fit() > 1 && has(kLean) ? 3 : 2,
                       .threads = threads,
                       .blocks_per_unit = blocks,
                       .swapped = has(kSwapped),
                       .sharers = has(kSharing) ? 1 : 0});
  }
  return configs;
}

GemmConfig configured(const Tile& tile, int element_bytes, bool by_warpgroups, const Target& target) {
  const auto has = [&](Trait trait) { return (tile.traits & trait) != 0; };
  GemmConfig config{.tile_m = tile.m,
                    .tile_n = tile.n,
                    .tile_k = tile.k,
                    .cluster_m = has(kPairDown) ? 2 : 1,
                    .cluster_n = has(kPairAcross) ? 2 : 1,
                    .swapped = has(kSwapped),
                    .sharers = has(kSharing) ? 1 : 0};
  const int64_t stage_bytes = int64_t{tile.m + tile.n} * tile.k * element_bytes;
  const int64_t budget = target.shared_budget(has(kLean) ? 2 : 1);
  if (!by_warpgroups) {
    constexpr int64_t kMostStages = 4;
    config.threads = tile.n <= 16 ? 4 * target.wave_size : 256;
    config.stages = static_cast<int>(std::min(budget / stage_bytes, kMostStages));
    return config;
  }
  // Stages get what the barriers and two strips of the output leave.
  constexpr int64_t kMostStages = 16;
  constexpr int64_t kBarrierBytes = 256;
  constexpr int64_t kResultBytes = 2;
  config.threads = 2 * tile.m;
  const int64_t strips = tile.n <= 32 ? 0 : std::min(tile.n, tile.n % 64 == 0 ? 128 : 64);
  const int64_t strip_bytes = strips * tile.m * kResultBytes;
  config.stages = static_cast<int>(std::min((budget - kBarrierBytes - strip_bytes) / stage_bytes, kMostStages));
  return config;
}

std::vector<GemmConfig> catalogue(const GemmProblem& problem, const Target& target) {
  const int bytes = byte_size(problem.a.scalar);
  if (!target.async_copy) return register_catalogue(problem, target);
  const bool by_warpgroups = bytes <= 2 && target.bulk_copy;
  std::span<const Tile> tiles = bytes == 4 ? kFloatTiles : kDoubleTiles;
  if (bytes <= 2) tiles = by_warpgroups ? std::span<const Tile>(kWarpgroupTiles) : kWaveTiles;
  std::vector<GemmConfig> configs;
  for (Tile tile : tiles) {
    if ((tile.traits & kSwapped) != 0) tile.m = std::max(tile.m, problem.width_unit);
    if ((tile.traits & kSwapped) == 0 && tile.n % problem.width_unit != 0) continue;
    if (bytes == 1) tile.k *= 2;
    // Integer products grow along n by 16.
    if (is_integer(problem.a.scalar) && tile.n % 16 != 0) continue;
    const GemmConfig config = configured(tile, bytes, by_warpgroups, target);
    // Where tile_n is the contiguous side, it must make rows wide enough to swizzle and to copy quickly.
    const bool n_major = config.swapped ? is_column_major(problem.a) : !is_column_major(problem.b);
    if (!by_warpgroups || !n_major || tile.n == 16 || tile.n % 32 == 0) configs.push_back(config);
  }
  return configs;
}

// Keeps those with room for a second set of sums, and makes their steps short enough.
void fit_longest_step(std::vector<GemmConfig>& configs, int64_t longest, const Target& target) {
  constexpr int kOtherRegisters = 48;
  std::erase_if(configs, [&](const GemmConfig& config) {
    const int sums = config.tile_m * config.tile_n / config.threads;
    // Without asynchronous copies, registers hold 128 bytes of each line of the next step, and this step's operands.
    const int operands = target.async_copy ? 0 : 3 * (config.tile_m + config.tile_n) * 32 / config.threads;
    const int needed = (config.sharers != 0 ? 3 : 2) * sums + operands + kOtherRegisters;
    return needed > target.register_budget(config.threads, config.blocks_per_unit);
  });
  for (GemmConfig& config : configs) {
    if (config.tile_k <= longest) continue;
    if (target.bulk_copy) config.stages *= config.tile_k / static_cast<int>(longest);
    config.tile_k = static_cast<int>(longest);
  }
}

double estimate(const GemmProblem& problem, const GemmConfig& config, const Target& target) {
  return (target.async_copy ? estimate_gemm_time : estimate_gemm_time_by_cycles)(problem, config, target);
}

struct Choice {
  size_t index = 0;
  int sharers = 0;
  double time = std::numeric_limits<double>::infinity();
};

Choice cheapest(const GemmProblem& problem, const std::vector<GemmConfig>& configs, const Target& target) {
  constexpr int64_t kMostParts = 16;
  const GemmProblem flipped = transposed(problem);
  Choice best;
  for (size_t index = 0; index < configs.size(); ++index) {
    GemmConfig config = configs[index];
    const GemmProblem& oriented = config.swapped ? flipped : problem;
    const auto consider = [&](int64_t sharers) {
      config.sharers = static_cast<int>(sharers);
      const double time = estimate(oriented, config, target);
      if (time < best.time) best = {index, config.sharers, time};
    };
    consider(config.sharers);
    if (config.sharers == 0) continue;
    const GemmTiling tiling(oriented, config, target);
    if (tiling.shared_tiles == 0) continue;
    const int64_t most_parts = tiling.resident / tiling.shared_tiles;
    for (int64_t parts = 2; parts <= std::min(most_parts, kMostParts); ++parts) consider(parts * tiling.shared_tiles);
    if (most_parts > kMostParts) consider(most_parts * tiling.shared_tiles);
    consider(tiling.resident);
  }
  return best;
}

std::vector<GemmConfig> menu_for_weight(GemmProblem problem, const std::vector<GemmConfig>& configs,
                                        const Target& target) {
  std::vector<GemmConfig> menu;
  for (const int rows : kUsualRows) {
    problem.m = rows;
    const GemmConfig& winner = configs[cheapest(problem, configs, target).index];
    if (std::ranges::find(menu, winner) == menu.end()) menu.push_back(winner);
    if (menu.size() == kMostKernelsPerWeight) break;
  }
  return menu;
}

// Priced as the 16-bit product with as much arithmetic, after a pass over both operands.
std::pair<GemmConfig, double> cheapest_in_pieces(GemmProblem problem, const Target& target) {
  constexpr double kPerNumberSplit = 4e-6;
  constexpr double kLaunches = 4;
  const auto numbers = [&](const Matrices& matrices, int64_t lines) {
    return static_cast<double>((matrices.batch_stride == 0 ? 1 : problem.batch) * lines * problem.k);
  };
  const double splitting =
      kLaunches + kPerNumberSplit * (numbers(problem.a, problem.m) + numbers(problem.b, problem.n));
  problem.a.scalar = problem.b.scalar = kPieceScalar;
  problem.k *= kPieceProducts;
  std::vector<GemmConfig> configs;
  for (const Tile& tile : kPieceTiles) {
    if (tile.n % problem.width_unit != 0) continue;
    configs.push_back(configured(tile, kPieces * byte_size(kPieceScalar), true, target));
    configs.back().tile_k *= kPieceProducts;
  }
  const Choice choice = cheapest(problem, configs, target);
  GemmConfig config = configs[choice.index];
  config.tile_k /= kPieceProducts;
  config.sharers = choice.sharers;
  config.in_pieces = true;
  return {config, splitting + choice.time};
}

// As the product will see its operands, which may be copies.
GemmProblem as_multiplied(GemmProblem problem, const Target& target) {
  problem.a.scalar = problem.b.scalar = multiplied_as(problem, target);
  if (byte_size(problem.a.scalar) > 1) return problem;
  problem.a.row_stride = problem.b.column_stride = std::max<int64_t>(problem.k, 2);
  problem.a.column_stride = problem.b.row_stride = 1;
  return problem;
}

}  // namespace

GemmConfig choose_gpu_gemm_config(const GemmProblem& given, const Target& target) {
  const GemmProblem problem = as_multiplied(given, target);
  std::vector<GemmConfig> configs = catalogue(problem, target);
  if (problem.longest_step != 0) fit_longest_step(configs, problem.longest_step, target);
  // A column-major a is a weight's gradient, whose rows do not change from call to call.
  if (configs.size() > kMostKernelsPerWeight && !is_column_major(problem.a))
    configs = menu_for_weight(problem, configs, target);
  const Choice choice = cheapest(problem, configs, target);
  // Without warpgroup instructions, six 16-bit products may be no quicker than one plain one.
  if (problem.a.scalar == Scalar::F32 && problem.may_split && target.bulk_copy) {
    if (const auto [config, time] = cheapest_in_pieces(problem, target); time < choice.time) return config;
  }
  GemmConfig config = configs[choice.index];
  config.sharers = choice.sharers;
  return config;
}

std::vector<GemmConfig> rank_gpu_gemm_configs(const GemmProblem& problem, const Target& target) {
  std::vector<GemmConfig> configs = catalogue(problem, target);
  for (GemmConfig& config : configs) config.sharers = cheapest(problem, {config}, target).sharers;
  std::ranges::stable_sort(configs, {}, [&](const GemmConfig& config) {
    return estimate(config.swapped ? transposed(problem) : problem, config, target);
  });
  return configs;
}

}  // namespace tile
