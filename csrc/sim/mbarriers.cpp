// Barriers in shared memory that count arrivals and bytes. For the race check, initialising one writes its word and
// every other use reads it.
#include <algorithm>

#include "sim/cluster.h"

namespace tile::sim {
namespace {

constexpr int kMbarrierBytes = 8;
constexpr int64_t kMaxCount = (1 << 20) - 1;  // of arrivals and of bytes

// The write that initialised the mbarrier at `offset`, if all of it is still there.
Event* surviving_init(History& history, int64_t offset) {
  for (Event& write : history.line(offset).writes) {
    if (write.opcode == Opcode::MbarrierInit && write.bytes == 0xFF << offset % kLineBytes) return &write;
  }
  return nullptr;
}

}  // namespace

void Cluster::init_mbarrier(Wave& wave, const Call& call) {
  const Operand& address = call.inputs[0];
  const int64_t count = integer(wave, call.inputs[1]);
  if (count < 1 || count > kMaxCount) fault(wave, "wrong count: an mbarrier cannot await {} arrivals", count);
  for (const int lane : LanesOf{wave.active}) {
    const int64_t offset = shared_offset(wave, address, lane);
    const Event now = event(wave, lane_bit(lane), call, address.buffer, true);
    access(wave, now, {wave.rank, offset, kMbarrierBytes, address.buffer_bytes}, kMbarrierBytes);
    blocks_[wave.rank].mbarriers[offset] = {
        .init = now, .offset = offset, .agent = ordering_.new_agent(), .count = count};
  }
}

void Cluster::fence_mbarrier_inits(const Wave& wave) {
  for (auto& [offset, mbarrier] : blocks_[wave.rank].mbarriers) {
    mbarrier.fenced |= mbarrier.init.wave == wave.clocks.agent && (mbarrier.init.lanes & wave.active) != 0;
  }
}

// Every thread has just met at a cluster barrier, so a fenced initialisation precedes all that is to come.
void Cluster::publish_mbarrier_inits() {
  for (ThreadBlock& block : blocks_) {
    for (const auto& [offset, mbarrier] : block.mbarriers) {
      Event* init = surviving_init(block.history, offset);
      if (mbarrier.fenced && init != nullptr) init->time = 0;
    }
  }
}

Mbarrier& Cluster::use_mbarrier(const Wave& wave, Mask lanes, const Call& call, const Operand& address, int rank) {
  ThreadBlock& block = blocks_[rank];
  const int64_t offset = shared_offset(wave, address, first_lane(lanes));
  const auto found = block.mbarriers.find(offset);
  if (found == block.mbarriers.end() || surviving_init(block.history, offset) == nullptr) {
    fault(wave, "uninitialised mbarrier: {} by {} uses byte {} of {} in {}, {}", name_of(call.opcode), who(wave, lanes),
          offset - (address.buffer != nullptr ? address.buffer->address : 0), buffer_name(address.buffer),
          launch_.block_name(index_, rank),
          found == block.mbarriers.end() ? "and no initialisation is ordered before" : "which has been overwritten");
  }
  const Event now = event(wave, lanes, call, address.buffer, false);
  access(wave, now, {rank, offset, kMbarrierBytes, address.buffer_bytes}, kMbarrierBytes);
  if (rank != wave.rank) oblige(rank, now);
  return found->second;
}

void Cluster::arrive_at_mbarrier(Wave& wave, const Call& call) {
  for (const int lane : LanesOf{wave.active}) {
    const Mask one = lane_bit(lane);
    const int rank = call.opcode == Opcode::MbarrierArrivePeer ? peer_rank(wave, call.inputs[1], lane) : wave.rank;
    Mbarrier& mbarrier = use_mbarrier(wave, one, call, call.inputs[0], rank);
    if (mbarrier.arrivals == mbarrier.count) {
      fault(wave, "too many arrivals: {} arrives at {}", who(wave, one), describe(mbarrier));
    }
    if (call.opcode == Opcode::MbarrierExpect || call.opcode == Opcode::MbarrierExpectOnly) {
      mbarrier.expected_bytes += integer(wave, call.inputs[1], lane);
      if (mbarrier.expected_bytes < 0 || mbarrier.expected_bytes > kMaxCount) {
        fault(wave, "byte count out of range: {} leaves {}", who(wave, one), describe(mbarrier));
      }
    }
    if (call.opcode == Opcode::MbarrierExpectOnly) continue;
    ++mbarrier.arrivals;
    ordering_.release(wave.clocks, one, mbarrier.current);
    try_to_end_phase(wave, one, mbarrier);
  }
}

void Cluster::deliver_bytes(Wave& wave, Mask lanes, Mbarrier& mbarrier, int64_t bytes) {
  if (!ordering_.knows(wave.clocks, lanes, mbarrier.agent, mbarrier.phases_ended)) {
    fault(wave,
          "byte counts do not match: {} sends {} bytes to {}, but is not ordered after the phase before, which ended "
          "without them. Either that phase expected too few bytes, or this copy starts too early",
          who(wave, lanes), bytes, describe(mbarrier));
  }
  mbarrier.received_bytes += bytes;
  ordering_.release(wave.clocks, lanes, mbarrier.current);
  try_to_end_phase(wave, lanes, mbarrier);
}

void Cluster::try_to_end_phase(const Wave& wave, Mask lanes, Mbarrier& mbarrier) {
  if (mbarrier.arrivals < mbarrier.count || mbarrier.received_bytes < mbarrier.expected_bytes) return;
  if (mbarrier.received_bytes > mbarrier.expected_bytes) {
    fault(wave, "byte counts do not match: {} leaves {}", who(wave, lanes), describe(mbarrier));
  }
  if (mbarrier.phases_ended > 0 && mbarrier.waits.empty()) {
    fault(wave, "too many arrivals: {} completes {}, before any thread has waited for the phase before",
          who(wave, lanes), describe(mbarrier));
  }
  for (Event& wait : mbarrier.waits) {
    wait.lanes = ordering_.unordered(wait, mbarrier.current);
    if (wait.lanes == 0) continue;
    fault(wave, "a wait may miss its phase: {} completes {}, and is not ordered after the wait by {} at {}",
          who(wave, lanes), describe(mbarrier), launch_.thread_names(index_, wait.wave, wait.lanes),
          line_name(wait.stmt->where));
  }
  mbarrier.waits.clear();
  mbarrier.current.raise(mbarrier.agent, ++mbarrier.phases_ended);
  mbarrier.ended = mbarrier.current;
  mbarrier.arrivals = mbarrier.expected_bytes = mbarrier.received_bytes = 0;
}

bool Cluster::await_mbarrier(Wave& wave, const Call& call) {
  const Operand& address = call.inputs[0];
  const Operand& parity = call.inputs[1];
  for (Mask rest = wave.active & ~wave.satisfied; rest != 0;) {
    const int first = first_lane(rest);
    const int64_t awaited = integer(wave, parity, first);
    Mask alike = 0;
    for (const int lane : LanesOf{rest}) {
      if (integer(wave, address, lane) == integer(wave, address, first) && integer(wave, parity, lane) == awaited) {
        alike |= lane_bit(lane);
      }
    }
    rest &= ~alike;
    if (awaited != 0 && awaited != 1) fault(wave, "parity {} from {} is neither 0 nor 1", awaited, who(wave, alike));
    Mbarrier& mbarrier = use_mbarrier(wave, alike, call, address, wave.rank);
    if (mbarrier.phases_ended % 2 == awaited) continue;
    if (mbarrier.phases_ended > 0 && !ordering_.knows(wave.clocks, alike, mbarrier.agent, mbarrier.phases_ended - 1)) {
      fault(wave, "a wait may pass two phases early: {} waits on {}, and is not ordered after the end of phase {}",
            who(wave, alike), describe(mbarrier), mbarrier.phases_ended - 2);
    }
    mbarrier.waits.push_back(event(wave, alike, call, address.buffer, false));
    wave.clocks.acquire(alike, mbarrier.ended);
    wave.satisfied |= alike;
  }
  return wave.satisfied == wave.active;
}

std::string Cluster::describe(const Mbarrier& mbarrier) {
  const BufferNode* buffer = mbarrier.init.buffer;
  const bool counts_bytes = mbarrier.expected_bytes != 0 || mbarrier.received_bytes != 0;
  return format("mbarrier {} of {} (initialised at {}) in phase {} with {} of {} arrivals{}",
                (mbarrier.offset - (buffer != nullptr ? buffer->address : 0)) / kMbarrierBytes, buffer_name(buffer),
                line_name(mbarrier.init.stmt->where), mbarrier.phases_ended, mbarrier.arrivals, mbarrier.count,
                counts_bytes ? format(" and {} of {} bytes", mbarrier.received_bytes, mbarrier.expected_bytes) : "");
}

}  // namespace tile::sim
