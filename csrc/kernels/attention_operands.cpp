#include "kernels/attention_operands.h"

#include <algorithm>
#include <unordered_map>

#include "ir/walk.h"

namespace tile {
namespace {

using enum AttentionProblem::Role;

constexpr std::array<const char*, kRoles> kNames = {
    "q",         "k",         "v",          "out",  "grad_q",        "grad_k",        "grad_v",
    "grad_out",  "new_k",     "new_v",      "lse",  "grad_lse",      "lse_remainder", "mask",
    "grad_mask", "slopes",    "sinks",      "seed", "query_offsets", "key_offsets",   "page_table",
    "lengths",   "key_scale", "value_scale"};

bool is_of_keys(AttentionProblem::Role role) { return role == kK || role == kV || role == kGradK || role == kGradV; }
bool is_of_values(AttentionProblem::Role role) {
  return role == kV || role == kOut || role == kGradV || role == kGradOut || role == kNewV;
}

}  // namespace

bool BroadcastTensor::varies_along(int dim) const { return std::ranges::find(dims, dim) != dims.end(); }

Exprs BroadcastTensor::indices(const Exprs& at) const {
  if (dims.empty()) return {0};
  Exprs kept;
  for (const int dim : dims) kept.push_back(at[dim]);
  return kept;
}

AttentionBuilder::AttentionBuilder(const AttentionProblem& problem, const Target& target, AttentionProgram& result)
    : problem(problem),
      target(target),
      program(result.program),
      arguments(result.program, result.scalars),
      tensors_(result.tensors) {
  const AttentionSizes& sizes = problem.sizes;
  batch = arguments.size("sequences", sizes.batch);
  queries = {arguments.size("query_heads", sizes.heads), arguments.size("query_rows", sizes.queries)};
  keys = {arguments.size("key_heads", sizes.key_heads), arguments.size("key_rows", sizes.keys)};
  if (!is_packed()) return;
  queries.all = arguments.size("packed_queries", sizes.all_queries);
  keys.all = arguments.size("packed_keys", problem.all_keys);
  queries.offsets = broadcast(kQueryOffsets, {batch + 1});
  keys.offsets = broadcast(kKeyOffsets, {batch + 1});
}

// Packed rows are seen through a window as long as the longest sequence, which `outer` slides until it ends where a
// sequence does. The rows after that then lie outside the tensor.
Buffer AttentionBuilder::rows(Role role, const Exprs& extents) {
  if (!problem.operands[role]) return nullptr;
  const AttentionOperand& operand = *problem.operands[role];
  const bool is_lse = role >= kLse;
  const AttentionSide& side = is_of_keys(role) ? keys : queries;
  const int64_t width = is_of_values(role) ? problem.sizes.value_width : problem.sizes.width;
  ensure(is_lse ? operand.strides[2] <= 1 : has_aligned_rows(operand, width), "attention's rows are aligned");

  const auto stride = [&](int dim) {
    return arguments.stride(format("{}_stride{}", kNames[role], dim), operand.strides[dim],
                            is_lse ? 1 : attention_vector(operand.scalar));
  };
  const Expr adjacent = constant(Scalar::I64, 1);
  const Expr row_stride = is_lse ? adjacent
                                 : arguments.row_stride(format("{}_stride2", kNames[role]), operand.strides[2],
                                                        attention_vector(operand.scalar), target);
  BufferNode buffer = {.shape = {is_packed() ? side.all + 1 : batch, side.heads, side.longest},
                       .strides = {is_packed() ? row_stride : stride(0), stride(1), row_stride},
                       .alignment = is_lse ? target.element_alignment(operand.scalar) : 16};
  if (!extents.empty()) buffer.shape = extents;
  if (!is_lse) {
    buffer.shape.emplace_back(width);
    buffer.strides.push_back(adjacent);
  }
  if (!is_packed()) return declare(role, std::move(buffer));

  // The window starts before the tensor, perhaps in unmapped memory. The copy engine can store through such a view but
  // not load, so a 64-bit extent keeps it away.
  if (!is_result(role)) buffer.shape[0] = cast(Scalar::I64, buffer.shape[0]);
  const int64_t longest = is_of_keys(role) ? problem.sizes.keys : problem.sizes.queries;
  return declare(role, std::move(buffer), -longest * (is_lse ? 1 : operand.strides[2]) * byte_size(operand.scalar));
}

// A second view starts where the tensor does. It reaches back by way of a further dimension, whose stride is one row
// short of 2^34 bytes: 2^30 steps along it go once round the address space and end 2^30 rows early.
void AttentionBuilder::load_packed_rows_in_bulk() {
  constexpr int64_t kSteps = int64_t{1} << 30;
  constexpr int64_t kStepBytes = int64_t{1} << 34;
  constexpr int64_t kExtent = 2 * kSteps - (int64_t{1} << 16);
  if (!target.bulk_copy || std::max(problem.sizes.all_queries, problem.all_keys) >= kExtent - kSteps) return;
  std::unordered_map<Buffer, Buffer> views;
  for (size_t i = 0, count = tensors_.size(); i < count; ++i) {
    const Role role = tensors_[i].role;
    if (role > kGradOut || is_result(role)) continue;
    const Buffer window = program.tensors[i];
    const int64_t vector = attention_vector(window->scalar);
    const int64_t step =
        kStepBytes / byte_size(window->scalar) - problem.operands[role].value_or(AttentionOperand()).strides[2];
    if (step < 0) continue;
    BufferNode view = *window;
    view.shape[0] = kExtent;
    view.shape.insert(view.shape.begin(), kExtent);
    // As data, which may wrap.
    const Expr vectors = arguments.word(window->name + "_step", step / vector);
    view.strides.insert(view.strides.begin(), cast(Scalar::I64, vectors) * vector);
    views[window] = declare(role, std::move(view));
  }
  for (Kernel& kernel : program.kernels) {
    walk(kernel.body, [&](Stmt& stmt) {
      auto* copy = stmt.as<Copy>();
      if (copy == nullptr || !views.contains(copy->source.buffer)) return;
      Exprs origin = copy->source.origin;
      origin[0] = origin[0] + (kSteps - copy->source.buffer->shape[2]);
      origin.insert(origin.begin(), kSteps);
      copy->source = {views[copy->source.buffer], origin, copy->source.extents};
    });
  }
}

bool AttentionBuilder::is_result(Role role) const {
  return is_backward() ? role >= kGradQ && role <= kGradV : role == kOut;
}

BroadcastTensor AttentionBuilder::broadcast(Role role, const Exprs& sizes, int64_t lanes) {
  const std::optional<AttentionOperand>& operand = problem.operands[role];
  if (!operand) return {};
  BroadcastTensor tensor;
  BufferNode buffer = {.alignment =
                           lanes > 1 ? lanes * byte_size(operand->scalar) : target.element_alignment(operand->scalar)};
  for (int dim = 0; dim < std::ssize(sizes); ++dim) {
    const int64_t stride = operand->strides[dim];
    if (stride == 0) continue;
    tensor.dims.push_back(dim);
    buffer.shape.push_back(sizes[dim]);
    buffer.strides.push_back(dim + 1 == std::ssize(sizes) && stride == 1
                                 ? constant(Scalar::I64, 1)
                                 : arguments.stride(format("{}_stride{}", kNames[role], dim), stride, lanes));
  }
  if (tensor.dims.empty()) {
    buffer.shape = {1};
    buffer.strides = {constant(Scalar::I64, 1)};
  }
  tensor.buffer = declare(role, std::move(buffer));
  return tensor;
}

Buffer AttentionBuilder::declare(Role role, BufferNode buffer, int64_t offset) {
  buffer.name = kNames[role];
  buffer.scalar = problem.operands[role].value_or(AttentionOperand()).scalar;
  tensors_.push_back({role, offset});
  return program.tensors.emplace_back(make_buffer(std::move(buffer)));
}

}  // namespace tile
