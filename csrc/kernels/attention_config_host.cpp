#include "kernels/attention_config_host.h"

#include <algorithm>
#include <bit>
#include <numeric>

namespace tile {

// Larger tiles gain a few percent on long sequences, and waste far more at the diagonal and at the ends.
AttentionConfig config_on_host(const AttentionSizes& sizes) {
  return {.tile_queries = 64,
          .tile_keys = 64,
          .tile_width = static_cast<int>(sizes.width),
          .tile_value_width = static_cast<int>(sizes.value_width)};
}

DecodeConfig decode_on_host(const AttentionSizes& sizes, const KeyStorage& storage, const Target& target) {
  constexpr int kFewestKeys = 16;
  DecodeConfig config = {config_on_host(sizes)};
  const auto rows = static_cast<unsigned>(std::min<int64_t>(rows_per_key_head(sizes), config.tile_queries));
  config.tile_queries = static_cast<int>(std::bit_ceil(rows));
  // A tile that lies within one page is multiplied where it is.
  const auto within_page = static_cast<int>(std::gcd(storage.page_size, config.tile_keys));
  if (within_page >= kFewestKeys) config.tile_keys = within_page;
  config.blocks = target.units;
  config.fewest_keys = 512;
  return config;
}

}  // namespace tile
