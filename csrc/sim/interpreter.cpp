// Scheduling, control flow and arithmetic.
#include <algorithm>
#include <cstdio>

#include "sim/cluster.h"

namespace tile::sim {
namespace {

Mask lanes_where(const Word* condition, int lanes) {
  Mask mask = 0;
  for (int lane = 0; lane < lanes; ++lane) mask |= (condition[lane] & 1) << lane;
  return mask;
}

}  // namespace

Cluster::Cluster(Launch& launch, int64_t index)
    : launch_(launch),
      code_(launch.code),
      index_(index),
      lanes_(launch.target.wave_size),
      ordering_(index, launch.waves_per_block() * launch.kernel.cluster, lanes_),
      predecessor_(ordering_.new_agent()),
      blocks_(launch.kernel.cluster),
      waves_(blocks_.size() * launch.waves_per_block()) {
  for (ThreadBlock& block : blocks_) {
    block.shared.resize(launch.kernel.shared_bytes);
    block.history = History(launch.kernel.shared_bytes);
    block.warpgroup_calls.resize(launch.waves_per_block());
  }
  for (size_t number = 0; number < waves_.size(); ++number) start(waves_[number], static_cast<int>(number));
}

void Cluster::start(Wave& wave, int number) {
  wave.rank = number / launch_.waves_per_block();
  wave.index = number % launch_.waves_per_block();
  const int threads = std::min(lanes_, launch_.kernel.threads - wave.index * lanes_);
  wave.threads.resize(threads);
  wave.clocks.agent = number;
  wave.clocks.all = wave.active = first_lanes(threads);
  wave.clocks.adopt(std::make_shared<Clock>());
  wave.register_count = entry_registers();
  if (code_.has_warpgroup_products) wave.register_states.resize(code_.end_of_locals);

  wave.registers.resize(static_cast<size_t>(code_.registers) * lanes_);
  for (const Local& local : code_.locals) {
    std::fill_n(write(wave, local.first), local.count * lanes_, poison(local.buffer->scalar));
  }
  const std::array<int64_t, 3> block = launch_.block_index(index_, wave.rank);
  for (int lane = 0; lane < lanes_; ++lane) {
    write(wave, kThreadIndex)[lane] = wave.index * lanes_ + lane;
    write(wave, kWaveIndex)[lane] = wave.index;
    for (int dim = 0; dim < 3; ++dim) write(wave, kBlockIndex + dim)[lane] = block[dim];
    write(wave, kClusterIndex)[lane] = block[0] / launch_.kernel.cluster;
    write(wave, kClusterRank)[lane] = wave.rank;
  }
  // Hardware tends to elect the first lane without promising to, so code that counts on it should fail here.
  write(wave, kElected)[threads - 1] = 1;
}

bool Cluster::run() {
  for (bool progressed = true; progressed;) {
    progressed = false;
    for (Wave& wave : waves_) progressed |= advance(wave);
  }
  if (grid_barrier_.waiting.size() == waves_.size()) return false;
  if (!std::ranges::all_of(waves_, [&](const Wave& wave) { return has_exited(wave); })) report_deadlock();
  check_warpgroups();
  check_exits();
  return true;
}

// Runs a wave until it waits or exits, and tells whether it did anything.
bool Cluster::advance(Wave& wave) {
  const Mask every_lane = first_lanes(lanes_);
  bool progressed = false;
  for (; !has_exited(wave) && !wave.at_barrier; progressed = true) {
    const Step& step = code_.steps[wave.next_step];
    size_t next = wave.next_step + 1;
    switch (step.action) {
      case Action::Compute:
        compute(step.op, step.scalar, lanes_, write(wave, step.out), read(wave, step.a), read(wave, step.b),
                read(wave, step.c));
        break;
      case Action::Convert: convert(step.scalar, step.result, lanes_, write(wave, step.out), read(wave, step.a)); break;
      case Action::Move:
        if (wave.active == every_lane && step.out != step.a) {
          std::copy_n(read(wave, step.a), lanes_, write(wave, step.out));
        } else {
          for (const int lane : LanesOf{wave.active}) write(wave, step.out)[lane] = read(wave, step.a)[lane];
        }
        break;
      case Action::CheckOverflow: check_overflow(wave, step); break;
      case Action::CheckBounds: check_bounds(wave, step); break;
      case Action::CheckWholeWave: require_whole_wave(wave, "an election"); break;
      case Action::ReadRegisters:
      case Action::WriteRegisters:
        for (int i = 0; i < step.b; ++i) use_register(wave, step.a + i, step.action == Action::WriteRegisters);
        break;
      case Action::Load: transfer(wave, code_.transfers[step.index], false); break;
      case Action::Store:
        transfer(wave, code_.transfers[step.index], true);
        if (code_.transfers[step.index].previous == 0) break;
        // The wave may be polling for another's update.
        wave.next_step = next;
        return true;
      case Action::Call: {
        const Mask satisfied = wave.satisfied;
        if (!call(wave, code_.calls[step.index])) return progressed || wave.satisfied != satisfied;
        wave.satisfied = 0;
        // Whoever opens the barrier moves its waves on.
        if (wave.at_barrier) return true;
        break;
      }
      case Action::Push: wave.branches.push_back({.entered = wave.active}); break;
      case Action::Narrow:
        wave.branches.back().taken = wave.active &= lanes_where(read(wave, step.a), lanes_);
        if (wave.active == 0) next = step.index;
        break;
      case Action::Otherwise:
        wave.active = wave.branches.back().entered & ~wave.branches.back().taken;
        if (wave.active == 0) next = step.index;
        break;
      case Action::Jump: next = step.index; break;
      case Action::Pop:
        wave.active = wave.branches.back().entered;
        wave.branches.pop_back();
        break;
    }
    wave.next_step = next;
  }
  return progressed;
}

void Cluster::check_overflow(const Wave& wave, const Step& step) const {
  for (const int lane : LanesOf{wave.active}) {
    const auto a = static_cast<int64_t>(read(wave, step.a)[lane]);
    const auto b = static_cast<int64_t>(read(wave, step.b)[lane]);
    if (!overflows(step.op, step.scalar, a, b)) continue;
    const std::string operands = step.op == Op::Cast ? format("{}", a) : format("{}, {}", a, b);
    fault(wave, "index arithmetic overflows {}: {}({}) in {}", name_of(step.scalar), name_of(step.op), operands,
          who(wave, lane_bit(lane)));
  }
}

void Cluster::check_bounds(const Wave& wave, const Step& step) const {
  const Expr& promise = code_.promises[step.index];
  for (const int lane : LanesOf{wave.active}) {
    const auto value = static_cast<int64_t>(read(wave, step.a)[lane]);
    if (satisfies(promise->bounds, value)) continue;
    fault(wave, "{} is {} in {}, but was promised to be {}",
          promise->op == Op::Variable ? std::string_view(promise->name) : name_of(promise->op), value,
          who(wave, lane_bit(lane)), promise_text(promise->bounds));
  }
}

bool Cluster::call(Wave& wave, const Call& call) {
  const LanesOf lanes{wave.active};
  switch (call.opcode) {
    case Opcode::BarrierArrive:
    case Opcode::Barrier: block_barrier(wave, call); break;
    case Opcode::WaveBarrier: wave_barrier(wave, call); break;
    case Opcode::ClusterBarrier: cluster_barrier(wave, call); break;
    case Opcode::Shuffle:
    case Opcode::ShuffleXor: shuffle(wave, call); break;
    case Opcode::LoadPeer:
    case Opcode::StorePeer: access_peer(wave, call); break;
    case Opcode::ActiveLanes:
      for (const int lane : lanes) write(wave, call.outputs[0].registers[0])[lane] = wave.active;
      break;
    case Opcode::GridBarrier: grid_barrier(wave); break;
    case Opcode::Ballot: ballot(wave, call); break;
    case Opcode::Print:
    case Opcode::Abort: write_message(wave, call); break;
    case Opcode::Mma: multiply(wave, call); break;
    case Opcode::LoadMatrix:
    case Opcode::StoreMatrix: move_matrices(wave, call); break;

    case Opcode::CopyAsync: copy_async(wave, call); break;
    case Opcode::CopyAsyncCommit:
      for (const int lane : lanes) ++wave.threads[lane].copies.committed;
      break;
    case Opcode::CopyAsyncWait:
      for (const int lane : lanes) {
        finish_groups(wave, lane_bit(lane), wave.threads[lane].copies, integer(wave, call.inputs[0]));
      }
      break;

    case Opcode::MbarrierInit: init_mbarrier(wave, call); break;
    case Opcode::MbarrierInitFence: fence_mbarrier_inits(wave); break;
    case Opcode::MbarrierArrive:
    case Opcode::MbarrierArrivePeer:
    case Opcode::MbarrierExpectOnly:
    case Opcode::MbarrierExpect: arrive_at_mbarrier(wave, call); break;
    case Opcode::MbarrierWait: return await_mbarrier(wave, call);

    case Opcode::BulkLoad:
      for (const int lane : lanes) bulk_load(wave, call, lane);
      break;
    case Opcode::BulkStore:
    case Opcode::BulkAdd:
      for (const int lane : lanes) bulk_store(wave, call, lane);
      break;
    case Opcode::BulkCommit:
      for (const int lane : lanes) {
        ++wave.threads[lane].bulk_reads.committed;
        ++wave.threads[lane].bulk_writes.committed;
      }
      break;
    case Opcode::BulkWait:
      for (const int lane : lanes) {
        const int64_t pending = integer(wave, call.inputs[0]);
        const bool reads_only = integer(wave, call.inputs[1]) != 0;
        finish_groups(wave, lane_bit(lane), wave.threads[lane].bulk_reads, pending);
        if (!reads_only) finish_groups(wave, lane_bit(lane), wave.threads[lane].bulk_writes, pending);
      }
      break;
    case Opcode::PeerFence:
    case Opcode::AsyncProxyFence: fence_proxy(wave); break;

    case Opcode::WarpgroupFence:
      join_warpgroup(wave, call);
      ++wave.warpgroup_fences;
      break;
    case Opcode::WarpgroupMma: multiply_in_warpgroup(wave, call); break;
    case Opcode::WarpgroupCommit:
      join_warpgroup(wave, call);
      ++wave.products.committed;
      break;
    case Opcode::WarpgroupWait: await_products(wave, call); break;
    case Opcode::SetRegisters: return set_registers(wave, call);

    case Opcode::AwaitPredecessor: wave.clocks.learn(wave.active, predecessor_, 1); break;
    case Opcode::Signal: signal(wave, call); break;
    case Opcode::AwaitSignal: return await_signal(wave, call);

    // These change only how soon things happen.
    case Opcode::PrefetchTensorMap:
    case Opcode::BulkPrefetch:
    case Opcode::ReleaseSuccessor: break;
  }
  return true;
}

void Cluster::write_message(const Wave& wave, const Call& call) const {
  const std::vector<std::string>& text = statement(wave)->as<Instruction>()->text;
  for (const int lane : LanesOf{wave.active}) {
    std::string line = text[0];
    for (size_t i = 0; i < call.inputs.size(); ++i) {
      const Scalar scalar = call.inputs[i].scalar;
      const Word word = read(wave, call.inputs[i].registers[0])[lane];
      line += is_float(scalar)    ? format("{:g}", to_real(scalar, word))
              : is_signed(scalar) ? format("{}", static_cast<int64_t>(word))
                                  : format("{}", word);
      line += text[i + 1];
    }
    if (call.opcode == Opcode::Abort) fault(wave, "{}, in {}", line, who(wave, lane_bit(lane)));
    std::puts(line.c_str());
  }
  std::fflush(stdout);
}

void Cluster::require_whole_wave(const Wave& wave, std::string_view what, bool every_lane) const {
  if (wave.active == (every_lane ? first_lanes(lanes_) : wave.clocks.all)) return;
  fault(wave, "divergent collective: {} needs a whole wave of {} lanes, and is reached by only {}", what,
        every_lane ? lanes_ : std::popcount(wave.clocks.all), who(wave, wave.active));
}

// The lanes that one lane names, of those that exist.
Mask Cluster::members(const Wave& wave, const Operand& operand, int lane) const {
  constexpr int kNamed = 32;
  return static_cast<Mask>(integer(wave, operand, lane)) << lane / kNamed * kNamed & wave.clocks.all;
}

// The members are input `position`, if there is one.
void Cluster::require_members(const Wave& wave, const Call& call, size_t position) const {
  if (position == call.inputs.size()) return require_whole_wave(wave, name_of(call.opcode));
  for (const int lane : LanesOf{wave.active}) {
    const Mask named = members(wave, call.inputs[position], lane);
    if ((named & lane_bit(lane)) == 0) {
      fault(wave, "divergent collective: {} runs {}, but is not among the lanes of its mask, {:#x}",
            who(wave, lane_bit(lane)), name_of(call.opcode), integer(wave, call.inputs[position], lane));
    }
    if (const Mask missing = named & ~wave.active; missing != 0) {
      fault(wave, "divergent collective: the mask of {} names {}, which it is not reached by", name_of(call.opcode),
            who(wave, missing));
    }
  }
}

int Cluster::peer_rank(const Wave& wave, const Operand& rank, int lane) const {
  const int64_t value = integer(wave, rank, lane);
  if (value < 0 || value >= launch_.kernel.cluster) {
    fault(wave, "{} names rank {} in a cluster of {} blocks", who(wave, lane_bit(lane)), value, launch_.kernel.cluster);
  }
  return static_cast<int>(value);
}

std::string Cluster::waiting_for(const Wave& wave) const {
  const Call& call = code_.calls[code_.steps[wave.next_step].index];
  if (call.opcode == Opcode::GridBarrier) return "the grid barrier";
  const ThreadBlock& block = blocks_[wave.rank];
  const int lane = first_lane(wave.active & ~wave.satisfied);
  const int64_t first = integer(wave, call.inputs[0], lane);
  const auto attendance = [](const Barrier& barrier) {
    return format("which {} of {} threads have reached", barrier.arrived, barrier.expected);
  };
  switch (call.opcode) {
    case Opcode::Barrier: return format("barrier {}, {}", first, attendance(block.barriers[first]));
    case Opcode::ClusterBarrier: return "the cluster barrier, " + attendance(cluster_barrier_);
    case Opcode::MbarrierWait:
      return format("parity {} of {}", integer(wave, call.inputs[1], lane),
                    describe(block.mbarriers.at(shared_offset(wave, call.inputs[0], lane))));
    case Opcode::SetRegisters:
      return format("{} registers a thread, which is over budget: each began with {}, and too few were given up", first,
                    entry_registers());
    default: {
      const GlobalArray& array = global_array(wave, call.inputs[0], lane);
      return format("a signal at byte {} of {}, which no block up to this one has sent", first - array.address(),
                    buffer_name(array.buffer));
    }
  }
}

void Cluster::report_deadlock() const {
  const auto state = [&](const Wave& wave) {
    if (has_exited(wave)) return std::string("exited");
    return format("at {}, waiting for {}", line_name(statement(wave)->where), waiting_for(wave));
  };
  const auto is_whole = [](const Wave& wave) { return wave.active == wave.clocks.all; };
  std::string lines;
  for (size_t first = 0, end = 0; first < waves_.size(); first = end) {
    const Wave& wave = waves_[first];
    const auto is_alike = [&](const Wave& other) {
      return other.rank == wave.rank && is_whole(wave) && is_whole(other) && state(other) == state(wave);
    };
    end = first + 1;
    while (end < waves_.size() && is_alike(waves_[end])) ++end;
    const Wave& last = waves_[end - 1];
    const std::string threads = &last == &wave ? who(wave, wave.active)
                                               : format("threads {}-{} of {}", wave.index * lanes_,
                                                        last.index * lanes_ + std::popcount(last.active) - 1,
                                                        launch_.block_name(index_, wave.rank));
    lines += format("\n  {}: {}", threads, state(wave));
  }
  // A wave at a barrier is mostly just waiting for one that is stuck elsewhere.
  const auto blame = [&](const Wave& wave) { return has_exited(wave) ? 0 : wave.at_barrier ? 1 : 2; };
  fault(*std::ranges::max_element(waves_, {}, blame), "deadlock{}", lines);
}

}  // namespace tile::sim
