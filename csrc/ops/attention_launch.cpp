// _attention_forward and _attention_backward: their results, and the pass that fills them.
#include <ATen/Context.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include <limits>

#include "ops/attention_pass.h"
#include "ops/checks.h"

namespace tile {
namespace {

using at::Tensor;
using c10::IValue;
using torch::jit::Stack;
using enum AttentionProblem::Role;

constexpr size_t kBackwardArguments = AttentionCall::kArguments + 6;

const std::string kCallSchema =
    "Tensor q, Tensor k, Tensor v, Tensor? mask, Tensor? slopes, Tensor? sinks, Tensor? seed, Tensor? query_offsets, "
    "Tensor? key_offsets, SymInt longest_queries, SymInt longest_keys, float? scale, float softcap, float dropout, "
    "int before, int after, bool bottom_right";
const std::string kBackwardSchema =
    kCallSchema + ", Tensor out, Tensor lse, Tensor? lse_remainder, Tensor grad_out, Tensor? grad_lse, bool wants_mask";

// The public operators have explained what users may get wrong. This keeps any other caller's kernels in bounds.
void check_operand(const char* name, const Tensor& tensor, const Tensor& q, c10::SymIntArrayRef sizes,
                   std::initializer_list<c10::ScalarType> dtypes, bool may_broadcast = false) {
  if (!tensor.defined()) return;
  const bool fits = tensor.dim() == std::ssize(sizes) &&
                    (may_broadcast ? broadcasts_to(tensor.sym_sizes(), sizes)
                                   : std::ranges::equal(tensor.sym_sizes(), sizes, expect_equal));
  TORCH_CHECK(fits && tensor.device() == q.device() && std::ranges::contains(dtypes, tensor.scalar_type()),
              "tile::attention: ", name, " is ", dtype_name(tensor.scalar_type()), " ", tensor.sym_sizes(), " on ",
              tensor.device(), ", but should be ", dtype_name(*dtypes.begin()), " ", sizes, " on ", q.device(), ".");
}

void check_call(const AttentionCall& call) {
  TORCH_CHECK(call.q.dim() == 4 && call.k.dim() == 4 && call.v.dim() == 4, "tile::attention: q, k and v must be 4-d.");
  const c10::SymIntArrayRef q = call.q.sym_sizes();
  const c10::SymIntArrayRef k = call.k.sym_sizes();
  const c10::ScalarType dtype = call.q.scalar_type();
  const auto floats = {at::kFloat, at::kHalf, at::kBFloat16};
  const bool is_packed = call.query_offsets.defined();
  TORCH_CHECK(is_packed == call.key_offsets.defined() && !(is_packed && call.mask.defined()),
              "tile::attention: packed sequences take both offsets and no mask.");
  const c10::SymInt batch = is_packed ? call.query_offsets.sym_numel() - 1 : q[0];
  check_operand("q", call.q, call.q, {is_packed ? 1 : batch, q[1], q[2], q[3]}, floats);
  check_operand("k", call.k, call.q, {q[0], k[1], k[2], q[3]}, {dtype});
  check_operand("v", call.v, call.q, {q[0], k[1], k[2], call.v.sym_size(3)}, {dtype});
  check_operand("mask", call.mask, call.q, {batch, q[1], q[2], k[2]}, {dtype, at::kFloat, at::kBool}, true);
  check_operand("slopes", call.slopes, call.q, {batch, q[1]}, floats, true);
  check_operand("sinks", call.sinks, call.q, {1, q[1]}, floats);
  check_operand("seed", call.seed, call.q, {1}, {at::kLong});
  check_operand("query_offsets", call.query_offsets, call.q, {batch + 1}, {at::kInt, at::kLong});
  check_operand("key_offsets", call.key_offsets, call.q, {batch + 1}, {at::kInt, at::kLong});
}

// An operator's result that is not wanted is empty.
Tensor allocate_if(bool wanted, c10::SymIntArrayRef sizes, c10::ScalarType dtype, c10::Device place) {
  return wanted ? allocate_result(sizes, dtype, place) : allocate_result({0}, dtype, place);
}

bool has_scores(const AttentionCall& call) {
  const bool has_sequences = !call.query_offsets.defined() || call.query_offsets.numel() > 1;
  return has_sequences && call.q.size(0) * call.q.size(1) * call.q.size(2) > 0 && call.k.size(1) * call.k.size(2) > 0;
}

Stack forward(c10::ArrayRef<IValue> arguments, const FinishPass* finish) {
  const AttentionCall call = AttentionCall::from(arguments);
  check_call(call);
  const Tensor out = allocate_rows_like(call.q, call.v.sym_size(3));
  const c10::SymIntArrayRef rows = call.q.sym_sizes().slice(0, 3);
  const Tensor lse = allocate_result(rows, at::kFloat, call.q.device());
  const Tensor remainder = allocate_if(call.has_additive_mask(), rows, at::kFloat, call.q.device());
  if (finish != nullptr && has_scores(call)) {
    AttentionPass pass(call);
    pass.write_rows(kOut, out);
    pass.use(kLse, lse);
    if (call.has_additive_mask()) pass.use(kLseRemainder, remainder);
    (*finish)(pass);
  } else if (finish != nullptr) {
    out.zero_();
    remainder.zero_();
    call.sinks.defined() ? lse.copy_(call.sinks.unsqueeze(2)) : lse.fill_(-std::numeric_limits<double>::infinity());
  }
  return {out, lse, remainder};
}

// Where kernels put the mask's gradient. Only with a place for each score can its sums have a fixed order.
Tensor mask_gradient_sums(const AttentionCall& call, const Tensor& gradient, bool deterministic) {
  const std::array scores = {call.q.size(0), call.q.size(1), call.q.size(2), call.k.size(2)};
  if (gradient.sizes() == c10::IntArrayRef(scores)) return gradient.zero_();
  if (deterministic) return gradient.new_zeros(scores, at::kFloat);
  // Many terms may be added one by one, so the sums are wider than the result.
  return gradient.new_zeros(gradient.sizes(), gradient.scalar_type() == at::kFloat ? at::kDouble : at::kFloat);
}

Stack backward(c10::ArrayRef<IValue> arguments, const FinishPass* finish) {
  const AttentionCall call = AttentionCall::from(arguments);
  const c10::ArrayRef<IValue> rest = arguments.slice(AttentionCall::kArguments);
  const AttentionResults results = {rest[0].toTensor(), rest[1].toTensor(), tensor_or_undefined(rest[2])};
  const Tensor& grad_out = rest[3].toTensor();
  const Tensor grad_lse = tensor_or_undefined(rest[4]);
  const bool wants_mask = rest[5].toBool();
  check_call(call);
  const c10::SymIntArrayRef rows = call.q.sym_sizes().slice(0, 3);
  const std::array out_sizes = {rows[0], rows[1], rows[2], call.v.sym_size(3)};
  TORCH_CHECK(results.out.defined() && results.lse.defined() && grad_out.defined() &&
                  results.lse_remainder.defined() == call.has_additive_mask() &&
                  (!wants_mask || call.has_additive_mask()),
              "tile::attention: the backward pass needs all that the forward pass took and gave.");
  check_operand("out", results.out, call.q, out_sizes, {call.q.scalar_type()});
  check_operand("grad_out", grad_out, call.q, out_sizes, {call.q.scalar_type()});
  check_operand("lse", results.lse, call.q, rows, {at::kFloat});
  check_operand("grad_lse", grad_lse, call.q, rows, {at::kFloat});
  check_operand("lse_remainder", results.lse_remainder, call.q, rows, {at::kFloat});

  const Tensor& mask = wants_mask ? call.mask : call.q;
  const auto gradient_of = [](const Tensor& input) { return allocate_rows_like(input, input.sym_size(3)); };
  const std::array gradients = {gradient_of(call.q), gradient_of(call.k), gradient_of(call.v),
                                allocate_if(wants_mask, mask.sym_sizes(), mask.scalar_type(), call.q.device())};
  if (finish != nullptr && has_scores(call)) {
    AttentionPass pass(call);
    pass.problem().deterministic = at::globalContext().deterministicAlgorithms();
    const Tensor sums = wants_mask ? mask_gradient_sums(call, gradients[3], pass.problem().deterministic) : Tensor();
    pass.read_rows(kOut, results.out);
    pass.read_rows(kGradOut, grad_out);
    pass.read_dense(kLse, results.lse);
    pass.read_dense(kGradLse, grad_lse);
    pass.read_dense(kLseRemainder, results.lse_remainder);
    pass.write_rows(kGradQ, gradients[0]);
    pass.write_rows(kGradK, gradients[1]);
    pass.write_rows(kGradV, gradients[2]);
    if (wants_mask) pass.use(kGradMask, sums);
    (*finish)(pass);
    if (wants_mask && !sums.is_same(gradients[3])) gradients[3].copy_(sums.sum_to_size(gradients[3].sizes()));
  } else if (finish != nullptr) {
    for (const Tensor& gradient : gradients) gradient.zero_();
  }
  return {gradients[0], gradients[1], gradients[2], gradients[3]};
}

}  // namespace

AttentionCall AttentionCall::from(c10::ArrayRef<IValue> arguments) {
  AttentionCall call;
  const IValue* next = arguments.begin();
  for (Tensor* tensor : tensors_of(call)) *tensor = tensor_or_undefined(*next++);
  call.longest_queries = next[0].toSymInt();
  call.longest_keys = next[1].toSymInt();
  call.scale = next[2].toOptional<double>();
  call.options = {1, next[3].toDouble(), next[4].toDouble(), next[5].toInt(), next[6].toInt(), next[7].toBool()};
  return call;
}

Stack AttentionCall::to_stack() const {
  Stack stack;
  stack.reserve(kBackwardArguments);
  for (const Tensor* tensor : tensors_of(*this)) stack.push_back(tensor_or_none(*tensor));
  torch::jit::push(stack, longest_queries, longest_keys, scale, options.softcap, options.dropout, options.before,
                   options.after, options.bottom_right);
  return stack;
}

AttentionResults attention_forward(const AttentionCall& call) {
  static const auto op = c10::Dispatcher::singleton().findSchemaOrThrow("tile::_attention_forward", "");
  Stack stack = call.to_stack();
  op.callBoxed(stack);
  return {std::move(stack[0]).toTensor(), std::move(stack[1]).toTensor(), std::move(stack[2]).toTensor()};
}

std::array<Tensor, 4> attention_backward(const AttentionCall& call, const AttentionResults& results,
                                         const Tensor& grad_out, const Tensor& grad_lse, bool wants_mask_gradient) {
  static const auto op = c10::Dispatcher::singleton().findSchemaOrThrow("tile::_attention_backward", "");
  Stack stack = call.to_stack();
  torch::jit::push(stack, results.out, results.lse, call.has_additive_mask() ? IValue(results.lse_remainder) : IValue(),
                   grad_out, tensor_or_none(grad_lse), wants_mask_gradient);
  op.callBoxed(stack);
  return {stack[0].toTensor(), stack[1].toTensor(), stack[2].toTensor(), stack[3].toTensor()};
}

TORCH_LIBRARY_FRAGMENT(tile, library) {
  define_pass<forward>(library, "_attention_forward", "(" + kCallSchema + ") -> (Tensor, Tensor, Tensor)");
  define_pass<backward>(library, "_attention_backward",
                        "(" + kBackwardSchema + ") -> (Tensor, Tensor, Tensor, Tensor)");
}

TORCH_LIBRARY_FRAGMENT(_tile_testing, library) {
  using torch::CppFunction;
  library.def(("plan_attention_forward(" + kCallSchema + ", str chip) -> str").c_str(),
              CppFunction::makeFromBoxedFunction<&plan_pass<forward>>());
  library.def(("plan_attention_backward(" + kBackwardSchema + ", str chip) -> str").c_str(),
              CppFunction::makeFromBoxedFunction<&plan_pass<backward>>());
}

}  // namespace tile
