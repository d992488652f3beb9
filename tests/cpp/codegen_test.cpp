// Runs host code against references in C++. The emitter's shared part is the same for GPUs.
#include "codegen/codegen.h"

#include <gmock/gmock.h>
#include <sys/mman.h>
#include <unistd.h>

#include <bit>
#include <cfloat>
#include <cmath>
#include <cstring>
#include <fstream>
#include <numeric>
#include <random>

#include "ir/builder.h"
#include "ir/text.h"

namespace tile {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::ThrowsMessage;

// One element as it lies in memory, in the low bytes.
using Bits = uint64_t;
using Column = std::vector<Bits>;
// Holds every value of every type exactly.
using Real = long double;

constexpr Scalar kIntegers[] = {Scalar::I8,  Scalar::U8,  Scalar::I16, Scalar::U16,
                                Scalar::I32, Scalar::U32, Scalar::I64, Scalar::U64};
constexpr Scalar kScalars[] = {Scalar::Bool, Scalar::I8,  Scalar::U8,  Scalar::I16, Scalar::U16,
                               Scalar::I32,  Scalar::U32, Scalar::I64, Scalar::U64, Scalar::F16,
                               Scalar::BF16, Scalar::F32, Scalar::F64};

Bits truncated(Scalar scalar, Bits bits) { return bits & (~Bits{0} >> (64 - 8 * byte_size(scalar))); }

Real decode(Scalar scalar, Bits bits) {
  switch (scalar) {
    case Scalar::F64: return std::bit_cast<double>(bits);
    case Scalar::F32: return std::bit_cast<float>(static_cast<uint32_t>(bits));
    case Scalar::BF16: return decode(Scalar::F32, bits << 16);
    case Scalar::F16: {
      const int exponent = static_cast<int>(bits >> 10 & 31);
      const auto mantissa = static_cast<Real>(bits & 1023);
      Real size = exponent == 0 ? std::ldexp(mantissa, -24) : std::ldexp(1024 + mantissa, exponent - 25);
      if (exponent == 31) size = mantissa == 0 ? INFINITY : NAN;
      return (bits & 0x8000) != 0 ? -size : size;
    }
    default: return is_signed(scalar) ? static_cast<Real>(wrap_to(scalar, static_cast<int64_t>(bits))) : bits;
  }
}

// The reference for a result in `scalar`: integers wrap, and 16-bit floats are rounded by way of f32.
Real rounded(Scalar scalar, Real value) {
  if (scalar == Scalar::Bool) return value != 0 ? 1 : 0;
  if (is_integer(scalar)) return decode(scalar, truncated(scalar, static_cast<Bits>(static_cast<__int128_t>(value))));
  if (scalar == Scalar::F64) return static_cast<double>(value);
  return round_to(scalar, static_cast<float>(value));
}

bool identical(Real a, Real b) { return std::isnan(a) ? std::isnan(b) : a == b && std::signbit(a) == std::signbit(b); }

Column interesting_values(Scalar scalar) {
  if (scalar == Scalar::Bool) return {0, 1};
  const Bits sign = Bits{1} << (8 * byte_size(scalar) - 1);
  Column values = {0, 1, 2, 3, 7, sign - 1, sign, sign + 1, ~Bits{0}, ~Bits{1}, ~Bits{6}};
  if (is_float(scalar) && byte_size(scalar) > 2) {
    for (const double x : {0.3, 0.5, 1.0, 1.5, 2.5, 3.0, 1e-5, 11.7, 130.0, 65520.0, 1e22, double{INFINITY}}) {
      const Bits bits = scalar == Scalar::F64 ? std::bit_cast<Bits>(x) : std::bit_cast<uint32_t>(static_cast<float>(x));
      values.insert(values.end(), {bits, bits | sign});
    }
  }
  std::mt19937_64 random(1);
  for (int i = 0; i < 8; ++i) values.push_back(random());
  for (Bits& value : values) value = truncated(scalar, value);
  return values;
}

// Every pair of interesting values, and a third operand.
std::vector<Column> operand_columns(Scalar scalar) {
  const Column values = interesting_values(scalar);
  std::vector<Column> columns(3);
  for (size_t i = 0; i < values.size() * values.size(); ++i) {
    columns[0].push_back(values[i / values.size()]);
    columns[1].push_back(values[i % values.size()]);
    columns[2].push_back(values[i * 7 % values.size()]);
  }
  return columns;
}

struct Machine {
  Target target;
  int lanes;
};

// This processor with scalars, an odd vector and a wide one; and the oldest x86-64, which lacks FMA and conversions.
std::vector<Machine> machines() {
  const Target own = host_target(1);
  Target oldest = own;
  oldest.name = "x86-64";
  return {{own, 1}, {own, 3}, {own, 16}, {oldest, 4}};
}

HostCode load(const Kernel& kernel, const Target& target = host_target(1)) {
  return load_host_code(generate_code(kernel, target).image, symbol_name(kernel));
}

// The values that `compute` makes of each row of the columns: one vector for each of its expressions.
std::vector<std::vector<Real>> run_rows(const Machine& machine, Scalar scalar, const std::vector<Column>& columns,
                                        FunctionRef<Exprs(const Exprs&)> compute) {
  const size_t rows = columns[0].size();
  const int64_t padded = round_up(static_cast<int64_t>(rows), machine.lanes);
  Kernel kernel{.name = "rows", .threads = 1};
  const auto new_column = [&](Scalar type) {
    return kernel.pointers.emplace_back(dense_global_buffer("column", type, {padded}));
  };
  Builder builder;
  builder.loop(0, padded, machine.lanes, [&](const Expr& row) {
    const Expr at = cast(Scalar::I64, row);
    Exprs operands(columns.size());
    for (Expr& operand : operands) operand = tile::load(new_column(scalar), {at}, true, machine.lanes);
    for (const Expr& result : compute(operands)) builder.store(new_column(result->type.scalar), {at}, result);
  });
  kernel.body = builder.finish();

  std::vector<std::vector<char>> memory(kernel.pointers.size(), std::vector<char>(padded * sizeof(Bits)));
  std::vector<void*> pointers(memory.size());
  std::vector<void*> arguments(memory.size());
  for (size_t i = 0; i < memory.size(); ++i) {
    pointers[i] = memory[i].data();
    arguments[i] = static_cast<void*>(&pointers[i]);
    for (size_t row = 0; i < columns.size() && row < rows; ++row) {
      std::memcpy(&memory[i][row * byte_size(scalar)], &columns[i][row], byte_size(scalar));
    }
  }
  load(kernel, machine.target).function(arguments.data(), 0, 0, 0, nullptr);

  std::vector<std::vector<Real>> results;
  for (size_t i = columns.size(); i < memory.size(); ++i) {
    const Scalar type = kernel.pointers[i]->scalar;
    std::vector<Real>& values = results.emplace_back();
    for (size_t row = 0; row < rows; ++row) {
      Bits bits = 0;
      std::memcpy(&bits, &memory[i][row * byte_size(type)], byte_size(type));
      values.push_back(decode(type, bits));
    }
  }
  return results;
}

struct Case {
  std::string name;
  std::function<Expr(const Exprs&)> build;
  // Whether a result is right for these operands.
  std::function<bool(Real result, Real a, Real b, Real c)> accepts;
};

void check(Scalar scalar, const std::vector<Column>& columns, const std::vector<Case>& cases) {
  for (const Machine& machine : machines()) {
    const auto results = run_rows(machine, scalar, columns, [&](const Exprs& operands) {
      Exprs values;
      for (const Case& each : cases) values.push_back(each.build(operands));
      return values;
    });
    for (size_t i = 0; i < cases.size(); ++i) {
      for (size_t row = 0; row < columns[0].size(); ++row) {
        const auto operand = [&](size_t n) { return decode(scalar, columns[std::min(n, columns.size() - 1)][row]); };
        if (cases[i].accepts(results[i][row], operand(0), operand(1), operand(2))) continue;
        ADD_FAILURE() << cases[i].name << " on " << to_string({scalar, machine.lanes}) << " for " << machine.target.name
                      << " makes " << results[i][row] << " of " << operand(0) << ", " << operand(1);
        break;
      }
    }
  }
}

Case operation(Op op, int arity, decltype(Case::accepts) accepts) {
  return {std::string(name_of(op)), [=](const Exprs& in) { return apply(op, Exprs(in.begin(), in.begin() + arity)); },
          std::move(accepts)};
}

void add_comparisons(std::vector<Case>& cases) {
  const auto add = [&](Op op, auto holds) {
    cases.push_back(operation(op, 2, [=](Real result, Real a, Real b, Real) { return result == holds(a, b); }));
  };
  add(Op::Equal, std::equal_to());
  add(Op::NotEqual, std::not_equal_to());
  add(Op::Less, std::less());
  add(Op::LessEqual, std::less_equal());
  // Either zero is the least of two zeros.
  const auto add_extreme = [&](Op op, Real (*extreme)(Real, Real)) {
    cases.push_back(operation(op, 2, [=](Real result, Real a, Real b, Real) {
      return std::isnan(a) && std::isnan(b) ? std::isnan(result) : result == extreme(a, b);
    }));
  };
  add_extreme(Op::Min, fminl);
  add_extreme(Op::Max, fmaxl);
  cases.push_back({"select", [](const Exprs& in) { return select(in[0] < in[1], in[2], in[0]); },
                   [](Real result, Real a, Real b, Real c) { return identical(result, a < b ? c : a); }});
}

TEST(HostCodegen, IntegersWrapAndDivisionNeverTraps) {
  using Wide = __int128_t;
  for (const Scalar scalar : kIntegers) {
    const int width = 8 * byte_size(scalar);
    std::vector<Case> cases;
    const auto is = [=](Real result, Wide exact) {
      return result == decode(scalar, truncated(scalar, static_cast<Bits>(exact)));
    };
    const auto add = [&](Op op, Wide (*exact)(Wide, Wide)) {
      const bool divides = op >= Op::Div && op <= Op::TruncMod;
      const bool shifts = op == Op::ShiftLeft || op == Op::ShiftRight;
      const auto accepts = [=](Real result, Real a, Real b) {
        const auto right = static_cast<Wide>(b);
        return (divides && b == 0) || is(result, exact(static_cast<Wide>(a), shifts ? right & (width - 1) : right));
      };
      cases.push_back(
          {std::string(name_of(op)),
           [=](const Exprs& in) { return apply(op, {in[0], shifts ? apply(Op::And, {in[1], width - 1}) : in[1]}); },
           [=](Real result, Real a, Real b, Real) { return accepts(result, a, b); }});
      for (const int known : {4, 7}) {
        cases.push_back({format("{} by {}", name_of(op), known),
                         [=](const Exprs& in) { return apply(op, {in[0], known}); },
                         [=](Real result, Real a, Real, Real) { return accepts(result, a, known); }});
      }
    };
    add(Op::Add, [](Wide a, Wide b) { return a + b; });
    add(Op::Sub, [](Wide a, Wide b) { return a - b; });
    add(Op::Mul, [](Wide a, Wide b) -> Wide { return static_cast<Bits>(a) * static_cast<Bits>(b); });
    add(Op::Div, [](Wide a, Wide b) { return (a - (a % b + b) % b) / b; });
    add(Op::Mod, [](Wide a, Wide b) { return (a % b + b) % b; });
    add(Op::TruncDiv, [](Wide a, Wide b) { return a / b; });
    add(Op::TruncMod, [](Wide a, Wide b) { return a % b; });
    add(Op::And, [](Wide a, Wide b) { return a & b; });
    add(Op::Or, [](Wide a, Wide b) { return a | b; });
    add(Op::Xor, [](Wide a, Wide b) { return a ^ b; });
    add(Op::ShiftLeft, [](Wide a, Wide b) { return a << b; });
    add(Op::ShiftRight, [](Wide a, Wide b) { return a >> b; });
    add_comparisons(cases);
    cases.push_back({"overflow test", [](const Exprs& in) { return in[0] < in[0] + 1; },
                     [=](Real result, Real a, Real, Real) { return result == (a < rounded(scalar, a + 1)); }});
    check(scalar, operand_columns(scalar), cases);
  }
}

TEST(HostCodegen, Logic) {
  check(Scalar::Bool, operand_columns(Scalar::Bool),
        {operation(Op::And, 2, [](Real result, Real a, Real b, Real) { return result == a * b; }),
         operation(Op::Or, 2, [](Real result, Real a, Real b, Real) { return result == std::max(a, b); }),
         operation(Op::Xor, 2, [](Real result, Real a, Real b, Real) { return result == std::abs(a - b); }),
         operation(Op::Not, 1, [](Real result, Real a, Real, Real) { return result == 1 - a; })});
}

template <class T>
void check_floats(Scalar scalar) {
  std::vector<Case> cases;
  const auto exact = [&](Op op, int arity, T (*reference)(T, T, T)) {
    cases.push_back(
        operation(op, arity, [=](Real result, T a, T b, T c) { return identical(result, reference(a, b, c)); }));
  };
  exact(Op::Add, 2, [](T a, T b, T) { return a + b; });
  exact(Op::Sub, 2, [](T a, T b, T) { return a - b; });
  exact(Op::Mul, 2, [](T a, T b, T) { return a * b; });
  exact(Op::Div, 2, [](T a, T b, T) { return a / b; });
  exact(Op::Neg, 1, [](T a, T, T) { return -a; });
  exact(Op::Abs, 1, [](T a, T, T) { return std::abs(a); });
  exact(Op::Floor, 1, [](T a, T, T) { return std::floor(a); });
  exact(Op::Ceil, 1, [](T a, T, T) { return std::ceil(a); });
  exact(Op::Round, 1, [](T a, T, T) { return std::nearbyint(a); });
  exact(Op::Trunc, 1, [](T a, T, T) { return std::trunc(a); });
  exact(Op::Sqrt, 1, [](T a, T, T) { return std::sqrt(a); });
  exact(Op::Rsqrt, 1, [](T a, T, T) { return 1 / std::sqrt(a); });
  exact(Op::Fma, 3, [](T a, T b, T c) { return std::fma(a, b, c); });
  cases.push_back({"a * b + c", [](const Exprs& in) { return in[0] * in[1] + in[2]; },
                   [](Real result, T a, T b, T c) {
                     const volatile T product = a * b;
                     return identical(result, product + c);
                   }});
  add_comparisons(cases);

  const auto within = [](int ulps, Real result, Real truth) {
    const T nearest = static_cast<T>(truth);
    if (!std::isfinite(nearest)) return identical(result, nearest);
    return std::abs(result - truth) <= ulps * (std::nextafter(std::abs(nearest), T{INFINITY}) - std::abs(nearest));
  };
  constexpr int kLibmvecUlps = 4;  // its documented bound
  const std::pair<Op, Real (*)(Real)> functions[] = {
      {Op::Exp, expl},     {Op::Exp2, exp2l}, {Op::Expm1, expm1l}, {Op::Log, logl},   {Op::Log2, log2l},
      {Op::Log1p, log1pl}, {Op::Sin, sinl},   {Op::Cos, cosl},     {Op::Tanh, tanhl}, {Op::Erf, erfl}};
  for (const auto& function : functions) {
    cases.push_back(operation(function.first, 1, [=](Real result, Real a, Real, Real) {
      return within(kLibmvecUlps, result, function.second(a));
    }));
  }
  cases.push_back(operation(
      Op::Pow, 2, [=](Real result, Real a, Real b, Real) { return within(kLibmvecUlps, result, powl(a, b)); }));
  if (scalar == Scalar::F32) {
    cases.push_back(operation(Op::FastExp2, 1, [=](Real result, Real a, Real, Real) {
      return exp2l(a) < FLT_MIN ? result == 0 : within(2, result, exp2l(a));
    }));
  }
  check(scalar, operand_columns(scalar), cases);
}

TEST(HostCodegen, Float32) { check_floats<float>(Scalar::F32); }
TEST(HostCodegen, Float64) { check_floats<double>(Scalar::F64); }

Case conversion(Scalar from, Scalar to) {
  return {format("cast to {}", name_of(to)), [=](const Exprs& in) { return cast(to, in[0]); },
          [=](Real result, Real a, Real, Real) {
            if (!is_float(from) || !is_integer(to)) return identical(result, rounded(to, a));
            const bool fits = std::abs(a) < 0x1p64L && rounded(to, std::trunc(a)) == std::trunc(a);
            return !fits || result == std::trunc(a);
          }};
}

TEST(HostCodegen, EveryTypeConvertsToEveryOther) {
  for (const Scalar from : kScalars) {
    std::vector<Case> cases;
    for (const Scalar to : kScalars) cases.push_back(conversion(from, to));
    check(from, {interesting_values(from)}, cases);
  }
}

TEST(HostCodegen, SixteenBitFloatsConvertExactlyAtEveryValueAndEveryTie) {
  Column all(1 << 16);
  std::iota(all.begin(), all.end(), 0);
  for (const Scalar narrow : {Scalar::F16, Scalar::BF16}) {
    check(narrow, {all}, {conversion(narrow, Scalar::F32)});
    Column edges = {0x7F800001, 0xFFFFFFFF, 0x7F7FFFFF, 0x477FEFFF, 0x477FF000};  // NaNs, and the edges of overflow
    for (const Bits bits : all) {
      const Bits tie =
          std::bit_cast<uint32_t>(static_cast<float>((decode(narrow, bits) + decode(narrow, bits + 1)) / 2));
      for (const Bits near : {tie - 1, tie, tie + 1}) edges.push_back(truncated(Scalar::F32, near));
    }
    check(Scalar::F32, {edges}, {conversion(Scalar::F32, narrow)});
  }
}

TEST(HostCodegen, SixteenBitArithmeticRoundsAfterEachStep) {
  for (const Scalar scalar : {Scalar::F16, Scalar::BF16}) {
    check(scalar, operand_columns(scalar),
          {{"a * b + 0.1", [](const Exprs& in) { return in[0] * in[1] + 0.1; },
            [=](Real result, Real a, Real b, Real) {
              return identical(result, rounded(scalar, rounded(scalar, a * b) + rounded(scalar, 0.1)));
            }}});
  }
}

// A kernel over 32 integers and a scalar n.
Kernel kernel_of(const std::string& body) {
  return parse_program(R"(
    scalar n: i32
    tensor x: i32[32]
    kernel "test" threads 1 shared_bytes 1024 {
      pass pointers [x]
      pass scalars [n]
      )" + body + "\n}")
      .kernels[0];
}

void run_on(const HostCode& code, int32_t* x, int32_t n) {
  alignas(1024) char shared[1024] = {};
  void* const arguments[] = {static_cast<void*>(&x), &n};
  code.function(arguments, 5, 6, 7, shared);
}

// x starts as 0, 1, 2 ...; the first `count` come back.
std::vector<int32_t> run(const std::string& body, int32_t n, size_t count) {
  std::vector<int32_t> x(32);
  std::iota(x.begin(), x.end(), 0);
  run_on(load(kernel_of(body)), x.data(), n);
  x.resize(count);
  return x;
}

TEST(HostCodegen, LoopsAndBranches) {
  const std::string body = R"(
    for i = -3 to n step 2 {
      if i < 0 { x[0'i64] = x[0'i64] + i } else { for j = 0 to i { x[1'i64] = x[1'i64] * 2 } }
      if i == 3 {} else { x[2'i64] = x[2'i64] + 10 }
    })";
  EXPECT_THAT(run(body, 5, 3), ElementsAre(-4, 16, 32));
  EXPECT_THAT(run(body, -3, 3), ElementsAre(0, 1, 2));
  // The bound is read once.
  EXPECT_THAT(run("for i = 0 to x[3'i64] { x[3'i64] = x[3'i64] + 1 }", 0, 4), ElementsAre(0, 1, 2, 6));
}

TEST(HostCodegen, ALoadThatStatementsShareIsReadByEach) {
  Kernel kernel = kernel_of("x[1'i64] = x[1'i64] * 3");
  kernel.body.push_back(kernel.body[0]);
  int32_t x[] = {0, 1};
  run_on(load(kernel), x, 0);
  EXPECT_EQ(x[1], 9);
}

TEST(HostCodegen, IndicesOfTheBlockAndItsOneThread) {
  EXPECT_THAT(run(R"(barrier(0, 1)
                     x[0'i64] = concat(block_index(0), block_index(1), block_index(2), thread_index(), wave_index(),
                                       i32(elected()), cluster_index(), cluster_rank()))",
                  0, 8),
              ElementsAre(5, 6, 7, 0, 0, 1, 5, 0));
}

TEST(HostCodegen, LanesMoveAsWritten) {
  EXPECT_THAT(run(R"(let v = concat(x[9'i64], x[4'i64 lanes 3], splat(n, 2), x[20'i64 lanes 2])
                     x[0'i64] = slice(v, 3, 4)
                     let halves = concat(i16(slice(v, 1, 2)), i16(slice(v, 6, 2)))
                     x[4'i64] = bitcast(concat(slice(halves, 2, 2), slice(halves, 1, 2)), i32x2))",
                  -1, 6),
              ElementsAre(6, -1, -1, 20, 21 << 16 | 20, 20 << 16 | 5));
}

TEST(HostCodegen, SharedBuffersLieAtTheirAddressesAndLocalOnesApart) {
  EXPECT_THAT(run(R"(shared first: i32[32] address 64
                     shared second: i32[8] address 128
                     local fixed: i32[4]
                     local indexed: i32[8]
                     first[0] = x[0'i64 lanes 32]
                     fixed[0] = second[1 lanes 4]
                     indexed[0] = x[8'i64 lanes 8]
                     fixed[0 if x[0'i64 lanes 4] < splat(n, 4)] = indexed[n lanes 4]
                     x[0'i64] = concat(fixed[0 lanes 4], fixed[0 if n < 0], indexed[n + 100 if n < 0]))",
                  2, 6),
              ElementsAre(10, 11, 19, 20, 0, 0));
}

TEST(HostCodegen, MaskedLanesTouchNoMemory) {
  const auto page = static_cast<size_t>(sysconf(_SC_PAGESIZE));
  auto* pages = static_cast<char*>(mmap(nullptr, 2 * page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
  ASSERT_EQ(mprotect(pages + page, page, PROT_NONE), 0);
  int32_t* x = reinterpret_cast<int32_t*>(pages + page) - 3;
  const Kernel kernel = kernel_of(R"(
    let inside = concat(0, 1, 2, 3, 4, 5, 6, 7) < splat(n, 8)
    let v = x[0'i64 lanes 8 if inside] + x[3'i64 lanes 8 if 3 < n]
    x[0'i64 if inside] = concat(slice(v, 1, 7), n)
    x[3'i64 if 3 < n] = v)");
  for (const Machine& machine : machines()) {
    std::iota(x, x + 3, 10);
    run_on(load(kernel, machine.target), x, 3);
    EXPECT_THAT(std::vector(x, x + 3), ElementsAre(11, 12, 0));
  }
  munmap(pages, 2 * page);
}

TEST(HostCodegen, ScalarsOfEveryTypeArrive) {
  for (const Scalar scalar : kScalars) {
    const Expr given = data_variable("given", scalar);
    const Buffer out = dense_global_buffer("out", scalar, {1});
    const Store store{out, {constant(Scalar::I64, 0)}, given};
    Bits value = interesting_values(scalar).back();
    Bits result = 0;
    Bits* pointer = &result;
    void* const arguments[] = {static_cast<void*>(&pointer), &value};
    load({.threads = 1, .body = {{store}}, .pointers = {out}, .scalars = {given}})
        .function(arguments, 0, 0, 0, nullptr);
    EXPECT_EQ(result, value) << name_of(scalar);
  }
}

TEST(HostCodegen, AwaitingASignalClearsIt) {
  EXPECT_THAT(run("signal(&x[2'i64], 77'i64)\nx[0'i64] = x[2'i64]\nawait_signal(&x[2'i64], 77'i64)", 0, 5),
              ElementsAre(77, 1, 0, 0, 4));
}

bool is_executable(HostFunction function) {
  const auto address = reinterpret_cast<uintptr_t>(function);
  std::ifstream maps("/proc/self/maps");
  uintptr_t begin = 0;
  uintptr_t end = 0;
  char dash = 0;
  for (std::string rest; maps >> std::hex >> begin >> dash >> end && std::getline(maps, rest);) {
    if (begin <= address && address < end) return rest[3] == 'x';
  }
  return false;
}

TEST(HostCodegen, CodeLivesAsLongAsItsOwnerAndNamesDoNotClash) {
  HostCode first = load(kernel_of("x[0'i64] = 1"));
  const HostCode second = load(kernel_of("x[0'i64] = 2"));
  int32_t x = 0;
  run_on(first, &x, 0);
  EXPECT_EQ(x, 1);
  EXPECT_TRUE(is_executable(first.function));
  first.owner.reset();
  EXPECT_FALSE(is_executable(first.function));
  run_on(second, &x, 0);
  EXPECT_EQ(x, 2);
}

TEST(HostCodegen, BadInputIsAnError) {
  const auto fails_with = [](const char* text) { return ThrowsMessage<Error>(HasSubstr(text)); };
  EXPECT_THAT([] { load(kernel_of("bulk_commit()")); }, fails_with("has no bulk_commit instruction"));
  EXPECT_THAT([] { load(kernel_of("parallel (i) over [4] { x[i64(i)] = 0 }")); }, fails_with("Lower the program"));
  EXPECT_THAT([] { load(kernel_of("shared s: i32[4]\ns[0] = 1")); }, fails_with("s is neither a parameter"));
  EXPECT_THAT([] { load({.name = "wide", .threads = 128}); }, fails_with("wide has 128 threads in a block"));
  EXPECT_THAT([] { load(kernel_of(""), {.name = "abacus"}); }, fails_with("no x86-64 processor named abacus"));

  const std::string image = generate_code(kernel_of(""), host_target(1)).image;
  EXPECT_THAT([&] { load_host_code(image, "other"); }, fails_with("cannot load the code of other"));
  EXPECT_THAT([&] { load_host_code(image.substr(0, 100), "tile_test"); },
              fails_with("cannot load the code of tile_test"));
}

TEST(HostCodegen, ListingsAreOnRequestAndChangeNothing) {
  const Kernel kernel = kernel_of("for i = 0 to n { let twice = i * 2\nx[i64(i)] = twice }");
  const Binary plain = generate_code(kernel, host_target(1));
  const Binary listed = generate_code(kernel, host_target(1), {.listings = true});
  EXPECT_EQ(plain.assembly + plain.llvm_ir, "");
  EXPECT_THAT(listed.assembly, HasSubstr("tile_test:"));
  EXPECT_THAT(listed.llvm_ir, HasSubstr("%twice"));
  EXPECT_TRUE(plain.image == listed.image);
}

TEST(HostCodegen, TheToolchainIdDependsOnTheProcessorAndNotItsThreads) {
  EXPECT_EQ(toolchain_id(host_target(1)), toolchain_id(host_target(8)));
  EXPECT_THAT(toolchain_id(host_target(1)), HasSubstr("+sse2"));
  EXPECT_NE(toolchain_id(host_target(1)), toolchain_id({.name = "nocona"}));
}

}  // namespace
}  // namespace tile
