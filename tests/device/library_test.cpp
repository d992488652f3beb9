// The library's kernels against sums in double precision. The sizes suit an emulator.
#include <cmath>
#include <numbers>

#include "gpu.h"
#include "kernels/attention.h"
#include "kernels/gemm.h"

namespace tile::testing {
namespace {

using enum Scalar;

Matrices dense(Scalar scalar, int64_t rows, int64_t columns, char order) {
  return order == 'n' ? Matrices{scalar, 0, columns, 1} : Matrices{scalar, 0, 1, rows};
}

// `orders` has 'n' for an operand by rows, and 't' for one by columns.
GemmProblem product(Scalar scalar, int64_t m, int64_t n, int64_t k, std::string_view orders) {
  return {.m = m,
          .n = n,
          .k = k,
          .a = dense(scalar, m, k, orders[0]),
          .b = dense(scalar, k, n, orders[1]),
          .c = dense(scalar, m, n, 'n')};
}

class Gemm : public OnGpu {
 protected:
  static GemmConfig chosen_for(const GemmProblem& problem) { return choose_gemm_config(problem, device().target()); }

  static void check(const GemmProblem& p, const GemmConfig& config) {
    SCOPED_TRACE(format("{} {}x{}x{}: {}", name_of(p.a.scalar), p.m, p.n, p.k, to_string(config)));
    const Tensor a = Tensor::random(p.a.scalar, p.m * p.k);
    const Tensor b = Tensor::random(p.b.scalar, p.k * p.n);
    const Tensor c = Tensor::unwritten(p.c.scalar, p.m * p.n);
    const Tensor bias = Tensor::random(p.c.scalar, p.n);
    std::vector tensors = {a.address(), b.address(), c.address()};
    if (p.bias) tensors.push_back(bias.address());
    const GemmProgram gemm = build_gemm(p, config, device().target());
    run(gemm.program, gemm.scalars, tensors);

    const std::vector<double> left = a.values();
    const std::vector<double> right = b.values();
    const std::vector<double> offsets = bias.values();
    std::vector<double> expected;
    for (int64_t i = 0; i < p.m; ++i) {
      for (int64_t j = 0; j < p.n; ++j) {
        double sum = p.bias ? offsets[j] : 0;
        for (int64_t k = 0; k < p.k; ++k)
          sum += left[i * p.a.row_stride + k * p.a.column_stride] * right[k * p.b.row_stride + j * p.b.column_stride];
        expected.push_back(p.activation == Activation::Gelu ? sum * std::erfc(-sum / std::numbers::sqrt2) / 2 : sum);
      }
    }
    const double summing = 2 * static_cast<double>(p.k) * roundoff(std::max(p.a.scalar, F32));
    expect_close(c.values(), expected, roundoff(p.c.scalar), summing);
  }
};

TEST_F(Gemm, EveryTypeOnRaggedSizes) {
  for (const Scalar scalar : {F16, BF16, F32, F64}) {
    const GemmProblem problem = product(scalar, 67, 41, 75, "nn");
    check(problem, chosen_for(problem));
  }
}

TEST_F(Gemm, TheTilesOfLargeProducts) {
  for (const char* orders : {"nt", "nn", "tn"}) {
    check(product(BF16, 264, 136, 200, orders), chosen_for(product(BF16, 8192, 8192, 8192, orders)));
  }
}

TEST_F(Gemm, BlocksThatShareATilesSum) {
  const GemmProblem problem = product(F16, 8, 64, 2048, "nt");
  GemmConfig config = chosen_for(problem);
  config.sharers = 4;
  check(problem, config);
}

TEST_F(Gemm, BiasAndGelu) {
  GemmProblem problem = product(F32, 40, 64, 32, "nt");
  problem.bias = Matrices{F32, 0, 0, 1};
  problem.activation = Activation::Gelu;
  check(problem, chosen_for(problem));
}

// Causal, with one head.
struct AttentionReference {
  std::vector<double> out, grad_q, grad_k, grad_v;

  AttentionReference(const std::vector<double>& q, const std::vector<double>& k, const std::vector<double>& v,
                     const std::vector<double>& grad_out, size_t width, double scale)
      : out(q.size()), grad_q(q.size()), grad_k(q.size()), grad_v(q.size()) {
    const auto dot = [&](const std::vector<double>& a, size_t i, const std::vector<double>& b, size_t j) {
      double sum = 0;
      for (size_t d = 0; d < width; ++d) sum += a[i * width + d] * b[j * width + d];
      return sum;
    };
    const auto add = [&](std::vector<double>& sums, size_t i, double factor, const std::vector<double>& rows,
                         size_t j) {
      for (size_t d = 0; d < width; ++d) sums[i * width + d] += factor * rows[j * width + d];
    };
    for (size_t i = 0; i < q.size() / width; ++i) {
      std::vector<double> weights(i + 1);
      double total = 0;
      for (size_t j = 0; j <= i; ++j) total += weights[j] = std::exp(scale * dot(q, i, k, j));
      for (size_t j = 0; j <= i; ++j) add(out, i, weights[j] /= total, v, j);
      for (size_t j = 0; j <= i; ++j) {
        const double grad_score = scale * weights[j] * (dot(grad_out, i, v, j) - dot(grad_out, i, out, i));
        add(grad_q, i, grad_score, k, j);
        add(grad_k, j, grad_score, q, i);
        add(grad_v, j, weights[j], grad_out, i);
      }
    }
  }
};

class Attention : public OnGpu {
 protected:
  using enum AttentionProblem::Role;

  static void check(Scalar scalar, int64_t length, int64_t width, bool with_gradients) {
    AttentionProblem problem = {.sizes = {scalar, 1, 1, 1, length, length, length, width, width},
                                .options = {.scale = 0.375, .after = 0}};
    std::array<char*, kRoles> addresses = {};
    const auto give = [&](AttentionProblem::Role role, const Tensor& tensor) {
      problem.operands[role] =
          role == kLse ? AttentionOperand{F32, {0, 0, 1}} : AttentionOperand{scalar, {0, 0, width, 1}};
      addresses[role] = static_cast<char*>(tensor.address());
    };
    const auto run_pass = [&] {
      const AttentionProgram pass = build_attention(problem, device().target());
      std::vector<void*> tensors;
      tensors.reserve(pass.tensors.size());
      for (const auto& [role, offset] : pass.tensors) tensors.push_back(addresses[role] + offset);
      run(pass.program, pass.scalars, tensors);
    };
    const auto input = [&] { return Tensor::random(scalar, length * width); };
    const auto output = [&] { return Tensor::unwritten(scalar, length * width); };
    const Tensor q = input(), k = input(), v = input(), grad_out = input();
    const Tensor out = output(), grad_q = output(), grad_k = output(), grad_v = output();
    const Tensor lse = Tensor::unwritten(F32, length);
    const AttentionReference expected(q.values(), k.values(), v.values(), grad_out.values(), width,
                                      problem.options.scale);
    // Weights and the gradients of scores are rounded to the type before they are summed.
    const double error = 2 * roundoff(scalar);

    give(kQ, q);
    give(kK, k);
    give(kV, v);
    give(kOut, out);
    give(kLse, lse);
    run_pass();
    expect_close(out.values(), expected.out, error, error);
    if (!with_gradients) return;

    give(kGradOut, grad_out);
    give(kGradQ, grad_q);
    give(kGradK, grad_k);
    give(kGradV, grad_v);
    run_pass();
    expect_close(grad_q.values(), expected.grad_q, error, 2 * error);
    expect_close(grad_k.values(), expected.grad_k, error, 2 * error);
    expect_close(grad_v.values(), expected.grad_v, error, 2 * error);
  }
};

TEST_F(Attention, Forward) {
  check(F16, 150, 64, false);
  check(BF16, 100, 128, false);
}

TEST_F(Attention, Backward) {
  check(F16, 100, 64, true);
  check(BF16, 70, 128, true);
}

}  // namespace
}  // namespace tile::testing
