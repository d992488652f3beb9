// The text form of the IR. parse_program(print(p)) prints as p does, and the text does not depend on the process.
//
//   scalar n: i32 in 1..65536 by 8
//   tensor x: f32[n, 64] strides [64'i64, 1'i64] align 16
//   tensor y: f32[n]
//
//   kernel "row maxima" grid [n / 8] threads 128 {
//     fragment rows: f32[8, 64]
//     fragment top: f32[8]
//     let first = block_index(0) * 8
//     copy x[first +: 8, 0 +: 64] -> rows
//     reduce max rows dim 1 -> top
//     parallel (i) over [8] {
//       y[first + i] = top[i] * 0.5
//     }
//   }
//
// A line ends a statement, except inside brackets. Whatever has a default may be left out, and `//` starts a comment.
// Numbers are i32 or f32 unless they name a type, and nothing is converted or simplified. `x[i lanes 4 if mask]` is a
// masked vector access and `&x[i]` an address. Within one expression, `(#1 = a + b)` lets `#1` stand for that node.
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
