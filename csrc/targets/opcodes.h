#pragma once

#include "ir/instruction.h"
#include "targets/target.h"

namespace tile {

// Whether a GPU has the instruction.
bool offers(const Target& target, Opcode opcode);

}  // namespace tile
