#include "ir/lexer.h"

#include <algorithm>
#include <array>
#include <charconv>

namespace tile::syntax {
namespace {

constexpr std::array<std::string_view, 12> kPairs = {"->", "..", "+:", "+=", "<<", ">>",
                                                     "<=", ">=", "==", "!=", "&&", "||"};
constexpr std::string_view kSymbols = "()[]{},:=+-*/%&|^<>!#@'";

bool is_digit(char c) { return c >= '0' && c <= '9'; }
bool is_letter(char c) { return (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z') || c == '_'; }

// Words and numbers may hold a dot before a digit, and numbers a signed exponent.
size_t word_length(std::string_view text) {
  size_t length = 1;
  for (; length < text.size(); ++length) {
    const char c = text[length];
    const bool digit_follows = length + 1 < text.size() && is_digit(text[length + 1]);
    const bool is_exponent_sign = (c == '+' || c == '-') && is_digit(text[0]) && text[length - 1] == 'e';
    if (!is_digit(c) && !is_letter(c) && (!digit_follows || (c != '.' && !is_exponent_sign))) break;
  }
  return length;
}

}  // namespace

Lexer::Lexer(std::string_view text, std::string_view file) : file_(file) {
  int line = 1;
  int open_brackets = 0;
  size_t line_start = 0;
  for (size_t offset = 0; offset < text.size();) {
    const std::string_view rest = text.substr(offset);
    const char c = rest[0];
    Token token{TokenKind::Symbol, rest.substr(0, 1), line, static_cast<int>(offset - line_start) + 1};
    if (c == ' ' || c == '\t' || c == '\r') {
      ++offset;
      continue;
    }
    if (rest.starts_with("//")) {
      offset += std::min(rest.find('\n'), rest.size());
      continue;
    }
    if (c == '\n') {
      token.kind = TokenKind::LineEnd;
      ++line;
      line_start = offset + 1;
    } else if (is_letter(c) || is_digit(c)) {
      token.kind = is_digit(c) ? TokenKind::Number : TokenKind::Word;
      token.text = rest.substr(0, word_length(rest));
    } else if (c == '"') {
      const size_t close = rest.find_first_of("\"\n", 1);
      if (close == std::string_view::npos || rest[close] != '"') error(token, "this string never ends");
      token.kind = TokenKind::String;
      token.text = rest.substr(0, close + 1);
    } else if (std::ranges::find(kPairs, rest.substr(0, 2)) != kPairs.end()) {
      token.text = rest.substr(0, 2);
    } else if (!kSymbols.contains(c)) {
      error(token, format("unexpected character {:#04x}", static_cast<unsigned char>(c)));
    }
    if (c == '(' || c == '[') ++open_brackets;
    if (c == ')' || c == ']') --open_brackets;
    if (token.kind != TokenKind::LineEnd || open_brackets <= 0) tokens_.push_back(token);
    offset += token.text.size();
  }
  tokens_.push_back({TokenKind::End, "", line, static_cast<int>(text.size() - line_start) + 1});
}

const Token& Lexer::peek(size_t ahead) const { return tokens_[std::min(position_ + ahead, tokens_.size() - 1)]; }

const Token& Lexer::next() {
  const Token& token = peek();
  ++position_;
  return token;
}

bool Lexer::accept(std::string_view text) {
  if (!at(text)) return false;
  next();
  return true;
}

void Lexer::expect(std::string_view text) {
  if (!accept(text)) expected(format("'{}'", text));
}

void Lexer::skip_line_ends() {
  while (peek().kind == TokenKind::LineEnd) next();
}

const Token& Lexer::expect(TokenKind kind, std::string_view what) {
  if (peek().kind != kind) expected(what);
  return next();
}

int64_t Lexer::integer(int64_t min, int64_t max) {
  const Token& first = peek();
  std::string digits = accept("-") ? "-" : "";
  digits += expect(TokenKind::Number, "an integer").text;
  int64_t value = 0;
  const auto [end, status] = std::from_chars(digits.data(), digits.data() + digits.size(), value);
  if (status != std::errc() || end != digits.data() + digits.size() || value < min || value > max) {
    error(first, format("{} is not an integer from {} to {}", digits, min, max));
  }
  return value;
}

std::string Lexer::string() {
  const Token& token = expect(TokenKind::String, "text in double quotes");
  std::string result;
  for (std::string_view rest = token.text.substr(1, token.text.size() - 2); !rest.empty();) {
    auto byte = static_cast<unsigned char>(rest[0]);
    const bool is_escape = byte == '\\';
    if (is_escape && (rest.size() < 4 || rest[1] != 'x' ||
                      std::from_chars(&rest[2], rest.data() + 4, byte, 16).ptr != rest.data() + 4)) {
      error(token, "a backslash must be followed by x and two hexadecimal digits");
    }
    result += static_cast<char>(byte);
    rest.remove_prefix(is_escape ? 4 : 1);
  }
  return result;
}

void Lexer::list(std::string_view open, std::string_view close, FunctionRef<void()> item) {
  expect(open);
  if (accept(close)) return;
  item();
  while (accept(",")) item();
  expect(close);
}

void Lexer::error(const Token& token, std::string_view message) const {
  fail("{}:{}:{}: {}", file_, token.line, token.column, message);
}

void Lexer::expected(std::string_view what) const {
  const Token& token = peek();
  if (token.kind == TokenKind::End) error(token, format("expected {}, but the text ends", what));
  if (token.kind == TokenKind::LineEnd) error(token, format("expected {}, but the line ends", what));
  error(token, format("expected {}, found '{}'", what, token.text));
}

}  // namespace tile::syntax
