// From tensors of any rank to one batch of matrices, and from there to a launch that is kept for next time.
#include <array>
#include <atomic>

#include "kernels/gemm_operands.h"
#include "ops/gemm.h"
#include "ops/launch.h"
#include "ops/launch_cache.h"
#include "runtime/once_map.h"

namespace tile {
namespace {

OnceMap<std::string, GemmConfig> parsed_configs;
std::atomic<const GemmConfig*> forced_config = nullptr;

// In the order of the program's tensors. A missing bias is an undefined tensor.
enum Operand : uint8_t { kA, kB, kOut, kBias, kOperands };
using Operands = std::array<const at::Tensor*, kOperands>;

// A dimension of the product, and how far each operand moves along it.
struct Dim {
  int64_t size = 1;
  std::array<int64_t, kOperands> strides = {};
};

// Zero where the tensor is broadcast. `from_end` is 1 for the last dimension.
int64_t stride_at(const at::Tensor& tensor, int64_t from_end) {
  if (!tensor.defined() || from_end > tensor.dim()) return 0;
  const int64_t dim = tensor.dim() - from_end;
  return tensor.sizes()[dim] == 1 ? 0 : tensor.strides()[dim];
}

Dim dim_at(const Operands& operands, int64_t from_end) {
  const c10::IntArrayRef sizes = operands[kOut]->sizes();
  Dim dim = {sizes[sizes.size() - from_end], {}};
  for (size_t i = 0; i < kOperands; ++i) dim.strides[i] = stride_at(*operands[i], from_end);
  return dim;
}

// Merges `outer` into `inner` if every operand steps through both as through one.
bool absorb(Dim& inner, const Dim& outer) {
  if (inner.size == 1) {
    inner = outer;
    return true;
  }
  for (size_t i = 0; i < kOperands; ++i) {
    if (outer.size != 1 && outer.strides[i] != inner.size * inner.strides[i]) return false;
  }
  inner.size *= outer.size;
  return true;
}

// Nothing if more than one batch dimension remains. Batches that share b become further rows where strides allow.
std::optional<GemmProblem> describe(const Operands& operands, Activation activation) {
  const at::Tensor& a = *operands[kA];
  const at::Tensor& b = *operands[kB];
  const Dim columns = dim_at(operands, 1);
  Dim rows = dim_at(operands, 2);
  rows.strides[kB] = 0;
  Dim batch;
  for (int64_t from_end = 3; from_end <= operands[kOut]->dim(); ++from_end) {
    const Dim dim = dim_at(operands, from_end);
    if (batch.size == 1 && dim.strides[kB] == 0 && absorb(rows, dim)) continue;
    if (!absorb(batch, dim)) return std::nullopt;
  }

  const auto matrices = [&](Operand operand, int64_t row_stride, int64_t column_stride) {
    const at::Tensor& tensor = *operands[operand];
    const std::optional<Scalar> scalar = scalar_for(tensor.scalar_type());
    TORCH_INTERNAL_ASSERT(scalar);
    return Matrices{*scalar, batch.strides[operand], row_stride, column_stride, alignment_of(tensor.const_data_ptr())};
  };
  GemmProblem problem = {.batch = batch.size, .m = rows.size, .n = columns.size, .k = a.sizes().back()};
  problem.a = matrices(kA, rows.strides[kA], stride_at(a, 1));
  problem.b = matrices(kB, stride_at(b, 2), columns.strides[kB]);
  problem.c = matrices(kOut, rows.strides[kOut], columns.strides[kOut]);
  if (operands[kBias]->defined()) problem.bias = matrices(kBias, rows.strides[kBias], columns.strides[kBias]);
  problem.activation = activation;
  settle_unused_strides(problem);
  return problem;
}

// One batch dimension, as long as all of `batch`. Copies only if the strides demand it.
at::Tensor flatten_batch(const at::Tensor& matrices, c10::IntArrayRef batch) {
  if (!matrices.defined()) return matrices;
  Shape sizes = batch.vec();
  sizes.insert(sizes.end(), {matrices.size(-2), matrices.size(-1)});
  return matrices.expand(sizes).flatten(0, -3);
}

struct LaunchKey {
  const Device* device;
  const GemmConfig* forced;
  GemmProblem problem;

  bool operator==(const LaunchKey&) const = default;
  size_t hash() const {
    const GemmProblem& p = problem;
    return c10::get_hash(p.batch, p.m, p.n, p.k, p.a.row_stride, p.b.row_stride, forced);
  }
};

const Launch& launch_for(const GemmProblem& problem, Device& device) {
  return *cached_launch(LaunchKey{&device, forced_config, problem}, [&] {
    TORCH_CHECK(std::max({problem.batch, problem.m, problem.n, problem.k}) <= Arguments::kLargestSize,
                "tile::gemm: the product is ", c10::IntArrayRef({problem.batch, problem.m, problem.k}), " by ",
                c10::IntArrayRef({problem.batch, problem.k, problem.n}), ", but no size may exceed ",
                Arguments::kLargestSize, ". Split it.");
    const GemmProgram gemm = build_gemm(problem, gemm_config_for(problem, device.target()), device.target());
    return device.compile(gemm.program).bind(gemm.scalars);
  });
}

}  // namespace

void reduce_to_gemm_problem(const at::Tensor& out, const at::Tensor& a, const at::Tensor& b,
                            const std::optional<at::Tensor>& maybe_bias, Activation activation,
                            FunctionRef<void(const GemmProblem&, std::span<void* const>)> run) {
  if (out.numel() == 0) return;
  const at::Tensor bias = maybe_bias.value_or(at::Tensor());
  check_storage("tile::gemm: a", a);
  check_storage("tile::gemm: b", b);
  check_storage("tile::gemm: bias", bias);
  if (is_lazy(a) || is_lazy(b) || is_lazy(bias)) {
    const auto plain = [](const at::Tensor& tensor) { return is_lazy(tensor) ? tensor.clone() : tensor; };
    reduce_to_gemm_problem(out, plain(a), plain(b), plain(bias), activation, run);
    return;
  }
  const VectorOperands vectors(a, b);
  const auto bias_matrix = [&] { return bias.defined() ? vectors.product_matrix(bias) : bias; };
  if (vectors.a || vectors.b) {
    reduce_to_gemm_problem(vectors.product_matrix(out), vectors.left_matrix(a), vectors.right_matrix(b), bias_matrix(),
                           activation, run);
    return;
  }
  if (const std::optional<GemmProblem> problem = describe({&a, &b, &out, &bias}, activation)) {
    // Reading through const_data_ptr leaves copy-on-write storage shared.
    const auto input = [](const at::Tensor& tensor) { return const_cast<void*>(tensor.const_data_ptr()); };
    const std::array addresses = {input(a), input(b), out.mutable_data_ptr(), bias.defined() ? input(bias) : nullptr};
    run(*problem, std::span(addresses).first(bias.defined() ? kOperands : kBias));
    return;
  }
  const c10::IntArrayRef batch = out.sizes().slice(0, out.dim() - 2);
  const at::Tensor dense = out.is_contiguous() ? out : out.new_empty(out.sizes());
  reduce_to_gemm_problem(dense.flatten(0, -3), flatten_batch(a, batch), flatten_batch(b, batch),
                         flatten_batch(bias_matrix(), batch), activation, run);
  if (!dense.is_same(out)) out.copy_(dense);
}

void gemm_into(const at::Tensor& out, const at::Tensor& a, const at::Tensor& b, const std::optional<at::Tensor>& bias,
               Activation activation) {
  reduce_to_gemm_problem(out, a, b, bias, activation, [&](const GemmProblem& problem, std::span<void* const> tensors) {
    const c10::Device place = out.device();
    run_on(place, launch_for(problem, device_for(place)), tensors);
  });
}

GemmConfig gemm_config_for(const GemmProblem& problem, const Target& target) {
  const GemmConfig* forced = forced_config;
  return forced != nullptr ? *forced : choose_gemm_config(problem, target);
}

const GemmConfig* forced_gemm_config() { return forced_config; }

void force_gemm_config(const std::optional<std::string>& text) {
  const auto parse = [&] { return std::make_unique<GemmConfig>(parse_gemm_config(*text)); };
  forced_config = text ? &parsed_configs.get(*text, parse) : nullptr;
}

}  // namespace tile
