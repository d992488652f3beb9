// From tensors of any strides to a launch of attention's kernels that is kept for next time.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include "ops/attention.h"
#include "support/function_ref.h"

namespace tile {

// Contiguous, and fake if `place` is "meta".
at::Tensor allocate_result(c10::SymIntArrayRef sizes, c10::ScalarType dtype, c10::Device place);
// Dense rows of `width`, with the other dimensions in the order that they have in `like`. Broadcast ones come first.
at::Tensor allocate_rows_like(const at::Tensor& like, const c10::SymInt& width);

// Gathers one pass's operands. Rows that kernels cannot take where they are go through padded copies.
class AttentionPass {
 public:
  using Role = AttentionProblem::Role;

  explicit AttentionPass(c10::Device place) : place_(place) {}
  // Takes the sizes, the options and all the call's tensors.
  explicit AttentionPass(const AttentionCall& call);

  // These two skip an undefined tensor.
  void read(Role role, const at::Tensor& tensor);
  void read_dense(Role role, const at::Tensor& tensor);
  void read_rows(Role role, const at::Tensor& tensor);
  void write_rows(Role role, const at::Tensor& tensor);
  // Takes the tensor as it is.
  void use(Role role, const at::Tensor& tensor);
  bool is_aligned(Role role, const at::Tensor& rows) const;

  AttentionProblem& problem() { return problem_; }

  void run() const;
  std::string plan(std::string_view chip) const;

 private:
  int64_t padded_width(const at::Tensor& rows) const;
  at::Tensor padded_like(const at::Tensor& rows) const;

  c10::Device place_;
  AttentionProblem problem_;
  std::array<intptr_t, AttentionProblem::kRoles> addresses_ = {};
  std::vector<at::Tensor> copies_;
  std::vector<std::pair<at::Tensor, at::Tensor>> staged_;
};

// What to do with a pass that is ready. Fake tensors have none, and only get their results' shapes.
using FinishPass = FunctionRef<void(AttentionPass&)>;

// A boxed kernel for `Stack kPass(ArrayRef<IValue> arguments, const FinishPass*)`.
template <auto kPass, bool kIsFake>
void run_pass(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const size_t count = op.schema().arguments().size();
  const auto launch = [](AttentionPass& pass) { pass.run(); };
  const FinishPass finish = launch;
  torch::jit::Stack results = kPass(torch::jit::last(*stack, count), kIsFake ? nullptr : &finish);
  torch::jit::drop(*stack, count);
  std::ranges::move(results, std::back_inserter(*stack));
}

// For tests and tuning: the program that a pass would run on the chip that the last argument names, as text.
template <auto kPass>
void plan_pass(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const size_t count = op.schema().arguments().size();
  std::string text;
  const auto plan = [&](AttentionPass& pass) { text = pass.plan(stack->back().toStringRef()); };
  const FinishPass finish = plan;
  kPass(torch::jit::last(*stack, count), &finish);
  torch::jit::drop(*stack, count);
  stack->emplace_back(std::move(text));
}

// Defines an operator with real and fake kernels. `signature` is its schema without the name.
template <auto kPass>
void define_pass(torch::Library& library, const char* name, const std::string& signature) {
  using torch::CppFunction;
  library.def((name + signature).c_str(), {at::Tag::pt2_compliant_tag});
  library.impl(name, c10::kCPU, CppFunction::makeFromBoxedFunction<&run_pass<kPass, false>>());
  library.impl(name, c10::kCUDA, CppFunction::makeFromBoxedFunction<&run_pass<kPass, false>>());
  library.impl(name, c10::kMeta, CppFunction::makeFromBoxedFunction<&run_pass<kPass, true>>());
}

}  // namespace tile
