#include "passes/shared_lifetimes.h"

#include <algorithm>
#include <map>

#include "passes/parallel_loops.h"
#include "passes/tile_fills.h"

namespace tile {
namespace {

using Interval = SharedLifetimes::Interval;

// Whether the statement replaces all of the buffer without reading it.
bool overwrites(const Stmt& stmt, const Buffer& buffer) {
  if (const auto* copy = stmt.as<Copy>()) return copy->destination.buffer == buffer && copy->destination.is_whole();
  if (const auto* reduce = stmt.as<Reduce>()) return reduce->scratch == buffer;
  const auto* loop = stmt.as<Parallel>();
  if (loop == nullptr) return false;
  if (std::ranges::count(accesses(stmt), buffer, &Access::buffer) != 1) return false;
  return std::ranges::any_of(loop->body, [&](const Stmt& inner) {
    const auto* store = inner.as<Store>();
    if (store == nullptr || store->buffer != buffer || !is_constant(store->mask, 1)) return false;
    const std::optional<BoxAccess> box = box_access(*loop, store->indices);
    return box && box->covers(*loop, buffer);
  });
}

struct Usage {
  Buffer buffer;
  Interval used;
  const Stmt* first_user = nullptr;
  const Block* first_block = nullptr;
  bool prefetched = false;  // filled by a producer role that runs ahead of the first
  bool other_role = false;  // otherwise used beside the first role
};

class Survey {
 public:
  std::unordered_map<const Stmt*, Interval> spans;
  std::unordered_map<const Block*, Interval> blocks;
  std::vector<Interval> loops;
  std::vector<Usage> usages;
  int clock = 0;

  void visit(const Block& block, bool first_role) {
    const int start = clock;
    for (const Stmt& stmt : block) {
      const int position = clock++;
      const bool is_unit = stmt.as<Parallel>() != nullptr;
      for (const Access& access : is_unit ? accesses(stmt) : own_accesses(stmt)) note(access, stmt, block, first_role);
      track_products(stmt);
      const std::vector<const Block*> inside = is_unit ? std::vector<const Block*>() : children(stmt);
      for (size_t i = 0; i < inside.size(); ++i)
        visit(*inside[i], first_role && (stmt.as<Roles>() == nullptr || i == 0));
      spans[&stmt] = {position, clock - 1};
      if (stmt.as<For>() != nullptr) loops.push_back(spans[&stmt]);
    }
    blocks[&block] = {start, clock - 1};
  }

 private:
  Usage& usage_of(const Buffer& buffer) { return *std::ranges::find(usages, buffer, &Usage::buffer); }

  void note(const Access& access, const Stmt& stmt, const Block& block, bool first_role) {
    if (access.buffer->scope != Scope::Shared) return;
    if (!std::ranges::contains(usages, access.buffer, &Usage::buffer)) {
      usages.push_back({access.buffer, {clock - 1, clock - 1}, &stmt, &block});
    }
    Usage& usage = usage_of(access.buffer);
    const auto* copy = stmt.as<Copy>();
    if (const auto* instruction = stmt.as<Instruction>(); instruction != nullptr && access.writes) {
      // No barrier of ours orders what reaches these.
      usage.other_role |= instruction->opcode == Opcode::MbarrierInit || instruction->opcode == Opcode::StorePeer;
    }
    if (first_role) {
      usage.used.last = clock - 1;
    } else {
      const bool fills = copy != nullptr && copy->mode == CopyMode::Bulk && access.region == &copy->destination;
      (fills ? usage.prefetched : usage.other_role) = true;
    }
  }

  // An asynchronous product reads its operands until a wait for all products.
  void track_products(const Stmt& stmt) {
    if (const auto* gemm = stmt.as<Gemm>(); gemm != nullptr && gemm->async) {
      for (const Buffer& operand : {gemm->a.buffer, gemm->b.buffer}) {
        if (operand->scope == Scope::Shared) in_flight_.push_back(operand);
      }
    }
    if (const auto* wait = stmt.as<GemmWait>()) {
      for (const Buffer& operand : in_flight_) usage_of(operand).used.last = clock - 1;
      if (wait->pending == 0) in_flight_.clear();
    }
  }

  std::vector<Buffer> in_flight_;
};

// Whether nothing in the buffer carries over from one execution of its users to the next.
bool starts_afresh(const Usage& usage, const Survey& survey) {
  const bool is_pipeline_ring = is_prefetch(*usage.first_user);
  const bool dominates = survey.blocks.at(usage.first_block).holds(usage.used);
  return !usage.prefetched && !usage.buffer->by_wave &&
         (is_pipeline_ring || (dominates && overwrites(*usage.first_user, usage.buffer)));
}

}  // namespace

SharedLifetimes::SharedLifetimes(const Kernel& kernel) {
  Survey survey;
  survey.visit(kernel.body, true);
  for (const Usage& usage : survey.usages) {
    Interval live = usage.used;
    const bool fresh = starts_afresh(usage, survey);
    for (const Interval& loop : survey.loops) {
      if (!loop.meets(usage.used) || (fresh && loop.holds(usage.used))) continue;
      live = {std::min(live.first, loop.first), std::max(live.last, loop.last)};
    }
    if (usage.prefetched || usage.other_role) live.first = 0;
    if (usage.other_role || usage.buffer->by_wave) live.last = survey.clock;
    lifetimes_.push_back({usage.buffer, live});
  }
  spans_ = std::move(survey.spans);
}

SharedLifetimes::Plan SharedLifetimes::plan() const {
  // The strictest alignment first leaves no gaps; then the largest, which are the hardest to fit.
  std::multimap<std::pair<int64_t, int64_t>, Lifetime, std::greater<>> waiting;
  for (const Lifetime& lifetime : lifetimes_) {
    waiting.emplace(std::pair(shared_alignment(lifetime.buffer), lifetime.buffer->bytes()), lifetime);
  }
  Plan plan;
  std::multimap<int64_t, Lifetime> placed;  // by address
  for (const auto& [priority, lifetime] : waiting) {
    const auto [alignment, bytes] = priority;
    int64_t address = 0;
    for (const auto& [start, other] : placed) {
      const int64_t end = start + other.buffer->bytes();
      const bool overlaps = start < address + bytes && address < end;
      if (overlaps && other.live.meets(lifetime.live)) address = round_up(end, alignment);
    }
    placed.emplace(address, lifetime);
    plan.addresses.emplace_back(lifetime.buffer, address);
    plan.bytes = std::max(plan.bytes, address + bytes);
  }
  return plan;
}

int64_t SharedLifetimes::bytes_live_at(const Stmt& stmt) const {
  int64_t bytes = 0;
  for (const auto& [buffer, live] : lifetimes_) {
    if (live.meets(spans_.at(&stmt))) bytes += round_up(buffer->bytes(), shared_alignment(buffer));
  }
  return bytes;
}

int64_t spare_shared_bytes(const Kernel& kernel, const Target& target) {
  int64_t bytes = target.shared_budget(kernel.blocks_per_unit);
  for (const Buffer& buffer : buffers_in(kernel.body)) {
    if (buffer->scope == Scope::Shared) bytes -= round_up(buffer->bytes(), shared_alignment(buffer));
  }
  return bytes;
}

int64_t shared_alignment(const Buffer& buffer) {
  constexpr int64_t kLineBytes = 128;
  // A swizzle is a function of the address, and repeats after as many lines as it has chunks.
  return kLineBytes * (buffer->layout ? buffer->layout->swizzle().chunks : 1);
}

}  // namespace tile
