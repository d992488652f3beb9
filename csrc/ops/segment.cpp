#include "ops/segment.h"

#include <ATen/EmptyTensor.h>
#include <ATen/record_function.h>

#include <algorithm>
#include <bit>

#include "ops/gemm.h"
#include "ops/gemm_tuning.h"
#include "ops/launch.h"
#include "runtime/replay.h"

namespace tile {
namespace {

using graph::KernelCall;
using graph::ValueId;

// Each holds launches and perhaps a device graph, but no tensor's memory.
constexpr size_t kMostBindings = 32;
// Kernels that write less than this on average take the device no longer than their launches take the host.
constexpr int64_t kShortKernelBytes = 4 << 20;
// The host gains nothing from an arena that has to be mapped afresh on each call.
constexpr int64_t kLargestHostArena = 64 << 10;
constexpr size_t kFewestReplayedSteps = 3;
constexpr int64_t kArenaSpacing = 512;

const KernelCall& call_of(const graph::Step& step) { return std::get<KernelCall>(step.work); }

int64_t number_bits(Executor::Frame& frame, ValueId id) {
  const c10::IValue value = frame.read({id});
  const c10::Scalar number = value.isTensor() ? value.toTensor().item() : value.toScalar();
  return is_float(frame.graph.scalar(graph::Argument{id})) ? std::bit_cast<int64_t>(number.toDouble())
                                                           : number.toLong();
}

int64_t byte_offset(const Executor::Frame& frame, const graph::Address& address) {
  return frame.evaluate(address.offset.expr()) *
         static_cast<int64_t>(c10::elementSize(frame.layout(address.storage).dtype));
}

int64_t alignment_at(const char* base, int64_t bytes) {
  return alignment_of(std::bit_cast<const void*>(std::bit_cast<int64_t>(base) + bytes));
}

}  // namespace

// The segment for one set of sizes, numbers and alignments.
struct Executor::Segment::Bound {
  struct Memory {
    Extents sizes;
    Extents strides;
    int64_t bytes = 0;
    int64_t arena_offset = 0;
  };

  struct Step {
    std::shared_ptr<const graph::BoundRoutine> routine;
    std::vector<std::pair<size_t, int64_t>> tensors;  // a slot, and bytes into it
  };

  std::vector<Memory> slots;
  std::vector<Step> steps;
  std::optional<int64_t> arena_bytes;  // absent if each temporary is allocated and freed on its own

  std::mutex replay_mutex;
  int64_t runs = 0;
  std::unique_ptr<Replay> replay;
  std::vector<void*> replayed_tensors;
};

Executor::Segment::Segment(const Executor& executor, std::span<const graph::Step> steps)
    : executor_(executor), steps_(steps), place_(call_of(steps.front()).device) {
  std::set<int> own;
  for (const graph::Step& step : steps) {
    for (const ValueId id : step.results) own.insert(id.index);
  }
  const auto add_slot = [&](ValueId id, Role role) -> Slot& {
    const auto [found, is_new] = slot_by_value_.try_emplace(id.index, slots_.size());
    return is_new ? slots_.emplace_back(Slot{id, role}) : slots_[found->second];
  };
  for (const graph::Step& step : steps) {
    for (const graph::Address& address : call_of(step).addresses) {
      if (own.contains(address.storage.index)) continue;
      Slot& slot = add_slot(address.storage, Role::Operand);
      slot.is_written |= std::ranges::contains(step.written, slot.id);
      slot.needs_alignment |= call_of(step).needs_alignment;
    }
    numbers_.insert(numbers_.end(), call_of(step).numbers.begin(), call_of(step).numbers.end());
  }
  operands_ = slots_.size();
  for (const graph::Step& step : steps) {
    Turnover& turnover = turnovers_.emplace_back();
    for (const ValueId id : step.results) {
      add_slot(id, Role::Result);
      turnover.allocated.push_back(slot_of(id));
    }
    for (const ValueId id : step.last_uses) {
      if (!own.contains(id.index)) {
        last_uses_.push_back(id);
        continue;
      }
      slots_[slot_of(id)].role = Role::Temporary;
      turnover.freed.push_back(slot_of(id));
    }
  }
}

Executor::Segment::~Segment() = default;

graph::Situation Executor::Segment::usual_situation(const Frame& frame, const KernelCall& call) {
  const graph::GemmChooser choose = frame.executor.options_.is_tuned ? tuned_gemm_config : gemm_config_for;
  graph::Situation situation = {&device_for(c10::Device(call.device)), choose, frame.symbols,
                                Shape(call.numbers.size())};
  for (const graph::Address& address : call.addresses)
    situation.alignments.push_back(alignment_at(nullptr, byte_offset(frame, address)));
  return situation;
}

std::shared_ptr<Executor::Segment::Bound> Executor::Segment::bind(Frame& frame, const Addresses& addresses) const {
  auto bound = std::make_shared<Bound>();
  for (const Slot& slot : slots_) {
    const Layout& layout = frame.layout(slot.id);
    Bound::Memory& memory =
        bound->slots.emplace_back(Bound::Memory{frame.evaluate(layout.sizes), frame.evaluate(layout.strides)});
    memory.bytes = static_cast<int64_t>(
        at::detail::computeStorageNbytes(memory.sizes, memory.strides, c10::elementSize(layout.dtype)));
  }
  for (const graph::Step& step : steps_) {
    const KernelCall& call = call_of(step);
    graph::Situation situation = usual_situation(frame, call);
    for (size_t i = 0; i < call.numbers.size(); ++i) situation.numbers[i] = number_bits(frame, call.numbers[i]);
    Shape offsets;
    for (size_t i = 0; i < call.addresses.size(); ++i) {
      offsets.push_back(byte_offset(frame, call.addresses[i]));
      situation.alignments[i] = alignment_at(addresses[slot_of(call.addresses[i].storage)], offsets.back());
    }
    Bound::Step& own = bound->steps.emplace_back(Bound::Step{call.routine->bind(frame.graph, situation)});
    for (const auto& [address, bytes] : own.routine->tensors) {
      own.tensors.emplace_back(slot_of(call.addresses[address].storage), offsets[address] + bytes);
    }
  }
  plan_arena(*bound);
  return bound;
}

// Each temporary takes the lowest gap that is free for as long as it lives.
void Executor::Segment::plan_arena(Bound& bound) const {
  int64_t written = 0;
  for (size_t slot = operands_; slot < slots_.size(); ++slot) written += bound.slots[slot].bytes;
  if (written > kShortKernelBytes * std::ssize(steps_)) return;
  std::map<int64_t, int64_t> taken;  // from the start of each live temporary to its end
  int64_t end = 0;
  for (const Turnover& turnover : turnovers_) {
    for (const size_t slot : turnover.allocated) {
      if (slots_[slot].role != Role::Temporary) continue;
      Bound::Memory& memory = bound.slots[slot];
      const int64_t bytes = round_up(std::max<int64_t>(memory.bytes, 1), kArenaSpacing);
      for (const auto& [start, stop] : taken) {
        if (start - memory.arena_offset >= bytes) break;
        memory.arena_offset = stop;
      }
      end = std::max(end, taken[memory.arena_offset] = memory.arena_offset + bytes);
    }
    for (const size_t slot : turnover.freed) taken.erase(bound.slots[slot].arena_offset);
  }
  if (!place_.is_cpu() || end <= kLargestHostArena) bound.arena_bytes = end;
}

std::shared_ptr<Executor::Segment::Bound> Executor::Segment::bound_for(Frame& frame, const Key& key,
                                                                       const Addresses& addresses) const {
  const std::scoped_lock lock(mutex_);
  const auto found = std::ranges::find_if(bounds_, [&](const auto& entry) { return entry.first == key; });
  if (found != bounds_.end()) {
    bounds_.splice(bounds_.begin(), bounds_, found);
  } else {
    bounds_.emplace_front(key, bind(frame, addresses));
    if (bounds_.size() > kMostBindings) bounds_.pop_back();
  }
  return bounds_.front().second;
}

void Executor::Segment::run(Frame& frame) const {
  // Dynamo guards neither addresses nor what ATen returns.
  Key key(frame.symbols.begin(), frame.symbols.end());
  key.push_back(std::bit_cast<int64_t>(&device_for(place_)));
  for (const ValueId id : numbers_) key.push_back(number_bits(frame, id));
  Addresses addresses(slots_.size());
  for (size_t slot = 0; slot < operands_; ++slot) {
    const at::Tensor& tensor = frame[slots_[slot].id].toTensor();
    // Reading through const_data_ptr leaves copy-on-write storage shared.
    const void* address = tensor.storage().nbytes() == 0 ? nullptr
                          : slots_[slot].is_written      ? tensor.mutable_data_ptr()
                                                         : tensor.const_data_ptr();
    addresses[slot] = static_cast<char*>(const_cast<void*>(address));
    if (alignment_of(address) != 16) key.append({static_cast<int64_t>(slot), alignment_of(address)});
  }
  // What kernels cannot take where it is goes through a copy.
  const auto run_on_copy = [&](size_t slot) {
    const ValueId id = slots_[slot].id;
    const at::Tensor original = frame[id].toTensor();
    frame.conform(id);
    const at::Tensor copy = frame[id].toTensor();
    run(frame);
    if (!slots_[slot].is_written) return;
    original.copy_(copy);
    if (!frame[id].isNone()) frame[id] = original;
  };
  for (size_t slot = 0; slot < operands_; ++slot) {
    if (slots_[slot].needs_alignment && alignment_of(addresses[slot]) != 16) return run_on_copy(slot);
  }
  const std::shared_ptr<Bound> bound = bound_for(frame, key, addresses);
  for (size_t slot = 0; slot < operands_; ++slot) {
    const Bound::Memory& memory = bound->slots[slot];
    if (!frame.is_as_planned(slots_[slot].id, memory.sizes, memory.strides)) return run_on_copy(slot);
    const at::Tensor& tensor = frame[slots_[slot].id].toTensor();
    if (memory.bytes + tensor.storage_offset() * static_cast<int64_t>(tensor.itemsize()) >
        static_cast<int64_t>(tensor.storage().nbytes())) {
      check_storage("a tensor in the compiled graph", tensor);
    }
  }
  if (bound->arena_bytes) return run_in_arena(frame, *bound, addresses);
  run_step_by_step(frame, *bound, addresses);
}

char* Executor::Segment::allocate_result(Frame& frame, const Bound& bound, size_t slot) const {
  const Bound::Memory& memory = bound.slots[slot];
  at::Tensor tensor = allocate_tensor(memory.sizes, frame.layout(slots_[slot].id).dtype, place_);
  if (tensor.strides() != c10::IntArrayRef(memory.strides))
    tensor.unsafeGetTensorImpl()->set_sizes_and_strides(memory.sizes, memory.strides);
  char* address = static_cast<char*>(tensor.mutable_data_ptr());
  frame[slots_[slot].id] = std::move(tensor);
  return address;
}

void Executor::Segment::launch(const Bound& bound, size_t step, const Addresses& addresses) const {
  const Bound::Step& own = bound.steps[step];
  if (own.routine->launch == nullptr) return;
  c10::SmallVector<void*, 16> tensors;
  for (const auto& [slot, bytes] : own.tensors) tensors.push_back(addresses[slot] + bytes);
  at::RecordFunction record(at::RecordScope::FUNCTION);
  if (record.isActive()) record.before("tile::" + call_of(steps_[step]).name);
  try {
    run_on(place_, *own.routine->launch, tensors);
  } catch (const Error& error) {
    const std::string_view message = error.what();
    const bool is_gather = std::ranges::any_of(steps_[step].ops, [](const std::string& op) {
      return op.starts_with("aten.gather") || op.starts_with("aten.scatter");
    });
    TORCH_CHECK_INDEX(is_gather || !message.contains(" is out of bounds"), message);
    throw;
  }
}

// Freed while the kernels are still queued, which is safe: the allocator reuses memory only later on the same stream.
void Executor::Segment::run_step_by_step(Frame& frame, const Bound& bound, Addresses& addresses) const {
  std::vector<c10::DataPtr> temporaries(slots_.size() - operands_);
  for (size_t step = 0; step < steps_.size(); ++step) {
    for (const size_t slot : turnovers_[step].allocated) {
      if (slots_[slot].role == Role::Result) {
        addresses[slot] = allocate_result(frame, bound, slot);
      } else {
        addresses[slot] =
            static_cast<char*>((temporaries[slot - operands_] = allocate_bytes(bound.slots[slot].bytes, place_)).get());
      }
    }
    launch(bound, step, addresses);
    for (const size_t slot : turnovers_[step].freed) temporaries[slot - operands_].clear();
    for (const ValueId id : steps_[step].last_uses) frame[id] = {};
  }
}

void Executor::Segment::run_in_arena(Frame& frame, Bound& bound, Addresses& addresses) const {
  const c10::DataPtr arena = bound.arena_bytes > 0 ? allocate_bytes(*bound.arena_bytes, place_) : c10::DataPtr();
  for (size_t slot = operands_; slot < slots_.size(); ++slot) {
    const bool is_result = slots_[slot].role == Role::Result;
    addresses[slot] = is_result ? allocate_result(frame, bound, slot)
                                : static_cast<char*>(arena.get()) + bound.slots[slot].arena_offset;
  }
  if (!replay(bound, addresses)) {
    for (size_t step = 0; step < steps_.size(); ++step) launch(bound, step, addresses);
  }
  for (const ValueId id : last_uses_) frame[id] = {};
}

bool Executor::Segment::replay(Bound& bound, const Addresses& addresses) const {
  if (!executor_.options_.replays || place_.is_cpu() || steps_.size() < kFewestReplayedSteps) return false;
  // A second thread does not wait, and sizes that come only once are not worth a graph.
  const std::unique_lock lock(bound.replay_mutex, std::try_to_lock);
  if (!lock) return false;
  if (++bound.runs == 2) {
    std::vector<const Launch*> launches;
    for (const Bound::Step& step : bound.steps) {
      if (step.routine->launch != nullptr) launches.push_back(step.routine->launch.get());
    }
    bound.replay = make_replay(launches);
  }
  if (bound.replay == nullptr) return false;
  bound.replayed_tensors.clear();
  for (const Bound::Step& step : bound.steps) {
    for (const auto& [slot, bytes] : step.tensors) bound.replayed_tensors.push_back(addresses[slot] + bytes);
  }
  const c10::DataPtr workspace = allocate_bytes(bound.replay->workspace_bytes(), place_);
  if (!bound.replay->run(bound.replayed_tensors, workspace.get(), current_stream(place_))) return false;
  ++executor_.replays_;
  return true;
}

}  // namespace tile
