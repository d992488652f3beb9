// torch.ops.tile.grouped_gemm, its weights' gradient, and their rules for autograd and autocast.
#include "kernels/grouped_gemm.h"

#include <ATen/core/LegacyTypeDispatch.h>
#include <torch/csrc/autograd/autograd_not_implemented_fallback.h>
#include <torch/library.h>

#include "kernels/gemm_operands.h"
#include "ops/attention_pass.h"
#include "ops/backward_node.h"
#include "ops/checks.h"
#include "ops/dispatch.h"
#include "ops/gemm.h"
#include "ops/launch.h"
#include "ops/launch_cache.h"
#include "ops/torch_context.h"

namespace tile {
namespace {

using at::Tensor;
using OptionalTensor = std::optional<Tensor>;
using torch::autograd::variable_list;

constexpr const char* kOp = "tile::grouped_gemm: ";

void check_device(const char* name, const Tensor& tensor, const Tensor& a) {
  TORCH_CHECK(tensor.defined(), kOp, name, " is None, but must be a tensor.");
  TORCH_CHECK(tensor.device() == a.device(), kOp, "a is on ", a.device(), " and ", name, " is on ", tensor.device(),
              ". Move them to one device with .to().");
}

void check_floats(const Tensor& a, const Tensor& b) {
  check_device("a", a, a);
  check_device("b", b, a);
  const c10::ScalarType dtype = a.scalar_type();
  TORCH_CHECK(b.scalar_type() == dtype && a.is_floating_point() && a.itemsize() > 1, kOp, "a is ", dtype_name(dtype),
              " and b is ", dtype_name(b.scalar_type()), ", but both must be float16, bfloat16, float32 or float64.");
}

void check_indices(const char* name, const Tensor& indices, c10::ScalarType dtype, const c10::SymInt& count,
                   const Tensor& a) {
  check_device(name, indices, a);
  TORCH_CHECK(indices.scalar_type() == dtype && indices.dim() == 1 && expect_equal(indices.sym_size(0), count), kOp,
              name, " is ", dtype_name(indices.scalar_type()), " ", indices.sym_sizes(), ", but must be ",
              dtype_name(dtype), " [", count, "].");
}

Matrices describe(const Tensor& tensor) {
  const bool has_batches = tensor.dim() == 3 && tensor.size(0) > 1;
  return {scalar_for(tensor.scalar_type()).value_or(Scalar::F32), has_batches ? tensor.stride(0) : 0, tensor.stride(-2),
          tensor.stride(-1), alignment_of(tensor.const_data_ptr())};
}

// The tensor, or a copy with aligned rows.
Tensor readable(const char* name, const Tensor& tensor, bool may_be_transposed, const Target& target) {
  check_storage(std::string(kOp) + name, tensor);
  const Matrices matrices = describe(tensor);
  const bool is_quick = target.masked_vectors || is_aligned(matrices, tensor.size(-2), tensor.size(-1), false, target);
  const bool has_rows = matrices.column_stride == 1 && matrices.row_stride > 0;
  if (is_quick && (has_rows || may_be_transposed) && !is_lazy(tensor)) return tensor;
  Shape sizes = tensor.sizes().vec();
  sizes.back() = round_up(sizes.back(), 16 / static_cast<int64_t>(tensor.itemsize()));
  return tensor.new_empty(sizes).narrow(-1, 0, tensor.size(-1)).copy_(tensor);
}

struct LaunchKey {
  const Device* device;
  const GemmConfig* forced;
  GroupedGemmProblem problem;

  bool operator==(const LaunchKey&) const = default;
  size_t hash() const { return c10::get_hash(problem.groups, problem.rows, problem.n, problem.k); }
};

// `tensors` are the inputs, the weights, the outputs and the indices.
template <auto kBuild>
void launch(GroupedGemmProblem problem, std::array<Tensor, 6> tensors) {
  const c10::Device place = tensors[0].device();
  Device& device = device_for(place);
  problem.inputs = describe(tensors[0]);
  problem.weights = describe(tensors[1]);
  problem.outputs = describe(tensors[2]);
  for (Tensor& indices : std::span(tensors).subspan(3)) {
    check_storage("tile::grouped_gemm: an index", indices);
    if (indices.defined()) indices = is_lazy(indices) ? indices.clone().contiguous() : indices.contiguous();
  }
  c10::SmallVector<void*, 6> addresses;
  for (const Tensor& tensor : tensors) {
    if (tensor.defined()) addresses.push_back(const_cast<void*>(tensor.const_data_ptr()));
  }
  const auto& bound = cached_launch(LaunchKey{&device, forced_gemm_config(), problem}, [&] {
    const GemmProgram gemm = kBuild(problem, std::ref(gemm_config_for), device.target());
    return device.compile(gemm.program).bind(gemm.scalars);
  });
  run_on(place, *bound, addresses);
}

Tensor grouped_gemm(const Tensor& a, const Tensor& b, const Tensor& offsets, const OptionalTensor& gather,
                    const OptionalTensor& scatter) {
  check_floats(a, b);
  TORCH_CHECK(a.dim() == 2 && b.dim() == 3 && expect_equal(a.sym_size(1), b.sym_size(1)), kOp, "a is ", a.sym_sizes(),
              " and b is ", b.sym_sizes(), ", but they must be (rows, k) and (groups, k, n).");
  check_indices("offsets", offsets, at::kInt, b.sym_size(0), a);
  const c10::SymInt rows = gather ? gather->sym_numel() : a.sym_size(0);
  if (gather) check_indices("gather", *gather, at::kLong, rows, a);
  if (scatter) check_indices("scatter", *scatter, at::kLong, rows, a);
  Tensor out = allocate_result({rows, b.sym_size(2)}, a.scalar_type(), a.device());
  if (a.is_meta()) return out;
  TORCH_CHECK_INDEX(rows == 0 || a.size(0) > 0, kOp, "gather has ", rows, " indices, but a has no rows.");
  if (scatter || b.numel() == 0) out.zero_();
  if (out.numel() == 0 || b.numel() == 0) return out;
  const Target& target = device_for(a.device()).target();
  const GroupedGemmProblem problem = {.groups = b.size(0),
                                      .rows = out.size(0),
                                      .n = b.size(2),
                                      .k = b.size(1),
                                      .gathered_rows = gather ? a.size(0) : 0,
                                      .scattered_rows = scatter ? out.size(0) : 0};
  launch<build_grouped_gemm>(problem, {readable("a", a, false, target), readable("b", b, true, target), out, offsets,
                                       gather.value_or(Tensor()), scatter.value_or(Tensor())});
  return out;
}

// a[group].t() @ b[group] for each group of rows.
Tensor weight_gradient(const Tensor& a, const Tensor& b, const Tensor& offsets) {
  check_floats(a, b);
  TORCH_CHECK(a.dim() == 2 && b.dim() == 2 && expect_equal(a.sym_size(0), b.sym_size(0)), kOp,
              "the gradient needs two matrices with the same rows, not ", a.sym_sizes(), " and ", b.sym_sizes(), ".");
  check_indices("offsets", offsets, at::kInt, offsets.sym_numel(), a);
  Tensor out = allocate_result({offsets.sym_numel(), a.sym_size(1), b.sym_size(1)}, a.scalar_type(), a.device());
  if (a.is_meta()) return out;
  if (out.numel() == 0 || a.size(0) == 0) return out.zero_();
  const Target& target = device_for(a.device()).target();
  launch<build_grouped_weight_gradient>(
      {.groups = out.size(0), .rows = a.size(0), .n = b.size(1), .k = a.size(1)},
      {readable("a", a, false, target), out, readable("b", b, false, target), offsets});
  return out;
}

Tensor call_grouped_gemm(const Tensor& a, const Tensor& b, const Tensor& offsets, const OptionalTensor& gather,
                         const OptionalTensor& scatter) {
  return dispatched<&grouped_gemm>("tile::grouped_gemm").call(a, b, offsets, gather, scatter);
}

class GroupedBackward final : public BackwardNode<5> {
 public:
  using BackwardNode::BackwardNode;

  std::string name() const override { return "TileGroupedGemmBackward"; }

 private:
  variable_list gradients(const Tensor& given, const Saved& saved) override {
    variable_list results(2);
    const auto& [a, b, offsets, gather, scatter] = saved;
    const Tensor grad = scatter.defined() ? given.index_select(0, scatter) : given;
    if (task_should_compute_output(0)) {
      const Tensor by_row = call_grouped_gemm(grad, b.mT(), offsets, std::nullopt, std::nullopt);
      results[0] = gather.defined() ? a.new_zeros_symint(a.sym_sizes()).index_add(0, gather, by_row) : by_row;
    }
    if (task_should_compute_output(1)) {
      const Tensor rows = gather.defined() ? a.index_select(0, gather) : a;
      const auto& gradient = dispatched<&weight_gradient>("tile::_grouped_weight_gradient");
      // Laid out as b is, so that a weight's gradient needs no copy.
      const bool is_transposed = TORCH_STATICALLY_KNOWN_TRUE(b.sym_stride(1).sym_eq(1));
      results[1] = is_transposed ? gradient.call(grad, rows, offsets).mT() : gradient.call(rows, grad, offsets);
    }
    return results;
  }
};

Tensor with_autograd(const Tensor& a, const Tensor& b, const Tensor& offsets, const OptionalTensor& gather,
                     const OptionalTensor& scatter) {
  TORCH_CHECK_NOT_IMPLEMENTED(!torch::autograd::isFwGradDefined(a) && !torch::autograd::isFwGradDefined(b), kOp,
                              "there is no forward-mode derivative.");
  Tensor out = [&] {
    const at::AutoDispatchBelowADInplaceOrView below;
    return call_grouped_gemm(a, b, offsets, gather, scatter);
  }();
  if (torch::autograd::compute_requires_grad(a, b)) {
    const std::array arguments = {a, b, offsets, gather.value_or(Tensor()), scatter.value_or(Tensor())};
    attach<GroupedBackward>(out, torch::autograd::collect_next_edges(a, b), arguments);
  }
  return out;
}

template <c10::DeviceType kDevice, c10::DispatchKey kKey>
Tensor with_autocast(const Tensor& a, const Tensor& b, const Tensor& offsets, const OptionalTensor& gather,
                     const OptionalTensor& scatter) {
  const c10::impl::ExcludeDispatchKeyGuard below_autocast(kKey);
  return call_grouped_gemm(autocast_lowered(a, kDevice), autocast_lowered(b, kDevice), offsets, gather, scatter);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(tile, library) {
  library.def("grouped_gemm(Tensor a, Tensor b, Tensor offsets, Tensor? gather=None, Tensor? scatter=None) -> Tensor",
              {at::Tag::pt2_compliant_tag});
  library.def("_grouped_weight_gradient(Tensor a, Tensor b, Tensor offsets) -> Tensor", {at::Tag::pt2_compliant_tag});
  for (const c10::DeviceType place : {c10::kCPU, c10::kCUDA, c10::kMeta}) {
    library.impl("grouped_gemm", place, TORCH_FN(grouped_gemm));
    library.impl("_grouped_weight_gradient", place, TORCH_FN(weight_gradient));
  }
  using enum c10::DispatchKey;
  library.impl("grouped_gemm", Autograd, TORCH_FN(with_autograd));
  library.impl("_grouped_weight_gradient", Autograd, torch::autograd::autogradNotImplementedFallback());
  library.impl("grouped_gemm", AutocastCPU, &with_autocast<c10::kCPU, AutocastCPU>);
  library.impl("grouped_gemm", AutocastCUDA, &with_autocast<c10::kCUDA, AutocastCUDA>);
}

}  // namespace tile
