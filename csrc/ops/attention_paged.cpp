// torch.ops.tile.paged_attention and mla_decode. Their tensors are indexed [batch or page, token, head, column].
#include <ATen/MemoryOverlap.h>
#include <torch/csrc/autograd/autograd_not_implemented_fallback.h>
#include <torch/library.h>

#include "ops/attention_pass.h"
#include "ops/attention_reader.h"
#include "ops/launch.h"

namespace tile {
namespace {

using at::Tensor;
using c10::IValue;
using torch::jit::Stack;
using Role = AttentionProblem::Role;
using Values = c10::ArrayRef<IValue>;
using enum AttentionProblem::Role;

constexpr int64_t kWidestLatent = 576;

// The keys or the values.
struct CacheHalf {
  Tensor cache;
  Tensor fresh;
  Tensor scale;
};

struct HalfNames {
  const char* cache;
  const char* fresh;
  const char* scale;
};

bool holds(const c10::SymBool& condition) { return condition.expect_true(__FILE__, __LINE__); }

class PagedCall {
 public:
  PagedCall(const char* op, const IValue& q, const IValue& table, const IValue& lengths)
      : reader(op, q),
        op_(op),
        q_(reader.call.q),
        table_(reader.indices("block_table", table)),
        lengths_(reader.indices("cache_seqlens", lengths)) {
    TORCH_CHECK_NOT_IMPLEMENTED(has_attention_dtype(q_), op_, "q is ", dtype_name(q_.scalar_type()),
                                ", but must be float16, bfloat16 or float32.");
    TORCH_CHECK(q_.dim() == 4, op_, "q is ", q_.sym_sizes(), ", but must be (batch, tokens, heads, head size).");
    TORCH_CHECK(table_.dim() == 2 && expect_equal(table_.sym_size(0), q_.sym_size(0)), op_, "block_table is ",
                table_.sym_sizes(), ", but must have a row of pages for each of q's ", q_.sym_size(0), " sequences.");
    TORCH_CHECK(lengths_.dim() == 1 && expect_equal(lengths_.sym_size(0), q_.sym_size(0)), op_, "cache_seqlens is ",
                lengths_.sym_sizes(), ", but must have a length for each of q's ", q_.sym_size(0), " sequences.");
  }

  void read_keys(const HalfNames& names, const IValue& cache, const IValue& fresh, const IValue& scale) {
    key_name_ = names.cache;
    keys_ = read_half(names, cache, fresh, scale);
    const c10::SymIntArrayRef sizes = keys_.cache.sym_sizes();
    TORCH_CHECK(expect_equal(sizes[3], q_.sym_size(3)), op_, "q is ", q_.sym_sizes(), " and ", names.cache, " is ",
                sizes, ", but they must have the same last size.");
    TORCH_CHECK(holds(q_.sym_size(2).sym_gt(0)) && expect_equal(q_.sym_size(2) % sizes[2], 0), op_, "the ", sizes[2],
                " heads of ", names.cache, " must divide the ", q_.sym_size(2), " of q.");
  }

  void read_values(const IValue& cache, const IValue& fresh, const IValue& scale) {
    values_ = read_half({"v_cache", "v", "v_scale"}, cache, fresh, scale);
    const Tensor& k = keys_.cache;
    const Tensor& v = values_.cache;
    TORCH_CHECK(std::ranges::equal(k.sym_sizes().slice(0, 3), v.sym_sizes().slice(0, 3), expect_equal), op_,
                "k_cache is ", k.sym_sizes(), " and v_cache is ", v.sym_sizes(),
                ", but they may differ only in their last size.");
    TORCH_CHECK(k.scalar_type() == v.scalar_type(), op_, "k_cache is ", dtype_name(k.scalar_type()), " and v_cache is ",
                dtype_name(v.scalar_type()), ", but they must have one dtype.");
    TORCH_CHECK(keys_.fresh.defined() == values_.fresh.defined(), op_, "pass both k and v, or neither.");
    value_width_ = v.sym_size(3);
    TORCH_CHECK_NOT_IMPLEMENTED(holds(k.sym_size(3).max(value_width_).sym_le(kWidestHead)), op_, "k_cache is ",
                                k.sym_sizes(), " and v_cache is ", v.sym_sizes(), ", but a head's size may be at most ",
                                kWidestHead, ".");
  }

  void take_values_from_keys(int64_t width) {
    const int64_t vector = 16 / static_cast<int64_t>(q_.itemsize());
    TORCH_CHECK(width > 0 && width % vector == 0 && holds(q_.sym_size(3).sym_ge(width)), op_, "value_size is ", width,
                ", but must be a multiple of ", vector, " up to the keys' size of ", q_.sym_size(3), ".");
    TORCH_CHECK_NOT_IMPLEMENTED(width <= kWidestHead && holds(q_.sym_size(3).sym_le(kWidestLatent)), op_,
                                "the keys' size is ", q_.sym_size(3), " and value_size is ", width,
                                ", but they may be at most ", kWidestLatent, " and ", kWidestHead, ".");
    value_width_ = width;
  }

  void read_options(const IValue& is_causal, const IValue& scale, Values window_cap_slopes_sinks) {
    const Values more = window_cap_slopes_sinks;
    const std::array<IValue, 5> keywords = {more[0], true, more[1], more[2], more[3]};
    const std::array batch_and_heads = {q_.sym_size(0), q_.sym_size(2)};
    reader.read_options(0.0, is_causal, scale, keywords, batch_and_heads);
    Tensor& slopes = reader.call.slopes;
    if (slopes.defined()) slopes = slopes.expand_symint(batch_and_heads);
  }

  Stack run(bool wants_lse, const FinishPass* finish) const {
    const c10::SymIntArrayRef q = q_.sym_sizes();
    const Tensor out = allocate_result({q[0], q[1], q[2], value_width_}, q_.scalar_type(), q_.device());
    const Tensor lse = wants_lse ? allocate_result({q[0], q[2], q[1]}, at::kFloat, q_.device()) : Tensor();
    if (finish != nullptr && out.numel() > 0) launch(out, lse, *finish);
    return wants_lse ? Stack{out, lse} : Stack{out};
  }

  CallReader reader;

 private:
  CacheHalf read_half(const HalfNames& names, const IValue& cache, const IValue& fresh, const IValue& scale) const {
    CacheHalf half = {reader.required(names.cache, cache), reader.optional(names.fresh, fresh)};
    const c10::SymIntArrayRef sizes = half.cache.sym_sizes();
    const auto is_positive = [](const c10::SymInt& size) { return holds(size.sym_gt(0)); };
    TORCH_CHECK(sizes.size() == 4 && std::ranges::all_of(sizes, is_positive), op_, names.cache, " is ", sizes,
                ", but must be (pages, page size, heads, head size), and not empty.");
    const c10::ScalarType dtype = half.cache.scalar_type();
    const std::optional<Scalar> scalar = scalar_for(dtype);
    const bool is_quantized = scalar && is_float8(*scalar);
    TORCH_CHECK(dtype == q_.scalar_type() || is_quantized, op_, names.cache, " is ", dtype_name(dtype),
                ", but must have q's dtype (", dtype_name(q_.scalar_type()), ") or be an 8-bit float.");
    half.scale = reader.per_head(names.scale, scale, sizes.slice(2, 1));
    TORCH_CHECK(!half.scale.defined() || is_quantized, op_, names.scale, " is for a cache of 8-bit floats, but ",
                names.cache, " is ", dtype_name(dtype), ".");
    if (!half.fresh.defined()) return half;
    const std::array wanted = {q_.sym_size(0), q_.sym_size(1), sizes[2], sizes[3]};
    TORCH_CHECK(half.fresh.scalar_type() == q_.scalar_type() &&
                    std::ranges::equal(half.fresh.sym_sizes(), wanted, expect_equal),
                op_, names.fresh, " is ", dtype_name(half.fresh.scalar_type()), " ", half.fresh.sym_sizes(),
                ", but must be ", dtype_name(q_.scalar_type()), " ", c10::SymIntArrayRef(wanted),
                ", with a token for each of q's.");
    return half;
  }

  // A cache is too large to copy for each call, so it must serve as it is.
  void use_half(AttentionPass& pass, const char* name, const CacheHalf& half, Role cache, Role fresh,
                Role scale) const {
    if (!half.cache.defined()) return;
    check_storage(name, half.cache);
    if (half.fresh.defined()) {
      at::assert_no_internal_overlap(half.cache);
      at::assert_no_overlap(half.cache, half.fresh);
      half.cache.unsafeGetTensorImpl()->bump_version();
      // Takes copy-on-write storage for our own.
      half.cache.mutable_data_ptr();
      pass.read_rows(fresh, half.fresh);
    }
    pass.use(cache, half.cache);
    TORCH_CHECK_NOT_IMPLEMENTED(pass.is_aligned(cache, half.cache) && !is_lazy(half.cache), op_, name, " is ",
                                half.cache.sizes(), " with strides ", half.cache.strides(), " and offset ",
                                half.cache.storage_offset(),
                                ", but each head's row must be contiguous, and start and end on a multiple of 16 "
                                "bytes. Allocate it so, with zeros to pad the head size.");
    pass.read(scale, half.scale);
  }

  void launch(const Tensor& out, const Tensor& lse, FinishPass finish) const {
    const c10::IntArrayRef q = q_.sizes();
    const c10::IntArrayRef cache = keys_.cache.sizes();
    TORCH_CHECK(table_.size(1) > 0, op_, "block_table is ", table_.sizes(), ", but needs at least one column.");
    AttentionPass pass(q_.device());
    AttentionProblem& problem = pass.problem();
    problem.sizes = {.scalar = scalar_for(q_.scalar_type()).value_or(Scalar::F32),
                     .batch = q[0],
                     .heads = q[2],
                     .key_heads = cache[2],
                     .queries = q[1],
                     .keys = table_.size(1) * cache[1],
                     .all_queries = q[0] * q[1],
                     .width = q[3],
                     .value_width = out.size(3)};
    problem.pages = cache[0];
    problem.page_size = cache[1];
    problem.options = reader.call.options;
    problem.options.scale = reader.call.scale_for(q[3]);
    if (values_.fresh.defined()) at::assert_no_overlap(keys_.cache, values_.cache);
    use_half(pass, key_name_, keys_, kK, kNewK, kKeyScale);
    use_half(pass, "v_cache", values_, kV, kNewV, kValueScale);
    pass.read_rows(kQ, q_);
    pass.use(kOut, out);
    if (lse.defined()) pass.use(kLse, lse);
    pass.read(kPageTable, table_);
    pass.read(kLengths, lengths_);
    pass.read(kSlopes, reader.call.slopes);
    pass.read(kSinks, reader.call.sinks);

    for (const Role role : {kQ, kK, kV, kOut, kNewK, kNewV}) {
      if (auto& rows = problem.operands[role]) std::swap(rows->strides[1], rows->strides[2]);
    }
    // A table or a batch that grows from one is to keep its kernel, so it must not pass for broadcast.
    for (const Role role : {kPageTable, kLengths}) {
      const Tensor& tensor = role == kPageTable ? table_ : lengths_;
      auto& operand = problem.operands[role];
      for (int64_t dim = 0; dim < tensor.dim(); ++dim) {
        if (operand && tensor.size(dim) == 1) operand->strides[dim] = 1;
      }
    }
    finish(pass);
  }

  const char* op_;
  const char* key_name_ = nullptr;
  const Tensor& q_;
  Tensor table_;
  Tensor lengths_;
  CacheHalf keys_;
  CacheHalf values_;
  c10::SymInt value_width_;
};

const std::string kPagedSchema =
    "(Tensor q, Tensor(a!) k_cache, Tensor(b!) v_cache, Tensor block_table, Tensor cache_seqlens, Tensor? k=None, "
    "Tensor? v=None, bool is_causal=True, float? scale=None, *, int[]? window=None, float? softcap=None, "
    "Tensor? alibi_slopes=None, Tensor? sinks=None, Tensor? k_scale=None, Tensor? v_scale=None";

template <bool kWantsLse>
Stack paged_attention(Values arguments, const FinishPass* finish) {
  PagedCall call("tile::paged_attention: ", arguments[0], arguments[3], arguments[4]);
  call.read_keys({"k_cache", "k", "k_scale"}, arguments[1], arguments[5], arguments[13]);
  call.read_values(arguments[2], arguments[6], arguments[14]);
  call.read_options(arguments[7], arguments[8], arguments.slice(9, 4));
  return call.run(kWantsLse, finish);
}

const std::string kLatentSchema =
    "(Tensor q, Tensor(a!) kv_cache, Tensor block_table, Tensor cache_seqlens, Tensor? kv=None, bool is_causal=True, "
    "float? scale=None, *, int value_size=512, Tensor? kv_scale=None";

template <bool kWantsLse>
Stack mla_decode(Values arguments, const FinishPass* finish) {
  PagedCall call("tile::mla_decode: ", arguments[0], arguments[2], arguments[3]);
  call.read_keys({"kv_cache", "kv", "kv_scale"}, arguments[1], arguments[4], arguments[8]);
  call.take_values_from_keys(arguments[7].toInt());
  call.read_options(arguments[5], arguments[6], std::array<IValue, 4>());
  return call.run(kWantsLse, finish);
}

template <auto kPass>
void define(torch::Library& library, const char* name, const std::string& parameters, const char* returns) {
  define_pass<kPass>(library, name, parameters + ") -> " + returns);
  library.impl(name, c10::DispatchKey::Autograd, torch::autograd::autogradNotImplementedFallback());
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(tile, library) {
  define<paged_attention<false>>(library, "paged_attention", kPagedSchema, "Tensor");
  define<paged_attention<true>>(library, "paged_attention_with_lse", kPagedSchema, "(Tensor, Tensor)");
  define<mla_decode<false>>(library, "mla_decode", kLatentSchema, "Tensor");
  define<mla_decode<true>>(library, "mla_decode_with_lse", kLatentSchema, "(Tensor, Tensor)");
}

TORCH_LIBRARY_FRAGMENT(_tile_testing, library) {
  using torch::CppFunction;
  library.def(("plan_paged_attention" + kPagedSchema + ", str chip) -> str").c_str(),
              CppFunction::makeFromBoxedFunction<&plan_pass<paged_attention<false>>>());
  library.def(("plan_mla_decode" + kLatentSchema + ", str chip) -> str").c_str(),
              CppFunction::makeFromBoxedFunction<&plan_pass<mla_decode<false>>>());
}

}  // namespace tile
