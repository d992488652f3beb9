// What "max-autotune" adds: a product's likeliest configurations are timed on memory of their own.
#pragma once

#include <c10/core/Device.h>

#include "kernels/gemm.h"

namespace tile {

// Whether it has no winner yet, in this process or on disk, and a real device to find one on.
bool needs_tuning(const GemmProblem& problem, c10::Device place);
// Synchronises the current stream, so it must not be called during a capture.
void tune_gemm(const GemmProblem& problem, c10::Device place);
// The winner if there is one, and otherwise the cost model's choice.
GemmConfig tuned_gemm_config(const GemmProblem& problem, const Target& target);
// Equal for the problems that share a winner.
std::string tuning_key(const GemmProblem& problem, const Target& target);

}  // namespace tile
