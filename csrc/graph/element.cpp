#include "graph/element.h"

#include <algorithm>
#include <cmath>

#include "support/error.h"

namespace tile::graph {
namespace {

bool is_half_type(Scalar scalar) { return scalar == Scalar::F16 || scalar == Scalar::BF16; }

double largest_finite(Scalar scalar) {
  switch (scalar) {
    case Scalar::F16: return 0x1.ffcp15;
    case Scalar::BF16: return 0x1.fep127;
    case Scalar::F32: return std::numeric_limits<float>::max();
    default: return std::numeric_limits<double>::max();
  }
}

bool fits(const Argument& constant, double value, Scalar scalar) {
  if (is_float(scalar)) return !std::isfinite(value) || std::abs(value) <= largest_finite(scalar);
  if (constant.as<double>() != nullptr) return false;
  const auto* integer = constant.as<int64_t>();
  if (integer == nullptr) return true;
  return scalar == Scalar::Bool ? *integer == 0 || *integer == 1 : wrap_to(scalar, *integer) == *integer;
}

}  // namespace

void decline(const std::string& reason) { throw Declined(reason); }

Expr convert(Scalar scalar, const Expr& value) {
  const Scalar from = value->type.scalar;
  if (from == scalar) return value;
  return cast(scalar, is_half_type(scalar) || is_half_type(from) ? cast(Scalar::F32, value) : value);
}

Expr literal_value(const Argument& argument) {
  if (const auto* flag = argument.as<bool>()) return constant(Scalar::Bool, *flag ? 1 : 0);
  if (const auto* integer = argument.as<int64_t>()) return constant(Scalar::I64, *integer);
  return real_constant(Scalar::F64, argument.literal().value());
}

bool comes_from_host(const Graph& graph, const Argument& argument, const std::string& device) {
  if (const TensorType* type = graph.tensor(argument)) return type->on_cpu() && type->rank() == 0 && device != "cpu";
  if (const auto* id = argument.as<ValueId>()) return graph[*id].number.has_value();
  return argument.as<Expr>() != nullptr;
}

Element::Element(const Graph& graph, const Node& node, Read read, Check check)
    : graph_(graph),
      node_(node),
      read_(read),
      check_(check),
      result_(graph.type(node.results.front())),
      common_(node.promoted.value_or(graph.scalar(node.results.front()))),
      math_(is_half_type(common_) ? Scalar::F32 : common_) {}

bool Element::from_host(int position) const {
  return argument(position).literal() || comes_from_host(graph_, argument(position), result_.device);
}

Expr Element::raw(int position) const {
  const Argument& given = argument(position);
  return given.literal() ? literal_value(given) : read_(given);
}

Expr Element::in_range(int position) const {
  if (const std::optional<double> value = argument(position).literal()) {
    if (!fits(argument(position), *value, common_)) decline(format("{} overflows {}", *value, name_of(common_)));
  } else if (graph_.tensor(argument(position)) == nullptr) {
    const bool holds_any = raw(position)->type.scalar == common_ || (is_real() && !is_half());
    if (!holds_any) decline(format("a number that changes between calls may overflow {}", name_of(common_)));
  }
  return operand(position);
}

Expr Element::exact(int position) const {
  const std::optional<double> value = argument(position).literal();
  if (is_half() && (!value || round_to(common_, *value) != *value)) {
    decline(format("its bound is not a constant that {} holds exactly", name_of(common_)));
  }
  return in_range(position);
}

bool Element::is_single(int position) const {
  const TensorType* type = graph_.tensor(argument(position));
  return type == nullptr || std::ranges::all_of(type->sizes, [](const Expr& size) { return is_constant(size, 1); });
}

Expr Element::number(double value) const {
  return is_real() ? real_constant(math_, round_to(math_, value)) : constant(math_, static_cast<int64_t>(value));
}

}  // namespace tile::graph
