#pragma once

#include <string>

namespace tile::codegen {

// What the metadata of a code object with one kernel says of its registers, LDS and scratch, as "name: number" lines.
std::string resource_report(const std::string& object);

}  // namespace tile::codegen
