// Runs a short program against its plain meaning, and looks at it after any pass.
#pragma once

#include <gmock/gmock.h>

#include <algorithm>

#include "ir/text.h"
#include "ir/walk.h"
#include "passes/pipeline.h"
#include "reference.h"
#include "simulation.h"

namespace tile::testing {

using Chips = std::vector<std::string_view>;

inline const Chips kGpus = {"sm_90a", "sm_80", "gfx942"};
inline const Chips kEverywhere(kChips.begin(), kChips.end());

inline void expect_right(const Source& source, const Shape& scalars = {}, const Chips& chips = kEverywhere) {
  const Call call{parse_program(source.text, "test"), scalars};
  const std::optional<Memory> expected = interpret(call);
  ASSERT_TRUE(expected) << source.text;
  for (const std::string_view chip : chips) {
    EXPECT_EQ(fault_on(chip, call, *expected), "") << chip << ::testing::PrintToString(scalars) << source.text;
  }
}

// The kernel named "k", as one pass leaves it.
class After {
 public:
  After(std::string_view pass, const Source& source, std::string_view chip) {
    lower(parse_program(source.text, "test"), gpu_target(chip), [&](std::string_view name, const Program& program) {
      for (const Kernel& each : program.kernels) {
        if (name == pass && each.name == "k") kernel = each;
      }
    });
    EXPECT_FALSE(kernel.name.empty()) << "no kernel \"k\" went through " << pass;
  }

  template <class Node>
  std::vector<Node> all() const {
    std::vector<Node> found;
    walk(kernel.body, [&](const Stmt& stmt) {
      if (const Node* node = stmt.as<Node>()) found.push_back(*node);
    });
    return found;
  }

  std::vector<Instruction> all(Opcode opcode) const {
    std::vector<Instruction> found = all<Instruction>();
    std::erase_if(found, [&](const Instruction& instruction) { return instruction.opcode != opcode; });
    return found;
  }

  // The lines that an instruction was added for.
  std::vector<std::string> lines_with(Opcode opcode) const {
    std::vector<std::string> lines;
    walk(kernel.body, [&](const Stmt& stmt) {
      const auto* instruction = stmt.as<Instruction>();
      if (instruction != nullptr && instruction->opcode == opcode) lines.push_back(format("test:{}", stmt.where.line));
    });
    return lines;
  }

  Buffer buffer(std::string_view name) const {
    for (const Buffer& buffer : buffers_in(kernel.body)) {
      if (buffer->name == name) return buffer;
    }
    throw Error(format("no buffer is named {}", name));
  }

  std::vector<Expr> loads(std::string_view name) const {
    std::vector<Expr> found;
    walk(kernel.body, [&](const Stmt& stmt) {
      for_each_expr(stmt, [&](const Expr& root) {
        visit(root, [&](const Expr& node) {
          if (node->op == Op::Load && node->buffer->name == name) found.push_back(node);
        });
      });
    });
    return found;
  }

  Kernel kernel;
};

inline After lowered(const Source& source, std::string_view chip) { return {"collect-parameters", source, chip}; }

inline auto refuses(const std::string& message) {
  return ::testing::ThrowsMessage<Error>(::testing::HasSubstr(message));
}

}  // namespace tile::testing
