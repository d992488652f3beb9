#include <algorithm>

#include "kernels/attention_config_host.h"
#include "kernels/attention_decode.h"

namespace tile {
namespace {

constexpr int kMatrixRows = 16;
constexpr int kMostRows = 64;

// The stages of keys and values that fit beside the rest of a block's shared memory.
int stages_that_fit(const DecodeConfig& config, Scalar scalar, const KeyStorage& storage, const Target& target) {
  constexpr int64_t kForBarriersAndRowSums = 3072;
  const int64_t step =
      int64_t{config.tile_keys} * (config.tile_width + (storage.has_values ? config.tile_value_width : 0));
  const int64_t converted = storage.scalar == scalar ? 0 : step;
  const int64_t others = int64_t{config.tile_queries} * (config.tile_width + config.tile_keys) + converted;
  const int64_t room =
      target.shared_budget(config.blocks_per_unit) - others * byte_size(scalar) - kForBarriersAndRowSums;
  return static_cast<int>(room / (step * byte_size(storage.scalar)));
}

DecodeConfig on_gpu(const AttentionSizes& sizes, const KeyStorage& storage, const Target& target) {
  constexpr int kMostStages = 4;
  const int64_t granule = std::max(sizes.width, sizes.value_width) > 128 ? 64 : 32;
  DecodeConfig config;
  config.tile_queries = rows_per_key_head(sizes) <= kMatrixRows ? kMatrixRows : kMostRows;
  const bool is_wide = sizes.value_width > 256;
  config.threads = (is_wide ? 8 : 4) * target.wave_size;
  config.tile_value_width = static_cast<int>(round_up(sizes.value_width, is_wide ? 128 : granule));
  config.tile_width = static_cast<int>(round_up(sizes.width, granule));
  if (!storage.has_values) config.tile_width = std::max(config.tile_width, config.tile_value_width);

  // Two blocks hide each other's latency, if each can keep two tiles on their way.
  const auto stages = [&] { return stages_that_fit(config, sizes.scalar, storage, target); };
  config.blocks_per_unit = 2;
  if (is_wide || stages() < (config.tile_queries == kMostRows ? 2 : 3)) config.blocks_per_unit = 1;
  while (stages() < 2) {
    const bool keys_can_shrink = config.tile_keys > kMatrixRows || config.tile_keys >= config.tile_queries;
    (keys_can_shrink ? config.tile_keys : config.tile_queries) /= 2;
  }
  config.stages = std::min(stages(), kMostStages);
  config.blocks = int64_t{target.units} * config.blocks_per_unit;
  config.fewest_keys = 128;
  return config;
}

}  // namespace

DecodeConfig choose_decode_config(const AttentionSizes& sizes, const KeyStorage& storage, const Target& target) {
  return target.is_sequential() ? decode_on_host(sizes, storage, target) : on_gpu(sizes, storage, target);
}

}  // namespace tile
