// Lists of byte strings on disk, shared between processes. A cache that cannot be read or written only costs time.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace tile {

// TORCH_TILE_CACHE_DIR, or else torch_tile in TILELANG_CACHE_DIR or the user's cache folder. Empty if there is none.
std::string cache_directory();

// While it is off, in this process or by TILELANG_DISABLE_CACHE, entries are neither read nor written.
void enable_disk_cache(bool enabled);
bool is_disk_cache_enabled();

// A name, fit for a file, that stands for these strings and for this build of the library.
std::string cache_key(const std::vector<std::string_view>& ingredients);

// Nothing if the entry is absent, unreadable or damaged.
std::optional<std::vector<std::string>> read_cache_entry(const std::string& key);
// Readers see the whole of an entry or none of it.
void write_cache_entry(const std::string& key, const std::vector<std::string_view>& parts);

}  // namespace tile
