#pragma once

#include <cstdint>
#include <format>
#include <string>
#include <vector>

namespace tile {

template <class... Args>
using FormatString = std::format_string<const Args&...>;

std::string format_arguments(std::string_view pattern, std::format_args arguments);

// std::format, with its machinery compiled once, which saves two seconds a file. As an object, it also keeps an
// argument from namespace std from bringing the original in.
inline constexpr auto format = []<class... Args>(FormatString<Args...> pattern, const Args&... args) static {
  return format_arguments(pattern.get(), std::make_format_args(args...));
};

// "64x32", as messages write a shape.
std::string shape_text(const std::vector<int64_t>& shape);

}  // namespace tile
