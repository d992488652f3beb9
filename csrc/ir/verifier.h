#pragma once

#include "ir/program.h"

namespace tile {

enum class Stage : uint8_t {
  Tile,     // as built, or scheduled
  LaidOut,  // every fragment, shared buffer and parallel loop has a layout
  Scalar,   // no tile operations or fragments; buffers are still indexed by dimension
  Thread,   // flat indices, planned addresses, serial loops only, parameters listed
};

// Throws an Error, at the statement's line, unless the program is legal for the stage.
void verify(const Program& program, Stage stage);

}  // namespace tile
