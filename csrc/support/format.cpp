#define FMT_HEADER_ONLY
#include "support/format.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

namespace tile {

std::string format_arguments(fmt::string_view pattern, fmt::format_args arguments) {
  return fmt::vformat(pattern, arguments);
}

std::string shape_text(const std::vector<int64_t>& shape) { return fmt::format("{}", fmt::join(shape, "x")); }

}  // namespace tile
