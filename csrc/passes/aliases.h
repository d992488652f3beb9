#pragma once

#include "ir/walk.h"

namespace tile {

// Keeps each key of `storage` in the buffer that it maps to, which has as many bytes, in row-major order. A key that is
// written must not have narrower elements than its storage. Products and reductions work on copies.
void redirect_aliases(Block& body, const BufferMap& storage);

}  // namespace tile
