#include "kernels/attention.h"

#include "kernels/attention_kernels.h"
#include "kernels/attention_operands.h"

namespace tile {

bool has_aligned_rows(const AttentionOperand& operand, int64_t width) {
  const int64_t vector = attention_vector(operand.scalar);
  const auto [batch, head, row, column] = operand.strides;
  return operand.alignment == 16 && width > 0 && width % vector == 0 && column == 1 && row % vector == 0 &&
         head % vector == 0 && batch % vector == 0;
}

AttentionProgram build_attention(const AttentionProblem& problem, const Target& target,
                                 const std::function<void(AttentionHooks&)>& extend) {
  using enum AttentionProblem::Role;
  AttentionProgram result;
  AttentionBuilder attention(problem, target, result);
  if (problem.has(kPageTable)) {
    add_paged_attention(attention);
    return result;
  }
  const AttentionTensors tensors = {attention.rows(kQ),   attention.rows(kK),   attention.rows(kV),
                                    attention.rows(kOut), attention.rows(kLse), attention.rows(kLseRemainder)};
  const AttentionGradients gradients = {attention.rows(kGradQ), attention.rows(kGradK), attention.rows(kGradV),
                                        attention.rows(kGradOut), attention.rows(kGradLse)};

  AttentionHooks hooks;
  hooks.locate = [&](Builder& b, const Expr& batch) {
    if (attention.is_packed()) return locate_packed(b, attention.queries, attention.keys, batch);
    const Expr& queries = attention.queries.longest;
    return Sequence{batch, {batch, 0, queries}, {batch, 0, attention.keys.longest}, batch * queries};
  };
  hooks.is_ragged = attention.is_packed();
  add_score_hooks(attention, hooks);
  if (extend) extend(hooks);
  if (attention.is_packed()) {
    result.program.kernels.push_back(attention.is_backward()
                                         ? check_packing(attention, {gradients.q}, {gradients.k, gradients.v})
                                         : check_packing(attention, {tensors.out, tensors.lse}, {}));
  }
  if (attention.is_backward()) {
    add_attention_backward(result.program, attention.arguments, problem.sizes, tensors, gradients, hooks,
                           problem.deterministic, target);
  } else {
    add_attention_forward(result.program, attention.arguments, problem.sizes, tensors, hooks, target);
  }
  if (attention.is_packed()) attention.load_packed_rows_in_bulk();
  return result;
}

}  // namespace tile
