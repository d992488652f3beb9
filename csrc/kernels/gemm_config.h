// The cost models behind choose_gemm_config.
#pragma once

#include "kernels/gemm.h"

namespace tile {

// Microseconds on a GPU. `problem` is already transposed if the configuration is swapped.
double estimate_gemm_time(const GemmProblem& problem, const GemmConfig& config, const Target& target);
// The same for a chip whose operands pass through the threads' registers.
double estimate_gemm_time_by_cycles(const GemmProblem& problem, const GemmConfig& config, const Target& target);

GemmConfig choose_gpu_gemm_config(const GemmProblem& problem, const Target& target);
GemmConfig choose_host_gemm_config(const GemmProblem& problem, const Target& target);

// A few that are worth measuring. The cost model's choice comes first.
std::vector<GemmConfig> gemm_candidates(const GemmProblem& problem, const Target& target);
// For that, the likeliest first.
std::vector<GemmConfig> rank_gpu_gemm_configs(const GemmProblem& problem, const Target& target);
std::vector<GemmConfig> rank_host_gemm_configs(const GemmProblem& problem, const Target& target);

}  // namespace tile
