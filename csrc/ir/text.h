// The text form of the IR. parse_program(print(p)) prints as p does, and the text does not depend on the process.
#pragma once

#include <string>
#include <string_view>

#include "ir/program.h"

namespace tile {

struct PrintOptions {
  bool locations = false;
};

std::string print(const Program& program, PrintOptions options = {});
std::string print(const Expr& expr);
std::string print(const Layout& layout);

// Statements without a location of their own are put down to their line of `file`.
Program parse_program(std::string_view text, std::string_view file = "<ir>");

}  // namespace tile
