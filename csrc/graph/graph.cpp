#include "graph/graph.h"

#include <algorithm>

#include "support/error.h"

namespace tile::graph {

std::optional<double> Argument::literal() const {
  if (const auto* flag = as<bool>()) return *flag ? 1 : 0;
  if (const auto* integer = as<int64_t>()) return static_cast<double>(*integer);
  if (const auto* real = as<double>()) return *real;
  return std::nullopt;
}

bool Argument::is_fixed() const {
  if (const auto* list = as<List>()) return std::ranges::all_of(*list, &Argument::is_fixed);
  return as<ValueId>() == nullptr && as<Expr>() == nullptr;
}

const TensorType* Graph::tensor(const Argument& argument) const {
  const auto* id = argument.as<ValueId>();
  if (id == nullptr) return nullptr;
  const std::optional<TensorType>& type = (*this)[*id].tensor;
  return type ? &*type : nullptr;
}

const TensorType& Graph::type(ValueId id) const {
  const TensorType* found = tensor({id});
  if (found == nullptr) internal_error("a kernel's operand is not a strided tensor");
  return *found;
}

Scalar Graph::scalar(ValueId id) const {
  const std::optional<Scalar> found = type(id).scalar;
  if (!found) internal_error("a kernel's operand has an element type that kernels lack");
  return *found;
}

Scalar Graph::scalar(const Argument& argument) const {
  const auto* id = argument.as<ValueId>();
  if (id == nullptr) return Scalar::I64;
  const std::optional<Scalar> number = (*this)[*id].number;
  return number ? *number : scalar(*id);
}

ValueId Graph::add_value(Value value) {
  values.push_back(std::move(value));
  return {static_cast<int>(values.size()) - 1};
}

Expr Graph::add_symbol(ValueId value, std::optional<int> dim, int64_t hint, std::optional<int64_t> least) {
  values[value.index].bindings.push_back({static_cast<int>(symbols.size()), dim});
  symbols.push_back(variable(format("s{}", symbols.size()), Scalar::I64, {.min = least.value_or(Bounds().min)}));
  hints.push_back(hint);
  return symbols.back();
}

int64_t Graph::evaluate(const Expr& size, const std::vector<int64_t>& symbol_values) const {
  if (size->op == Op::Constant) return size->integer;
  return tile::evaluate(size, [&](const Expr& leaf) {
    for (size_t i = 0; i < symbols.size(); ++i) {
      if (symbols[i].get() == leaf.get()) return symbol_values[i];
    }
    internal_error("a size uses a variable that is not a symbol of its graph");
  });
}

ValueIds values_in(const std::vector<Argument>& arguments) {
  ValueIds found;
  for (const Argument& argument : arguments) {
    if (const auto* id = argument.as<ValueId>()) found.push_back(*id);
    if (const auto* list = argument.as<Argument::List>()) {
      for (const ValueId id : values_in(*list)) found.push_back(id);
    }
  }
  return found;
}

std::optional<std::string> why_not_in_kernel(const TensorType* type) {
  if (type == nullptr) return "kernels take only strided tensors";
  // Eager implements little for the wide unsigned types, so there is nothing to match.
  if (!type->scalar || type->scalar == Scalar::U16 || type->scalar == Scalar::U32 || type->scalar == Scalar::U64) {
    return "kernels lack one of its dtypes";
  }
  if (!type->on_cpu() && !type->device.starts_with("cuda")) return format("kernels do not run on {}", type->device);
  return std::nullopt;
}

std::string short_name(const Node& node) {
  const size_t begin = node.op.find_first_not_of('_', node.op.find('.') + 1);
  return node.op.substr(begin, node.op.find('.', begin) - begin);
}

}  // namespace tile::graph
