// Visiting, rewriting and evaluating expressions; declared in expr.h.
#include <algorithm>
#include <bit>
#include <unordered_map>
#include <unordered_set>

#include "ir/expr.h"
#include "support/arithmetic.h"
#include "support/error.h"

namespace tile {
namespace {

// Both walks skip what is older than `oldest`, which cannot hold a variable that new.
class Search {
 public:
  Search(FunctionRef<bool(const Expr&)> predicate, uint64_t oldest) : predicate_(predicate), oldest_(oldest) {}

  bool operator()(const Expr& expr) {
    if (expr->newest_variable < oldest_ || !seen_.insert(expr.get()).second) return false;
    return std::ranges::any_of(expr->args, std::ref(*this)) || predicate_(expr);
  }

 private:
  FunctionRef<bool(const Expr&)> predicate_;
  uint64_t oldest_;
  std::unordered_set<const ExprNode*> seen_;
};

class Rebuild {
 public:
  Rebuild(FunctionRef<Expr(const Expr&)> rewrite, uint64_t oldest) : rewrite_(rewrite), oldest_(oldest) {}

  Expr operator()(const Expr& expr) {
    if (expr->newest_variable < oldest_) return expr;
    if (expr->args.empty()) return rewrite_(expr);
    if (const auto found = done_.find(expr.get()); found != done_.end()) return found->second;
    Exprs args;
    args.reserve(expr->args.size());
    bool changed = false;
    for (const Expr& arg : expr->args) {
      args.push_back((*this)(arg));
      changed |= args.back().get() != arg.get();
    }
    const Expr rebuilt = changed ? with_args(expr, std::move(args)) : expr;
    return done_[expr.get()] = rewrite_(rebuilt);
  }

 private:
  FunctionRef<Expr(const Expr&)> rewrite_;
  uint64_t oldest_;
  std::unordered_map<const ExprNode*, Expr> done_;
};

int64_t divide(Op op, Scalar scalar, int64_t a, int64_t b) {
  const bool remainder = op == Op::Mod || op == Op::TruncMod;
  if (b == 0) return 0;
  const auto unsigned_a = static_cast<uint64_t>(a);
  const auto unsigned_b = static_cast<uint64_t>(b);
  if (!is_signed(scalar)) return static_cast<int64_t>(remainder ? unsigned_a % unsigned_b : unsigned_a / unsigned_b);
  if (b == -1) return remainder ? 0 : static_cast<int64_t>(0 - unsigned_a);
  const int64_t quotient = op == Op::Div || op == Op::Mod ? floor_div(a, b) : a / b;
  return remainder ? static_cast<int64_t>(unsigned_a - static_cast<uint64_t>(quotient) * unsigned_b) : quotient;
}

}  // namespace

void visit(const Expr& expr, FunctionRef<void(const Expr&)> visitor) {
  contains(expr, [&](const Expr& node) {
    visitor(node);
    return false;
  });
}

bool contains(const Expr& expr, FunctionRef<bool(const Expr&)> predicate) { return Search(predicate, 0)(expr); }

Expr transform(const Expr& expr, FunctionRef<Expr(const Expr&)> rewrite) { return Rebuild(rewrite, 0)(expr); }

bool uses(const Expr& expr, const Expr& variable) {
  if (expr->newest_variable <= variable->newest_variable) return expr->newest_variable == variable->newest_variable;
  return Search([&](const Expr& node) { return node.get() == variable.get(); }, variable->newest_variable)(expr);
}

Expr substitute(const Expr& expr, const Exprs& variables, const Exprs& values) {
  uint64_t oldest = std::numeric_limits<uint64_t>::max();
  for (const Expr& variable : variables) oldest = std::min(oldest, variable->newest_variable);
  const auto replace = [&](const Expr& node) {
    if (node->op != Op::Variable) return node;
    for (size_t i = variables.size(); i-- > 0;) {
      if (variables[i].get() == node.get()) return cast(node->type.scalar, values[i]);
    }
    return node;
  };
  return Rebuild(replace, oldest)(expr);
}

int64_t evaluate(Op op, Scalar scalar, int64_t a, int64_t b) {
  const auto unsigned_a = static_cast<uint64_t>(a);
  const auto unsigned_b = static_cast<uint64_t>(b);
  const auto wrapped = [&](uint64_t bits) { return wrap_to(scalar, static_cast<int64_t>(bits)); };
  const int unused_bits = 64 - 8 * byte_size(scalar);
  const bool less = is_signed(scalar) ? a < b : unsigned_a < unsigned_b;
  switch (op) {
    case Op::Add: return wrapped(unsigned_a + unsigned_b);
    case Op::Sub: return wrapped(unsigned_a - unsigned_b);
    case Op::Mul: return wrapped(unsigned_a * unsigned_b);
    case Op::Div:
    case Op::Mod:
    case Op::TruncDiv:
    case Op::TruncMod: return wrap_to(scalar, divide(op, scalar, a, b));
    case Op::Min: return less ? a : b;
    case Op::Max: return less ? b : a;
    case Op::And: return a & b;
    case Op::Or: return a | b;
    case Op::Xor: return a ^ b;
    case Op::ShiftLeft: return wrapped(unsigned_a << (b & 63));
    case Op::ShiftRight: return is_signed(scalar) ? a >> (b & 63) : wrapped(unsigned_a >> (b & 63));
    case Op::PopCount: return std::popcount(unsigned_a << unused_bits);
    case Op::LeadingZeros: return std::min(std::countl_zero(unsigned_a << unused_bits), 64 - unused_bits);
    case Op::Equal: return a == b ? 1 : 0;
    case Op::NotEqual: return a != b ? 1 : 0;
    case Op::Less: return less ? 1 : 0;
    case Op::LessEqual: return less || a == b ? 1 : 0;
    default: internal_error(format("{} is not an integer operation", name_of(op)));
  }
}

int64_t evaluate(const Expr& expr, FunctionRef<int64_t(const Expr&)> leaf) {
  const auto operand = [&](size_t i) { return evaluate(expr->args[i], leaf); };
  const Scalar scalar = expr->type.scalar;
  if (expr->op == Op::Constant) return expr->integer;
  if (expr->args.empty()) return leaf(expr);
  switch (expr->op) {
    case Op::Cast: return scalar == Scalar::Bool ? static_cast<int64_t>(operand(0) != 0) : wrap_to(scalar, operand(0));
    case Op::Bitcast: return wrap_to(scalar, operand(0));
    case Op::Select: return operand(operand(0) != 0 ? 1 : 2);
    case Op::Not: return operand(0) ^ 1;
    case Op::PopCount:
    case Op::LeadingZeros: return evaluate(expr->op, scalar, operand(0), 0);
    default:
      ensure(expr->args.size() == 2, "only integer arithmetic can be evaluated");
      return evaluate(expr->op, expr->args[0]->type.scalar, operand(0), operand(1));
  }
}

}  // namespace tile
