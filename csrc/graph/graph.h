// The graph IR: operators on whole tensors, in the order in which eager PyTorch would run them.
//
// Every value is defined once. Sizes are expressions over symbols, and each symbol is read from the first value that
// shows it. A view is a node like any other, and shares its operand's memory. Only a node that says so writes to memory
// that already exists, and no read moves across one.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "ir/expr.h"
#include "support/arithmetic.h"

namespace tile::graph {

// An index into Graph::values.
struct ValueId {
  int index = -1;

  bool operator==(const ValueId&) const = default;
};

using ValueIds = std::vector<ValueId>;

// A strided tensor. Tracing promises its sizes; of the strides it only says which ones eager would choose.
struct TensorType {
  std::optional<Scalar> scalar;  // absent for an element type that kernels lack
  std::string device;            // "cpu", "cuda:0" ...
  Exprs sizes;
  std::optional<Exprs> strides;  // absent where they do not follow from the symbols
  std::optional<Expr> offset;    // of a view, from its operand's first element; likewise

  int rank() const { return static_cast<int>(sizes.size()); }
  bool on_cpu() const { return device == "cpu"; }
};

// Where a symbol gets its value.
struct Binding {
  int symbol = 0;
  std::optional<int> dim;  // a tensor's size along this dimension; if absent, the value is itself the integer
};

// A tensor, a number, or with neither an object that is only handed on.
struct Value {
  std::optional<TensorType> tensor;
  std::optional<Scalar> number;  // Bool, I64 or F64
  std::vector<Binding> bindings;
};

// None, a constant, a value, a size or a list. Enumerations are PyTorch's integers, and devices their names.
struct Argument {
  using List = std::vector<Argument>;
  std::variant<std::monostate, bool, int64_t, double, std::string, ValueId, Expr, List> content;

  template <class Kind>
  const Kind* as() const {
    return std::get_if<Kind>(&content);
  }
  bool is_none() const { return as<std::monostate>() != nullptr; }
  // A bool, integer or real constant.
  std::optional<double> literal() const;
  // Whether it is the same on every call.
  bool is_fixed() const;
};

enum class Effect : uint8_t {
  None,
  View,      // its results share an operand's memory
  Mutation,  // it may write to an operand
};

struct Node {
  std::string op;                   // "aten.add.Tensor"
  std::vector<Argument> arguments;  // all of the schema's, in its order
  ValueIds results;                 // with lists flattened
  Effect effect = Effect::None;
  std::optional<Scalar> promoted;  // for a comparison, the type that PyTorch converts its operands to
  std::optional<int> callback;     // the front end's own function, for what the dispatcher cannot call
};

struct Graph {
  std::vector<Value> values;
  Exprs symbols;               // i64 variables
  Shape hints;                 // typical values for them, which steer fusion
  bool deterministic = false;  // whether every result must repeat bit for bit
  ValueIds inputs;
  std::vector<Node> nodes;
  std::vector<Argument> outputs;

  const Value& operator[](ValueId id) const { return values[static_cast<size_t>(id.index)]; }
  // Null unless the argument is a strided tensor.
  const TensorType* tensor(const Argument& argument) const;
  // For a value that is known to be one, with an element type that kernels have.
  const TensorType& type(ValueId id) const;
  Scalar scalar(ValueId id) const;
  // The same, or the type of a number or size.
  Scalar scalar(const Argument& argument) const;

  ValueId add_value(Value value);
  // A new symbol, which `value` shows once it is defined, and which is never below `least`.
  Expr add_symbol(ValueId value, std::optional<int> dim, int64_t hint, std::optional<int64_t> least);
  // `symbol_values` has an entry for each symbol.
  int64_t evaluate(const Expr& size, const std::vector<int64_t>& symbol_values) const;
};

// The values among some arguments, in order and with repeats.
ValueIds values_in(const std::vector<Argument>& arguments);

// Why no kernel can read or write such a tensor, or nothing if one can. Null stands for any other kind of value.
std::optional<std::string> why_not_in_kernel(const TensorType* type);

// "add" for "aten.add.Tensor".
std::string short_name(const Node& node);

}  // namespace tile::graph
