#include "support/error.h"

#include <mutex>
#include <unordered_set>

namespace tile {

Location Location::in_file(std::string_view file, int line) {
  static std::mutex mutex;
  static std::unordered_set<std::string> names;
  const std::scoped_lock lock(mutex);
  return {names.emplace(file).first->c_str(), line};
}

std::string Location::prefix() const { return line == 0 ? std::string() : format("{}:{}: ", file, line); }

void internal_error(std::string_view what, Location where) {
  throw InternalError(format("{}internal error in torch_tile: {}", where.prefix(), what));
}

}  // namespace tile
