// Barriers of waves, blocks and clusters, and signals between blocks.
#include <cstring>
#include <limits>
#include <utility>

#include "sim/cluster.h"

namespace tile::sim {

void Cluster::wave_barrier(Wave& wave, const Call& call) {
  require_members(wave, call, 0);
  if (!call.inputs.empty()) {
    for (Mask rest = wave.active; rest != 0;) {
      const Mask lanes = members(wave, call.inputs[0], first_lane(rest));
      Clock clock;
      ordering_.release(wave.clocks, lanes, clock);
      wave.clocks.acquire(lanes, clock);
      rest &= ~lanes;
    }
    return;
  }
  auto clock = std::make_shared<Clock>();
  ordering_.release(wave.clocks, wave.active, *clock);
  wave.clocks.adopt(std::move(clock));
}

void Cluster::block_barrier(Wave& wave, const Call& call) {
  require_whole_wave(wave, name_of(call.opcode));
  const int64_t id = integer(wave, call.inputs[0]);
  const int64_t threads = integer(wave, call.inputs[1]);
  const int block_threads = launch_.kernel.threads;
  const int ids = launch_.target.vendor == Vendor::Nvidia || threads == block_threads ? ThreadBlock::kBarriers : 1;
  if (id < 0 || id >= ids) fault(wave, "there is no barrier {}: {} has {}", id, launch_.target.name, ids);
  if (threads != block_threads && (id == 0 || threads <= 0 || threads > block_threads || threads % lanes_ != 0)) {
    fault(wave, "wrong count: barrier {} is given {} threads, but takes {} the block's {}", id, threads,
          id == 0 ? "all of" : "whole waves out of", block_threads);
  }

  Barrier& barrier = blocks_[wave.rank].barriers[id];
  if (barrier.arrived > 0 && barrier.expected != threads) {
    if (barrier.waiting.empty()) {
      fault(wave, "wrong count: barrier {} is given {} threads here, and {} by those that have arrived", id, threads,
            barrier.expected);
    }
    const Wave& other = *barrier.waiting[0];
    fault(wave, "wrong count: barrier {} is given {} threads by {}, and {} by {} at {}", id, threads,
          who(wave, wave.active), barrier.expected, who(other, other.active), line_name(statement(other)->where));
  }
  if (!ordering_.knows(wave.clocks, wave.active, barrier.agent, barrier.openings)) {
    fault(wave, "wrong count: barrier {} opened for {} other threads, and {} could have been counted among them", id,
          barrier.expected, who(wave, wave.active));
  }
  barrier.expected = threads;
  arrive(wave, barrier, true, call.opcode == Opcode::Barrier);
}

void Cluster::cluster_barrier(Wave& wave, const Call& call) {
  require_whole_wave(wave, name_of(call.opcode));
  cluster_barrier_.expected = int64_t{launch_.kernel.threads} * launch_.kernel.cluster;
  if (arrive(wave, cluster_barrier_, integer(wave, call.inputs[0]) != 0)) publish_mbarrier_inits();
}

void Cluster::grid_barrier(Wave& wave) {
  require_whole_wave(wave, name_of(Opcode::GridBarrier));
  if (!launch_.kernel.cooperative) fault(wave, "a grid barrier needs a cooperative launch");
  grid_barrier_.expected = std::numeric_limits<int64_t>::max();
  arrive(wave, grid_barrier_, true);
}

void Cluster::pass_grid_barrier() {
  const Barrier barrier = std::exchange(grid_barrier_, {});
  for (Wave* wave : barrier.waiting) {
    wave->clocks.acquire(wave->active, barrier.clock);
    wave->at_barrier = false;
    ++wave->next_step;
  }
}

// Tells whether this arrival opened the barrier.
bool Cluster::arrive(Wave& wave, Barrier& barrier, bool orders_memory, bool waits) {
  if (orders_memory) ordering_.release(wave.clocks, wave.active, barrier.clock);
  barrier.arrived += std::popcount(wave.active);
  if (barrier.arrived < barrier.expected) {
    wave.at_barrier = waits;
    if (waits) barrier.waiting.push_back(&wave);
    return false;
  }

  if (barrier.agent == 0) barrier.agent = ordering_.new_agent();
  barrier.clock.raise(barrier.agent, ++barrier.openings);
  const auto clock = std::make_shared<const Clock>(std::exchange(barrier.clock, {}));
  const auto pass = [&](Wave& each) {
    // At a block's barrier every wave has released, so the clock holds all that each knew.
    if (&barrier == &cluster_barrier_) return each.clocks.acquire(each.active, *clock);
    each.clocks.adopt(clock);
  };
  if (waits) pass(wave);
  for (Wave* other : std::exchange(barrier.waiting, {})) {
    pass(*other);
    other->at_barrier = false;
    ++other->next_step;
  }
  barrier.arrived = 0;
  return true;
}

void Cluster::signal(Wave& wave, const Call& call) {
  for (const int lane : LanesOf{wave.active}) {
    GlobalArray& array = global_array(wave, call.inputs[0], lane);
    const int64_t address = integer(wave, call.inputs[0], lane);
    const int64_t value = integer(wave, call.inputs[1], lane);
    const Event now = event(wave, lane_bit(lane), call, array.buffer, true);
    std::memcpy(access(wave, now, array, address - array.address(), sizeof value, sizeof value), &value, sizeof value);
    SignalRecord& record = launch_.signals[address] = {.cluster = index_};
    ordering_.release(wave.clocks, lane_bit(lane), record.clock);
  }
}

bool Cluster::await_signal(Wave& wave, const Call& call) {
  for (const int lane : LanesOf{wave.active & ~wave.satisfied}) {
    GlobalArray& array = global_array(wave, call.inputs[0], lane);
    const int64_t address = integer(wave, call.inputs[0], lane);
    const int64_t offset = address - array.address();
    const int64_t value = integer(wave, call.inputs[1], lane);
    // A word out of bounds goes straight on to be reported.
    if (array.holds(offset, sizeof value)) {
      const bool is_defined = !array.is_workspace() || (array.history.line(offset).written >> offset % kLineBytes & 1);
      if (!is_defined || std::memcmp(array.data + offset, &value, sizeof value) != 0) continue;
    }
    if (const auto sent = launch_.signals.extract(address)) {
      const auto& [cluster, clock] = sent.mapped();
      wave.clocks.acquire(lane_bit(lane), cluster == index_ ? clock : clock.exported(cluster));
    }
    const Event now = event(wave, lane_bit(lane), call, array.buffer, true);
    std::memset(access(wave, now, array, offset, sizeof value, sizeof value), 0, sizeof value);
    wave.satisfied |= lane_bit(lane);
  }
  return wave.satisfied == wave.active;
}

}  // namespace tile::sim
