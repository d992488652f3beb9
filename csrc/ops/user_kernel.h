// A program that a user wrote, called on PyTorch's tensors.
#pragma once

#include <c10/core/Stream.h>
#include <c10/util/SmallVector.h>

#include "codegen/codegen.h"
#include "ops/signature.h"
#include "runtime/variants.h"

namespace tile {

struct CallOptions {
  std::optional<c10::Stream> stream;  // in place of the current one
  bool skip_check = false;
};

class UserKernel {
 public:
  using Outputs = c10::SmallVector<at::TensorBase, 4>;

  // `program` has the scalars and tensors that `signature` declares. `outputs` are the parameters that a call
  // allocates. With `target`, the kernel runs only on that kind of device.
  UserKernel(Signature signature, Program program, std::vector<size_t> outputs, std::optional<c10::DeviceType> target);

  const Signature& signature() const { return signature_; }
  const std::vector<size_t>& outputs() const { return outputs_; }
  bool writes(size_t parameter) const { return use_of(parameter).written; }
  // Where a call runs if it is given no tensor.
  c10::Device default_place() const;

  // There is an argument for each parameter. May be called from several threads at once.
  Outputs call(std::span<const Argument> arguments, const CallOptions& options) const;

  // These two work on the variant for fresh tensors of round sizes.
  void compile(c10::Device place) const;
  std::vector<Binary> binaries(const Target& target) const;

 private:
  struct Plan;

  struct Use {
    bool touched = false;
    bool written = false;
  };

  const Plan& plan_for(std::span<const Argument> arguments, std::span<void* const> addresses, c10::Device place,
                       bool skip_check) const;
  Plan make_plan(std::span<const Argument> arguments, std::span<void* const> addresses, c10::Device place,
                 bool skip_check) const;
  void* address_of(size_t parameter, const at::TensorBase& tensor) const;
  void check_given(size_t parameter, const at::TensorBase* tensor, c10::Device place) const;
  size_t first_twin(size_t parameter, std::span<const Argument> arguments, std::span<void* const> addresses) const;
  void check_disjoint(std::span<const Argument> arguments, std::span<void* const> addresses) const;
  const Use& use_of(size_t parameter) const { return uses_[signature_.slot_of(parameter)]; }

  int64_t serial_;
  Signature signature_;
  Variants variants_;
  std::vector<Use> uses_;  // of the program's tensors
  std::vector<size_t> outputs_;
  std::optional<c10::DeviceType> target_;
};

}  // namespace tile
