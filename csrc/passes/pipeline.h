#pragma once

#include <string_view>

#include "ir/program.h"
#include "targets/target.h"

namespace tile {

// Tile IR to thread IR. `after_pass` sees the program after each pass.
Program lower(Program program, const Target& target, FunctionRef<void(std::string_view, const Program&)> after_pass);
Program lower(Program program, const Target& target);

}  // namespace tile
