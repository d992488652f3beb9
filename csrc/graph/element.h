// One element of a pointwise node, and the conversions that eager PyTorch applies on the way to it.
#pragma once

#include <stdexcept>
#include <string>

#include "graph/graph.h"

namespace tile::graph {

// As PyTorch converts: to a 16-bit float only by way of f32. A float must fit an integer type.
Expr convert(Scalar scalar, const Expr& value);

// Leaves the node that is being lowered to ATen.
[[noreturn]] void decline(const std::string& reason);

struct Declined : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// A bool, integer or real constant, as a bool, i64 or f64.
Expr literal_value(const Argument& argument);

// Whether a kernel on `device` gets this argument by value, from the host: a size, a number, or a CPU tensor without
// dimensions beside a GPU's tensors.
bool comes_from_host(const Graph& graph, const Argument& argument, const std::string& device);

// Hands a rule its arguments, by their positions in the schema. All come in the type that eager computes in: the
// operands' common type, or f32 in place of a 16-bit float.
class Element {
 public:
  // The element of an argument that is not a constant: a tensor's in its own type, the host's as i64 or f64.
  using Read = FunctionRef<Expr(const Argument&)>;

  // Fails the call, with a message, if the condition holds.
  using Check = FunctionRef<void(const Expr& fails, const char* message)>;

  Element(const Graph& graph, const Node& node, Read read, Check check);

  Scalar common_type() const { return common_; }
  bool on_cpu() const { return result_.on_cpu(); }
  bool is_real() const { return is_float(common_); }
  bool is_half() const { return common_ != math_; }
  const Argument& argument(int position) const { return node_.arguments[static_cast<size_t>(position)]; }
  bool is_bool(int position) const { return raw(position)->type == Scalar::Bool; }
  bool from_host(int position) const;

  // In its own type.
  Expr raw(int position) const;
  // Rounded or wrapped to the common type.
  Expr operand(int position) const { return rounded(raw(position)); }
  // Not rounded to a 16-bit type.
  Expr unrounded(int position) const { return convert(math_, raw(position)); }
  // An operand that eager refuses, or treats in its own way, if it is a number that overflows the common type.
  Expr in_range(int position) const;
  // A constant that the common type holds exactly, where eager's kernels differ in whether they round it.
  Expr exact(int position) const;
  Expr truth(int position) const { return convert(Scalar::Bool, raw(position)); }
  // Whether all of an operand is one element.
  bool is_single(int position) const;

  Expr number(double value) const;
  Expr rounded(const Expr& value) const { return convert(math_, convert(common_, value)); }

  void check(const Expr& fails, const char* message) const { check_(fails, message); }

 private:
  const Graph& graph_;
  const Node& node_;
  Read read_;
  Check check_;
  const TensorType& result_;
  Scalar common_;
  Scalar math_;
};

}  // namespace tile::graph
