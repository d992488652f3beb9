#pragma once

#include <cstdint>
#include <string>

namespace tile::codegen {

// What the metadata of a code object with one kernel says of its registers, LDS and scratch, as "name: number" lines.
std::string resource_report(const std::string& object);
// For each thread.
uint64_t scratch_bytes(const std::string& object);

}  // namespace tile::codegen
