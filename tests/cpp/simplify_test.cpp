#include <gmock/gmock.h>

#include <algorithm>
#include <array>
#include <random>

#include "ir/bounds.h"
#include "ir/operations.h"
#include "ir/text.h"

namespace tile {
namespace {

using Wide = __int128;

constexpr size_t kPoints = 24;
using Values = std::array<int64_t, kPoints>;

// The operation on whole numbers, written without the evaluator under test.
Wide exactly(Op op, Wide a, Wide b) {
  const auto remainder = [&] { return (a % b + b) % b; };
  switch (op) {
    case Op::Add: return a + b;
    case Op::Sub: return a - b;
    case Op::Mul: return a * b;
    case Op::Div: return (a - remainder()) / b;
    case Op::Mod: return remainder();
    case Op::TruncDiv: return a / b;
    case Op::TruncMod: return a % b;
    case Op::Min: return std::min(a, b);
    case Op::Max: return std::max(a, b);
    case Op::And: return a & b;
    case Op::Or: return a | b;
    case Op::Xor: return a ^ b;
    case Op::ShiftLeft: return a * (Wide{1} << b);
    case Op::ShiftRight: return a >> b;
    case Op::Equal: return a == b ? 1 : 0;
    case Op::NotEqual: return a != b ? 1 : 0;
    case Op::Less: return a < b ? 1 : 0;
    default: return a <= b ? 1 : 0;
  }
}

// Grows expressions from a few variables, knowing what each should be at some points.
class Fuzzer {
 public:
  Fuzzer(uint32_t seed, bool with_data) : random_(seed), with_data_(with_data) {
    for (int i = 0; i < 4; ++i) add_index(i == 0 ? Scalar::I64 : Scalar::I32);
    if (!with_data) return;
    for (const Scalar scalar : {Scalar::I32, Scalar::I32, Scalar::I64}) add_data(scalar);
  }

  // Adds one expression, and says how it is wrong if it is.
  std::string grow() {
    const Term a = recent();
    const Scalar scalar = a.expr->type.scalar;
    if (below(12) == 0) {
      const Scalar to =
          with_data_ && below(3) == 0 ? pick({Scalar::U8, Scalar::I16, Scalar::U32}) : pick({Scalar::I32, Scalar::I64});
      return add(cast(to, a.expr), Op::Cast, {a}, to, [&](size_t i) { return a.values[i]; });
    }
    const Op op = pick({Op::Add,  Op::Add,       Op::Add,      Op::Add,       Op::Sub,       Op::Sub, Op::Mul, Op::Mul,
                        Op::Mul,  Op::Div,       Op::Div,      Op::Div,       Op::Mod,       Op::Mod, Op::Mod, Op::Less,
                        Op::Less, Op::LessEqual, Op::Equal,    Op::NotEqual,  Op::Min,       Op::Max, Op::And, Op::Or,
                        Op::Xor,  Op::TruncDiv,  Op::TruncMod, Op::ShiftLeft, Op::ShiftRight});
    const bool divides = op >= Op::Div && op <= Op::TruncMod;
    const bool shifts = op == Op::ShiftLeft || op == Op::ShiftRight;
    Term b = below(10) < (divides || op == Op::Mul ? 8 : 3) ? number(scalar) : of_type(scalar);
    if (shifts) b = fixed(scalar, below(8));
    if (divides && std::ranges::contains(b.values, 0)) return "";
    const Expr result = apply(op, {a.expr, b.expr});
    const auto value = [&](size_t i) { return exactly(op, a.values[i], b.values[i]); };
    if (!is_comparison(op)) return add(result, op, {a, b}, scalar, value);
    const Term then = of_type(scalar);
    const Term otherwise = of_type(scalar);
    const std::string fault = add(result, op, {a, b}, Scalar::Bool, value);
    terms_.pop_back();
    return fault + add(select(result, then.expr, otherwise.expr), Op::Select, {then, otherwise}, scalar,
                       [&](size_t i) { return (value(i) != 0 ? then : otherwise).values[i]; });
  }

 private:
  struct Term {
    Expr expr;
    Values values;
    double written_out = 0;  // the most that a sum or product reaches in any order

    double magnitude() const {
      const auto [min, max] = std::ranges::minmax(values);
      return std::max({written_out, -static_cast<double>(min), static_cast<double>(max)});
    }
  };

  int64_t below(int64_t count) { return static_cast<int64_t>(random_() % count); }
  template <class Item>
  Item pick(std::initializer_list<Item> items) {
    return items.begin()[below(std::ssize(items))];
  }

  void add_index(Scalar scalar) {
    const int64_t step = pick({1, 1, 1, 2, 3, 8, 64});
    const int64_t first = pick({0, 0, 0, 1, -1, -40});
    const int64_t count = pick({1, 2, 4, 8, 11, 32, 128, 1000, 1 << 22});
    Term term{variable(format("i{}", terms_.size()), scalar, {first * step, (first + count - 1) * step, step})};
    for (int64_t& value : term.values)
      value = (first + pick({int64_t{0}, count - 1, below(count), below(count)})) * step;
    terms_.push_back(term);
    ++variables_;
  }

  void add_data(Scalar scalar) {
    Term term{data_variable(format("d{}", terms_.size()), scalar)};
    const Bounds whole = bounds_of(scalar);
    for (int64_t& value : term.values) {
      value = pick({whole.min + below(3), whole.max - below(3), below(9) - 4, wrap_to(scalar, below(INT64_MAX))});
    }
    terms_.push_back(term);
    ++variables_;
  }

  static Term fixed(Scalar scalar, int64_t value) {
    Term term{constant(scalar, value)};
    term.values.fill(wrap_to(scalar, value));
    return term;
  }

  Term number(Scalar scalar) {
    if (with_data_ && below(6) == 0)
      return fixed(scalar, pick<int64_t>({INT32_MAX, INT32_MIN, 1 << 30, 0x9E3779B9, INT64_MIN, INT64_MAX}));
    return fixed(scalar, pick({0, 1, 2, 2, 3, 4, 4, 6, 8, 8, 11, 16, 32, 64, 100, 176, -1, -2, -8}));
  }

  const Term& recent() { return terms_[below(2) == 0 ? terms_.size() - 1 : below(std::ssize(terms_))]; }

  Term of_type(Scalar scalar) {
    for (int attempt = 0; attempt < 8; ++attempt) {
      if (const Term& term = terms_[below(std::ssize(terms_))]; term.expr->type == scalar) return term;
    }
    return number(scalar);
  }

  int64_t evaluate_at(const Expr& expr, size_t point) const {
    return evaluate(expr, [&](const Expr& variable) {
      return std::ranges::find(terms_, variable.get(), [](const Term& term) { return term.expr.get(); })->values[point];
    });
  }

  // Index arithmetic that breaks its promise not to overflow is left out.
  std::string add(const Expr& expr, Op op, const std::vector<Term>& operands, Scalar scalar,
                  FunctionRef<Wide(size_t)> exact) {
    Term term{expr};
    const double a = operands.front().magnitude();
    const double b = operands.back().magnitude();
    term.written_out = op == Op::Add || op == Op::Sub ? a + b : std::max({a, b, op == Op::Mul ? a * b : 0});
    const bool is_index = is_index_type(scalar) && !expr->is_data;
    if (is_index && term.written_out >= static_cast<double>(bounds_of(scalar).max)) return "";
    for (size_t i = 0; i < kPoints; ++i) {
      term.values[i] = wrap_to(scalar, static_cast<int64_t>(exact(i)));
      if (is_index && term.values[i] != exact(i)) return "";
    }
    terms_.push_back(term);
    const Bounds& bounds = expr->bounds;
    for (size_t i = 0; i < kPoints; ++i) {
      const int64_t wanted = term.values[i];
      const bool divisible = bounds.multiple_of == 0 ? wanted == 0 : wanted % bounds.multiple_of == 0;
      if (evaluate_at(expr, i) == wanted && bounds.min <= wanted && wanted <= bounds.max && divisible) continue;
      std::string fault = format("{} in {}..{} by {} is {}, but should be {}: {} of", print(expr), bounds.min,
                                 bounds.max, bounds.multiple_of, evaluate_at(expr, i), wanted, name_of(op));
      for (const Term& operand : operands) fault += format("\n  {}", print(operand.expr));
      for (size_t v = 0; v < variables_; ++v)
        fault += format("\n  {} = {}", print(terms_[v].expr), terms_[v].values[i]);
      return fault;
    }
    return "";
  }

  std::mt19937_64 random_;
  bool with_data_;
  std::vector<Term> terms_;  // the variables come first
  size_t variables_ = 0;
};

void fuzz(bool with_data) {
  for (uint32_t seed = 0; seed < 3000; ++seed) {
    Fuzzer fuzzer(seed, with_data);
    std::string fault;
    for (int step = 0; step < 20 && fault.empty(); ++step) fault = fuzzer.grow();
    ASSERT_TRUE(fault.empty()) << "seed " << seed << ": " << fault;
  }
}

TEST(Simplify, IndexExpressionsKeepTheirValuesAndBounds) { fuzz(false); }

TEST(Simplify, DataKeepsItsValuesUnderWrapping) { fuzz(true); }

TEST(Simplify, DivisionRoundsDown) {
  EXPECT_EQ(as_integer(Expr(-7) / 2), -4);
  EXPECT_EQ(as_integer(Expr(-7) % 2), 1);
  EXPECT_EQ(as_integer(Expr(7) % -2), -1);
  EXPECT_EQ(as_integer(apply(Op::TruncDiv, {-7, 2})), -3);
  const Expr negative = variable("negative", Scalar::I32, {-8, -3});
  EXPECT_EQ(as_integer(negative / 8), -1);
  EXPECT_GE(((negative + 2) % INT32_MAX)->bounds.max, INT32_MAX - 1);
}

TEST(Simplify, SeesThroughTheDigitsOfAnIndex) {
  const Expr row = variable("row", Scalar::I32, {-100, 100});
  const Expr lane = variable("lane", Scalar::I32, {0, 7});
  const Expr n = variable("n", Scalar::I32, {0, 1 << 20, 8});
  const std::vector<std::pair<Expr, Expr>> pairs = {
      {(row * 8 + lane) / 8, row},
      {(row * 8 + lane) % 8, lane},
      {(row * 8 + lane) / 176, row / 22},
      {(row * 8 + lane) % 176, row % 22 * 8 + lane},
      {row / 4 / 3, row / 12},
      {row + lane - row, lane},
      {lane + row, row + lane},
      {minimum(lane, 7), lane},
      {row * 8 + lane < n, row * 8 < n},
      {lane < 8, true},
  };
  for (const auto& [built, simplest] : pairs) EXPECT_EQ(print(built), print(simplest));
}

TEST(Simplify, LeavesAloneWhatWrappingOrRoundingWouldChange) {
  const Expr word = data_variable("word", Scalar::I32);
  EXPECT_EQ((word * 8 / 8)->op, Op::Div);
  EXPECT_EQ((word < word + 1)->op, Op::Less);
  const Expr real = data_variable("real", Scalar::F32);
  EXPECT_EQ((real + 0.0)->op, Op::Add);
  EXPECT_EQ((real * 0.0)->op, Op::Mul);
  EXPECT_EQ(equal(real, real)->op, Op::Equal);
}

}  // namespace
}  // namespace tile
