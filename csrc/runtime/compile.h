// Tile IR to binaries, by way of the disk cache. With TORCH_TILE_DUMP set, every step is also written there.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "codegen/codegen.h"
#include "ir/program.h"
#include "targets/target.h"

namespace tile {

struct CompiledProgram {
  Program signature;                // the lowered program without its kernels' bodies: all that a launch needs
  std::vector<std::string> images;  // one per kernel
};

// `key` is from program_key.
CompiledProgram compile_program(const Program& program, const Target& target, const std::string& key);
// Its two halves, which leave the cache alone.
Program lower_program(const Program& program, const Target& target, const std::string& key);
std::vector<Binary> generate_binaries(const Program& lowered, const Target& target, const std::string& key);

// Names everything that shapes the program's code. `toolchain` is whatever does so beyond the target's name.
std::string program_key(const Program& program, const Target& target, std::string_view toolchain);

// Programs, since the process began.
struct CompileCounts {
  int64_t compiled = 0;
  int64_t loaded_from_disk = 0;
};

CompileCounts compile_counts();

}  // namespace tile
