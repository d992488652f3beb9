#include "passes/rings.h"

#include <algorithm>
#include <ranges>
#include <unordered_set>

#include "ir/walk.h"
#include "passes/bulk_copies.h"
#include "passes/tile_fills.h"

namespace tile {
namespace {

size_t count_accesses(const std::vector<Access>& touched, const Buffer& buffer) {
  return std::ranges::count(touched, buffer, &Access::buffer);
}

bool is_async_product(const Stmt& stmt) {
  const auto* gemm = stmt.as<Gemm>();
  return gemm != nullptr && gemm->async;
}

// Where the statement at `use` has surely finished with its operands.
std::optional<size_t> completion(const Block& block, size_t use) {
  const auto leaves_running = [](const Block* child) {
    for (size_t i = 0; i < child->size(); ++i) {
      if (!completion(*child, i)) return true;
    }
    return false;
  };
  if (!is_async_product(block[use]) && std::ranges::none_of(children(block[use]), leaves_running)) return use;
  int newer = 0;
  for (size_t i = use + 1; i < block.size(); ++i) {
    if (const auto* wait = block[i].as<GemmWait>(); wait != nullptr && wait->pending <= newer) return i;
    if (is_async_product(block[i])) ++newer;
  }
  return std::nullopt;
}

class Finder {
 public:
  explicit Finder(const Kernel& kernel)
      : kernel_(kernel),
        unpredictable_(not_predictable(kernel.body, kernel.body)),
        by_block_(kernel.body,
                  [](const Expr& node) { return node->op == Op::ClusterRank || node->op == Op::BlockIndex; }) {}

  std::vector<Ring> run() {
    search(kernel_.body, {});
    const std::vector<Access> everything = accesses(kernel_.body);
    std::vector<Ring> rings;
    bool gains = false;
    for (Candidate& candidate : candidates_) {
      // Any access outside the turns would find the buffer in the producer's hands.
      if (candidate.accesses != count_accesses(everything, candidate.ring.buffers[0])) continue;
      gains |= candidate.pipelined;
      join(rings, std::move(candidate.ring));
    }
    return gains ? rings : std::vector<Ring>();
  }

 private:
  struct Context {
    int stages = 0;         // of the innermost pipelined loop
    bool by_block = false;  // whether the blocks of a cluster may take different paths here
  };

  struct Candidate {
    Ring ring;
    size_t accesses = 0;
    bool pipelined = false;
  };

  void search(const Block& block, Context context) {
    for (size_t i = 0; i < block.size(); ++i) {
      const Stmt& stmt = block[i];
      if (unpredictable_.of(stmt) || stmt.as<Parallel>() != nullptr) continue;
      if (stmt.as<Copy>() != nullptr) consider(block, i, context);
      Context inner = {context.stages, context.by_block || by_block_.of(stmt)};
      if (const auto* loop = stmt.as<For>(); loop != nullptr && loop->kind == LoopKind::Pipelined) {
        inner.stages = loop->stages;
      }
      for (const Block* child : children(stmt)) search(*child, inner);
    }
  }

  void consider(const Block& block, size_t position, Context context) {
    const Buffer& buffer = block[position].as<Copy>()->destination.buffer;
    Turn turn{&block, filling_copies(block, position)};
    if (turn.copies.empty()) return;
    bool may_multicast = kernel_.cluster > 1 && !context.by_block;
    for (const size_t part : turn.copies) {
      const Copy& copy = *block[part].as<Copy>();
      if (unpredictable_.of(block[part]) || !plan_bulk_copy(copy) || writes(kernel_.body, copy.source.buffer)) return;
      may_multicast = may_multicast && !by_block_.of(block[part]) && plan_bulk_copy(copy, kernel_.cluster);
    }
    size_t covered = turn.copies.size();
    size_t end = turn.copies.back() + 1;
    for (; end < block.size(); ++end) {
      const std::vector<Access> touched = accesses(block[end]);
      if (std::ranges::any_of(touched, [&](const Access& a) { return a.buffer == buffer && a.writes; })) break;
      const size_t reads = count_accesses(touched, buffer);
      if (reads == 0) continue;
      const std::optional<size_t> done = completion(block, end);
      if (!done) return;
      if (turn.first_use == 0) turn.first_use = end;
      turn.last_use = std::max(turn.last_use, *done);
      covered += reads;
    }
    if (turn.first_use == 0 || turn.last_use >= end) return;

    const auto key = [](const Candidate& candidate) { return candidate.ring.buffers[0]; };
    auto candidate = std::ranges::find(candidates_, buffer, key);
    if (candidate == candidates_.end()) candidate = candidates_.insert(candidate, {{{buffer}, {true}}});
    Ring& ring = candidate->ring;
    ring.multicast[0] = ring.multicast[0] && may_multicast;
    ring.turns.push_back(std::move(turn));
    ring.stages = std::max(ring.stages, context.stages);
    candidate->accesses += covered;
    candidate->pipelined |= context.stages > 0;
  }

  static void join(std::vector<Ring>& rings, Ring single) {
    constexpr int64_t kSmallShare = 16;
    const auto twin = std::ranges::find_if(rings, [&](const Ring& ring) {
      return std::ranges::equal(ring.turns, single.turns, [&](const Turn& a, const Turn& b) {
        if (a.block != b.block) return false;
        // A small buffer is not worth barriers of its own.
        const bool rides_along =
            ring.turns.size() == 1 && kSmallShare * single.buffers[0]->bytes() <= ring.buffers[0]->bytes() &&
            b.copies.back() < a.first_use && b.last_use <= a.last_use && a.first_use <= b.first_use;
        return rides_along || (a.first_use == b.first_use && a.last_use == b.last_use);
      });
    });
    if (twin == rings.end()) {
      rings.push_back(std::move(single));
      return;
    }
    twin->buffers.push_back(single.buffers[0]);
    twin->multicast.push_back(single.multicast[0]);
    for (auto [turn, added] : std::views::zip(twin->turns, single.turns)) turn.copies.append_range(added.copies);
  }

  const Kernel& kernel_;
  Dependence unpredictable_;
  Dependence by_block_;
  std::vector<Candidate> candidates_;
};

}  // namespace

std::vector<Ring> find_rings(const Kernel& kernel) { return Finder(kernel).run(); }

Dependence not_predictable(const Block& scope, const Block& kernel_body) {
  std::unordered_set<Buffer> written;
  for (const Access& access : accesses(kernel_body)) {
    if (access.writes && access.buffer->scope != Scope::Local) written.insert(access.buffer);
  }
  // A thread's own variable holds still through a scope that does not write it.
  for (const Access& access : accesses(scope)) {
    if (access.writes) written.insert(access.buffer);
  }
  return {scope, [written = std::move(written)](const Expr& node) {
            if (node->op == Op::Load && node->buffer->scope == Scope::Local) return written.contains(node->buffer);
            return varies_by_thread(node) || (node->op == Op::Load && written.contains(node->buffer));
          }};
}

}  // namespace tile
