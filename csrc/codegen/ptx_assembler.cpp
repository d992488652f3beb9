#include "codegen/ptx_assembler.h"

#include <dlfcn.h>

#include <array>
#include <charconv>
#include <filesystem>
#include <memory>
#include <vector>

#include "codegen/cuda_files.h"
#include "support/error.h"

namespace tile {
namespace {

constexpr std::array kLibraryNames = {"libnvrtc.so.13", "libnvrtc.so.12"};

// A copy that the process has loaded already, as PyTorch does, comes first; then the one that the build found; then the
// system's search path.
void* open_library() {
  for (const char* name : kLibraryNames) {
    if (void* library = dlopen(name, RTLD_LAZY | RTLD_NOLOAD)) return library;
  }
  std::vector<std::string> prefixes;
  if (const std::string_view folder = codegen::nvrtc_folder_at_build(); !folder.empty()) {
    prefixes.push_back(std::string(folder) + "/");
  }
  prefixes.emplace_back();
  for (const std::string& prefix : prefixes) {
    for (const char* name : kLibraryNames) {
      if (void* library = dlopen((prefix + name).c_str(), RTLD_LAZY)) return library;
    }
  }
  fail(
      "compiling for an NVIDIA GPU needs {} or {}, and neither was found. Install a CUDA build of PyTorch, or add "
      "the folder that holds one of them to LD_LIBRARY_PATH",
      kLibraryNames[0], kLibraryNames[1]);
}

// The functions of nvrtc.h. Each returns zero on success.
struct Nvrtc {
  using Handle = void*;
  // One of a program's results.
  struct Output {
    int (*size)(Handle, size_t*);
    int (*copy)(Handle, char*);

    std::string read(Handle program) const {
      size_t bytes = 0;
      if (size(program, &bytes) != 0 || bytes == 0) return {};
      std::string contents(bytes, '\0');
      return copy(program, contents.data()) == 0 ? contents : std::string();
    }
  };

  int (*version)(int* major, int* minor);
  int (*create)(Handle*, const char* source, const char* name, int headers, const char* const*, const char* const*);
  int (*destroy)(Handle*);
  int (*compile)(Handle, int option_count, const char* const* options);
  Output cubin;
  Output log;
  bool has_cache;
  std::string id;
};

Nvrtc load_nvrtc() {
  void* library = open_library();
  const auto find = [library]<class Function>(Function*& function, const char* name) {
    function = reinterpret_cast<Function*>(dlsym(library, name));
    if (function == nullptr) fail("the NVRTC library lacks {}. Install version 12.4 or later", name);
  };
  Nvrtc api{};
  find(api.version, "nvrtcVersion");
  find(api.create, "nvrtcCreateProgram");
  find(api.destroy, "nvrtcDestroyProgram");
  find(api.compile, "nvrtcCompileProgram");
  find(api.cubin.size, "nvrtcGetCUBINSize");
  find(api.cubin.copy, "nvrtcGetCUBIN");
  find(api.log.size, "nvrtcGetProgramLogSize");
  find(api.log.copy, "nvrtcGetProgramLog");

  int major = 0;
  int minor = 0;
  api.version(&major, &minor);
  api.has_cache = std::pair(major, minor) >= std::pair(12, 9);

  Dl_info origin{};
  ensure(dladdr(reinterpret_cast<void*>(api.version), &origin) != 0, "a loaded function has a file");
  const std::filesystem::path file = origin.dli_fname;
  // NVRTC opens this companion by name alone, and does not look in its own folder.
  dlopen((file.parent_path() / tile::format("libnvrtc-builtins.so.{}.{}", major, minor)).c_str(), RTLD_LAZY);
  // It does not tell its patch release, so the file's size stands for that.
  std::error_code ignored;
  api.id = tile::format("NVRTC {}.{} ({} bytes)", major, minor, std::filesystem::file_size(file, ignored));
  return api;
}

const Nvrtc& nvrtc() {
  static const Nvrtc api = load_nvrtc();
  return api;
}

// NVRTC takes only C++, but passes inline assembly to ptxas untouched. So the module travels inside an empty function,
// which it closes at once; that function's own ending then closes the kernel. NVRTC writes the module's header.
std::string as_inline_assembly(std::string_view ptx) {
  const size_t start = ptx.find('\n', ptx.find(".address_size"));
  const size_t end = ptx.rfind('}');
  ensure(start < end && end != std::string_view::npos, "PTX has a header and ends with a kernel");
  return tile::format("__device__ __attribute__((used)) void carrier() {{ asm volatile(R\"ptx(ret; }}{})ptx\"); }}",
                      ptx.substr(start, end - start));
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

AssemblerReport parse_assembler_report(const std::string& log) {
  // Warnings come first and may speak of registers too.
  const size_t start = log.find("Function properties");
  const std::string counts = start == std::string::npos ? log : log.substr(start);
  return {.registers = number_before(counts, " registers"),
          .stack_bytes = number_before(counts, " bytes stack frame"),
          .spill_bytes = number_before(counts, " bytes spill stores"),
          .has_performance_warning = log.contains("(C75")};
}

namespace codegen {

Cubin assemble_ptx(const std::string& ptx, const std::string& chip) {
  const Nvrtc& api = nvrtc();
  Nvrtc::Handle program = nullptr;
  if (const int status = api.create(&program, as_inline_assembly(ptx).c_str(), "kernel", 0, nullptr, nullptr)) {
    fail("{} cannot start (error {})", api.id, status);
  }
  const std::unique_ptr<Nvrtc::Handle, int (*)(Nvrtc::Handle*)> owner(&program, api.destroy);

  const std::string architecture = "--gpu-architecture=" + chip;
  std::vector options = {architecture.c_str(), "--minimal", "--ptxas-options=--verbose"};
  if (api.has_cache) options.push_back("--no-cache");  // it would start the driver, and a hit has no report
  const int status = api.compile(program, static_cast<int>(options.size()), options.data());
  Cubin cubin{api.cubin.read(program), api.log.read(program)};
  std::erase(cubin.log, '\0');
  if (status != 0 || cubin.image.empty()) {
    fail("{} cannot assemble the kernel for {} (error {}): {}", api.id, chip, status, cubin.log);
  }
  return cubin;
}

std::string ptx_assembler_id() { return nvrtc().id; }

}  // namespace codegen
}  // namespace tile
