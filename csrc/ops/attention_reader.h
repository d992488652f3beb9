// Checks the arguments of the public attention operators, and gathers them in an AttentionCall.
#pragma once

#include <cmath>
#include <numeric>

#include "ops/attention.h"
#include "ops/checks.h"
#include "ops/torch_context.h"

namespace tile {

inline bool has_attention_dtype(const at::Tensor& tensor) {
  return tensor.scalar_type() == at::kHalf || tensor.scalar_type() == at::kBFloat16 ||
         tensor.scalar_type() == at::kFloat;
}

// What the operators have in common. Messages start with `op`.
class CallReader {
 public:
  using Tensor = at::Tensor;
  using IValue = c10::IValue;
  using Values = c10::ArrayRef<IValue>;

  CallReader(const char* op, const IValue& q) : op_(op) {
    call.q = tensor_or_undefined(q);
    call.q = required("q", q);
  }

  // Reads q, k and v.
  CallReader(const char* op, Values arguments) : CallReader(op, arguments[0]) {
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

  Tensor indices(const char* name, const IValue& argument) const {
    Tensor tensor = required(name, argument);
    TORCH_CHECK(tensor.scalar_type() == at::kInt || tensor.scalar_type() == at::kLong, op_, name, " is ",
                dtype_name(tensor.scalar_type()), ", but must be int32 or int64.");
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

  Tensor per_head(const char* name, const IValue& argument, c10::SymIntArrayRef sizes) const {
    Tensor tensor = optional(name, argument);
    if (!tensor.defined()) return tensor;
    TORCH_CHECK(has_attention_dtype(tensor), op_, name, " is ", dtype_name(tensor.scalar_type()),
                ", but must be float16, bfloat16 or float32.");
    TORCH_CHECK(broadcasts_to(tensor.sym_sizes(), sizes), op_, name, " is ", tensor.sym_sizes(),
                ", but must have a value for each head, and so broadcast to ", sizes, ".");
    return tensor;
  }

  AttentionCall call;

 private:
  const char* op_;
};

}  // namespace tile
