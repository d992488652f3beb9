// The plain meaning of tile IR, to hold each target's lowering against. Tensors start as small integers, so every
// order of summation gives the same bits and results are compared exactly.
#pragma once

#include <array>
#include <optional>
#include <string>
#include <vector>

#include "ir/program.h"

namespace tile::testing {

inline constexpr std::array<std::string_view, 4> kChips = {"sm_90a", "sm_80", "gfx942", "host"};

struct Call {
  Program program;
  std::vector<int64_t> scalars;
};

// Each tensor's memory, gaps between rows included.
using Memory = std::vector<std::vector<double>>;

// Nothing if the result is not defined: the program reads what nothing wrote, or a sum depends on its order.
std::optional<Memory> interpret(const Call& call);

// What goes wrong when the call is lowered and run, in the simulator unless the chip is "host"; empty if nothing does.
// The output of every pass must satisfy the verifier. Clusters shrink to one block on chips that have none.
std::string fault_on(std::string_view chip, Call call, const Memory& expected);

}  // namespace tile::testing
