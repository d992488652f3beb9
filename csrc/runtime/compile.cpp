#include "runtime/compile.h"

#include <atomic>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <future>

#include "ir/text.h"
#include "passes/pipeline.h"
#include "runtime/disk_cache.h"

namespace tile {
namespace {

std::atomic<int64_t> programs_compiled = 0;
std::atomic<int64_t> programs_loaded = 0;

// One program's folder under TORCH_TILE_DUMP.
class Dump {
 public:
  Dump(const Program& program, const Target& target, const std::string& key) {
    const char* root = std::getenv("TORCH_TILE_DUMP");
    if (root == nullptr || *root == '\0' || program.kernels.empty()) return;
    const std::string name = symbol_name(program.kernels.back()).substr(0, 64);
    folder_ = std::filesystem::path(root) / format("{}-{}-{}", name, target.name, key.substr(0, 8));
  }

  bool wanted() const { return !folder_.empty(); }

  void write(const std::string& name, std::string_view contents) const {
    if (!wanted() || contents.empty()) return;
    std::error_code reported_below;
    std::filesystem::create_directories(folder_, reported_below);
    std::ofstream file(folder_ / name, std::ios::binary);
    if (!(file << contents).flush()) {
      fail("cannot write {}. Point TORCH_TILE_DUMP at a writable folder, or unset it.", (folder_ / name).string());
    }
  }

 private:
  std::filesystem::path folder_;
};

Binary generate(const Program& lowered, size_t index, const Target& target, const Dump& dump) {
  Binary binary = generate_code(lowered.kernels[index], target, {.listings = dump.wanted()});
  const bool nvidia = target.vendor == Vendor::Nvidia;
  const std::string stem = format("kernel{}.", index);
  dump.write(stem + "ll", binary.llvm_ir);
  dump.write(stem + (nvidia ? "ptx" : "s"), binary.assembly);
  dump.write(stem + (nvidia ? "cubin" : "o"), binary.image);
  dump.write(stem + "log", binary.log);
  return binary;
}

// An entry is the signature's text, then the images.
std::optional<CompiledProgram> load(const std::string& key) {
  const auto parts = read_cache_entry(key);
  if (!parts) return std::nullopt;
  ++programs_loaded;
  return CompiledProgram{parse_program(parts->at(0)), {parts->begin() + 1, parts->end()}};
}

void save(const std::string& key, const CompiledProgram& compiled) {
  const std::string signature = print(compiled.signature);
  std::vector<std::string_view> parts = {signature};
  parts.append_range(compiled.images);
  write_cache_entry(key, parts);
}

}  // namespace

std::string program_key(const Program& program, const Target& target, std::string_view toolchain) {
  return cache_key({print(program), target.name, toolchain});
}

Program lower_program(const Program& program, const Target& target, const std::string& key) {
  ++programs_compiled;
  const Dump dump(program, target, key);
  if (!dump.wanted()) return lower(program, target);
  int step = 0;
  const auto write_step = [&](std::string_view pass, const Program& state) {
    dump.write(format("{:02}-{}.tile", step++, pass), print(state));
  };
  write_step("input", program);
  return lower(program, target, write_step);
}

std::vector<Binary> generate_binaries(const Program& lowered, const Target& target, const std::string& key) {
  const Dump dump(lowered, target, key);
  std::vector<std::future<Binary>> pending;
  pending.reserve(lowered.kernels.size());
  for (size_t index = 0; index < lowered.kernels.size(); ++index) {
    pending.push_back(std::async(index == 0 ? std::launch::deferred : std::launch::async,
                                 [&, index] { return generate(lowered, index, target, dump); }));
  }
  std::vector<Binary> binaries;
  binaries.reserve(pending.size());
  for (auto& binary : pending) binaries.push_back(binary.get());
  return binaries;
}

CompiledProgram compile_program(const Program& program, const Target& target, const std::string& key) {
  if (!Dump(program, target, key).wanted()) {
    if (auto cached = load(key)) return std::move(*cached);
  }
  CompiledProgram compiled = {lower_program(program, target, key), {}};
  for (Binary& binary : generate_binaries(compiled.signature, target, key)) {
    compiled.images.push_back(std::move(binary.image));
  }
  for (Kernel& kernel : compiled.signature.kernels) kernel.body.clear();
  save(key, compiled);
  return compiled;
}

CompileCounts compile_counts() { return {programs_compiled, programs_loaded}; }

}  // namespace tile
