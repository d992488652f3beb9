// An entry is the digest of its key and its contents, then the contents: each part after its length.
#include "runtime/disk_cache.h"

#include <link.h>
#include <llvm/ADT/STLExtras.h>
#include <llvm/ADT/StringExtras.h>
#include <llvm/Support/BLAKE3.h>
#include <llvm/Support/FileSystem.h>
#include <llvm/Support/MemoryBuffer.h>
#include <llvm/Support/Path.h>
#include <llvm/Support/raw_ostream.h>

#include <atomic>
#include <cstdlib>
#include <cstring>
#include <span>

// The linker's name for this library's ELF header.
extern "C" [[gnu::visibility("hidden")]] const ElfW(Ehdr) __ehdr_start;  // NOLINT(bugprone-reserved-identifier)

namespace tile {
namespace {

constexpr size_t kDigestBytes = 16;
constexpr size_t kDigestLength = 2 * kDigestBytes;

std::atomic<bool> cache_enabled = true;

// This library's notes, among them the build id: the linker's hash of all our code and LLVM's.
std::string build_identity() {
  const auto* base = reinterpret_cast<const char*>(&__ehdr_start);
  const std::span segments(reinterpret_cast<const ElfW(Phdr)*>(base + __ehdr_start.e_phoff), __ehdr_start.e_phnum);
  std::string notes;
  for (const auto& segment : segments) {
    if (segment.p_type == PT_NOTE) notes.append(base + segment.p_vaddr, segment.p_memsz);
  }
  return notes;
}

std::string digest(std::string_view prefix, std::string_view contents) {
  llvm::BLAKE3 hasher;
  hasher.update(prefix);
  hasher.update(contents);
  return llvm::toHex(hasher.final<kDigestBytes>(), /*LowerCase=*/true);
}

std::string join(const std::vector<std::string_view>& parts) {
  std::string joined;
  for (const std::string_view part : parts) {
    const uint64_t length = part.size();
    joined.append(reinterpret_cast<const char*>(&length), sizeof length).append(part);
  }
  return joined;
}

std::vector<std::string> split(std::string_view joined) {
  std::vector<std::string> parts;
  for (uint64_t length = 0; joined.size() >= sizeof length; joined.remove_prefix(parts.back().size())) {
    std::memcpy(&length, joined.data(), sizeof length);
    joined.remove_prefix(sizeof length);
    parts.emplace_back(joined.substr(0, length));
  }
  return parts;
}

}  // namespace

std::string cache_directory() {
  if (const llvm::StringRef chosen = std::getenv("TORCH_TILE_CACHE_DIR"); !chosen.empty()) return chosen.str();
  llvm::SmallString<128> path(std::getenv("TILELANG_CACHE_DIR"));
  if (path.empty() && !llvm::sys::path::cache_directory(path)) return {};
  llvm::sys::path::append(path, "torch_tile");
  return std::string(path);
}

void enable_disk_cache(bool enabled) { cache_enabled = enabled; }

bool is_disk_cache_enabled() {
  const std::string disabled = llvm::StringRef(std::getenv("TILELANG_DISABLE_CACHE")).lower();
  return cache_enabled && !llvm::is_contained({"1", "true", "yes", "on"}, disabled);
}

std::string cache_key(const std::vector<std::string_view>& ingredients) {
  return digest(build_identity(), join(ingredients));
}

std::optional<std::vector<std::string>> read_cache_entry(const std::string& key) {
  const std::string directory = cache_directory();
  if (!is_disk_cache_enabled() || directory.empty()) return std::nullopt;
  // Volatile files are read, not mapped, so one that shrinks meanwhile cannot fault.
  const auto file = llvm::MemoryBuffer::getFile(directory + "/" + key, /*IsText=*/false,
                                                /*RequiresNullTerminator=*/true, /*IsVolatile=*/true);
  if (!file) return std::nullopt;
  const std::string_view bytes = (*file)->getBuffer();
  if (bytes.size() < kDigestLength) return std::nullopt;
  const std::string_view contents = bytes.substr(kDigestLength);
  if (!bytes.starts_with(digest(key, contents))) return std::nullopt;
  return split(contents);
}

// Not llvm::writeToOutput, which would install signal handlers in the user's process.
void write_cache_entry(const std::string& key, const std::vector<std::string_view>& parts) {
  namespace fs = llvm::sys::fs;
  const std::string directory = cache_directory();
  if (!is_disk_cache_enabled() || directory.empty()) return;
  if (fs::create_directories(directory, /*IgnoreExisting=*/true, fs::owner_all)) return;
  const std::string path = directory + "/" + key;
  std::string draft = path + ".XXXXXX";
  const int descriptor = mkstemp(draft.data());
  if (descriptor < 0) return;

  const std::string contents = join(parts);
  llvm::raw_fd_ostream file(descriptor, /*shouldClose=*/true);
  file << digest(key, contents) << contents;
  file.close();
  if (file.has_error() || fs::rename(draft, path)) std::remove(draft.c_str());
  file.clear_error();
}

}  // namespace tile
