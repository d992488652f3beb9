// Expressions: immutable, shared, and simplified as they are built.
//
// Integers wrap. The one exception is index arithmetic, meaning i32 and i64 values computed from sizes, loop counters
// and hardware indices alone, which must not overflow, even with its products multiplied out and its sums reordered.
// Anything derived from memory, from another type or through a Bitcast is data (ExprNode::is_data) and is only
// rewritten in ways that hold under wrapping.
//
// Floating point is IEEE, rounded to nearest even after every operation, and never reassociated or contracted.
// Arithmetic on narrower floats is built as a cast to f32 and back, so only Cast, Bitcast, Select, Concat, Slice and
// Load ever see them.
#pragma once

#include <concepts>
#include <cstdint>
#include <limits>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "ir/type.h"
#include "support/function_ref.h"

namespace tile {

// clang-format off
enum class Op : uint8_t {
  Constant,  // `integer` or `real`; scalar
  Variable,  // `name`; two variables are the same only if they are one node

  // Hardware indices, i32. Their bounds say how many there are.
  ThreadIndex,   // in the block
  WaveIndex,     // ThreadIndex / wave size, in a form the hardware knows to be uniform
  BlockIndex,    // along grid dimension `integer`
  ClusterIndex,  // BlockIndex(0) / cluster size
  ClusterRank,   // BlockIndex(0) % cluster size
  Elected,       // bool: true in one lane of the wave, always the same. The whole wave must evaluate it

  // args: mask, then indices. Zero where the mask is false, and memory is then not touched. See Buffer.
  Load,
  AddressOf,  // args: indices. The i32 address of a shared element or the i64 address of a global one

  Cast,     // float to integer truncates and is undefined out of range; to bool is "not zero"; to 8 bits saturates
  Bitcast,  // between types of equal size, lanes low first
  Select,   // condition, then, otherwise. Evaluates all three
  Concat,   // scalars and vectors joined into one vector
  Slice,    // type.lanes lanes, from lane `integer`
  Splat,    // a scalar in every lane

  // Operands and result have one type. Integer division by zero gives an unspecified value and never traps.
  Add, Sub, Mul,
  Div, Mod,            // on integers, rounding toward minus infinity; on floats, Div is true division and Mod is absent
  TruncDiv, TruncMod,  // integers, rounding toward zero
  Min, Max,            // a NaN operand loses
  And, Or, Xor,        // integers and bool
  ShiftLeft, ShiftRight,  // by less than the width; arithmetic on signed types

  // The result is bool. With a NaN operand only NotEqual is true.
  Equal, NotEqual, Less, LessEqual,

  Not,                     // bool
  PopCount, LeadingZeros,  // integers
  // f32 and f64 from here on, as accurate as the vendor's math library.
  Neg, Abs, Floor, Ceil, Round /* ties to even */, Trunc, Sqrt, Rsqrt,
  Exp, Exp2, Expm1, Log, Log2, Log1p, Sin, Cos, Tanh, Erf,
  Tan, Asin, Acos, Atan, Sinh, Cosh, Asinh, Acosh, Atanh, Exp10, Log10, Erfc,
  Pow, Atan2, Fmod /* with the sign of the dividend */, CopySign, Fma,
  FastExp2,  // f32, within 2 ulp, flushing denormal results to zero
  FastLog2,  // f32, within 2 ulp or 2^-22, and may take a denormal for zero
  FastTanh,  // f32, within 2^-11 of its size or 2^-22
  FastDiv,   // f32, within 3 ulp if the divisor's size is from 2^-126 to 2^126, and may take a denormal for zero

  Exchange,  // only for atomics: the new value replaces the old
};
// clang-format on

std::string_view name_of(Op op);
std::optional<Op> op_named(std::string_view name);

// What is known of an integer or bool: min <= value <= max, and value % multiple_of == 0.
struct Bounds {
  int64_t min = std::numeric_limits<int64_t>::min();
  int64_t max = std::numeric_limits<int64_t>::max();
  int64_t multiple_of = 1;

  bool operator==(const Bounds&) const = default;
};

struct ExprNode;
struct BufferNode;
using Buffer = std::shared_ptr<const BufferNode>;

class Expr {
 public:
  Expr() = default;  // absent
  explicit Expr(std::shared_ptr<const ExprNode> node) : node_(std::move(node)) {}
  // Literals: bool, i32 (i64 if it does not fit) and f64. Beside another operand, a literal takes that one's type.
  template <std::integral Integer>
  Expr(Integer value) : Expr(literal(static_cast<int64_t>(value), std::same_as<Integer, bool>)) {}
  Expr(double value);

  bool defined() const { return node_ != nullptr; }
  const ExprNode* get() const { return node_.get(); }
  const ExprNode* operator->() const { return node_.get(); }

 private:
  static Expr literal(int64_t value, bool is_bool);

  std::shared_ptr<const ExprNode> node_;
};

using Exprs = std::vector<Expr>;

struct ExprNode {
  Op op = Op::Constant;
  Type type;
  Exprs args;
  int64_t integer = 0;
  double real = 0;
  std::string name;  // a hint for people: any text, and not unique
  Buffer buffer;

  // Given for variables and hardware indices; make_node derives them for the rest.
  Bounds bounds;
  bool is_data = false;

  // Always derived.
  uint64_t newest_variable = 0;  // serial number, in order of creation; 0 if there is no variable
  uint64_t hash = 0;
};

// Finishes a node exactly as given: no checks, no simplification.
Expr make_node(ExprNode node);

Expr constant(Scalar scalar, int64_t value);
Expr real_constant(Scalar scalar, double value);
Expr zero(Type type);
// An index variable. The bounds are a promise by whoever binds it.
Expr variable(std::string name, Scalar scalar, Bounds bounds);
Expr data_variable(std::string name, Type type);
// A variable to hold `value`, knowing what is known of it.
Expr variable_for(std::string name, const Expr& value);

Expr thread_index(int64_t threads);
Expr wave_index(int64_t waves);
Expr block_index(int dim = 0);
Expr cluster_index();
Expr cluster_rank(int64_t cluster_size);
Expr elected();

// Any operation from Add on, or Select: checks types, converts literals, splats scalars and simplifies.
Expr apply(Op op, Exprs args);
Expr cast(Scalar scalar, const Expr& value);
Expr bitcast(Type type, const Expr& value);
Expr concat(const Exprs& parts);
Expr slice(const Expr& vector, int first, int lanes);
Expr splat(const Expr& value, int lanes);
Expr load(const Buffer& buffer, const Exprs& indices, const Expr& mask = true, int lanes = 1);
Expr address_of(const Buffer& buffer, const Exprs& indices);
// The same operation on other operands, simplified afresh.
Expr with_args(const Expr& expr, Exprs args);

Expr operator+(const Expr& a, const Expr& b);
Expr operator-(const Expr& a, const Expr& b);
Expr operator*(const Expr& a, const Expr& b);
Expr operator/(const Expr& a, const Expr& b);
Expr operator%(const Expr& a, const Expr& b);
Expr operator^(const Expr& a, const Expr& b);
Expr operator<(const Expr& a, const Expr& b);
Expr operator<=(const Expr& a, const Expr& b);
Expr operator>(const Expr& a, const Expr& b);
Expr operator>=(const Expr& a, const Expr& b);
Expr operator&&(const Expr& a, const Expr& b);
Expr operator||(const Expr& a, const Expr& b);
Expr operator!(const Expr& a);
Expr operator-(const Expr& a);
Expr equal(const Expr& a, const Expr& b);
Expr minimum(const Expr& a, const Expr& b);
Expr maximum(const Expr& a, const Expr& b);
Expr ceil_div(const Expr& a, const Expr& b);
Expr select(const Expr& condition, const Expr& then, const Expr& otherwise);

// The value of an integer or bool constant.
std::optional<int64_t> as_integer(const Expr& expr);
inline bool is_constant(const Expr& expr, int64_t value) { return as_integer(expr) == value; }
// Structural equality.
bool same(const Expr& a, const Expr& b);

// These three meet each node once, however often it is shared.
void visit(const Expr& expr, FunctionRef<void(const Expr&)> visitor);
bool contains(const Expr& expr, FunctionRef<bool(const Expr&)> predicate);
// Rebuilds from the leaves up; `rewrite` sees each node after its operands were rewritten.
Expr transform(const Expr& expr, FunctionRef<Expr(const Expr&)> rewrite);

bool uses(const Expr& expr, const Expr& variable);
Expr substitute(const Expr& expr, const Exprs& variables, const Exprs& values);

// The value of an integer or bool expression without loads; `leaf` supplies variables and hardware indices.
int64_t evaluate(const Expr& expr, FunctionRef<int64_t(const Expr&)> leaf);
// One integer or bool operation from Add to LessEqual, or a count of the bits of `a`, on operands of type `scalar`.
int64_t evaluate(Op op, Scalar scalar, int64_t a, int64_t b);

}  // namespace tile
