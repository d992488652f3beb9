#include "codegen/codegen.h"

#include <llvm/Config/llvm-config.h>

#include "codegen/compilation.h"
#include "codegen/ptx_assembler.h"
#include "codegen/rocm_files.h"

namespace tile {
namespace {

void check_limits(const Kernel& kernel, const Target& target) {
  if (kernel.threads < 1 || kernel.threads > target.max_threads) {
    fail("the kernel {} has {} threads in a block, and {} allows 1 to {}", kernel.name, kernel.threads, target.name,
         target.max_threads);
  }
  if (kernel.cluster < 1 || kernel.cluster > target.max_cluster) {
    fail("the kernel {} has {} blocks in a cluster, and {} allows 1 to {}", kernel.name, kernel.cluster, target.name,
         target.max_cluster);
  }
  if (!kernel.tensor_maps.empty() && !target.bulk_copy) {
    fail("the kernel {} takes tensor maps, which {} lacks", kernel.name, target.name);
  }
}

}  // namespace

Binary generate_code(const Kernel& kernel, const Target& target, CodegenOptions options) {
  check_limits(kernel, target);
  switch (target.vendor) {
    case Vendor::Nvidia: return codegen::generate_nvidia(kernel, target, options);
    case Vendor::Amd: return codegen::generate_amd(kernel, target, options);
    case Vendor::Host: return codegen::generate_host(kernel, target, options);
  }
  internal_error("unknown vendor");
}

// The prefix keeps the name clear of the assembler's keywords and the math library's functions.
std::string symbol_name(const Kernel& kernel) {
  constexpr size_t kLongestName = 100;
  std::string symbol = "tile_";
  for (const char c : kernel.name.substr(0, kLongestName)) {
    const bool is_plain = (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z') || (c >= '0' && c <= '9');
    symbol += is_plain ? c : '_';
  }
  return symbol;
}

std::string toolchain_id(const Target& target) {
  std::string id = "LLVM " LLVM_VERSION_STRING ", " + target.name;
  if (target.vendor == Vendor::Nvidia) id += ", " + codegen::ptx_assembler_id();
  if (target.vendor == Vendor::Amd) id += ", " + codegen::ocml_id();
  if (target.vendor == Vendor::Host) id += ", " + codegen::host_toolchain_id(target);
  return id;
}

}  // namespace tile
