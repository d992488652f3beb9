#pragma once

#include <fmt/core.h>

#include <string>
#include <vector>

namespace tile {

std::string format_arguments(fmt::string_view pattern, fmt::format_args arguments);

// fmt::format, with the formatting machinery compiled once rather than into every file.
template <class... Args>
std::string format(fmt::format_string<const Args&...> pattern, const Args&... args) {
  return format_arguments(pattern, fmt::make_format_args(args...));
}

// "64x32", as messages write a shape.
std::string shape_text(const std::vector<int64_t>& shape);

}  // namespace tile
