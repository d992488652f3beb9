#include "ir/expr_parser.h"

#include <algorithm>
#include <bit>
#include <charconv>
#include <cmath>

namespace tile::syntax {
namespace {

constexpr int kMaxLanes = 1 << 16;

template <class Number, class... Base>
bool read_all(std::string_view text, Number& value, Base... base) {
  const auto [end, status] = std::from_chars(text.data(), text.data() + text.size(), value, base...);
  return status == std::errc() && end == text.data() + text.size();
}

std::string too_deep() {
  return format("this expression is more than {} levels deep. Split it with let", kMaxExprDepth);
}

}  // namespace

Expr ExprParser::expr() {
  if (!labels_.empty()) labels_ = {};
  if (!depths_.empty()) depths_ = {};
  return infix(0);
}

Type ExprParser::type() {
  const Token& token = in_.expect(TokenKind::Word, "a type");
  const size_t cross = token.text.find('x');
  const std::optional<Scalar> scalar = scalar_named(token.text.substr(0, cross));
  int lanes = 1;
  if (!scalar || (cross != std::string_view::npos && !read_all(token.text.substr(cross + 1), lanes)) || lanes < 1 ||
      lanes > kMaxLanes) {
    in_.error(token, format("'{}' is not a type", token.text));
  }
  return {*scalar, lanes};
}

Scalar ExprParser::scalar() {
  const Token& token = in_.peek();
  const Type result = type();
  if (result.lanes != 1) in_.error(token, format("'{}' is not a scalar type", token.text));
  return result.scalar;
}

void ExprParser::range(Bounds& bounds) {
  bounds.min = in_.integer();
  in_.expect("..");
  bounds.max = in_.integer(bounds.min);
}

Buffer ExprParser::buffer() {
  const Token& name = in_.expect(TokenKind::Word, "a buffer");
  const Buffer* found = buffers.find(name.text);
  if (found == nullptr) in_.error(name, format("no buffer '{}' is declared", name.text));
  return *found;
}

Expr ExprParser::infix(int min_precedence) {
  Expr left = unary();
  while (true) {
    const Token& token = in_.peek();
    const bool is_mirrored = token.text == ">" || token.text == ">=";
    const std::string_view mirror = token.text == ">" ? "<" : "<=";
    const auto* found = std::ranges::find(kInfix, is_mirrored ? mirror : token.text, &Infix::symbol);
    if (found == kInfix.end() || found->precedence < min_precedence) return left;
    in_.next();
    const Expr right = infix(found->precedence + 1);
    left = operation(token, found->op, is_mirrored ? Exprs{right, left} : Exprs{left, right});
  }
}

Expr ExprParser::unary() {
  const Token& token = in_.peek();
  if (++nesting_ > kMaxExprDepth) in_.error(token, too_deep());
  Expr result = in_.accept("!") ? operation(token, Op::Not, {unary()}) : primary();
  --nesting_;
  return result;
}

Expr ExprParser::primary() {
  const Token& token = in_.peek();
  if (token.kind == TokenKind::Number || in_.at("-") || in_.at("'", 1)) return literal();
  if (in_.at("&")) return address();
  if (in_.at("#")) return label();
  if (in_.accept("(")) {
    Expr inner = infix(0);
    in_.expect(")");
    return inner;
  }
  if (token.kind != TokenKind::Word) in_.expected("an expression");
  if (in_.at("true") || in_.at("false")) return in_.next().text == "true";
  if (in_.at("(", 1)) return call();
  if (in_.at("[", 1)) return load();
  const Expr* variable = variables.find(in_.next().text);
  if (variable == nullptr) in_.error(token, format("no variable '{}' is in scope", token.text));
  return *variable;
}

Expr ExprParser::label() {
  const Token& token = in_.next();
  const int64_t number = in_.integer(0);
  if (in_.accept("=")) {
    const Expr value = infix(0);
    if (!labels_.emplace(number, value).second) in_.error(token, format("#{} is defined twice", number));
  }
  const auto found = labels_.find(number);
  if (found == labels_.end()) in_.error(token, format("#{} is not defined earlier in this expression", number));
  return found->second;
}

Expr ExprParser::literal() {
  const Token& token = in_.peek();
  // The type decides how the digits are read, and comes after them.
  const size_t digits = in_.at("-") ? 1 : 0;
  const bool is_typed = in_.at("'", digits + 1);
  const bool looks_real = in_.peek(digits).text.find_first_of(".e") != std::string_view::npos;
  const Scalar implied = looks_real ? Scalar::F32 : Scalar::I32;
  ExprNode node{.type = is_typed ? scalar_named(in_.peek(digits + 2).text).value_or(implied) : implied};
  if (is_float(node.type.scalar)) {
    node.real = real(node.type.scalar);
  } else {
    node.integer = in_.integer();
    if (wrap_to(node.type.scalar, node.integer) != node.integer) {
      in_.error(token, format("{} does not fit in {}", node.integer, name_of(node.type.scalar)));
    }
  }
  if (in_.accept("'")) scalar();
  return make_node(std::move(node));
}

double ExprParser::real(Scalar scalar) {
  const bool is_negative = in_.accept("-");
  const Token& token = in_.next();
  double value = 0;
  bool is_valid = false;
  if (uint64_t bits = 0; token.text.starts_with("0x")) {
    is_valid = read_all(token.text.substr(2), bits, 16) && std::isnan(std::bit_cast<double>(bits));
    value = std::bit_cast<double>(bits);
  } else if (token.text == "nan") {
    is_valid = true;
    value = std::numeric_limits<double>::quiet_NaN();
  } else if (scalar == Scalar::F64) {
    is_valid = read_all(token.text, value);
  } else {
    float narrow = 0;
    is_valid = read_all(token.text, narrow);
    value = round_to(scalar, narrow);
  }
  if (!is_valid) in_.error(token, format("'{}' is not a number of type {}", token.text, name_of(scalar)));
  return is_negative ? -value : value;
}

Expr ExprParser::load() {
  const Token& token = in_.peek();
  ExprNode node{.op = Op::Load, .args = {true}, .buffer = buffer()};
  node.type = node.buffer->scalar;
  in_.expect("[");
  if (!in_.at("]") && !in_.at("lanes") && !in_.at("if")) {
    node.args.push_back(infix(0));
    while (in_.accept(",")) node.args.push_back(infix(0));
  }
  if (in_.accept("lanes")) node.type.lanes = static_cast<int>(in_.integer(1, kMaxLanes));
  if (in_.accept("if")) node.args[0] = infix(0);
  in_.expect("]");
  return finish(token, std::move(node));
}

Expr ExprParser::address() {
  const Token& token = in_.next();
  ExprNode node{.op = Op::AddressOf, .buffer = buffer()};
  node.type = node.buffer->scope == Scope::Global ? Scalar::I64 : Scalar::I32;
  in_.list("[", "]", [&] { node.args.push_back(infix(0)); });
  return finish(token, std::move(node));
}

Expr ExprParser::call() {
  const Token& name = in_.next();
  const std::optional<Scalar> cast_to = scalar_named(name.text);
  const Op op = cast_to ? Op::Cast : op_named(name.text).value_or(Op::Constant);
  if (is_hardware_index(op)) return hardware_index(op);
  if (op <= Op::Cast && !cast_to) in_.error(name, format("'{}' is not an operation", name.text));
  if (op == Op::Select || op == Op::Concat || op >= Op::Add) {
    Exprs args;
    in_.list("(", ")", [&] { args.push_back(infix(0)); });
    return operation(name, op, std::move(args));
  }

  in_.expect("(");
  ExprNode node{.op = op, .args = {infix(0)}};
  node.type = node.args[0]->type;
  if (cast_to) {
    node.type.scalar = *cast_to;
  } else if (op == Op::Bitcast) {
    in_.expect(",");
    node.type = type();
  } else {
    if (op == Op::Slice) {
      in_.expect(",");
      node.integer = in_.integer(0, kMaxLanes);
    }
    in_.expect(",");
    node.type.lanes = static_cast<int>(in_.integer(1, kMaxLanes));
  }
  in_.expect(")");
  return finish(name, std::move(node));
}

Expr ExprParser::hardware_index(Op op) {
  ExprNode node{.op = op, .type = op == Op::Elected ? Scalar::Bool : Scalar::I32};
  node.bounds = hardware_bounds(op, threads);
  in_.expect("(");
  if (op == Op::BlockIndex) node.integer = in_.integer(0, 2);
  if (!in_.at(")")) {
    if (op == Op::BlockIndex) in_.expect(",");
    range(node.bounds);
    if (in_.accept("by")) node.bounds.multiple_of = in_.integer(1);
  }
  in_.expect(")");
  return make_node(std::move(node));
}

Expr ExprParser::operation(const Token& token, Op op, Exprs args) {
  const size_t wanted = arity(op);
  if (op == Op::Concat ? args.empty() : args.size() != wanted) {
    in_.error(token, format("{} takes {} operand{}, not {}", token.text, wanted, wanted == 1 ? "" : "s", args.size()));
  }
  Type type = args.back()->type;
  if (is_comparison(op)) type.scalar = Scalar::Bool;
  if (op == Op::Concat) {
    type.lanes = 0;
    for (const Expr& part : args) {
      type.lanes += part->type.lanes;
      if (type.lanes > kMaxLanes) in_.error(token, format("a vector has at most {} lanes", kMaxLanes));
    }
  }
  return finish(token, {.op = op, .type = type, .args = std::move(args)});
}

// Chains of operators and labels grow deep without any nesting in the text.
Expr ExprParser::finish(const Token& token, ExprNode node) {
  int depth = 1;
  for (const Expr& arg : node.args) {
    if (!arg->args.empty()) depth = std::max(depth, depths_[arg.get()] + 1);
  }
  if (depth > kMaxExprDepth) in_.error(token, too_deep());
  Expr result = make_node(std::move(node));
  depths_[result.get()] = depth;
  return result;
}

}  // namespace tile::syntax
