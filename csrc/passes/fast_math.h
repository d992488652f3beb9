#pragma once

#include "ir/program.h"

namespace tile {

// Trades accuracy for speed in f32, for a user who asks for it. Infinities survive; denormal results may be flushed.
void use_fast_math(Program& program);

}  // namespace tile
