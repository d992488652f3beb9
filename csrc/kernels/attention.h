#pragma once

#include "ir/program.h"

namespace tile {

// Causal attention, untuned and behind no operator yet. The program takes q, k, v and out, each dense and
// heads x length x `head_size`, and the scalars heads and length.
Program build_causal_attention(Scalar element, int64_t head_size);

}  // namespace tile
