#pragma once

#include <string>

namespace tile::codegen {

// A function that host code may call, from libmvec, libm or libc; null if they lack it.
void* find_host_function(const std::string& name);

}  // namespace tile::codegen
