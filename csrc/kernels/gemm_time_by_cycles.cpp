// A model of a GEMM's time on a chip whose operands pass through the threads' registers. It counts cycles from the
// published rates of an MI300X and the target's own matrix instructions. None of it is fitted to a measurement.
#include <algorithm>
#include <cmath>

#include "kernels/gemm_config.h"
#include "kernels/gemm_schedule.h"

namespace tile {
namespace {

constexpr double kCyclesPerMicrosecond = 2100;
constexpr double kMatrixUnits = 4;

// Bytes for one multiprocessor in a cycle.
constexpr double kSharedRate = 128;
constexpr double kCacheRate = 32;  // half of the peak
constexpr double kMemoryRate = 8;

// Cycles.
constexpr double kLatency = 1500;  // of memory; one step's loads are on their way at a time
constexpr double kBarriers = 150;
constexpr double kLaunch = 4000;
constexpr double kSignal = 4000;  // with the caches that it writes back

double real(int64_t value) { return static_cast<double>(value); }

double cycles_per_multiply(Scalar operand, const Target& target) {
  const auto own = std::ranges::find(target.matrix_instructions, operand, &MatrixInstruction::operand);
  ensure(own != target.matrix_instructions.end(), "the chip multiplies every type of float");
  return own->cycles / real(own->m() * own->n() * own->k()) / kMatrixUnits;
}

}  // namespace

double estimate_gemm_time_by_cycles(const GemmProblem& problem, const GemmConfig& config, const Target& target) {
  const GemmTiling tiling(problem, config, target);
  const int element = byte_size(problem.a.scalar);
  const double sums = real(int64_t{config.tile_m} * config.tile_n);
  const double depth_bytes = real(config.tile_k) * element;
  const double stage_bytes = (config.tile_m + config.tile_n) * depth_bytes;

  // One step of the blocks that share a multiprocessor. Each wave reads the operands of a square of the sums.
  const double together = real(ceil_div(tiling.clusters, target.units));
  const double waves = real(config.threads) / target.wave_size;
  const double multiplying = sums * config.tile_k * cycles_per_multiply(problem.a.scalar, target);
  const double reading = std::max(2 * std::sqrt(sums * waves) * depth_bytes, stage_bytes) / kSharedRate;
  const double writing = stage_bytes / kSharedRate;
  const double step = std::max({together * (std::max(multiplying, reading) + writing) + kBarriers,
                                together * stage_bytes / kCacheRate, kLatency});

  const int64_t whole_tiles = ceil_div(tiling.tiles - tiling.shared_tiles, tiling.clusters);
  const int64_t shared_steps =
      tiling.shared_tiles == 0 ? 0 : ceil_div(tiling.shared_tiles * tiling.steps, tiling.sharers);
  const double per_tile = kLatency + together * sums * byte_size(problem.c.scalar) / kCacheRate;
  const double busy = real(whole_tiles * tiling.steps + shared_steps) * step +
                      real(whole_tiles + std::min<int64_t>(shared_steps, 1)) * per_tile;

  double bytes = real(problem.batch) * (real(problem.m + problem.n) * real(problem.k) * element +
                                        real(problem.m) * real(problem.n) * byte_size(problem.c.scalar));
  double fixed = kLaunch;
  if (tiling.sharers > tiling.shared_tiles) {
    // The dies' caches are apart, so sums are handed on through memory.
    const double sum_bytes = sums * std::max(element, 4);
    const double others = real(ceil_div(tiling.sharers, tiling.shared_tiles)) - 1;
    bytes += 2 * real(tiling.sharers) * sum_bytes;
    fixed += kSignal + (1 + others) * sum_bytes / kCacheRate +
             kLatency * std::ceil(others / partial_sums_read_together(config));
  }
  // Memory and arithmetic overlap, but not fully.
  return (fixed + std::hypot(busy, bytes / (kMemoryRate * target.units))) / kCyclesPerMicrosecond;
}

}  // namespace tile
