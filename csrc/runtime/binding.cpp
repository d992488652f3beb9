#include "runtime/binding.h"

#include <algorithm>
#include <bit>
#include <random>

namespace tile {
namespace {

static_assert(std::endian::native == std::endian::little, "narrow scalars are read from the start of their slots");

constexpr int64_t kWorkspaceSpacing = 256;

int64_t fresh_nonce() {
  thread_local std::mt19937_64 generator = [] {
    std::random_device entropy;
    std::seed_seq seed = {entropy(), entropy(), entropy(), entropy()};
    return std::mt19937_64(seed);
  }();
  return static_cast<int64_t>(generator() | 1U);
}

}  // namespace

int64_t scalar_value(const Program& program, const std::vector<int64_t>& scalars, const Expr& variable) {
  const auto found = std::ranges::find(program.scalars, variable.get(), &Expr::get);
  ensure(found != program.scalars.end(), "a launch depends only on the program's scalars");
  return scalars[found - program.scalars.begin()];
}

void check_scalars(const Program& program, const std::vector<int64_t>& scalars) {
  if (scalars.size() != program.scalars.size()) {
    fail("the program takes {} scalars, but {} were given", program.scalars.size(), scalars.size());
  }
  for (size_t i = 0; i < scalars.size(); ++i) {
    const Expr& scalar = program.scalars[i];
    const Bounds& bounds = scalar->bounds;
    if (is_float(scalar->type.scalar) || scalar->is_data) continue;
    if (scalars[i] < bounds.min || scalars[i] > bounds.max) {
      fail("{} is {}, but the program takes values from {} to {}", scalar->name, scalars[i], bounds.min, bounds.max);
    }
    if (bounds.multiple_of > 1 && scalars[i] % bounds.multiple_of != 0) {
      fail("{} is {}, but the program takes multiples of {}", scalar->name, scalars[i], bounds.multiple_of);
    }
  }
}

void check_tensors(const Program& program, std::span<void* const> tensors) {
  if (tensors.size() != program.tensors.size()) {
    fail("the program takes {} tensors, but {} were given", program.tensors.size(), tensors.size());
  }
  for (size_t i = 0; i < tensors.size(); ++i) {
    const BufferNode& tensor = *program.tensors[i];
    if ((reinterpret_cast<int64_t>(tensors[i]) & (tensor.alignment - 1)) != 0) {
      fail("{} must start at a multiple of {} bytes. Pass a fresh copy of it.", tensor.name, tensor.alignment);
    }
  }
}

Binding::Binding(const Program& program, const std::vector<int64_t>& scalars)
    : program_(program), scalars_(scalars), frame_(nonce_slot() + 1) {
  check_scalars(program, scalars);
  for (const Buffer& workspace : program.workspaces) {
    int64_t bytes = byte_size(workspace->scalar);
    for (const Expr& extent : workspace->shape) bytes *= std::max<int64_t>(value_of(extent), 0);
    frame_[slot_of(workspace)] = workspace_bytes_;
    workspace_bytes_ += round_up(bytes, kWorkspaceSpacing);
  }
  for (size_t index = 0; index < program.kernels.size(); ++index) {
    const Kernel& kernel = program.kernels[index];
    BoundKernel bound = {index, {value_of(kernel.grid[0]), value_of(kernel.grid[1]), value_of(kernel.grid[2])}, {}};
    if (std::ranges::min(bound.grid) <= 0) continue;
    for (const Buffer& pointer : kernel.pointers) bound.slots.push_back(slot_of(pointer));
    for (const Expr& scalar : kernel.scalars) {
      const bool is_nonce = scalar.get() == program.nonce.get();
      bound.slots.push_back(is_nonce ? nonce_slot() : frame_.size());
      if (!is_nonce) frame_.push_back(value_of(scalar));
    }
    kernels_.push_back(std::move(bound));
  }
}

int64_t Binding::value_of(const Expr& expr) const {
  const auto given = [&](const Expr& variable) { return scalar_value(program_, scalars_, variable); };
  return expr->op == Op::Variable ? given(expr) : evaluate(expr, given);
}

size_t Binding::slot_of(const Buffer& buffer) const {
  const auto tensor = std::ranges::find(program_.tensors, buffer);
  if (tensor != program_.tensors.end()) return tensor - program_.tensors.begin();
  const auto workspace = std::ranges::find(program_.workspaces, buffer);
  ensure(workspace != program_.workspaces.end(), "a global buffer is a tensor or a workspace");
  return program_.tensors.size() + (workspace - program_.workspaces.begin());
}

Frame Binding::begin_call(std::span<void* const> tensors, Caller& caller) const {
  check_tensors(program_, tensors);
  Frame frame(frame_.begin(), frame_.end());
  for (size_t slot = 0; slot < tensors.size(); ++slot) frame[slot] = reinterpret_cast<int64_t>(tensors[slot]);
  if (workspace_bytes_ > 0) {
    const auto base = reinterpret_cast<int64_t>(caller.allocate(workspace_bytes_));
    for (size_t slot = tensors.size(); slot < nonce_slot(); ++slot) frame[slot] += base;
  }
  if (program_.nonce.defined()) frame[nonce_slot()] = fresh_nonce();
  return frame;
}

}  // namespace tile
