#include "codegen/cuda_files.h"

asm(".pushsection .rodata\n"
    ".balign 16\n"
    "tile_libdevice_begin:\n"
    ".incbin \"" TILE_LIBDEVICE_FILE
    "\"\n"
    "tile_libdevice_end:\n"
    ".popsection");

extern "C" {
[[gnu::visibility("hidden")]] extern const char tile_libdevice_begin[];
[[gnu::visibility("hidden")]] extern const char tile_libdevice_end[];
}

namespace tile::codegen {

std::string_view libdevice_bitcode() { return {tile_libdevice_begin, tile_libdevice_end}; }

std::string_view nvrtc_folder_at_build() { return TILE_NVRTC_FOLDER; }

}  // namespace tile::codegen
