// The public operators. They check their arguments, and leave the work to _attention_forward.
#include "ops/attention.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include "ops/attention_reader.h"
#include "ops/torch_context.h"

namespace tile {
namespace {

using at::Tensor;
using c10::IValue;
using Values = c10::ArrayRef<IValue>;

// 1 for a dimension that the tensor lacks.
c10::SymInt size_from_end(const Tensor& tensor, int64_t from_end) {
  return from_end > tensor.dim() ? 1 : tensor.sym_size(-from_end);
}

// Makes one dimension of all before the last `kept`, which broadcast to `batch`. Copies only if the strides demand it.
Tensor with_one_batch(Tensor tensor, c10::SymIntArrayRef batch, int64_t kept) {
  while (tensor.dim() <= kept) tensor = tensor.unsqueeze(0);
  if (batch.empty()) return tensor;
  if (batch.size() == 1 && TORCH_GUARD_OR_FALSE(tensor.sym_size(0).sym_eq(batch[0]))) return tensor;
  c10::SymDimVector sizes(batch);
  sizes.append(tensor.sym_sizes().end() - kept, tensor.sym_sizes().end());
  return tensor.expand_symint(sizes).flatten(0, -kept - 1);
}

// A mask that all batches share keeps a batch of 1, and so a gradient of its own size.
Tensor with_four_dims(const Tensor& mask, c10::SymIntArrayRef batch) {
  const c10::SymIntArrayRef own = mask.sym_sizes().slice(0, std::max<int64_t>(mask.dim() - 3, 0));
  const bool is_shared = std::ranges::all_of(own, is_one);
  return with_one_batch(mask, is_shared ? own : batch, 3);
}

// Of the batch dimensions and then the heads, where q, k or v has any.
c10::SymDimVector leading_sizes(const CallReader& reader, bool enable_gqa) {
  const AttentionCall& call = reader.call;
  c10::SymDimVector sizes;
  for (int64_t from_end = std::max({call.q.dim(), call.k.dim(), call.v.dim()}); from_end > 2; --from_end) {
    c10::SymInt size = size_from_end(call.q, from_end);
    if (from_end == 3 && enable_gqa) {
      reader.check_groups(size, size_from_end(call.k, 3), size_from_end(call.v, 3));
    } else {
      for (const c10::SymInt& other : {size_from_end(call.k, from_end), size_from_end(call.v, from_end)}) {
        if (is_one(size)) size = other;
        TORCH_CHECK(is_one(other) || expect_equal(size, other), reader.shapes(), ", so the sizes ", size, " and ",
                    other, " do not broadcast. They must be equal, or one be 1",
                    from_end == 3 ? "; for heads in groups, pass enable_gqa=True." : ".");
      }
    }
    sizes.push_back(std::move(size));
  }
  return sizes;
}

std::array<Tensor, 2> attention(Values arguments, bool wants_lse) {
  CallReader reader("tile::attention: ", arguments);
  AttentionCall& call = reader.call;
  TORCH_CHECK(std::min({call.q.dim(), call.k.dim(), call.v.dim()}) >= 2, reader.shapes(),
              ", but each needs at least two dimensions: a length and a head's size.");
  reader.check_matrices(-2);
  const c10::SymDimVector leading = leading_sizes(reader, arguments[7].toBool());
  const c10::SymInt heads = leading.empty() ? 1 : leading.back();
  const c10::SymIntArrayRef batch(leading.data(), leading.empty() ? 0 : leading.size() - 1);
  reader.read_options(arguments[4], arguments[5], arguments[6], arguments.slice(8),
                      leading.empty() ? c10::SymIntArrayRef(heads) : leading);

  if (const Tensor mask = reader.optional("attn_mask", arguments[3]); mask.defined()) {
    const c10::ScalarType dtype = mask.scalar_type();
    TORCH_CHECK(dtype == at::kBool || dtype == at::kFloat || dtype == call.q.scalar_type(),
                "tile::attention: attn_mask is ", dtype_name(dtype), ", but must be bool, float32 or q's dtype (",
                dtype_name(call.q.scalar_type()), ").");
    c10::SymDimVector scores = leading;
    scores.append({call.q.sym_size(-2), call.k.sym_size(-2)});
    TORCH_CHECK(broadcasts_to(mask.sym_sizes(), scores), "tile::attention: attn_mask is ", mask.sym_sizes(),
                ", which does not broadcast to the scores' ", c10::SymIntArrayRef(scores), ".");
    call.mask = with_four_dims(mask, batch);
  }
  if (call.slopes.defined()) call.slopes = with_one_batch(call.slopes, batch, 1);
  for (Tensor* tensor : {&call.q, &call.k, &call.v}) *tensor = with_one_batch(std::move(*tensor), batch, 3);
  if (is_one(call.q.sym_size(1)) && !is_one(heads)) call.q = call.q.expand_symint({-1, heads, -1, -1});
  reader.match_heads();

  std::array<Tensor, 2> results = reader.run(wants_lse);
  for (Tensor& result : results) {
    if (!result.defined() || batch.size() == 1) continue;
    if (batch.empty()) {
      result = leading.empty() ? result.squeeze({0, 1}) : result.squeeze(0);
    } else {
      result = result.unflatten_symint(0, batch);
    }
  }
  return results;
}

std::array<Tensor, 2> varlen_attention(Values arguments, bool wants_lse) {
  constexpr const char* kOp = "tile::varlen_attention: ";
  CallReader reader(kOp, arguments);
  AttentionCall& call = reader.call;
  TORCH_CHECK(call.q.dim() == 3 && call.k.dim() == 3 && call.v.dim() == 3, reader.shapes(),
              ", but each must be (tokens, heads, head size).");
  reader.check_matrices(0);
  reader.check_groups(call.q.sym_size(1), call.k.sym_size(1), call.v.sym_size(1));

  const auto read_offsets = [&](const char* name, const IValue& argument) {
    Tensor offsets = reader.indices(name, argument);
    TORCH_CHECK(offsets.dim() == 1 && offsets.sym_size(0).sym_ge(1).expect_true(__FILE__, __LINE__), kOp, name, " is ",
                offsets.sym_sizes(), ", but must be a vector with one entry more than there are sequences.");
    return offsets;
  };
  call.query_offsets = read_offsets("cu_seqlens_q", arguments[3]);
  call.key_offsets = read_offsets("cu_seqlens_k", arguments[4]);
  const c10::SymInt entries = call.query_offsets.sym_size(0);
  TORCH_CHECK(expect_equal(entries, call.key_offsets.sym_size(0)), kOp, "cu_seqlens_q has ", entries,
              " entries and cu_seqlens_k has ", call.key_offsets.sym_size(0), ", but they must describe one batch.");
  call.longest_queries = arguments[5].toSymInt();
  call.longest_keys = arguments[6].toSymInt();
  TORCH_CHECK((call.longest_queries.sym_ge(0) & call.longest_keys.sym_ge(0)).expect_true(__FILE__, __LINE__), kOp,
              "max_seqlen_q is ", call.longest_queries, " and max_seqlen_k is ", call.longest_keys,
              ", but neither may be negative.");
  reader.read_options(arguments[7], arguments[8], arguments[9], arguments.slice(10), {entries - 1, call.q.sym_size(1)});

  if (call.slopes.defined()) call.slopes = with_one_batch(call.slopes, {}, 1);
  for (Tensor* tensor : {&call.q, &call.k, &call.v}) *tensor = tensor->transpose(0, 1).unsqueeze(0);
  reader.match_heads();
  const auto [out, lse] = reader.run(wants_lse);
  return {out.squeeze(0).transpose(0, 1), wants_lse ? lse.squeeze(0) : lse};
}

template <auto kOperator>
void run_boxed(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const size_t count = op.schema().arguments().size();
  const bool wants_lse = op.schema().returns().size() == 2;
  auto [out, lse] = kOperator(torch::jit::last(*stack, count), wants_lse);
  torch::jit::drop(*stack, count);
  stack->emplace_back(std::move(out));
  if (wants_lse) stack->emplace_back(std::move(lse));
}

// Lowers q, k and v. A float32 mask is left as it is, since kernels read those.
template <c10::DeviceType kDevice, c10::DispatchKey kKey>
void run_autocast(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const c10::impl::ExcludeDispatchKeyGuard below_autocast(kKey);
  const size_t first = stack->size() - op.schema().arguments().size();
  for (size_t i = 0; i <= 3; ++i) {
    const Tensor tensor = tensor_or_undefined((*stack)[first + i]);
    if (!tensor.defined() || (i == 3 && tensor.scalar_type() == at::kFloat)) continue;
    (*stack)[first + i] = autocast_lowered(tensor, kDevice);
  }
  op.callBoxed(stack);
}

template <auto kOperator>
void define(torch::Library& library, const std::string& name, const std::string& positional) {
  using c10::DispatchKey;
  using torch::CppFunction;
  const std::string parameters = "(Tensor q, Tensor k, Tensor v, " + positional +
                                 ", *, int[]? window=None, bool bottom_right=False, float? softcap=None, "
                                 "Tensor? alibi_slopes=None, Tensor? sinks=None) -> ";
  for (const auto& [op, returns] : {std::pair(name, "Tensor"), std::pair(name + "_with_lse", "(Tensor, Tensor)")}) {
    library.def((op + parameters + returns).c_str(), {at::Tag::pt2_compliant_tag, at::Tag::nondeterministic_seeded});
    for (const DispatchKey key : {DispatchKey::CompositeImplicitAutograd, DispatchKey::FuncTorchBatchedDecomposition}) {
      library.impl(op.c_str(), key, CppFunction::makeFromBoxedFunction<&run_boxed<kOperator>>());
    }
    library.impl(op.c_str(), DispatchKey::AutocastCPU,
                 CppFunction::makeFromBoxedFunction<&run_autocast<c10::kCPU, DispatchKey::AutocastCPU>>());
    library.impl(op.c_str(), DispatchKey::AutocastCUDA,
                 CppFunction::makeFromBoxedFunction<&run_autocast<c10::kCUDA, DispatchKey::AutocastCUDA>>());
  }
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(tile, library) {
  const std::string options = "float dropout_p=0.0, bool is_causal=False, float? scale=None";
  define<attention>(library, "attention", "Tensor? attn_mask=None, " + options + ", bool enable_gqa=False");
  define<varlen_attention>(
      library, "varlen_attention",
      "Tensor cu_seqlens_q, Tensor cu_seqlens_k, SymInt max_seqlen_q, SymInt max_seqlen_k, " + options);
}

}  // namespace tile
