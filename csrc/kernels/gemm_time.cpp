// A model of a GEMM's time on a GPU. Its constants are microseconds, fitted to 16-bit products on an
// H100 (docs/performance.md). Other NVIDIA chips and types borrow them, with only the rate of arithmetic changed.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "kernels/gemm_config.h"
#include "kernels/gemm_operands.h"
#include "kernels/gemm_schedule.h"

namespace tile {
namespace {

constexpr double kKilo = 1e3;
constexpr double kMega = 1e6;

// One step along k, which takes as long as the slowest of these.
constexpr double kPerMegaMultiply = 0.222;
constexpr double kPerKilobyteReceived = 0.0065;
constexpr double kIssue = 0.107;
constexpr double kLatency = 0.877;  // shared by the stages in flight
// The copy engine's part of a step.
constexpr double kPerBox = 0.0456;
constexpr double kPerLine = 0.0001;
constexpr double kPerStraddlingLine = 0.0007;
constexpr double kPerLineOutside = 0.0016;

// The whole chip, by megabyte.
constexpr double kRead = 0.297;
constexpr double kWritten = 0.281;
constexpr double kReadOutOfStep = 0.0067;  // stream-K's blocks no longer want the same lines at the same time
constexpr double kFromCache = 0.0784;
// Work that is not the bottleneck still slows the clock.
constexpr double kHeatFromCache = 0.0158;
constexpr double kHeatReceived = 0.00507;
constexpr double kHeatPerGigaMultiply = 0.518;
// Blocks in one part of the chip share their requests, so no line leaves the cache more often than this.
constexpr double kMostReaders = 6.66;

// Once for a launch or a tile. Sums count in thousands.
constexpr double kLaunch = 1.26;
constexpr double kClusterStart = 0.069;
constexpr double kNoEarlyStart = 0.3;  // with no room beside its predecessor
constexpr double kPerSumStored = 0.0139;
constexpr double kPerSumDrained = 0.0217;
constexpr double kPerStrip = 0.043;
constexpr double kSignal = 1.34;
constexpr double kPerSumHandedOn = 0.070;
constexpr double kPerSumCollected = 0.045;
constexpr double kPerCollection = 0.123;

constexpr int64_t kLineBytes = 128;

double real(int64_t value) { return static_cast<double>(value); }

// A maximum with rounded corners: the 2^kSquarings-norm.
template <int kSquarings>
double slowest(std::initializer_list<double> times) {
  double sum = 0;
  for (double time : times) {
    for (int i = 0; i < kSquarings; ++i) time *= time;
    sum += time;
  }
  for (int i = 0; i < kSquarings; ++i) sum = std::sqrt(sum);
  return sum;
}

// Against warpgroup instructions.
double arithmetic_slowdown(Scalar operand, const Target& target) {
  if (byte_size(operand) > 2) return 24;
  return (target.bulk_copy ? 0.5 : 1) * byte_size(operand);
}

// One operand of a step, seen as `size` x k in tiles of `tile`.
struct Side {
  int64_t size;
  int64_t tile;
  int64_t loaders;  // blocks of the cluster that each load a part of the tile
  int64_t span;     // of the cluster's tile
  bool k_major;
};

double copy_engine_time(const Side& side, const GemmProblem& problem, const GemmConfig& config) {
  const int64_t line = kLineBytes / byte_size(problem.a.scalar);
  // Edge tiles move inside the tensor unless they are shared.
  const int64_t reach = config.sharers != 0 ? round_up(side.size, side.span) : std::max(side.size, side.tile);
  const double outside = real(std::min(reach - side.size, side.tile) * config.tile_k) / real(line);
  const double boxes = side.k_major ? real(ceil_div(config.tile_k, line)) : real(side.tile / std::gcd(side.tile, line));
  const double lines = boxes * real(side.k_major ? side.tile : config.tile_k);
  const double time = kPerLine * lines + kPerBox * std::max(boxes / real(side.loaders), 1.0);
  if (side.k_major) return time + kPerLineOutside * outside;
  const double past_k = lines * std::max(1 - real(problem.k) / config.tile_k, 0.0);
  const double straddling = side.size % line == 0 ? 0 : lines * (side.size % (line / 4) == 0 ? 1 : 2);
  return time + kPerLineOutside * (outside / 2 + past_k) + kPerStraddlingLine * straddling;
}

}  // namespace

double estimate_gemm_time(const GemmProblem& problem, const GemmConfig& config, const Target& target) {
  const GemmTiling tiling(problem, config, target);
  const int64_t cluster = int64_t{config.cluster_m} * config.cluster_n;
  const Side a{problem.m, config.tile_m, config.cluster_n, int64_t{config.tile_m} * config.cluster_m,
               !is_column_major(problem.a)};
  const Side b{problem.n, config.tile_n, config.cluster_m, int64_t{config.tile_n} * config.cluster_n,
               is_column_major(problem.b)};
  const int element = byte_size(problem.a.scalar);
  const double depth_bytes = real(config.tile_k) * element;
  const double stage_bytes = real(a.tile + b.tile) * depth_bytes;
  const double sums = real(a.tile * b.tile) / kKilo;
  const double multiplies = sums * kKilo * config.tile_k * arithmetic_slowdown(problem.a.scalar, target) / kMega;
  const double copying =
      target.bulk_copy ? copy_engine_time(a, problem, config) + copy_engine_time(b, problem, config) : 0;
  const double step = slowest<3>({kPerMegaMultiply * multiplies, kPerKilobyteReceived * stage_bytes / kKilo, copying,
                                  kIssue, kLatency / std::max(config.stages - 1, 1)});

  // The busiest block.
  const int64_t whole_tiles = ceil_div(tiling.tiles - tiling.shared_tiles, tiling.clusters);
  const int64_t shared_steps =
      tiling.shared_tiles == 0 ? 0 : ceil_div(tiling.shared_tiles * tiling.steps, tiling.sharers);
  const double strips = real(b.tile / std::gcd(b.tile, kLineBytes / 2));
  const double busy =
      real(whole_tiles * tiling.steps + shared_steps) * step +
      real(whole_tiles + std::min<int64_t>(shared_steps, 1)) * (kPerSumStored * sums + kPerStrip * strips);

  // Megabytes through the whole chip.
  const double all_steps = real(tiling.tiles * tiling.steps);
  const double active = real(std::min(tiling.tiles, tiling.resident));
  const double down = std::max(real(tiling.band_height), active / real(tiling.columns));
  const double across = std::max(active / down, 1.0);
  const auto inside = [&](const Side& side) { return real(std::min(side.span, side.size)) * depth_bytes / kMega; };
  const double from_cache =
      all_steps / active *
      (down * inside(a) * std::min(across, kMostReaders) + across * inside(b) * std::min(down, kMostReaders));
  const double batch = real(problem.batch);
  double memory = batch *
                  (kRead * real(a.size + b.size) * real(problem.k) * element +
                   kWritten * real(a.size) * real(b.size) * byte_size(problem.c.scalar)) /
                  kMega;

  double fixed = kLaunch + kPerSumDrained * sums + (cluster > 1 ? kClusterStart : 0) +
                 (stage_bytes * config.stages > real(target.shared_budget(2)) ? kNoEarlyStart : 0);
  if (tiling.sharers > tiling.shared_tiles) {
    const bool streams = tiling.sharers % tiling.shared_tiles != 0;
    const double others = real(ceil_div(tiling.sharers, tiling.shared_tiles)) - (streams ? 0.5 : 1);
    fixed += kSignal + (kPerSumHandedOn + kPerSumCollected * others) * sums +
             kPerCollection * std::ceil(others / partial_sums_read_together(config));
    if (streams) memory += kReadOutOfStep * real(tiling.shared_tiles * tiling.steps * cluster) * stage_bytes / kMega;
  }
  const double heat = kHeatFromCache * from_cache + kHeatReceived * all_steps * (inside(a) + inside(b)) +
                      kHeatPerGigaMultiply * all_steps * real(cluster) * multiplies / kKilo;
  return fixed + slowest<2>({busy, memory, kFromCache * from_cache}) + heat;
}

}  // namespace tile
