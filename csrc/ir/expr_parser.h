// The half of the parser that reads expressions, and knows the names in scope.
#pragma once

#include <string_view>
#include <unordered_map>
#include <vector>

#include "ir/lexer.h"
#include "ir/syntax.h"

namespace tile::syntax {

// Everything that walks the IR recurses, so the depth of a text is limited to what any stack holds.
inline constexpr int kMaxExprDepth = 400;
inline constexpr int kMaxBlockDepth = 100;

// The variables, or the buffers, that a text may name at some point.
template <class Item>
class SymbolTable {
 public:
  const Item* find(std::string_view name) const {
    const auto found = items_.find(name);
    return found == items_.end() ? nullptr : &found->second;
  }

  void declare(const Lexer& in, const Token& name, const Item& item) {
    if (!items_.emplace(name.text, item).second) in.error(name, format("'{}' is already declared", name.text));
    order_.push_back(name.text);
  }

  size_t open_scope() const { return order_.size(); }
  void close_scope(size_t scope) {
    for (; order_.size() > scope; order_.pop_back()) items_.erase(order_.back());
  }

 private:
  std::unordered_map<std::string_view, Item> items_;
  std::vector<std::string_view> order_;
};

class ExprParser {
 public:
  explicit ExprParser(Lexer& in) : in_(in) {}

  Expr expr();
  Type type();
  Scalar scalar();
  // "min..max", into `bounds`.
  void range(Bounds& bounds);
  Buffer buffer();

  SymbolTable<Expr> variables;
  SymbolTable<Buffer> buffers;
  int threads = 1;  // of the kernel being read

 private:
  Expr infix(int min_precedence);
  Expr unary();
  Expr primary();
  Expr label();
  Expr literal();
  double real(Scalar scalar);
  Expr load();
  Expr address();
  Expr call();
  Expr hardware_index(Op op);
  Expr operation(const Token& token, Op op, Exprs args);
  Expr finish(const Token& token, ExprNode node);

  Lexer& in_;
  int nesting_ = 0;
  // Both describe the expression being read.
  std::unordered_map<int64_t, Expr> labels_;
  std::unordered_map<const ExprNode*, int> depths_;
};

}  // namespace tile::syntax
