#include "ir/expr.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <bit>

#include "ir/bounds.h"
#include "ir/buffer.h"
#include "ir/operations.h"
#include "ir/simplify.h"
#include "support/error.h"

namespace tile {
namespace {

constexpr auto kOpNames = std::to_array<std::string_view>(
    {"constant",      "variable",  "thread_index", "wave_index", "block_index", "cluster_index",
     "cluster_rank",  "elected",   "load",         "address_of", "cast",        "bitcast",
     "select",        "concat",    "slice",        "splat",      "add",         "sub",
     "mul",           "div",       "mod",          "trunc_div",  "trunc_mod",   "min",
     "max",           "and",       "or",           "xor",        "shift_left",  "shift_right",
     "equal",         "not_equal", "less",         "less_equal", "not",         "pop_count",
     "leading_zeros", "neg",       "abs",          "floor",      "ceil",        "round",
     "trunc",         "sqrt",      "rsqrt",        "exp",        "exp2",        "expm1",
     "log",           "log2",      "log1p",        "sin",        "cos",         "tanh",
     "erf",           "tan",       "asin",         "acos",       "atan",        "sinh",
     "cosh",          "asinh",     "acosh",        "atanh",      "exp10",       "log10",
     "erfc",          "pow",       "atan2",        "fmod",       "copy_sign",   "fma",
     "fast_exp2",     "fast_log2", "fast_tanh",    "fast_div",   "exchange"});
static_assert(kOpNames.size() == static_cast<size_t>(Op::Exchange) + 1);

constexpr int64_t kMostBlocks = std::numeric_limits<int32_t>::max();

bool is_leaf(Op op) { return op >= Op::Variable && op <= Op::Elected; }

bool derives_data(const ExprNode& node) {
  if (node.op == Op::Load || node.op == Op::AddressOf || node.op == Op::Bitcast) return true;
  if (!is_index_type(node.type.scalar) && node.type.scalar != Scalar::Bool) return true;
  return std::ranges::any_of(node.args, [](const Expr& arg) { return arg->is_data; });
}

uint64_t mix(uint64_t hash, uint64_t value) { return (std::rotl(hash, 23) ^ value) * 0x9E3779B97F4A7C15; }

Expr hardware_index(Op op, int64_t count, int dim = 0) {
  if (count == 1) return 0;
  return make_node({.op = op, .type = Scalar::I32, .integer = dim, .bounds = {0, count - 1}});
}

bool is_literal(const Expr& e) { return e->op == Op::Constant && (e->type == Scalar::I32 || e->type == Scalar::F64); }

// The type that the operands agree on: literals yield to the others, and i32 to i64.
Scalar common_scalar(Op op, const Exprs& args, size_t first) {
  std::optional<Scalar> firm;
  Scalar of_literals = Scalar::I32;
  for (size_t i = first; i < args.size(); ++i) {
    const Scalar scalar = args[i]->type.scalar;
    if (is_literal(args[i])) {
      of_literals = std::max(of_literals, scalar);
    } else if (!firm || (is_index_type(*firm) && is_index_type(scalar))) {
      firm = std::max(firm.value_or(scalar), scalar);
    } else if (*firm != scalar) {
      fail("{}: the operands are {} and {}; cast one of them", name_of(op), name_of(*firm), name_of(scalar));
    }
  }
  if (firm && is_float(of_literals) && !is_float(*firm)) {
    fail("{}: a real number beside {}; cast that operand", name_of(op), name_of(*firm));
  }
  return firm.value_or(of_literals);
}

Expr converted(Scalar scalar, const Expr& value) {
  if (!is_literal(value)) return cast(scalar, value);
  return value->type == Scalar::F64 ? real_constant(scalar, value->real) : constant(scalar, value->integer);
}

}  // namespace

bool accepts(Op op, Scalar scalar) {
  if (op == Op::Exchange) return false;
  if (op == Op::Select || is_comparison(op)) return true;
  if (op == Op::Not) return scalar == Scalar::Bool;
  if (op >= Op::FastExp2) return is_float(scalar) && scalar != Scalar::F64;
  if (op >= Op::Neg) return is_float(scalar);
  if (op >= Op::And && op <= Op::Xor) return !is_float(scalar);
  if ((op >= Op::Mod && op <= Op::TruncMod) || op >= Op::ShiftLeft) return is_integer(scalar);
  return scalar != Scalar::Bool;
}

size_t arity(Op op) {
  if (op == Op::Select || op == Op::Fma) return 3;
  return (op >= Op::Add && op <= Op::LessEqual) || (op >= Op::Pow && op <= Op::CopySign) || op == Op::FastDiv ? 2 : 1;
}

std::string_view name_of(Op op) { return kOpNames[static_cast<size_t>(op)]; }

std::optional<Op> op_named(std::string_view name) {
  const auto* const found = std::ranges::find(kOpNames, name);
  return found == kOpNames.end() ? std::nullopt : std::optional(static_cast<Op>(found - kOpNames.begin()));
}

Expr::Expr(double value) : Expr(real_constant(Scalar::F64, value)) {}

Expr Expr::literal(int64_t value, bool is_bool) {
  if (is_bool) return constant(Scalar::Bool, value);
  return constant(value == wrap_to(Scalar::I32, value) ? Scalar::I32 : Scalar::I64, value);
}

Expr make_node(ExprNode node) {
  static std::atomic<uint64_t> variables = 0;
  if (is_leaf(node.op)) {
    const Bounds whole = bounds_of(node.type.scalar);
    node.bounds.min = std::max(node.bounds.min, whole.min);
    node.bounds.max = std::min(node.bounds.max, whole.max);
  } else {
    node.is_data = derives_data(node);
    node.bounds = derive_bounds(node);
  }
  node.newest_variable = node.op == Op::Variable ? ++variables : 0;
  node.hash = mix(mix(static_cast<uint64_t>(node.op) + 1, node.integer), node.newest_variable);
  node.hash = mix(node.hash, std::bit_cast<uint64_t>(node.real) ^ std::bit_cast<uintptr_t>(node.buffer.get()));
  for (const Expr& arg : node.args) {
    node.newest_variable = std::max(node.newest_variable, arg->newest_variable);
    node.hash = mix(node.hash, arg->hash);
  }
  return Expr(std::make_shared<const ExprNode>(std::move(node)));
}

Expr constant(Scalar scalar, int64_t value) {
  if (is_float(scalar)) return real_constant(scalar, static_cast<double>(value));
  return make_node({.op = Op::Constant, .type = scalar, .integer = wrap_to(scalar, value)});
}

Expr real_constant(Scalar scalar, double value) {
  ensure(is_float(scalar), "a real constant needs a floating-point type");
  return make_node({.op = Op::Constant, .type = scalar, .real = round_to(scalar, value)});
}

Expr zero(Type type) { return splat(constant(type.scalar, 0), type.lanes); }

Expr variable(std::string name, Scalar scalar, Bounds bounds) {
  bounds.multiple_of = std::max<int64_t>(bounds.multiple_of, 1);
  return make_node({.op = Op::Variable, .type = scalar, .name = std::move(name), .bounds = bounds});
}

Expr data_variable(std::string name, Type type) {
  return make_node({.op = Op::Variable, .type = type, .name = std::move(name), .is_data = true});
}

Expr variable_for(std::string name, const Expr& value) {
  Bounds bounds = value->bounds;
  bounds.multiple_of = std::max<int64_t>(bounds.multiple_of, 1);
  return make_node(
      {.op = Op::Variable, .type = value->type, .name = std::move(name), .bounds = bounds, .is_data = value->is_data});
}

Expr thread_index(int64_t threads) { return hardware_index(Op::ThreadIndex, threads); }
Expr wave_index(int64_t waves) { return hardware_index(Op::WaveIndex, waves); }
Expr block_index(int dim) { return hardware_index(Op::BlockIndex, kMostBlocks, dim); }
Expr cluster_index() { return hardware_index(Op::ClusterIndex, kMostBlocks); }
Expr cluster_rank(int64_t cluster_size) { return hardware_index(Op::ClusterRank, cluster_size); }
Expr elected() { return make_node({.op = Op::Elected, .type = Scalar::Bool}); }

Expr apply(Op op, Exprs args) {
  ensure(op == Op::Select || op >= Op::Add, "apply takes arithmetic operations");
  if (args.size() != arity(op)) fail("{} takes {} operands, not {}", name_of(op), arity(op), args.size());
  const size_t first = op == Op::Select ? 1 : 0;
  if (first == 1 && args[0]->type.scalar != Scalar::Bool) {
    fail("select: the condition is {}, not bool", to_string(args[0]->type));
  }
  const Scalar scalar = common_scalar(op, args, first);
  if (!accepts(op, scalar)) fail("{} is not defined on {}", name_of(op), name_of(scalar));
  const bool widens = is_narrow_float(scalar) && op != Op::Select;
  int lanes = 1;
  for (const Expr& arg : args) lanes = std::max(lanes, arg->type.lanes);
  for (size_t i = 0; i < args.size(); ++i) {
    if (i >= first && args[i]->type.scalar != scalar) args[i] = converted(scalar, args[i]);
    if (widens) args[i] = cast(Scalar::F32, args[i]);
    if (args[i]->type.lanes != lanes) args[i] = splat(args[i], lanes);
  }
  const Type type = is_comparison(op) ? Type(Scalar::Bool, lanes) : args.back()->type;
  const Expr result = simplify({.op = op, .type = type, .args = std::move(args)});
  return widens && !is_comparison(op) ? cast(scalar, result) : result;
}

Expr cast(Scalar scalar, const Expr& value) {
  if (value->type.scalar == scalar) return value;
  return simplify({.op = Op::Cast, .type = {scalar, value->type.lanes}, .args = {value}});
}

Expr bitcast(Type type, const Expr& value) {
  if (type.bytes() != value->type.bytes() || (type.scalar == Scalar::Bool) != (value->type.scalar == Scalar::Bool)) {
    fail("bitcast: {} and {} differ in size", to_string(value->type), to_string(type));
  }
  return simplify({.op = Op::Bitcast, .type = type, .args = {value}});
}

Expr concat(const Exprs& parts) {
  Type type(parts.at(0)->type.scalar, 0);
  for (const Expr& part : parts) {
    ensure(part->type.scalar == type.scalar, "the parts of a vector have one type");
    type.lanes += part->type.lanes;
  }
  return simplify({.op = Op::Concat, .type = type, .args = parts});
}

Expr slice(const Expr& vector, int first, int lanes) {
  ensure(first >= 0 && lanes > 0 && first + lanes <= vector->type.lanes, "a slice lies inside its vector");
  return simplify({.op = Op::Slice, .type = {vector->type.scalar, lanes}, .args = {vector}, .integer = first});
}

Expr splat(const Expr& value, int lanes) {
  if (value->type.lanes == lanes) return value;
  if (value->type.lanes != 1) fail("a value of {} lanes stands beside one of {}", value->type.lanes, lanes);
  return make_node({.op = Op::Splat, .type = {value->type.scalar, lanes}, .args = {value}});
}

Expr load(const Buffer& buffer, const Exprs& indices, const Expr& mask, int lanes) {
  Exprs args = {mask};
  args.append_range(indices);
  return simplify({.op = Op::Load, .type = {buffer->scalar, lanes}, .args = std::move(args), .buffer = buffer});
}

Expr address_of(const Buffer& buffer, const Exprs& indices) {
  const Scalar scalar = buffer->scope == Scope::Global ? Scalar::I64 : Scalar::I32;
  return make_node({.op = Op::AddressOf, .type = scalar, .args = indices, .buffer = buffer});
}

Expr with_args(const Expr& expr, Exprs args) {
  if (expr->args.empty()) return expr;
  if (expr->op == Op::Select || expr->op >= Op::Add) return apply(expr->op, std::move(args));
  if (expr->op == Op::Cast) return cast(expr->type.scalar, args[0]);
  return simplify(
      {.op = expr->op, .type = expr->type, .args = std::move(args), .integer = expr->integer, .buffer = expr->buffer});
}

Expr operator+(const Expr& a, const Expr& b) { return apply(Op::Add, {a, b}); }
Expr operator-(const Expr& a, const Expr& b) { return apply(Op::Sub, {a, b}); }
Expr operator*(const Expr& a, const Expr& b) { return apply(Op::Mul, {a, b}); }
Expr operator/(const Expr& a, const Expr& b) { return apply(Op::Div, {a, b}); }
Expr operator%(const Expr& a, const Expr& b) { return apply(Op::Mod, {a, b}); }
Expr operator^(const Expr& a, const Expr& b) { return apply(Op::Xor, {a, b}); }
Expr operator<(const Expr& a, const Expr& b) { return apply(Op::Less, {a, b}); }
Expr operator<=(const Expr& a, const Expr& b) { return apply(Op::LessEqual, {a, b}); }
Expr operator>(const Expr& a, const Expr& b) { return b < a; }
Expr operator>=(const Expr& a, const Expr& b) { return b <= a; }
Expr operator&&(const Expr& a, const Expr& b) { return apply(Op::And, {a, b}); }
Expr operator||(const Expr& a, const Expr& b) { return apply(Op::Or, {a, b}); }
Expr operator!(const Expr& a) { return apply(Op::Not, {a}); }
Expr operator-(const Expr& a) { return is_float(a->type.scalar) ? apply(Op::Neg, {a}) : Expr(0) - a; }
Expr equal(const Expr& a, const Expr& b) { return apply(Op::Equal, {a, b}); }
Expr minimum(const Expr& a, const Expr& b) { return apply(Op::Min, {a, b}); }
Expr maximum(const Expr& a, const Expr& b) { return apply(Op::Max, {a, b}); }
Expr ceil_div(const Expr& a, const Expr& b) { return (a + (b - 1)) / b; }

Expr select(const Expr& condition, const Expr& then, const Expr& otherwise) {
  return apply(Op::Select, {condition, then, otherwise});
}

std::optional<int64_t> as_integer(const Expr& expr) {
  return expr->op == Op::Constant && !is_float(expr->type.scalar) ? std::optional(expr->integer) : std::nullopt;
}

bool same(const Expr& a, const Expr& b) {
  if (a.get() == b.get()) return true;
  return a->hash == b->hash && a->op == b->op && a->op != Op::Variable && a->type == b->type &&
         a->integer == b->integer && std::bit_cast<uint64_t>(a->real) == std::bit_cast<uint64_t>(b->real) &&
         a->buffer == b->buffer && std::ranges::equal(a->args, b->args, same);
}

}  // namespace tile
