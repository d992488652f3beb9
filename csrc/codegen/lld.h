#pragma once

#include <string>

namespace tile::codegen {

// Links one relocatable ELF object, with lld in this process. HIP loads only shared objects.
std::string link_shared_object(const std::string& object);

}  // namespace tile::codegen
