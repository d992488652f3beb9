// Finding the parts of the user's ROCm. None of it is needed to build.
#pragma once

#include <string>
#include <string_view>

namespace tile::codegen {

// The path of the first library in the process whose file's name starts so. Empty if there is none.
std::string loaded_library(std::string_view name);

// AMD's math library as LLVM bitcode. Empty if it is nowhere to be found.
std::string_view ocml_bitcode();
// Tells its releases apart.
std::string ocml_id();

}  // namespace tile::codegen
