// The public operators. They check their arguments, and leave the work to _attention_forward.
#include "ops/attention.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include <cmath>
#include <numeric>

#include "ops/checks.h"
#include "ops/torch_context.h"

namespace tile {
namespace {

using at::Tensor;
using c10::IValue;
using Values = c10::ArrayRef<IValue>;

bool has_attention_dtype(const Tensor& tensor) {
  return tensor.scalar_type() == at::kHalf || tensor.scalar_type() == at::kBFloat16 ||
         tensor.scalar_type() == at::kFloat;
}

// 1 for a dimension that the tensor lacks.
c10::SymInt size_from_end(const Tensor& tensor, int64_t from_end) {
  return from_end > tensor.dim() ? 1 : tensor.sym_size(-from_end);
}

// What both operators take. Messages start with `op`.
class CallReader {
 public:
  CallReader(const char* op, Values arguments) : op_(op) {
    call.q = arguments[0].toTensor();
    call.q = required("q", arguments[0]);
    call.k = required("k", arguments[1]);
    call.v = required("v", arguments[2]);
    const c10::ScalarType dtype = call.q.scalar_type();
    TORCH_CHECK(call.k.scalar_type() == dtype && call.v.scalar_type() == dtype, op_, "q is ", dtype_name(dtype),
                ", k is ", dtype_name(call.k.scalar_type()), " and v is ", dtype_name(call.v.scalar_type()),
                ". Convert them to one dtype with .to().");
    TORCH_CHECK_NOT_IMPLEMENTED(has_attention_dtype(call.q), op_, "q, k and v are ", dtype_name(dtype),
                                ", but must be float16, bfloat16 or float32.");
  }

  Tensor optional(const char* name, const IValue& argument) const {
    Tensor tensor = tensor_or_undefined(argument);
    if (!tensor.defined()) return tensor;
    TORCH_CHECK_NOT_IMPLEMENTED(!tensor.is_nested(), op_, name,
                                " is a nested tensor. Pass its values and offsets to varlen_attention.");
    TORCH_CHECK_NOT_IMPLEMENTED(tensor.layout() == c10::kStrided, op_, name, " has the layout ", tensor.layout(),
                                ", but must be dense. Convert it with .to_dense().");
    TORCH_CHECK(tensor.device() == call.q.device(), op_, "q is on ", call.q.device(), " and ", name, " is on ",
                tensor.device(), ". Move them to one device with .to().");
    return tensor;
  }

  Tensor required(const char* name, const IValue& argument) const {
    Tensor tensor = optional(name, argument);
    TORCH_CHECK(tensor.defined(), op_, name, " is None, but must be a tensor.");
    return tensor;
  }

  std::string shapes() const {
    return c10::str(op_, "q is ", call.q.sym_sizes(), ", k is ", call.k.sym_sizes(), " and v is ", call.v.sym_sizes());
  }

  void check_matrices(int64_t row_dim) const {
    TORCH_CHECK(expect_equal(call.q.sym_size(-1), call.k.sym_size(-1)), shapes(),
                ", but q and k must have the same last size.");
    TORCH_CHECK(expect_equal(call.k.sym_size(row_dim), call.v.sym_size(row_dim)), shapes(),
                ", but k and v must have the same length.");
    const auto fits = [](const Tensor& t) {
      return t.sym_size(-1).sym_le(kWidestHead).expect_true(__FILE__, __LINE__);
    };
    TORCH_CHECK_NOT_IMPLEMENTED(fits(call.q) && fits(call.v), shapes(), ", but a head's size may be at most ",
                                kWidestHead, ".");
  }

  void check_groups(const c10::SymInt& heads, const c10::SymInt& key_heads, const c10::SymInt& value_heads) const {
    const auto divides = [&](const c10::SymInt& count) {
      return count == 0 ? heads == 0 : expect_equal(heads % count, 0);
    };
    TORCH_CHECK(divides(key_heads) && divides(value_heads), shapes(), ", but the ", key_heads, " heads of k and the ",
                value_heads, " of v must each divide the ", heads, " of q.");
  }

  // Gives k and v, which are 4-d by now, one number of heads.
  void match_heads() {
    if (TORCH_GUARD_OR_FALSE(call.k.sym_size(1).sym_eq(call.v.sym_size(1)))) return;
    const auto heads = [](const Tensor& tensor) { return tensor.sym_size(1).guard_int(__FILE__, __LINE__); };
    const int64_t common = std::lcm(heads(call.k), heads(call.v));
    for (Tensor* tensor : {&call.k, &call.v}) {
      if (heads(*tensor) == common) continue;
      *tensor = tensor->unsqueeze(2).expand({-1, -1, common / heads(*tensor), -1, -1}).flatten(1, 2);
    }
  }

  // `keywords` are the keyword-only arguments. Slopes are left with the rank that they came with.
  void read_options(const IValue& dropout, const IValue& is_causal, const IValue& scale, Values keywords,
                    c10::SymIntArrayRef batch_and_heads) {
    AttentionOptions& options = call.options;
    options.dropout = dropout.toDouble();
    TORCH_CHECK(options.dropout >= 0 && options.dropout <= 1, op_, "dropout_p is ", options.dropout,
                ", but must be from 0 to 1.");
    call.scale = scale.toOptional<double>();
    if (!keywords[0].isNone()) {
      const std::vector<int64_t> window = keywords[0].toIntVector();
      TORCH_CHECK(window.size() == 2 && std::min(window[0], window[1]) >= -1, op_, "window is ",
                  c10::IntArrayRef(window), ", but must be (before, after): two counts of keys, or -1 for no limit.");
      options.before = window[0];
      options.after = window[1];
    }
    if (is_causal.toBool()) options.after = 0;
    options.bottom_right = keywords[1].toBool();
    if (!keywords[2].isNone()) {
      options.softcap = keywords[2].toDouble();
      TORCH_CHECK(options.softcap > 0 && std::isnormal(static_cast<float>(options.softcap)), op_, "softcap is ",
                  options.softcap, ", but must be positive and finite. Pass None for no cap.");
    }
    call.slopes = per_head("alibi_slopes", keywords[3], batch_and_heads);
    const Tensor sinks = per_head("sinks", keywords[4], batch_and_heads.slice(batch_and_heads.size() - 1));
    if (sinks.defined()) call.sinks = sinks.expand_symint({1, batch_and_heads.back()});
  }

  // The output and, if wanted, the log-sum-exp.
  std::array<Tensor, 2> run(bool wants_lse) {
    if (call.options.dropout > 0) call.seed = draw_seed(call.q);
    AttentionResults results = attention_forward(call);
    return {std::move(results.out), wants_lse ? std::move(results.lse) : Tensor()};
  }

  AttentionCall call;

 private:
  Tensor per_head(const char* name, const IValue& argument, c10::SymIntArrayRef sizes) const {
    Tensor tensor = optional(name, argument);
    if (!tensor.defined()) return tensor;
    TORCH_CHECK(has_attention_dtype(tensor), op_, name, " is ", dtype_name(tensor.scalar_type()),
                ", but must be float16, bfloat16 or float32.");
    TORCH_CHECK(broadcasts_to(tensor.sym_sizes(), sizes), op_, name, " is ", tensor.sym_sizes(),
                ", but must have a value for each head, and so broadcast to ", sizes, ".");
    return tensor;
  }

  const char* op_;
};

// Makes one dimension of all before the last `kept`, which broadcast to `batch`. Copies only if the strides demand it.
Tensor with_one_batch(Tensor tensor, c10::SymIntArrayRef batch, int64_t kept) {
  while (tensor.dim() <= kept) tensor = tensor.unsqueeze(0);
  if (batch.empty()) return tensor;
  if (batch.size() == 1 && TORCH_GUARD_OR_FALSE(tensor.sym_size(0).sym_eq(batch[0]))) return tensor;
  c10::SymDimVector sizes(batch);
  sizes.append(tensor.sym_sizes().end() - kept, tensor.sym_sizes().end());
  return tensor.expand_symint(sizes).flatten(0, -kept - 1);
}

// A 4-d mask that repeats nothing that it need not.
Tensor compact_mask(Tensor mask, c10::SymIntArrayRef batch) {
  for (int64_t dim = 0; dim < mask.dim() && !mask.requires_grad(); ++dim) {
    if (TORCH_GUARD_OR_FALSE(mask.sym_stride(dim).sym_eq(0) & mask.sym_size(dim).sym_gt(1))) {
      mask = mask.narrow(dim, 0, 1);
    }
  }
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
    call.mask = compact_mask(mask, batch);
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
    Tensor offsets = reader.required(name, argument);
    TORCH_CHECK(offsets.scalar_type() == at::kInt || offsets.scalar_type() == at::kLong, kOp, name, " is ",
                dtype_name(offsets.scalar_type()), ", but must be int32 or int64.");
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
