#include "kernels/attention_config.h"

#include <algorithm>
#include <bit>
#include <optional>

#include "kernels/attention_config_host.h"

namespace tile {
namespace {

constexpr int kWarpgroupThreads = 128;
constexpr int kWarpgroupRows = 64;
constexpr int kMatrixRows = 16;  // of a wave's matrix instruction

bool has_warpgroup_products(Scalar scalar, const Target& target) {
  return std::ranges::any_of(target.matrix_instructions, [&](const MatrixInstruction& instruction) {
    return instruction.is_warpgroup() && instruction.operand == scalar && !instruction.tf32;
  });
}

AttentionConfig with_widths(const AttentionSizes& sizes, int64_t granule) {
  return {.tile_width = static_cast<int>(round_up(sizes.width, granule)),
          .tile_value_width = static_cast<int>(round_up(sizes.value_width, granule))};
}

// Shrinks the tiles until they fit. A block holds `own` rows of `own_width`, and `streamed` rows of both widths in
// each stage. Up to `score_tiles` tiles of scores pass through shared memory.
void fit_shared_memory(AttentionConfig& config, int& own, int own_width, int& streamed, int score_tiles, Scalar scalar,
                       const Target& target) {
  constexpr int64_t kForBarriersAndRowSums = 3072;
  const auto fits = [&] {
    const int elements = own * own_width + config.stages * streamed * (config.tile_width + config.tile_value_width) +
                         score_tiles * own * streamed;
    return int64_t{elements} * byte_size(scalar) + kForBarriersAndRowSums <= target.shared_bytes_per_block;
  };
  while (!fits()) {
    if (streamed > 2 * kMatrixRows) {
      streamed /= 2;
    } else if (config.stages > 1) {
      --config.stages;
    } else {
      (own > streamed ? own : streamed) /= 2;
    }
  }
}

AttentionConfig forward_by_waves(const AttentionSizes& sizes, const Target& target) {
  constexpr int kWaves = 4;
  AttentionConfig config = with_widths(sizes, 32);
  const bool is_narrow = byte_size(sizes.scalar) == 2 && config.tile_value_width <= 128;
  const int waves = config.tile_value_width > 256 ? 2 * kWaves : kWaves;
  config.threads = waves * target.wave_size;
  config.tile_queries = kWaves * kMatrixRows * (is_narrow && config.tile_value_width <= 64 ? 2 : 1);
  config.tile_keys = is_narrow ? 64 : 32;
  fit_shared_memory(config, config.tile_queries, config.tile_width, config.tile_keys, 1, sizes.scalar, target);
  return config;
}

// For a chip with many registers and little shared memory, which only the tiles that stream past then use. Each of a
// wave's own rows takes `row_bytes` of registers, and each streamed row `streamed_bytes` of shared memory. Nothing if
// the heads are too wide for that.
std::optional<AttentionConfig> holding_own(AttentionConfig config, GradientOwner owner, int64_t row_bytes,
                                           int64_t streamed_bytes, const Target& target) {
  constexpr int kWaves = 4;
  constexpr int kMostStreamed = 64;
  constexpr int64_t kStepBytes = 32768;
  constexpr int64_t kRegistersBesideAnother = 96;  // for own rows, where two waves share a matrix unit
  constexpr int64_t kRegistersAlone = 192;
  const int64_t registers = row_bytes * kMatrixRows / (int64_t{4} * target.wave_size);
  if (!target.loads_operands_plainly() || registers > kRegistersAlone || streamed_bytes * kMatrixRows > kStepBytes)
    return std::nullopt;
  // With twice the rows, each read of shared memory feeds two products.
  const int rows = 2 * registers <= kRegistersAlone ? 2 * kMatrixRows : kMatrixRows;
  int& own = owner == GradientOwner::Keys ? config.tile_keys : config.tile_queries;
  int& streamed = owner == GradientOwner::Keys ? config.tile_queries : config.tile_keys;
  own = kWaves * rows;
  streamed = std::min(static_cast<int>(std::bit_floor<uint64_t>(kStepBytes / streamed_bytes)), kMostStreamed);
  config.threads = kWaves * target.wave_size;
  config.blocks_per_unit = registers * rows / kMatrixRows <= kRegistersBesideAnother ? 2 : 1;
  config.holds_own = true;
  return config;
}

std::optional<AttentionConfig> forward_holding_queries(const AttentionSizes& sizes, const Target& target) {
  const AttentionConfig config = with_widths(sizes, 32);
  const int64_t element = byte_size(sizes.scalar);
  return holding_own(config, GradientOwner::Queries, config.tile_width * element + config.tile_value_width * int64_t{4},
                     (config.tile_width + config.tile_value_width) * element, target);
}

std::optional<AttentionConfig> backward_holding_own(const AttentionSizes& sizes, GradientOwner owner,
                                                    const Target& target) {
  const AttentionConfig widths = with_widths(sizes, 32);
  const int64_t both = widths.tile_width + widths.tile_value_width;
  const int64_t sums = owner == GradientOwner::Keys ? both : widths.tile_width;
  // Products read the streamed tiles both ways round, and get a copy for each.
  const int64_t element = byte_size(sizes.scalar);
  std::optional<AttentionConfig> config =
      holding_own(widths, owner, both * element + sums * 4, 2 * both * element, target);
  if (config) config->blocks_per_unit = 1;
  return config;
}

AttentionConfig forward_by_warpgroups(const AttentionSizes& sizes, const Target& target) {
  AttentionConfig config = with_widths(sizes, std::max(sizes.width, sizes.value_width) > 128 ? 64 : 32);
  const int widest = std::max(config.tile_width, config.tile_value_width);
  config.persistent = true;
  config.threads = 2 * kWarpgroupThreads;
  if (widest > 256) {
    // The warpgroups halve the columns.
    config.tile_value_width = static_cast<int>(round_up(config.tile_value_width, 128));
    config.tile_queries = kWarpgroupRows;
    fit_shared_memory(config, config.tile_queries, config.tile_width, config.tile_keys, 1, sizes.scalar, target);
    return config;
  }
  config.overlap = true;
  config.tile_queries = 2 * kWarpgroupRows;
  config.tile_keys = widest <= 128 ? 128 : widest <= 192 ? 96 : 64;
  config.own_stages = widest <= 128 ? 2 : 1;
  if (widest <= 64) {
    // Exponentials take as long as the products here, and a third warpgroup keeps both units busy.
    config.threads += kWarpgroupThreads;
    config.tile_queries += kWarpgroupRows;
    config.stages = 3;
  }
  return config;
}

}  // namespace

AttentionConfig choose_forward_config(const AttentionSizes& sizes, const Target& target) {
  if (target.is_sequential()) return config_on_host(sizes);
  if (const std::optional<AttentionConfig> config = forward_holding_queries(sizes, target)) return *config;
  return has_warpgroup_products(sizes.scalar, target) ? forward_by_warpgroups(sizes, target)
                                                      : forward_by_waves(sizes, target);
}

bool adds_atomically(const AttentionSizes& sizes, const Target& target) {
  // Atomics save two products in seven, but cost a workspace, and traffic that grows with the width.
  constexpr int64_t kKeysPerColumn = 24;
  const int64_t widest = std::max(sizes.width, sizes.value_width);
  // Warpgroups halve the columns of the sum, in whole slabs.
  const bool halves =
      widest <= 64 || round_up(sizes.width, int64_t{32}) != 96 || !has_warpgroup_products(sizes.scalar, target);
  // Where operands are loaded plainly, a wave's sums are too scattered to add quickly.
  return !target.is_sequential() && !target.loads_operands_plainly() && halves && widest <= 128 &&
         sizes.keys >= kKeysPerColumn * widest;
}

AttentionConfig choose_backward_config(const AttentionSizes& sizes, GradientOwner owner, const Target& target) {
  if (target.is_sequential()) return config_on_host(sizes);
  if (const std::optional<AttentionConfig> config = backward_holding_own(sizes, owner, target)) return *config;
  const int64_t widest = std::max(sizes.width, sizes.value_width);
  const bool by_warpgroups = has_warpgroup_products(sizes.scalar, target) && widest <= 256;
  AttentionConfig config = with_widths(sizes, by_warpgroups && widest > 128 ? 128 : 32);
  int& own = owner == GradientOwner::Keys ? config.tile_keys : config.tile_queries;
  int& streamed = owner == GradientOwner::Keys ? config.tile_queries : config.tile_keys;
  if (by_warpgroups) {
    config.persistent = true;
    config.threads = 2 * kWarpgroupThreads;
    own = widest <= 128 || owner == GradientOwner::Queries ? 2 * kWarpgroupRows : kWarpgroupRows;
    streamed = widest <= 64 ? 128 : 64;
    config.own_stages = widest <= 64 ? 2 : 1;
    if (owner == GradientOwner::Queries && widest <= 128) streamed = 128;
  } else {
    constexpr int kSumsPerThread = 128;
    config.threads = 256;
    const int rows = kSumsPerThread * config.threads / (config.tile_width + config.tile_value_width);
    own = std::min(byte_size(sizes.scalar) == 2 ? 128 : 64, static_cast<int>(std::bit_floor<unsigned>(rows)));
    streamed = widest <= 64 ? 64 : 32;
  }
  fit_shared_memory(config, own, config.tile_width + config.tile_value_width, streamed,
                    !by_warpgroups                 ? 3
                    : owner == GradientOwner::Keys ? 2
                                                   : 0,
                    sizes.scalar, target);
  return config;
}

}  // namespace tile
