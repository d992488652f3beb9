// Attention as a plain description, and the program that computes it or its gradients.
#pragma once

#include <array>
#include <optional>
#include <vector>

#include "kernels/attention_hooks.h"
#include "targets/target.h"

namespace tile {

// A tensor indexed [batch, head, row, column], or by as many of those as it has.
struct AttentionOperand {
  Scalar scalar = Scalar::F32;
  std::array<int64_t, 4> strides = {};  // in elements. Zero to broadcast, and where the size is 1
  int64_t alignment = 16;               // of the address in bytes, at most 16

  bool operator==(const AttentionOperand&) const = default;
};

struct AttentionOptions {
  double scale = 1;
  double softcap = 0;   // unless zero, scores become softcap * tanh(score / softcap) before anything is added
  double dropout = 0;   // the chance that a weight is dropped; counts only with a seed
  int64_t before = -1;  // as in Band, and negative for no limit
  int64_t after = -1;
  bool bottom_right = false;

  bool operator==(const AttentionOptions&) const = default;
};

struct AttentionProblem {
  enum Role : uint8_t {
    // Rows of adjacent elements, which must pass has_aligned_rows.
    kQ,
    kK,
    kV,
    kOut,
    kGradQ,  // makes this the backward pass, which also needs the next three, kLse, and whatever the forward pass had
    kGradK,
    kGradV,
    kGradOut,
    kNewK,  // optional, for a paged cache: as many rows as there are queries, to append to it
    kNewV,

    // The rest are optional.
    kLse,  // f32 [batch, head, query], adjacent along queries, as are the next two
    kGradLse,
    kLseRemainder,  // what rounding took from the lse. Gradients need it if the mask is additive
    kMask,          // [batch, head, query, key]: bool, or floats to add
    kGradMask,      // starts as zeros. If broadcast, it is f32 and summed in no fixed order
    kSlopes,        // ALiBi's, [batch, head]
    kSinks,         // [1, head]
    kSeed,          // one i64
    // For packed sequences, which take no mask: batch + 1 integers, the rows at which each starts and the last ends.
    // The tensors above then have one batch.
    kQueryOffsets,
    kKeyOffsets,
    // For a paged cache, which has no backward pass. kK and kV are then indexed by page in place of batch, and
    // without kV the values are the first columns of the keys.
    kPageTable,  // [batch, page of the sequence]
    kLengths,    // [batch], before anything is appended
    kKeyScale,   // optional, [key head]: what the cache's elements are to be multiplied by
    kValueScale,
    kRoles,
  };

  AttentionSizes sizes;
  int64_t all_keys = 1;  // counts only for packed sequences
  int64_t pages = 1;     // these two, only for a paged cache
  int64_t page_size = 1;
  AttentionOptions options;
  bool deterministic = false;
  std::array<std::optional<AttentionOperand>, kRoles> operands;

  bool has(Role role) const { return operands[role].has_value(); }
  bool operator==(const AttentionProblem&) const = default;
};

constexpr int64_t kWidestHead = 512;

// Rows move in vectors of this many elements.
inline int64_t attention_vector(Scalar scalar) { return 16 / byte_size(scalar); }
bool has_aligned_rows(const AttentionOperand& operand, int64_t width);

struct AttentionProgram {
  struct Tensor {
    AttentionProblem::Role role = AttentionProblem::kQ;
    int64_t offset = 0;  // in bytes, to add to the operand's address
  };

  // Lengths, strides and options are run-time scalars, so many problems share a binary.
  Program program;
  std::vector<int64_t> scalars;  // this problem's values for them
  std::vector<Tensor> tensors;   // follows Program::tensors
};

// `extend` may add hooks that the problem leaves empty. The caller adds the scalars and tensors that those use.
AttentionProgram build_attention(const AttentionProblem& problem, const Target& target,
                                 const std::function<void(AttentionHooks&)>& extend = nullptr);

}  // namespace tile
