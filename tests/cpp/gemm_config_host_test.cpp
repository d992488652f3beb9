#include <gtest/gtest.h>

#include <set>

#include "ir/text.h"
#include "kernels/gemm_config.h"

namespace tile {
namespace {

GemmProblem linear_layer(int64_t m, int64_t n, int64_t k, bool weight_is_transposed) {
  return {.m = m,
          .n = n,
          .k = k,
          .a = {.row_stride = k, .column_stride = 1},
          .b = {.row_stride = weight_is_transposed ? 1 : n, .column_stride = weight_is_transposed ? k : 1},
          .c = {.row_stride = n, .column_stride = 1}};
}

TEST(HostGemmConfig, OneWeightNeedsADozenKernelsAtMost) {
  for (const int threads : {1, 2, 64}) {
    const Target target = host_target(threads);
    for (const int64_t n : {3, 768, 50257}) {
      for (const bool weight_is_transposed : {false, true}) {
        std::set<std::string> programs;
        for (int64_t m = 1; m <= 16384; m += 1 + m / 4) {
          const GemmProblem problem = linear_layer(m, n, 768, weight_is_transposed);
          programs.insert(print(build_gemm(problem, choose_host_gemm_config(problem, target), target).program));
        }
        EXPECT_LE(programs.size(), 12U) << n << " columns on " << threads << " threads";
      }
    }
  }
}

TEST(HostGemmConfig, EveryThreadGetsWork) {
  const Target target = host_target(16);
  for (const int64_t m : {1, 16, 128, 1024}) {
    const GemmConfig config = choose_host_gemm_config(linear_layer(m, 1024, 1024, false), target);
    EXPECT_GE(ceil_div(m, config.tile_m) * ceil_div(1024, config.tile_n), 16) << to_string(config);
  }
}

TEST(HostGemmConfig, AMatrixTimesAVectorIsSwapped) {
  const GemmConfig config = choose_host_gemm_config(linear_layer(4096, 1, 4096, false), host_target(2));
  EXPECT_TRUE(config.swapped);
  EXPECT_EQ(config.tile_m, 1);
}

}  // namespace
}  // namespace tile
