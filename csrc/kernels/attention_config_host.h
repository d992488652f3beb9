// How attention is cut up for a target whose block is one thread, and whose tiles live in its caches.
#pragma once

#include "kernels/attention_decode.h"

namespace tile {

// Of the forward kernel and both backward ones.
AttentionConfig config_on_host(const AttentionSizes& sizes);
DecodeConfig decode_on_host(const AttentionSizes& sizes, const KeyStorage& storage, const Target& target);

}  // namespace tile
