// What every device works out from a lowered program and its scalars' values, ahead of any call.
#pragma once

#include <llvm/ADT/SmallVector.h>

#include <array>
#include <cstdint>
#include <span>
#include <vector>

#include "runtime/device.h"

namespace tile {

// Throws an Error unless there is a value for each of the program's scalars, within its bounds.
void check_scalars(const Program& program, const std::vector<int64_t>& scalars);
// Throws an Error unless there is an address for each of the program's tensors, aligned as it says.
void check_tensors(const Program& program, std::span<void* const> tensors);

// A call's arguments lie in a frame of 64-bit slots: the tensors' addresses, the workspaces', the nonce, then the
// kernels' scalars. A narrower scalar is the low bytes of its slot.
using Frame = llvm::SmallVector<int64_t, 64>;
// What a kernel is launched with: a pointer to each parameter's value.
using Parameters = llvm::SmallVector<void*, 48>;

struct BoundKernel {
  size_t index = 0;  // in Program::kernels
  std::array<int64_t, 3> grid = {};
  std::vector<size_t> slots;  // of its pointers, then of its scalars

  void append_parameters(Frame& frame, Parameters& parameters) const {
    for (const size_t slot : slots) parameters.push_back(&frame[slot]);
  }
};

class Binding {
 public:
  // `program` must outlive the binding.
  Binding(const Program& program, const std::vector<int64_t>& scalars);

  // Those whose grids are not empty.
  const std::vector<BoundKernel>& kernels() const { return kernels_; }
  size_t tensor_count() const { return program_.tensors.size(); }
  int64_t workspace_bytes() const { return workspace_bytes_; }
  int64_t value_of(const Expr& expr) const;
  size_t slot_of(const Buffer& buffer) const;

  // Allocates the workspaces and draws the nonce.
  Frame begin_call(std::span<void* const> tensors, Caller& caller) const;

 private:
  size_t nonce_slot() const { return program_.tensors.size() + program_.workspaces.size(); }

  const Program& program_;
  std::vector<int64_t> scalars_;
  std::vector<int64_t> frame_;  // with the workspaces' offsets in place of their addresses
  int64_t workspace_bytes_ = 0;
  std::vector<BoundKernel> kernels_;
};

}  // namespace tile
