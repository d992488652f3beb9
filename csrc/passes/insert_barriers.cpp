// Carries the accesses made since the last barrier through the program, and synchronises before any statement that
// conflicts with one. A tile operation counts as one access, as does any statement that threads take differently.
// Asynchronous loads and explicit instructions are ordered by whoever scheduled them.
#include <algorithm>
#include <unordered_set>
#include <utility>

#include "ir/divergence.h"
#include "ir/walk.h"
#include "passes/memory_access.h"
#include "passes/parallel_loops.h"
#include "passes/passes.h"
#include "passes/products.h"
#include "passes/tile_fills.h"

namespace tile {
namespace {

struct Touch {
  Buffer buffer;
  bool writes = false;
  std::optional<Region> region;     // forgotten once its variables may have other values
  bool commutes = false;            // an atomic sum that nobody watches
  const ExprNode* owner = nullptr;  // names a parallel loop in which an element always falls to the same thread

  bool same_kind(const Touch& other) const {
    return buffer == other.buffer && writes == other.writes && commutes == other.commutes && owner == other.owner;
  }
};

bool conflict(const Touch& a, const Touch& b) {
  if (!a.writes && !b.writes) return false;
  if (a.buffer == b.buffer && (a.buffer->by_wave || (a.commutes && b.commutes))) return false;
  if (a.buffer == b.buffer && a.owner != nullptr && a.owner == b.owner) return false;
  if (a.buffer == b.buffer) return !a.region || !b.region || !are_apart(*a.region, *b.region);
  const BufferNode& x = *a.buffer;
  const BufferNode& y = *b.buffer;
  return x.scope == Scope::Shared && y.scope == Scope::Shared && x.address < y.address + y.bytes() &&
         y.address < x.address + x.bytes();
}

// One side of a bulk store that may be under way.
struct BulkTouch {
  Touch touch;
  int64_t newer = 0;  // the fewest groups committed since
};

struct State {
  std::vector<Touch> pending;
  std::vector<Touch> unfenced;  // ordinary writes that bulk stores and warpgroup products might not see
  std::vector<Touch> product_operands;
  std::vector<BulkTouch> bulk;

  // Joins another path. Returns whether this state grew.
  bool merge(const State& other) {
    bool grew = false;
    for (const auto list : {&State::pending, &State::unfenced, &State::product_operands}) {
      for (const Touch& touch : other.*list) {
        const auto known = [&](const Touch& t) { return t.same_kind(touch) && !t.region; };
        if (std::ranges::any_of(this->*list, known)) continue;
        (this->*list).push_back({touch.buffer, touch.writes, std::nullopt, touch.commutes, touch.owner});
        grew = true;
      }
    }
    for (const auto& [touch, newer] : other.bulk) {
      const auto known = [&](const BulkTouch& t) {
        return t.touch.same_kind(touch) && !t.touch.region && t.newer <= newer;
      };
      if (std::ranges::any_of(bulk, known)) continue;
      bulk.push_back({{touch.buffer, touch.writes}, newer});
      grew = true;
    }
    return grew;
  }
};

const Copy* bulk_copy(const Stmt& stmt, Scope to) {
  const auto* copy = stmt.as<Copy>();
  return copy != nullptr && copy->mode == CopyMode::Bulk && copy->destination.buffer->scope == to ? copy : nullptr;
}

// A loop that writes tiles of a grid needs no barrier against its own earlier runs.
void mark_owned(const Parallel& loop, std::vector<Touch>& touched) {
  const std::vector<Access> all = accesses(loop.body);
  for (Touch& touch : touched) {
    if (touch.buffer->scope != Scope::Global || std::ranges::count(all, touch.buffer, &Access::buffer) != 1) continue;
    const std::optional<BoxAccess> box =
        box_access(loop, std::ranges::find(all, touch.buffer, &Access::buffer)->indices);
    bool on_grid = box && box->spans(loop);
    for (size_t i = 0; on_grid && i < box->dims.size(); ++i)
      on_grid = box->dims[i] == Digit::kReplica || is_multiple(box->origin[i], loop.extents[box->dims[i]]);
    if (on_grid && !loop.variables.empty()) touch.owner = loop.variables[0].get();
  }
}

class Synchronizer {
 public:
  Synchronizer(const Block& kernel_body, const Team& team, const Target& target)
      : team_(team), target_(target), by_thread_(kernel_body) {
    for (const Access& access : accesses(kernel_body)) {
      const Scope scope = access.buffer->scope;
      if (scope == Scope::Shared || (scope == Scope::Global && access.writes)) contested_.insert(access.buffer);
    }
  }

  // Returns what later statements must still be ordered after.
  State run(Block& body) {
    State state;
    process(body, state);
    // Shared memory must outlast the reads of bulk stores.
    if (!state.bulk.empty()) {
      Builder b(body.back().where);
      team_.on_leader(b, [&] { b.instruction(Opcode::BulkWait, {0, true}); });
      std::ranges::move(b.finish(), std::back_inserter(body));
    }
    for (const BulkTouch& bulk : std::exchange(state.bulk, {})) state.pending.push_back(bulk.touch);
    return state;
  }

 private:
  void process(Block& block, State& state) {
    Builder result;
    for (Stmt& stmt : block) {
      if (auto* split = stmt.as<Roles>()) {
        result.append(settle(std::exchange(state, {}), stmt.where));
        for (size_t i = 0; i < split->roles.size(); ++i) {
          state.merge(for_role(team_.of_role(*split, i)).run(split->roles[i].body));
        }
        result.append(std::move(stmt));
        continue;
      }
      const bool collective = is_collective_control(stmt);
      std::vector<Touch> touched;
      if (collective) {
        add_touches(stmt, touched);
      } else {
        walk(stmt, [&](const Stmt& inner) { add_touches(inner, touched); });
        if (const auto* loop = stmt.as<Parallel>()) mark_owned(*loop, touched);
      }
      for (Stmt& guard : guards(stmt, touched, state)) {
        observe(guard, state);
        result.append(std::move(guard));
      }
      record(stmt, touched, state);
      if (collective) {
        process_inside(stmt, state);
      } else {
        observe(stmt, state);
      }
      result.append(std::move(stmt));
    }
    block = result.finish();
  }

  // Whether this is a branch or a loop that all threads take alike, as they must on the way to a tile operation.
  bool is_collective_control(const Stmt& stmt) const {
    if (stmt.as<If>() == nullptr && stmt.as<For>() == nullptr) return false;
    if (stmt.as<For>() != nullptr && stmt.as<For>()->kind == LoopKind::Vectorized) return false;
    bool collective = !by_thread_.of(stmt);
    walk(stmt, [&](const Stmt& inner) { collective |= is_collective(inner); });
    return collective;
  }

  void process_inside(Stmt& stmt, State& state) {
    if (auto* branch = stmt.as<If>()) {
      State otherwise = state;
      process(branch->then, state);
      process(branch->otherwise, otherwise);
      state.merge(otherwise);
      return;
    }
    // Each round sees the barriers of the round before, so it adds only what the way back to the top needs.
    for (bool grew = true; grew;) {
      State at_end = state;
      process(stmt.as<For>()->body, at_end);
      grew = state.merge(at_end);
    }
  }

  // Orders everything so far, since a role can wait only for its own threads.
  Block settle(const State& state, Location where) const {
    const bool stores = !state.bulk.empty();
    const bool fences = target_.bulk_copy && !state.unfenced.empty();
    Builder b(where);
    if (stores) team_.on_leader(b, [&] { b.instruction(Opcode::BulkWait, {0, false}); });
    if (fences) b.instruction(Opcode::AsyncProxyFence);
    if (stores || fences || !state.pending.empty()) team_.synchronize(b);
    return b.finish();
  }

  Synchronizer for_role(const Team& role) const {
    Synchronizer copy = *this;
    copy.team_ = role;
    return copy;
  }

  void add_touches(const Stmt& stmt, std::vector<Touch>& touched) const {
    if (const Copy* load = bulk_copy(stmt, Scope::Shared); load != nullptr && !load->announced) return;
    const auto* store = stmt.as<Store>();
    const bool sums = store != nullptr && store->atomic && store->atomic->combine == Op::Add &&
                      store->atomic->order == MemoryOrder::Relaxed && !store->atomic->previous;
    for (const Access& access : own_accesses(stmt)) {
      if (!contested_.contains(access.buffer)) continue;
      // An instruction's operands are ordinary loads, whatever it does through the addresses that it is given.
      if (stmt.as<Instruction>() != nullptr && access.indices.empty()) continue;
      if (stmt.as<Copy>() != nullptr && access.indices.empty() && access.region == nullptr) continue;
      touched.push_back({access.buffer, access.writes, std::nullopt, sums && access.buffer == store->buffer});
      if (access.region != nullptr) touched.back().region = *access.region;
    }
  }

  Block guards(const Stmt& stmt, const std::vector<Touch>& touched, const State& state) const {
    const auto clashes = [&](const Touch& earlier) {
      return std::ranges::any_of(touched, [&](const Touch& now) {
        return conflict(earlier, now) && !(is_prefetch(stmt) && earlier.buffer == now.buffer);
      });
    };
    Builder b(stmt.where);
    bool barrier = std::ranges::any_of(state.pending, clashes);
    for (const bool global : {true, false}) {
      std::optional<int64_t> allowed;
      for (const auto& [touch, newer] : state.bulk) {
        if (touch.writes == global && clashes(touch)) allowed = std::min(allowed.value_or(newer), newer);
      }
      if (!allowed) continue;
      team_.on_leader(b, [&] { b.instruction(Opcode::BulkWait, {*allowed, !global}); });
      barrier |= !global;
    }
    const auto* gemm = stmt.as<Gemm>();
    const bool by_async_proxy =
        bulk_copy(stmt, Scope::Global) != nullptr || (gemm != nullptr && is_warpgroup_product(*gemm, target_));
    const auto is_read = [&](const Touch& write) {
      return std::ranges::contains(touched, write.buffer, &Touch::buffer);
    };
    if (by_async_proxy && std::ranges::any_of(state.unfenced, is_read)) {
      b.instruction(Opcode::AsyncProxyFence);
      barrier = true;
    }
    if (barrier) team_.synchronize(b);
    return b.finish();
  }

  static void record(const Stmt& stmt, const std::vector<Touch>& touched, State& state) {
    if (is_prefetch(stmt)) return;
    if (bulk_copy(stmt, Scope::Global) != nullptr) {
      for (BulkTouch& older : state.bulk) ++older.newer;
      for (const Touch& touch : touched) state.bulk.push_back({touch});
      return;
    }
    const auto* gemm = stmt.as<Gemm>();
    for (const Touch& touch : touched) {
      state.pending.push_back(touch);
      if (touch.writes && touch.buffer->scope == Scope::Shared) state.unfenced.push_back(touch);
      if (gemm != nullptr && gemm->async) state.product_operands.push_back({touch.buffer, false});
    }
    // A barrier passed while a product was running says nothing about its reads.
    if (const auto* wait = stmt.as<GemmWait>()) {
      state.pending.append_range(state.product_operands);
      if (wait->pending == 0) state.product_operands.clear();
    }
  }

  // Takes note of synchronisation, ours or the kernel's.
  void observe(const Stmt& stmt, State& state) const {
    if (const auto* instruction = stmt.as<Instruction>()) {
      const Exprs& inputs = instruction->inputs;
      if ((instruction->opcode == Opcode::Barrier && as_integer(inputs[1]) >= team_.threads) ||
          instruction->opcode == Opcode::GridBarrier ||
          (instruction->opcode == Opcode::ClusterBarrier && is_constant(inputs[0], 1))) {
        state.pending.clear();
      }
      if (instruction->opcode == Opcode::AsyncProxyFence) {
        // Other threads see the fenced writes only after one more barrier.
        state.pending.append_range(state.unfenced);
        state.unfenced.clear();
      }
    }
    walk(stmt, [&](const Stmt& inner) {
      const auto* wait = inner.as<Instruction>();
      if (wait == nullptr || wait->opcode != Opcode::BulkWait) return;
      std::erase_if(state.bulk, [&](const BulkTouch& bulk) {
        const bool done =
            bulk.newer >= as_integer(wait->inputs[0]) && (!bulk.touch.writes || is_constant(wait->inputs[1], 0));
        // Only the leader knows, until it meets the others.
        if (done && !bulk.touch.writes) state.pending.push_back(bulk.touch);
        return done;
      });
    });
  }

  Team team_;
  const Target& target_;
  Divergence by_thread_;
  std::unordered_set<Buffer> contested_;
};

}  // namespace

void insert_barriers(Kernel& kernel, const Target& target) {
  Synchronizer(kernel.body, Team::of_block(kernel, target), target).run(kernel.body);
}

}  // namespace tile
