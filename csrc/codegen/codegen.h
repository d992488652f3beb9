// Thread IR to machine code. Everything here may be called from several threads at once.
#pragma once

#include <cstdint>
#include <memory>
#include <string>

#include "ir/program.h"
#include "targets/target.h"

namespace tile {

struct Binary {
  std::string image;     // a cubin, a linked code object, or a relocatable object for the host
  std::string assembly;  // PTX always; other targets' on request
  std::string llvm_ir;   // on request
  std::string log;       // a report on registers and spills: NVIDIA's assembler's, or an AMD kernel's metadata
};

struct CodegenOptions {
  bool listings = false;
};

Binary generate_code(const Kernel& kernel, const Target& target, CodegenOptions options = {});

// The kernel's name in its binary.
std::string symbol_name(const Kernel& kernel);

// Everything outside the IR and our own build that shapes a binary: the assembler's version, the host's features.
std::string toolchain_id(const Target& target);

// Runs one block. `arguments` points at each parameter's value, as for a GPU launch. `shared` is the calling thread's
// own Kernel::shared_bytes of memory, aligned to 1024 bytes.
using HostFunction = void (*)(void* const* arguments, int32_t x, int32_t y, int32_t z, void* shared);

struct HostCode {
  HostFunction function = nullptr;
  std::shared_ptr<void> owner;  // unloads the code when the last copy goes
};

HostCode load_host_code(const std::string& image, const std::string& symbol);

}  // namespace tile
