// An attention problem's operands as a program's tensors, and the hooks that read them.
#pragma once

#include "kernels/arguments.h"
#include "kernels/attention.h"

namespace tile {

// A tensor without the dimensions along which it is broadcast.
struct BroadcastTensor {
  Buffer buffer;
  std::vector<int> dims;

  bool varies_along(int dim) const;
  // `at` has an index for each of the operand's dimensions, and may have more.
  Exprs indices(const Exprs& at) const;
  Expr operator()(const Exprs& at) const { return load(buffer, indices(at)); }
};

// The queries or the keys.
struct AttentionSide {
  Expr heads;
  Expr longest;
  Expr all;                 // rows of packed sequences
  BroadcastTensor offsets;  // likewise
};

class AttentionBuilder {
 public:
  using Role = AttentionProblem::Role;

  AttentionBuilder(const AttentionProblem& problem, const Target& target, AttentionProgram& result);

  bool is_packed() const { return problem.has(AttentionProblem::kQueryOffsets); }
  bool is_backward() const { return problem.has(AttentionProblem::kGradQ); }
  // One of kQ to kLseRemainder, as AttentionTensors holds it. Null if the problem lacks it. `extents`, if given,
  // replace the sizes of its batch, heads and rows.
  Buffer rows(Role role, const Exprs& extents = {});
  // Any other operand. Elements along its last dimension are read `lanes` at a time.
  BroadcastTensor broadcast(Role role, const Exprs& sizes, int64_t lanes = 1);
  // Once the kernels are added, lets the copy engine load their tiles of packed rows.
  void load_packed_rows_in_bulk();

  const AttentionProblem& problem;
  const Target& target;
  Program& program;
  Arguments arguments;
  Expr batch;
  AttentionSide queries;
  AttentionSide keys;

 private:
  bool is_result(Role role) const;
  Buffer declare(Role role, BufferNode buffer, int64_t offset = 0);

  std::vector<AttentionProgram::Tensor>& tensors_;
};

// Fills in all hooks but `locate`.
void add_score_hooks(AttentionBuilder& attention, AttentionHooks& hooks);

// Sequences lie within their tensors and limits, whatever the offsets say.
Sequence locate_packed(Builder& b, const AttentionSide& queries, const AttentionSide& keys, const Expr& batch);
// Reports bad offsets, and clears the rows of results that belong to no sequence.
Kernel check_packing(const AttentionBuilder& attention, const std::vector<Buffer>& query_results,
                     const std::vector<Buffer>& key_results);

// The whole forward pass over a paged cache.
void add_paged_attention(AttentionBuilder& attention);

}  // namespace tile
