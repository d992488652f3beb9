// Runs the kernel twice side by side. The producer keeps only the control flow and the copies into rings; the kernel's
// own threads keep the rest. Each stage has a `full` barrier, which the copies complete, and an `empty` one, at which
// every consumer wave arrives when it is done with the stage.
#include <algorithm>

#include "ir/compose.h"
#include "ir/walk.h"
#include "passes/passes.h"
#include "passes/products.h"
#include "passes/registers.h"
#include "passes/rings.h"
#include "passes/stages.h"

namespace tile {
namespace {

constexpr int kWarpgroupThreads = 128;

// One role's place in a ring.
class Cursor {
 public:
  explicit Cursor(int stages) : stages_(stages) {}

  void start(Builder& b) const {
    b.store(stage_, {0}, 0);
    b.store(phase_, {0}, 0);
  }
  Expr stage(Builder& b) const { return stages_ == 1 ? 0 : b.let("stage", load(stage_, {0}), Bounds{0, stages_ - 1}); }
  Expr previous_stage(Builder& b) const {
    const Expr now = stage(b);
    return b.let("previous", select(equal(now, 0), stages_ - 1, now - 1), Bounds{0, stages_ - 1});
  }
  Expr phase() const { return load(phase_, {0}); }
  void advance(Builder& b, const Expr& stage) const {
    const Expr wraps = equal(stage, stages_ - 1);
    b.store(phase_, {0}, select(wraps, phase() ^ 1, phase()));
    b.store(stage_, {0}, select(wraps, 0, stage + 1));
  }

 private:
  int stages_;
  Buffer stage_ = local_buffer("stage", Scalar::I32);
  Buffer phase_ = local_buffer("phase", Scalar::I32);
};

struct Channel {
  Ring ring;
  BufferMap staged;
  Buffer barriers;
  Cursor producer;
  Cursor consumer;
  int receivers = 1;  // blocks whose producers write into this block's stages

  Channel(Ring found, int cluster) : ring(std::move(found)), producer(ring.stages), consumer(ring.stages) {
    for (const Buffer& buffer : ring.buffers) staged[buffer] = with_stages(buffer, ring.stages);
    const Shape shape = {2, ring.stages};
    barriers = with_layout(shared_buffer("barriers", Scalar::U64, shape), Layout::row_major(shape));
    if (std::ranges::contains(ring.multicast, true)) receivers = cluster;
  }

  Expr full(const Expr& stage) const { return address_of(barriers, {0, stage}); }
  Expr empty(const Expr& stage) const { return address_of(barriers, {1, stage}); }
};

// A ring's turn in the block at hand.
struct Visit {
  const Channel* channel;
  const Turn* turn;
  Expr stage;

  bool fills_at(size_t position) const { return std::ranges::contains(turn->copies, position); }
};

class Specializer {
 public:
  Specializer(const Kernel& kernel, const Target& target, std::vector<Ring> rings)
      : kernel_(kernel),
        target_(target),
        consumers_(Team::of_block(kernel, target)),
        unpredictable_(not_predictable(kernel.body, kernel.body)) {
    for (Ring& ring : rings) channels_.emplace_back(std::move(ring), kernel.cluster);
    const auto has_tickets = [](const Stmt& stmt) { return stmt.as<For>() != nullptr && stmt.as<For>()->tickets; };
    const auto shared_out = std::ranges::find_if(kernel.body, has_tickets);
    if (shared_out != kernel.body.end() && kernel.cluster == 1 && !unpredictable_.of(*shared_out)) {
      shared_out_ = &*shared_out;
      const Buffer slot = with_layout(shared_buffer("iteration", Scalar::I32, {1}), Layout::row_major({1}));
      channels_.emplace_back(Ring{.buffers = {slot}, .stages = 2}, 1);
    }
  }

  Block run() {
    const Location where = kernel_.body.front().where;
    Roles split{{{kernel_.threads}, {kWarpgroupThreads}}};
    Team everyone = consumers_;
    everyone.threads += kWarpgroupThreads;
    const bool clustered = std::ranges::any_of(channels_, [](const Channel& c) { return c.receivers > 1; });

    Builder b(where);
    split.roles[0].body = b.nested([&] {
      for (const Channel& channel : channels_) channel.consumer.start(b);
      b.append(consume(kernel_.body, nullptr));
    });
    split.roles[1].body = b.nested([&] {
      everyone.of_role(split, 1).on_leader(b, [&] {
        for (const Channel& channel : channels_) channel.producer.start(b);
        b.append(produce(kernel_.body));
        for (const Channel& channel : channels_) drain(b, channel);
      });
    });

    everyone.on_leader(b, [&] { initialize_barriers(b); });
    if (clustered) {
      b.instruction(Opcode::ClusterBarrier, {false});
    } else {
      everyone.synchronize(b);
    }
    b.append({std::move(split), where});
    return b.finish();
  }

 private:
  std::vector<Visit> visits(const Block& block) const {
    std::vector<Visit> result;
    for (const Channel& channel : channels_) {
      for (const Turn& turn : channel.ring.turns) {
        if (turn.block == &block) result.push_back({&channel, &turn});
      }
    }
    return result;
  }

  void initialize_barriers(Builder& b) const {
    for (const Channel& channel : channels_) {
      for (int stage = 0; stage < channel.ring.stages; ++stage) {
        b.instruction(Opcode::MbarrierInit, {channel.full(stage), 1});
        b.instruction(Opcode::MbarrierInit, {channel.empty(stage), consumers_.waves() * channel.receivers});
      }
    }
    b.instruction(Opcode::MbarrierInitFence);
  }

  Block produce(const Block& block) const {
    const std::vector<Visit> here = visits(block);
    Builder result;
    for (size_t position = 0; position < block.size(); ++position) {
      const Stmt& stmt = block[position];
      for (const Visit& visit : here) {
        if (std::ranges::max(visit.turn->copies) == position) result.append(fill(*visit.channel, *visit.turn));
      }
      const bool steers = stmt.as<Let>() != nullptr || stmt.as<If>() != nullptr || stmt.as<For>() != nullptr;
      if (!steers || unpredictable_.of(stmt)) continue;
      Stmt slice = stmt;
      const std::vector<const Block*> inside = children(stmt);
      for (size_t i = 0; i < inside.size(); ++i) *children(slice)[i] = produce(*inside[i]);
      if (auto* loop = slice.as<For>()) loop->kind = LoopKind::Serial;
      if (&stmt == shared_out_) {
        result.append(by_tickets(std::move(slice), &Specializer::draw_iteration));
      } else {
        result.append(std::move(slice));
      }
    }
    return result.finish();
  }

  // Waits until the producer's next stage is free, and returns it.
  static Expr acquire(Builder& b, const Channel& channel) {
    Expr stage = channel.producer.stage(b);
    // On a fresh barrier the phase before the first counts as ended, so the first round does not wait.
    b.instruction(Opcode::MbarrierWait, {channel.empty(stage), channel.producer.phase() ^ 1});
    return stage;
  }

  // An arrival at a block that has exited faults, so the producer stays until its peers' last ones are in.
  static void drain(Builder& b, const Channel& channel) {
    if (channel.receivers == 1) return;
    b.loop(0, channel.ring.stages, 1, [&](const Expr&) { channel.producer.advance(b, acquire(b, channel)); });
  }

  static Block fill(const Channel& channel, const Turn& turn) {
    Builder b((*turn.block)[turn.copies[0]].where);
    int64_t bytes = 0;
    for (const Buffer& buffer : channel.ring.buffers) bytes += buffer->bytes();
    const Expr stage = acquire(b, channel);
    b.instruction(Opcode::MbarrierExpect, {channel.full(stage), bytes});
    for (const size_t position : turn.copies) {
      Stmt stmt = (*turn.block)[position];
      const std::vector<Buffer>& buffers = channel.ring.buffers;
      const size_t i = std::ranges::find(buffers, stmt.as<Copy>()->destination.buffer) - buffers.begin();
      replace_buffers(stmt, channel.staged, {stage});
      Copy& copy = *stmt.as<Copy>();
      copy.mode = CopyMode::Bulk;
      copy.mbarrier = channel.full(stage);
      copy.multicast = channel.ring.multicast[i];
      b.append(std::move(stmt));
    }
    channel.producer.advance(b, stage);
    return b.finish();
  }

  void release(Builder& b, const Channel& channel, const Expr& stage) const {
    b.instruction(Opcode::WaveBarrier);
    b.when(consumers_.lane() < channel.receivers, [&] {
      if (channel.receivers == 1) {
        b.instruction(Opcode::MbarrierArrive, {channel.empty(stage)});
      } else {
        b.instruction(Opcode::MbarrierArrivePeer, {channel.empty(stage), consumers_.lane() % channel.receivers});
      }
    });
  }

  // A role's part of the loop that the blocks share. After each iteration, `next` says which follows.
  Block by_tickets(Stmt stmt, Expr (Specializer::*next)(Builder&, const For&) const) const {
    For& loop = *stmt.as<For>();
    const Buffer iteration = local_buffer("iteration", Scalar::I32);
    Builder b(stmt.where);
    b.store(iteration, {0}, loop.begin);
    b.loop(0, loop.end, 1, [&](const Expr&) {
      b.append({Let{loop.variable, load(iteration, {0})}, stmt.where});
      b.append(std::move(loop.body));
      b.store(iteration, {0}, (this->*next)(b, loop));
    });
    Block result = b.finish();
    result.back().as<For>()->condition = load(iteration, {0}) < loop.end;
    return result;
  }

  // The producer draws a ticket only once its loads are under way: the later it chooses, the better the balance.
  Expr draw_iteration(Builder& b, const For& loop) const {
    const Channel& channel = channels_.back();
    const Buffer drawn = local_buffer("drawn", Scalar::I32);
    b.store(drawn, {0}, loop.step);
    b.when(loop.step < loop.end,
           [&] { b.store(drawn, {0}, loop.step + b.fetch_atomic(Op::Add, loop.tickets, {0}, 1)); });
    const Expr stage = acquire(b, channel);
    b.store(channel.staged.begin()->second, {stage, 0}, load(drawn, {0}));
    b.instruction(Opcode::MbarrierArrive, {channel.full(stage)});
    channel.producer.advance(b, stage);
    return load(drawn, {0});
  }

  Expr receive_iteration(Builder& b, const For& /*loop*/) const {
    const Channel& channel = channels_.back();
    const Expr stage = channel.consumer.stage(b);
    b.instruction(Opcode::MbarrierWait, {channel.full(stage), channel.consumer.phase()});
    // Only through a shuffle does the assembler learn that all lanes have one value.
    Expr drawn =
        shuffle(b, ShuffleKind::Index, load(channel.staged.begin()->second, {stage, 0}), 0, target_.wave_size, 0);
    release(b, channel, stage);
    channel.consumer.advance(b, stage);
    return drawn;
  }

  // The rings that feed a loop's last statement, if that is a product that can run on into the next iteration.
  std::vector<const Channel*> overlappable(const For& loop) const {
    const Gemm* gemm = loop.body.empty() ? nullptr : loop.body.back().as<Gemm>();
    if (gemm == nullptr || gemm->async || !is_warpgroup_product(*gemm, target_)) return {};
    const auto interferes = [&](const Stmt& stmt) { return touches(stmt, gemm->c); };
    if (std::ranges::count_if(loop.body, interferes) != 1) return {};
    std::vector<const Channel*> feeding;
    std::vector<Buffer> fed;
    for (const Visit& visit : visits(loop.body)) {
      if (visit.turn->last_use + 1 != loop.body.size()) continue;
      // The stage to free must be the one before the cursor, so the ring may take no other turn in between.
      const Ring& ring = visit.channel->ring;
      const auto fills = [&](const Access& access) { return access.writes && access.buffer == ring.buffers[0]; };
      if (ring.stages < 2 || std::ranges::count_if(accesses(loop.body), fills) != 1) return {};
      feeding.push_back(visit.channel);
      fed.append_range(ring.buffers);
    }
    const bool all_fed = std::ranges::contains(fed, gemm->a.buffer) && std::ranges::contains(fed, gemm->b.buffer);
    return all_fed ? feeding : std::vector<const Channel*>();
  }

  // With `overlapped`, the block is that loop's body, and its last product frees its stages one iteration late.
  Block consume(const Block& block, const For* overlapped) const {
    std::vector<Visit> here = visits(block);
    Builder result;
    for (size_t position = 0; position < block.size(); ++position) {
      if (std::ranges::any_of(here, [&](const Visit& visit) { return visit.fills_at(position); })) continue;
      Builder b(block[position].where);
      Block own = consume(block[position]);
      for (Visit& visit : here) {
        const Channel& channel = *visit.channel;
        if (position == visit.turn->first_use) {
          visit.stage = channel.consumer.stage(b);
          b.instruction(Opcode::MbarrierWait, {channel.full(visit.stage), channel.consumer.phase()});
        }
        if (position >= visit.turn->first_use && position <= visit.turn->last_use) {
          replace_buffers(own, channel.staged, {visit.stage});
        }
      }
      const bool runs_on = overlapped != nullptr && position + 1 == block.size();
      if (runs_on) {
        own[0].as<Gemm>()->async = true;
        own.push_back({GemmWait{nullptr, 1}, own[0].where});
      }
      b.append(std::move(own));
      for (const Visit& visit : here) {
        if (position != visit.turn->last_use) continue;
        const Channel& channel = *visit.channel;
        if (runs_on) {
          b.when(overlapped->variable > overlapped->begin,
                 [&] { release(b, channel, channel.consumer.previous_stage(b)); });
        } else {
          release(b, channel, visit.stage);
        }
        channel.consumer.advance(b, visit.stage);
      }
      result.append(b.finish());
    }
    return result.finish();
  }

  Block consume(const Stmt& stmt) const {
    const For* loop = stmt.as<For>();
    const std::vector<const Channel*> feeding =
        loop != nullptr && &stmt != shared_out_ ? overlappable(*loop) : std::vector<const Channel*>();
    Stmt own = stmt;
    const std::vector<const Block*> inside = children(stmt);
    for (size_t i = 0; i < inside.size(); ++i)
      *children(own)[i] = consume(*inside[i], feeding.empty() ? nullptr : loop);
    if (&stmt == shared_out_) return by_tickets(std::move(own), &Specializer::receive_iteration);
    Builder b(stmt.where);
    b.append(std::move(own));
    if (!feeding.empty()) {
      b.await_gemm(loop->body.back().as<Gemm>()->c);
      b.when(loop->begin < loop->end, [&] {
        for (const Channel* channel : feeding) release(b, *channel, channel->consumer.previous_stage(b));
      });
    }
    return b.finish();
  }

  const Kernel& kernel_;
  const Target& target_;
  Team consumers_;
  Dependence unpredictable_;
  std::vector<Channel> channels_;
  const Stmt* shared_out_ = nullptr;  // the loop that draws tickets. The last channel passes them on
};

// Whether the kernel already has roles, or synchronises in ways that count on its thread count.
bool is_scheduled(const Kernel& kernel) {
  bool scheduled = false;
  walk(kernel.body, [&](const Stmt& stmt) {
    const auto* instruction = stmt.as<Instruction>();
    const auto* reduce = stmt.as<Reduce>();
    scheduled |= stmt.as<Roles>() != nullptr ||
                 (instruction != nullptr &&
                  (instruction->opcode == Opcode::ClusterBarrier || instruction->opcode == Opcode::MbarrierInit ||
                   instruction->opcode == Opcode::GridBarrier)) ||
                 (reduce != nullptr && reduce->source->layout->size(Axis::Block) > 1);
  });
  return scheduled;
}

}  // namespace

void specialize_warps(Kernel& kernel, const Target& target) {
  const bool has_room =
      kernel.threads % kWarpgroupThreads == 0 && kernel.threads + kWarpgroupThreads <= target.max_threads;
  if (!target.bulk_copy || !has_room || is_scheduled(kernel)) return;
  std::vector<Ring> rings = find_rings(kernel);
  if (rings.empty()) return;
  kernel.body = Specializer(kernel, target, std::move(rings)).run();
  kernel.threads += kWarpgroupThreads;
  budget_registers(kernel, target);
  // The kernel's own barriers for "the whole block" now mean its role.
  walk_by_team(kernel, target, [](Stmt& stmt, const Team& team) {
    auto* instruction = stmt.as<Instruction>();
    if (instruction != nullptr && instruction->opcode == Opcode::Barrier && is_constant(instruction->inputs[0], 0)) {
      instruction->inputs[0] = team.barrier;
    }
  });
}

}  // namespace tile
