// What the printer and the parser agree on: spellings, and what goes without saying.
#pragma once

#include <array>
#include <string_view>

#include "ir/operations.h"
#include "ir/stmt.h"

namespace tile::syntax {

// Indexed by the enumerations.
inline constexpr std::array<std::string_view, 4> kScopeNames = {"global", "shared", "fragment", "local"};
inline constexpr std::array<std::string_view, 4> kAxisNames = {"register", "thread", "block", "offset"};
inline constexpr std::array<std::string_view, 3> kLoopKindNames = {"serial", "pipelined", "vectorized"};
inline constexpr std::array<std::string_view, 3> kCopyModeNames = {"blocking", "async", "bulk"};
inline constexpr std::array<std::string_view, 5> kMemoryOrderNames = {"relaxed", "acquire", "release",
                                                                      "acquire_release", "sequential"};

// Words that no variable or buffer may be called. Every other keyword is told apart by its position.
inline constexpr std::array<std::string_view, 4> kReservedWords = {"true", "false", "if", "lanes"};

struct Infix {
  Op op;
  std::string_view symbol;
  int precedence;  // higher binds tighter; all associate to the left
  bool on_bool = false;
};

inline constexpr int kUnaryPrecedence = 10;
inline constexpr std::array<Infix, 16> kInfix = {{
    {Op::Or, "||", 1, true},
    {Op::And, "&&", 2, true},
    {Op::Equal, "==", 3},
    {Op::NotEqual, "!=", 3},
    {Op::Less, "<", 3},
    {Op::LessEqual, "<=", 3},
    {Op::Or, "|", 4},
    {Op::Xor, "^", 5},
    {Op::And, "&", 6},
    {Op::ShiftLeft, "<<", 7},
    {Op::ShiftRight, ">>", 7},
    {Op::Add, "+", 8},
    {Op::Sub, "-", 8},
    {Op::Mul, "*", 9},
    {Op::Div, "/", 9},
    {Op::Mod, "%", 9},
}};

// All that a variable carries but its name.
struct Facts {
  Type type;
  Bounds bounds;
  bool is_data = false;

  bool operator==(const Facts&) const = default;
};

// These three are what a declaration means when it gives only a type, or no type at all.
Facts facts_of_type(Type type);
Facts facts_of_counter(const Expr& begin, const Expr& end, const Expr& step);
Facts facts_of_point(int64_t extent);
// A `let` without a type has those of its value.
Facts facts_of(const Expr& value);

// The bounds of a hardware index that is written without any.
Bounds hardware_bounds(Op op, int64_t threads);

inline int64_t default_alignment(Scope scope, Scalar scalar) { return scope == Scope::Global ? 16 : byte_size(scalar); }

}  // namespace tile::syntax
