#pragma once

#include <stdexcept>
#include <string>
#include <string_view>

#include "support/format.h"

namespace tile {

// A line of a kernel's source. `file` lives as long as the process.
struct Location {
  const char* file = "";
  int line = 0;

  // As a default argument, the caller's line.
  static Location current(const char* file = __builtin_FILE(), int line = __builtin_LINE()) { return {file, line}; }
  static Location in_file(std::string_view file, int line);

  // "gemm.cpp:41: ", or nothing where the line is unknown.
  std::string prefix() const;
};

// The user's mistake or a limit of the machine. The message gives the values and a way out.
struct Error : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// Our mistake.
struct InternalError : std::logic_error {
  using std::logic_error::logic_error;
};

template <class... Args>
[[noreturn]] void fail(FormatString<Args...> pattern, const Args&... args) {
  throw Error(format(pattern, args...));
}

template <class... Args>
[[noreturn]] void fail_at(Location where, FormatString<Args...> pattern, const Args&... args) {
  throw Error(where.prefix() + format(pattern, args...));
}

[[noreturn]] void internal_error(std::string_view what, Location where = Location::current());

inline void ensure(bool holds, const char* expectation, Location where = Location::current()) {
  if (!holds) internal_error(expectation, where);
}

}  // namespace tile
