// Fused attention. These add their kernels, workspaces and scalars to a program whose tensors the caller declares.
#pragma once

#include "kernels/arguments.h"
#include "kernels/attention_hooks.h"
#include "targets/target.h"

namespace tile {

// Writes `out` and, if present, `lse`.
void add_attention_forward(Program& program, Arguments& arguments, const AttentionSizes& sizes,
                           const AttentionTensors& tensors, const AttentionHooks& hooks, const Target& target);

// Writes the gradients of q, k and v. Unless `deterministic`, that of q is summed in no fixed order.
void add_attention_backward(Program& program, Arguments& arguments, const AttentionSizes& sizes,
                            const AttentionTensors& tensors, const AttentionGradients& gradients,
                            const AttentionHooks& hooks, bool deterministic, const Target& target);

}  // namespace tile
