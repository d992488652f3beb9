// Runs thread IR, written as text, in the simulator.
#pragma once

#include <gmock/gmock.h>

#include <algorithm>
#include <string>
#include <vector>

#include "ir/text.h"
#include "sim/simulator.h"

namespace tile::testing {

// The message of the fault, or nothing if there is none.
inline std::string fault_in(FunctionRef<void()> simulation) {
  try {
    simulation();
  } catch (const SimulationError& error) {
    return error.what();
  }
  return "";
}

// Every tensor starts as 64 KiB of zeros, and every kernel is passed everything.
class Simulation {
 public:
  explicit Simulation(const std::string& text) : program_(parse_program(text, "test")) {
    memory_.resize(program_.tensors.size(), std::vector<uint8_t>(1 << 16));
    for (Kernel& kernel : program_.kernels) {
      kernel.pointers = program_.tensors;
      kernel.pointers.insert(kernel.pointers.end(), program_.workspaces.begin(), program_.workspaces.end());
      kernel.scalars = program_.scalars;
      if (program_.nonce.defined()) kernel.scalars.push_back(program_.nonce);
    }
  }

  template <class Element>
  Element* tensor(int index) {
    return reinterpret_cast<Element*>(memory_[index].data());
  }

  template <class Element>
  std::vector<Element> values(int index, int count) {
    return {tensor<Element>(index), tensor<Element>(index) + count};
  }

  std::string run(std::string_view chip = "sm_90a", const std::vector<int64_t>& scalars = {}) {
    std::vector<void*> tensors;
    for (std::vector<uint8_t>& bytes : memory_) tensors.push_back(bytes.data());
    return fault_in([&] { simulate(program_, gpu_target(chip), scalars, tensors); });
  }

 private:
  Program program_;
  std::vector<std::vector<uint8_t>> memory_;
};

// A program's text, to be varied.
struct Source {
  std::string text;

  // With every `from` replaced.
  Source with(const std::string& from, const std::string& to) const {
    EXPECT_NE(text.find(from), std::string::npos) << from;
    Source result = *this;
    for (size_t at = 0; (at = result.text.find(from, at)) != std::string::npos; at += to.size()) {
      result.text.replace(at, from.size(), to);
    }
    return result;
  }
  Source without(const std::string& part) const { return with(part, ""); }

  // "test:7", for the first line that holds `part`.
  std::string line(const std::string& part) const {
    const std::string before = text.substr(0, text.find(part));
    return "test:" + std::to_string(1 + std::count(before.begin(), before.end(), '\n'));
  }
  // How a fault at that line begins.
  std::string at(const std::string& part) const { return line(part) + ": in kernel k: "; }

  std::string fault(std::string_view chip = "sm_90a", const std::vector<int64_t>& scalars = {}) const {
    return Simulation(text).run(chip, scalars);
  }
};

}  // namespace tile::testing
