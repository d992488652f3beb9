// Random tile programs on every target, against their plain meaning. TILE_TEST_SEEDS="1000 5000" tries other seeds.
#include "random_programs.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cstdlib>
#include <sstream>

#include "ir/text.h"
#include "ir/verifier.h"
#include "ir/walk.h"

namespace tile::testing {
namespace {

// Faults of one kind differ only in their numbers.
std::string kind_of(std::string fault) {
  std::erase_if(fault, [](char c) { return c == '-' || (c >= '0' && c <= '9'); });
  return fault.substr(0, fault.starts_with("wrong result") ? 12 : 64);
}

bool is_valid(const Program& program) {
  try {
    verify(program, Stage::Tile);
  } catch (const Error&) {
    return false;
  }
  return true;
}

// Removes the statement of that number, unless asynchronous operands count on it. False once there is none.
bool remove_statement(Block& body, int number) {
  rewrite(body, [&](Stmt& stmt, Block& out) {
    if (number-- != 0 || stmt.as<GemmWait>() != nullptr) out.push_back(std::move(stmt));
  });
  return number < 0;
}

// The fault, and the fewest statements that still show it.
std::string shrunk(std::string_view chip, Call call, std::string fault) {
  int statements = 0;
  walk(call.program.kernels[0].body, [&](Stmt&) { ++statements; });
  while (statements-- > 0) {
    Call smaller = call;
    if (!remove_statement(smaller.program.kernels[0].body, statements) || !is_valid(smaller.program)) continue;
    const std::optional<Memory> expected = interpret(smaller);
    std::string left = expected ? fault_on(chip, smaller, *expected) : "";
    if (kind_of(left) != kind_of(fault)) continue;
    call = std::move(smaller);
    fault = std::move(left);
  }
  const std::vector<Buffer> used = buffers_in(call.program.kernels[0].body);
  std::erase_if(call.program.tensors, [&](const Buffer& tensor) { return !std::ranges::contains(used, tensor); });
  return format("{}\nscalars {}\n{}", fault, ::testing::PrintToString(call.scalars), print(call.program));
}

class RandomPrograms : public ::testing::TestWithParam<std::string_view> {};

TEST_P(RandomPrograms, MeanWhatTheySay) {
  const char* chosen = std::getenv("TILE_TEST_SEEDS");
  uint32_t first = 0;
  uint32_t end = 0;
  std::istringstream(chosen != nullptr ? chosen : "0 40") >> first >> end;
  uint32_t compared = 0;
  for (uint32_t seed = first; seed < end; ++seed) {
    const Call call = random_call(seed);
    ASSERT_NO_THROW(verify(call.program, Stage::Tile)) << "seed " << seed;
    const std::optional<Memory> expected = interpret(call);
    if (!expected) continue;
    const std::string fault = fault_on(GetParam(), call, *expected);
    if (fault.ends_with("Use smaller tiles or fewer stages") || fault.ends_with("scalar statements write")) continue;
    ++compared;
    if (!fault.empty()) ADD_FAILURE() << "seed " << seed << ": " << shrunk(GetParam(), call, fault);
  }
  EXPECT_GE(compared, (end - first) / 2);
}

INSTANTIATE_TEST_SUITE_P(, RandomPrograms, ::testing::ValuesIn(kChips),
                         [](const auto& info) { return std::string(info.param); });

}  // namespace
}  // namespace tile::testing
