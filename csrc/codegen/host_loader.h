#pragma once

#include <optional>
#include <string>

namespace tile::codegen {

// A function that host code may call, from libmvec, libm or libc; null if they lack it.
void* find_host_function(const std::string& name);

// What a kernel calls, like printf, when it aborts.
inline constexpr const char* kReportFailure = "tile_report_failure";
// The first such report on this thread since the last was taken.
std::optional<std::string> take_host_failure();

}  // namespace tile::codegen
