#include "codegen/nvjitlink.h"

#include <dlfcn.h>
#include <sys/stat.h>

#include <array>
#include <charconv>
#include <cstdint>
#include <memory>
#include <mutex>
#include <vector>

#include "codegen/cuda_files.h"
#include "support/error.h"

namespace tile {
namespace {

constexpr std::array kLibraryNames = {"libnvJitLink.so.13", "libnvJitLink.so.12"};
constexpr int kPtxInput = 2;  // NVJITLINK_INPUT_PTX

std::mutex folders_mutex;
std::vector<std::string> named_folders;

void* open_library() {
  for (const char* name : kLibraryNames) {
    if (void* library = dlopen(name, RTLD_LAZY | RTLD_NOLOAD)) return library;
  }
  std::vector<std::string> prefixes;
  {
    const std::lock_guard lock(folders_mutex);
    for (const std::string& folder : named_folders) prefixes.push_back(folder + "/");
  }
  if (const std::string_view folder = codegen::nvjitlink_folder_at_build(); !folder.empty()) {
    prefixes.push_back(std::string(folder) + "/");
  }
  prefixes.emplace_back();
  for (const std::string& prefix : prefixes) {
    for (const char* name : kLibraryNames) {
      if (void* library = dlopen((prefix + name).c_str(), RTLD_LAZY)) return library;
    }
  }
  fail(
      "compiling for an NVIDIA GPU needs {} or {}, and neither was found. Install a CUDA build of PyTorch, the "
      "nvidia-nvjitlink wheel or the CUDA toolkit",
      kLibraryNames[0], kLibraryNames[1]);
}

// The functions of nvJitLink.h. Each returns zero on success.
struct NvJitLink {
  using Handle = void*;
  // One of a link's results.
  struct Output {
    int (*size)(Handle, size_t*);
    int (*copy)(Handle, void*);

    std::string read(Handle link) const {
      size_t bytes = 0;
      if (size(link, &bytes) != 0 || bytes == 0) return {};
      std::string contents(bytes, '\0');
      return copy(link, contents.data()) == 0 ? contents : std::string();
    }
    std::string read_text(Handle link) const {
      const std::string text = read(link);
      return text.substr(0, text.find('\0'));
    }
  };

  int (*version)(unsigned* major, unsigned* minor);
  int (*create)(Handle*, uint32_t option_count, const char* const* options);
  int (*destroy)(Handle*);
  int (*add_data)(Handle, int kind, const void* data, size_t size, const char* name);
  int (*complete)(Handle);
  Output cubin;
  Output info_log;
  Output error_log;
  std::string id;
};

NvJitLink load_nvjitlink() {
  void* library = open_library();
  const auto find = [library]<class Function>(Function*& function, const char* name) {
    function = reinterpret_cast<Function*>(dlsym(library, name));
    if (function == nullptr) fail("the nvJitLink library lacks {}. Install version 12.6 or later", name);
  };
  NvJitLink api{};
  find(api.version, "nvJitLinkVersion");
  find(api.create, "nvJitLinkCreate");
  find(api.destroy, "nvJitLinkDestroy");
  find(api.add_data, "nvJitLinkAddData");
  find(api.complete, "nvJitLinkComplete");
  find(api.cubin.size, "nvJitLinkGetLinkedCubinSize");
  find(api.cubin.copy, "nvJitLinkGetLinkedCubin");
  find(api.info_log.size, "nvJitLinkGetInfoLogSize");
  find(api.info_log.copy, "nvJitLinkGetInfoLog");
  find(api.error_log.size, "nvJitLinkGetErrorLogSize");
  find(api.error_log.copy, "nvJitLinkGetErrorLog");

  // The library does not tell its patch release, so its size stands for that.
  unsigned major = 0;
  unsigned minor = 0;
  Dl_info origin{};
  struct stat file{};
  api.version(&major, &minor);
  if (dladdr(reinterpret_cast<void*>(api.version), &origin) != 0) stat(origin.dli_fname, &file);
  api.id = tile::format("nvJitLink {}.{} ({} bytes)", major, minor, file.st_size);
  return api;
}

// A failure is not remembered, so a folder may still be named after it.
const NvJitLink& nvjitlink() {
  static const NvJitLink api = load_nvjitlink();
  return api;
}

// The number that `unit` follows.
int number_before(const std::string& log, std::string_view unit) {
  const size_t end = log.find(unit);
  if (end != std::string::npos && end > 0) {
    const size_t start = log.find_last_not_of("0123456789", end - 1) + 1;
    int number = 0;
    if (std::from_chars(log.data() + start, log.data() + end, number).ec == std::errc()) return number;
  }
  fail("the assembler's log does not count{}: {}", unit, log);
}

}  // namespace

void add_nvjitlink_folder(std::string folder) {
  const std::lock_guard lock(folders_mutex);
  named_folders.push_back(std::move(folder));
}

AssemblerReport parse_assembler_report(const std::string& log) {
  // Warnings come first and may speak of registers too.
  const size_t start = log.find("Function properties");
  const std::string counts = start == std::string::npos ? log : log.substr(start);
  return {.registers = number_before(counts, " registers"),
          .stack_bytes = number_before(counts, " bytes stack frame"),
          .spill_bytes = number_before(counts, " bytes spill stores"),
          .has_performance_warning = log.find("(C75") != std::string::npos};
}

namespace codegen {

Cubin assemble_ptx(const std::string& ptx, const std::string& chip) {
  const NvJitLink& api = nvjitlink();
  const std::string architecture = "-arch=" + chip;
  const std::array options = {architecture.c_str(), "-Xptxas=-v", "-no-cache"};
  NvJitLink::Handle link = nullptr;
  int status = api.create(&link, options.size(), options.data());
  const std::unique_ptr<NvJitLink::Handle, int (*)(NvJitLink::Handle*)> owner(link != nullptr ? &link : nullptr,
                                                                              api.destroy);
  if (status != 0) {
    fail("{} does not take the options for {} (error {}). Install a newer one", api.id, chip, status);
  }
  status = api.add_data(link, kPtxInput, ptx.c_str(), ptx.size() + 1, "kernel");
  if (status == 0) status = api.complete(link);
  Cubin cubin;
  if (status == 0) cubin = {api.cubin.read(link), api.info_log.read_text(link)};
  if (cubin.image.empty()) {
    fail("{} cannot assemble the kernel for {} (error {}): {}", api.id, chip, status, api.error_log.read_text(link));
  }
  return cubin;
}

std::string nvjitlink_id() { return nvjitlink().id; }

}  // namespace codegen
}  // namespace tile
