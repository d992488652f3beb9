// The parameters of a user's kernel: which arguments fit them, and what those say of its dynamic sizes.
#pragma once

#include <ATen/core/TensorBase.h>
#include <c10/core/Scalar.h>

#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "ir/program.h"

namespace tile {

struct Parameter {
  enum class Kind : uint8_t {
    Number,
    Tensor,
    Pointer,  // a tensor of which only the address counts
  };

  std::string name;
  Kind kind = Kind::Tensor;
  std::vector<c10::ScalarType> dtypes;  // that may store a tensor; an output is given the first
  int64_t packing = 1;                  // elements in one of PyTorch's, along the last dimension
  bool may_overlap = false;             // may be the very elements of another that says so
};

// For a tensor that is None or yet to be allocated, `tensor` is null.
struct Argument {
  const at::TensorBase* tensor = nullptr;
  c10::Scalar number;
};

// As PyTorch counts them.
struct TensorLayout {
  std::vector<c10::SymInt> sizes;
  std::vector<c10::SymInt> strides;
};

// What Executable::bind takes for a scalar.
int64_t bits_of(const c10::Scalar& value, Scalar type);

// Sizes may be symbolic throughout, so that torch.compile learns the outputs' shapes from the code that allocates them.
class Signature {
 public:
  // One for each of the program's scalars.
  using Values = std::vector<std::optional<c10::SymInt>>;

  // `declared` has no kernels. Its tensors are those among the parameters, in order and with their logical shapes.
  // Its scalars are the numbers among them, and then the dynamic sizes.
  Signature(std::string name, std::vector<Parameter> parameters, Program declared);

  const std::string& name() const { return name_; }
  const std::vector<Parameter>& parameters() const { return parameters_; }
  // A parameter's place among the program's tensors, or among its scalars.
  size_t slot_of(size_t parameter) const { return slots_[parameter]; }

  // There is an argument for each parameter. `sizes` gives dynamic sizes by name, ahead of what tensors say.
  Values solve(std::span<const Argument> arguments, const std::map<std::string, int64_t>& sizes = {}) const;
  // Throws an Error unless the tensor has the parameter's dtype, shape and strides.
  void check(size_t parameter, const at::TensorBase& tensor, const Values& values) const;
  TensorLayout layout_of(size_t parameter, const Values& values) const;
  // What Executable::bind takes.
  std::vector<int64_t> scalars(const Values& values) const;

 private:
  struct Equation;

  void check_rank(size_t parameter, const at::TensorBase& tensor) const;
  void add_equations(size_t parameter, const at::TensorBase& tensor, std::vector<Equation>& equations) const;
  bool solve_one(const Equation& equation, Values& values) const;
  c10::SymInt value_of(const Expr& expr, const Values& values) const;
  size_t index_of(const Expr& variable) const;

  std::string name_;
  std::vector<Parameter> parameters_;
  Program declared_;
  std::vector<size_t> slots_;
};

}  // namespace tile
