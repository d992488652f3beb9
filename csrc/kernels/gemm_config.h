// The cost models behind choose_gemm_config.
#pragma once

#include "kernels/gemm.h"

namespace tile {

GemmConfig choose_gpu_gemm_config(const GemmProblem& problem, const Target& target);
GemmConfig choose_host_gemm_config(const GemmProblem& problem, const Target& target);

}  // namespace tile
