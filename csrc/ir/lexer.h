// The tokens of the IR's text form, and a cursor over them that reports errors by line and column.
#pragma once

#include <cstdint>
#include <limits>
#include <string>
#include <string_view>
#include <vector>

#include "support/error.h"
#include "support/function_ref.h"

namespace tile::syntax {

enum class TokenKind : uint8_t { Word, Number, String, Symbol, LineEnd, End };

struct Token {
  TokenKind kind = TokenKind::End;
  std::string_view text;
  int line = 0;
  int column = 0;
};

class Lexer {
 public:
  // Both views must outlive the lexer.
  Lexer(std::string_view text, std::string_view file);

  const Token& peek(size_t ahead = 0) const;
  const Token& next();
  bool at(std::string_view text, size_t ahead = 0) const { return peek(ahead).text == text; }
  bool accept(std::string_view text);
  void expect(std::string_view text);
  void skip_line_ends();

  // `what` describes the missing token in an error.
  const Token& expect(TokenKind kind, std::string_view what);
  int64_t integer(int64_t min = std::numeric_limits<int64_t>::min(), int64_t max = std::numeric_limits<int64_t>::max());
  int small_integer(int min = 0) { return static_cast<int>(integer(min, std::numeric_limits<int>::max())); }
  std::string string();
  // Items separated by commas, between two symbols.
  void list(std::string_view open, std::string_view close, FunctionRef<void()> item);

  [[noreturn]] void error(const Token& token, std::string_view message) const;
  [[noreturn]] void expected(std::string_view what) const;

 private:
  std::string_view file_;
  std::vector<Token> tokens_;
  size_t position_ = 0;
};

}  // namespace tile::syntax
