#pragma once

#include "ir/program.h"

namespace tile {

// Trades accuracy for speed in f32, for a user who asks for it. Infinities survive; denormals may be taken for zero.
void use_fast_math(Program& program);

}  // namespace tile
