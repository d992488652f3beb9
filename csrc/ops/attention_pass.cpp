#include "ops/attention_pass.h"

#include <ATen/EmptyTensor.h>

#include "ir/text.h"
#include "kernels/arguments.h"
#include "ops/launch.h"
#include "ops/launch_cache.h"

namespace tile {
namespace {

using at::Tensor;
using enum AttentionProblem::Role;

AttentionOperand operand_of(const Tensor& tensor) {
  const std::optional<Scalar> scalar = scalar_for(tensor.scalar_type());
  TORCH_INTERNAL_ASSERT(scalar);
  AttentionOperand operand = {.scalar = *scalar, .alignment = alignment_of(tensor.const_data_ptr())};
  for (int64_t dim = 0; dim < tensor.dim(); ++dim) {
    operand.strides[dim] = tensor.sizes()[dim] == 1 ? 0 : tensor.strides()[dim];
  }
  return operand;
}

struct LaunchKey {
  const Device* device;
  AttentionProblem problem;

  bool operator==(const LaunchKey&) const = default;
  size_t hash() const {
    const AttentionSizes& sizes = problem.sizes;
    return c10::get_hash(sizes.batch, sizes.heads, sizes.queries, sizes.keys, sizes.all_queries, problem.all_keys,
                         problem.options.scale, problem.has(kGradQ));
  }
};

struct BoundAttention {
  std::unique_ptr<Launch> launch;
  std::vector<AttentionProgram::Tensor> tensors;
};

const BoundAttention& launch_for(const AttentionProblem& problem, Device& device) {
  return cached_launch(LaunchKey{&device, problem}, [&] {
    const AttentionSizes& sizes = problem.sizes;
    TORCH_CHECK(sizes.heads % sizes.key_heads == 0 && sizes.value_width <= kWidestHead &&
                    (sizes.width <= kWidestHead || !problem.has(kV)),
                "tile::attention: k's heads must divide q's, and have a size of at most ", kWidestHead, ".");
    TORCH_CHECK(std::max(sizes.all_queries, problem.all_keys) <= Arguments::kLargestSize, "tile::attention: there are ",
                sizes.all_queries, " queries and ", problem.all_keys, " keys for each head, but neither may exceed ",
                Arguments::kLargestSize, ". Split the batch.");
    AttentionProgram built = build_attention(problem, device.target());
    return BoundAttention{device.compile(built.program).bind(built.scalars), std::move(built.tensors)};
  });
}

}  // namespace

Tensor allocate_result(c10::SymIntArrayRef sizes, c10::ScalarType dtype, c10::Device place) {
  if (!place.is_meta()) return allocate_tensor(C10_AS_INTARRAYREF_SLOW(sizes), dtype, place);
  return at::detail::empty_symint_meta(sizes, dtype, c10::kStrided, c10::kMeta, false, std::nullopt);
}

Tensor allocate_rows_like(const Tensor& like, const c10::SymInt& width) {
  const c10::SymIntArrayRef steps = like.sym_strides();
  const auto is_outside = [&](int a, int b) {
    return TORCH_GUARD_OR_FALSE(steps[b].sym_ne(0) & (steps[a].sym_eq(0) | steps[a].sym_gt(steps[b])));
  };
  std::array order = {0, 1, 2};
  for (const int i : {1, 2, 1}) {
    if (is_outside(order[i], order[i - 1])) std::swap(order[i], order[i - 1]);
  }
  const std::array sizes = {like.sym_size(0), like.sym_size(1), like.sym_size(2), width};
  std::array<c10::SymInt, 4> strides = {1, 1, 1, 1};
  for (int i = 2, inner = 3; i >= 0; inner = order[i--]) strides[order[i]] = strides[inner] * sizes[inner].max(1);
  Tensor rows = allocate_result(sizes, like.scalar_type(), like.device());
  rows.unsafeGetTensorImpl()->set_sizes_and_strides(c10::SymIntArrayRef(sizes), c10::SymIntArrayRef(strides));
  return rows;
}

AttentionPass::AttentionPass(const AttentionCall& call) : place_(call.q.device()) {
  const c10::IntArrayRef q = call.q.sizes();
  const c10::IntArrayRef k = call.k.sizes();
  const bool is_packed = call.query_offsets.defined();
  const auto longest = [&](const c10::SymInt& limit, int64_t rows) {
    return is_packed ? std::clamp<int64_t>(limit.expect_int(), 1, rows) : rows;
  };
  problem_.sizes = {.scalar = operand_of(call.q).scalar,
                    .batch = is_packed ? call.query_offsets.numel() - 1 : q[0],
                    .heads = q[1],
                    .key_heads = k[1],
                    .queries = longest(call.longest_queries, q[2]),
                    .keys = longest(call.longest_keys, k[2]),
                    .all_queries = q[0] * q[2]};
  problem_.sizes.width = padded_width(call.q);
  problem_.sizes.value_width = padded_width(call.v);
  problem_.all_keys = k[2];
  problem_.options = call.options;
  problem_.options.scale = call.scale_for(q[3]);
  read_rows(kQ, call.q);
  read_rows(kK, call.k);
  read_rows(kV, call.v);
  read(kMask, call.mask);
  read(kSlopes, call.slopes);
  read(kSinks, call.sinks);
  read(kSeed, call.seed);
  read(kQueryOffsets, call.query_offsets);
  read(kKeyOffsets, call.key_offsets);
}

void AttentionPass::read(Role role, const Tensor& tensor) {
  if (!tensor.defined()) return;
  check_storage("tile::attention: an argument", tensor);
  use(role, is_lazy(tensor) ? copies_.emplace_back(tensor.clone()) : tensor);
}

void AttentionPass::read_dense(Role role, const Tensor& tensor) {
  if (tensor.defined()) read(role, Tensor(copies_.emplace_back(tensor.contiguous())));
}

void AttentionPass::read_rows(Role role, const Tensor& tensor) {
  read(role, tensor);
  if (is_aligned(role, tensor)) return;
  const Tensor copy = padded_like(tensor);
  if (copy.size(3) != tensor.size(3)) copy.zero_();
  copy.narrow(3, 0, tensor.size(3)).copy_(tensor);
  use(role, copies_.emplace_back(copy));
}

void AttentionPass::write_rows(Role role, const Tensor& tensor) {
  use(role, tensor);
  if (!is_aligned(role, tensor)) use(role, staged_.emplace_back(padded_like(tensor), tensor).first);
}

// Reading through const_data_ptr leaves copy-on-write storage shared.
void AttentionPass::use(Role role, const Tensor& tensor) {
  problem_.operands[role] = operand_of(tensor);
  addresses_[role] = reinterpret_cast<intptr_t>(tensor.const_data_ptr());
}

void AttentionPass::run() const {
  const BoundAttention& bound = launch_for(problem_, device_for(place_));
  c10::SmallVector<void*, kRoles> addresses;
  for (const auto& [role, offset] : bound.tensors) addresses.push_back(std::bit_cast<void*>(addresses_[role] + offset));
  run_on(place_, *bound.launch, addresses);
  for (const auto& [padded, result] : staged_) result.copy_(padded.narrow(3, 0, result.size(3)));
}

int64_t AttentionPass::padded_width(const Tensor& rows) const {
  return round_up(std::max<int64_t>(rows.size(3), 1), attention_vector(problem_.sizes.scalar));
}

Tensor AttentionPass::padded_like(const Tensor& rows) const { return allocate_rows_like(rows, padded_width(rows)); }

bool AttentionPass::is_aligned(Role role, const Tensor& rows) const {
  return has_aligned_rows(problem_.operands[role].value_or(AttentionOperand()), rows.size(3));
}

std::string AttentionPass::plan(std::string_view chip) const {
  return print(build_attention(problem_, gpu_target(chip)).program, {.locations = true});
}

}  // namespace tile
