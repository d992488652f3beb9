// What the build found of NVIDIA's files.
#pragma once

#include <string_view>

namespace tile::codegen {

// NVIDIA's math library as LLVM bitcode.
std::string_view libdevice_bitcode();
// Empty if there was none.
std::string_view nvrtc_folder_at_build();

}  // namespace tile::codegen
