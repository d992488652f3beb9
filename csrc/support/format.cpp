#include "support/format.h"

#include <ranges>

namespace tile {

std::string format_arguments(std::string_view pattern, std::format_args arguments) {
  return std::vformat(pattern, arguments);
}

std::string shape_text(const std::vector<int64_t>& shape) {
  const auto text = [](int64_t extent) { return std::to_string(extent); };
  return shape | std::views::transform(text) | std::views::join_with('x') | std::ranges::to<std::string>();
}

}  // namespace tile
