#include "codegen/rocm_files.h"

#include <link.h>
#include <llvm/Support/MemoryBuffer.h>
#include <llvm/Support/xxhash.h>

#include <cstdlib>
#include <filesystem>
#include <vector>

#include "support/format.h"

namespace tile::codegen {
namespace {

using Path = std::filesystem::path;

Path from_environment(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : "";
}

// The folder above the one that a library was loaded from.
Path root_of(std::string_view library) { return Path(loaded_library(library)).parent_path().parent_path(); }

std::vector<Path> ocml_folders() {
  // The variable is the one that AMD's compiler reads, and leaves no doubt about what the user wants.
  if (const Path chosen = from_environment("HIP_DEVICE_LIB_PATH"); !chosen.empty()) return {chosen};
  std::vector<Path> folders;
  for (const Path& root : {from_environment("ROCM_PATH"), root_of("libamdhip64"), Path("/opt/rocm")}) {
    if (root.empty()) continue;
    for (const char* inside : {"amdgcn/bitcode", "lib/amdgcn/bitcode", "lib/llvm/amdgcn/bitcode"})
      folders.push_back(root / inside);
  }
  // PyTorch's wheels bring no ocml of their own, but the Triton that they depend on does.
  if (const Path torch = root_of("libc10.so"); !torch.empty())
    folders.push_back(torch.parent_path() / "triton/backends/amd/lib");
  return folders;
}

}  // namespace

std::string loaded_library(std::string_view name) {
  struct Search {
    std::string_view name;
    std::string path;
  } search = {name, {}};
  dl_iterate_phdr(
      [](dl_phdr_info* library, size_t /*size*/, void* context) {
        Search& own = *static_cast<Search*>(context);
        if (Path(library->dlpi_name).filename().string().starts_with(own.name)) own.path = library->dlpi_name;
        return own.path.empty() ? 0 : 1;
      },
      &search);
  return search.path;
}

std::string_view ocml_bitcode() {
  static const std::string bitcode = [] {
    for (const Path& folder : ocml_folders()) {
      if (const auto file = llvm::MemoryBuffer::getFile((folder / "ocml.bc").string()))
        return (*file)->getBuffer().str();
    }
    return std::string();
  }();
  return bitcode;
}

std::string ocml_id() { return format("ocml {:016x}", llvm::xxh3_64bits(llvm::StringRef(ocml_bitcode()))); }

}  // namespace tile::codegen
