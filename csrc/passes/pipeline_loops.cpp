// With S stages, iteration i waits for its own copies and then issues those of iteration i + S - 1, into the stage
// that iteration i - 1 has just left.
//
// Without asynchronous copies, the threads' registers are the stage that is on its way. Behind it shared memory has one
// stage or, if more were asked for and fit, two, which saves one of a step's two barriers.
#include <algorithm>
#include <set>

#include "ir/walk.h"
#include "passes/passes.h"
#include "passes/products.h"
#include "passes/register_trips.h"
#include "passes/rings.h"
#include "passes/shared_lifetimes.h"
#include "passes/stages.h"
#include "passes/tile_fills.h"

namespace tile {
namespace {

class LoopPipeliner {
 public:
  LoopPipeliner(const Block& kernel_body, const Team& team, const Target& target, int64_t& spare_bytes)
      : kernel_body_(kernel_body), team_(team), target_(target), spare_bytes_(spare_bytes) {}

  Block operator()(Stmt stmt) {
    For& loop = *stmt.as<For>();
    loop.kind = LoopKind::Serial;
    Builder b(stmt.where);
    if (loop.stages > 1) separate(loop);
    if (staged_.empty()) {
      b.append(std::move(stmt));
      return b.finish();
    }
    // Each iteration works out its own index, by when memory may have changed.
    for (Expr* bound : {&loop.begin, &loop.step}) {
      if (contains(*bound, [](const Expr& node) { return node->op == Op::Load; })) *bound = b.let("bound", *bound);
    }
    const Expr count = b.let("count", ceil_div(loop.end - loop.begin, loop.step));
    if (target_.async_copy) {
      copy_ahead(b, loop, count);
    } else {
      load_ahead(b, loop, count);
    }
    return b.finish();
  }

 private:
  void copy_ahead(Builder& b, const For& loop, const Expr& count) {
    stage(loop.stages);
    for (Stmt& stmt : ahead_) {
      if (stmt.as<Let>() == nullptr) defer(stmt);
    }
    const auto prefetch = [&](const Expr& iteration) {
      if_within(b, ahead_, loop, iteration, count);
      b.instruction(Opcode::CopyAsyncCommit);
    };
    b.loop(0, loop.stages - 1, 1, prefetch);
    b.loop(0, count, 1, [&](const Expr& iteration) {
      b.instruction(Opcode::CopyAsyncWait, {loop.stages - 2});
      if (feeds_warpgroup_) b.instruction(Opcode::AsyncProxyFence);
      team_.synchronize(b);
      prefetch(iteration + (loop.stages - 1));
      b.append(at_iteration(b, rest_, loop, iteration));
    });
    team_.synchronize(b);
  }

  void load_ahead(Builder& b, const For& loop, const Expr& count) {
    int64_t bytes = 0;
    for (const auto& [tile, staged] : staged_) bytes += tile->bytes();
    const bool alternates = loop.stages > 2 && bytes <= spare_bytes_;
    Block loads = ahead_;
    Block stores = ahead_;
    for (size_t i = 0; i < ahead_.size(); ++i) {
      if (ahead_[i].as<Let>() != nullptr) continue;
      const RegisterTrip trip = through_registers(ahead_[i], team_, target_);
      loads[i] = trip.load;
      stores[i] = trip.store;
      if (alternates) defer(stores[i]);
    }
    stage(alternates ? 2 : 1);
    if_within(b, loads, loop, 0, count);
    if (!alternates) {
      // insert-barriers orders these stores like any others.
      return b.loop(0, count, 1, [&](const Expr& iteration) {
        b.append(at_iteration(b, stores, loop, iteration));
        if_within(b, loads, loop, iteration + 1, count);
        b.append(at_iteration(b, rest_, loop, iteration));
      });
    }
    spare_bytes_ -= bytes;
    const auto advance = [&](const Expr& iteration) {
      if_within(b, stores, loop, iteration, count);
      if_within(b, loads, loop, iteration + 1, count);
    };
    advance(0);
    b.loop(0, count, 1, [&](const Expr& iteration) {
      team_.synchronize(b);
      advance(iteration + 1);
      b.append(at_iteration(b, rest_, loop, iteration));
    });
    team_.synchronize(b);
  }

  void stage(int stages) {
    stages_ = stages;
    if (stages == 1) staged_.clear();
    for (auto& [tile, staged] : staged_) staged = with_stages(tile, stages);
  }

  // Sorts the body into what runs ahead and what stays. Both get the variables that can be known ahead.
  void separate(const For& loop) {
    const Dependence unpredictable = not_predictable(loop.body, kernel_body_);
    std::set<size_t> fills;
    for (size_t position = 0; position < loop.body.size(); ++position) {
      const Stmt& stmt = loop.body[position];
      const Store* gather = gathering_store(stmt);
      const std::vector<size_t> parts = gather != nullptr ? std::vector{position} : filling_copies(loop.body, position);
      if (!parts.empty()) {
        const Buffer& tile = gather != nullptr ? gather->buffer : stmt.as<Copy>()->destination.buffer;
        if (can_run_ahead(loop.body, parts, tile, unpredictable)) {
          fills.insert(parts.begin(), parts.end());
          staged_[tile] = tile;
        }
      }
      if (fills.contains(position)) {
        ahead_.push_back(stmt);
        continue;
      }
      if (stmt.as<Let>() != nullptr && !unpredictable.of(stmt)) ahead_.push_back(stmt);
      rest_.push_back(stmt);
    }
    walk(rest_, [&](Stmt& stmt) {
      const auto* gemm = stmt.as<Gemm>();
      feeds_warpgroup_ |= gemm != nullptr && is_warpgroup_product(*gemm, target_);
    });
  }

  static void defer(Stmt& fill) {
    if (auto* copy = fill.as<Copy>()) {
      copy->mode = CopyMode::Async;
    } else {
      fill.as<Parallel>()->body.back().as<Store>()->may_defer = true;
    }
  }

  // The parts must be the only writers of a tile that is used nowhere but in the rest of their own iteration.
  bool can_run_ahead(const Block& body, const std::vector<size_t>& parts, const Buffer& tile,
                     const Dependence& unpredictable) const {
    bool possible = tile->bytes() % target_.vector_bytes == 0;
    for (const size_t part : parts) {
      walk(body[part], [&](const Stmt& stmt) { possible &= !unpredictable.of(stmt); });
      for (const Access& access : accesses(body[part])) {
        possible &= access.writes || access.buffer->scope == Scope::Local || !writes(kernel_body_, access.buffer);
      }
    }
    const Block later(body.begin() + static_cast<ptrdiff_t>(parts.back()) + 1, body.end());
    const auto uses_in = [&](const Block& block) { return std::ranges::count(accesses(block), tile, &Access::buffer); };
    return possible && !writes(later, tile) && uses_in(later) + std::ssize(parts) == uses_in(kernel_body_) &&
           !leaves_product_running(later);
  }

  static bool leaves_product_running(const Block& block) {
    bool running = false;
    walk(block, [&](const Stmt& stmt) {
      if (const auto* gemm = stmt.as<Gemm>()) running |= gemm->async;
      if (const auto* wait = stmt.as<GemmWait>()) running &= wait->pending != 0;
    });
    return running;
  }

  Block at_iteration(Builder& b, const Block& part, const For& loop, const Expr& iteration) const {
    Block block = instantiate(part, {loop.variable}, {loop.begin + iteration * loop.step});
    replace_buffers(block, staged_, {b.let("stage", iteration % stages_)});
    return block;
  }

  void if_within(Builder& b, const Block& part, const For& loop, const Expr& iteration, const Expr& count) const {
    b.when(iteration < count, [&] { b.append(at_iteration(b, part, loop, iteration)); });
  }

  const Block& kernel_body_;
  const Team& team_;
  const Target& target_;
  int64_t& spare_bytes_;  // of shared memory
  Block ahead_;
  Block rest_;
  BufferMap staged_;
  int stages_ = 1;
  bool feeds_warpgroup_ = false;
};

}  // namespace

void pipeline_loops(Kernel& kernel, const Target& target) {
  const Block original = kernel.body;
  int64_t spare_bytes = target.async_copy ? 0 : spare_shared_bytes(kernel, target);
  rewrite_by_team(kernel, target, [&](Stmt& stmt, Block& out, const Team& team) {
    const auto* loop = stmt.as<For>();
    if (loop == nullptr || loop->kind != LoopKind::Pipelined) {
      out.push_back(std::move(stmt));
    } else {
      std::ranges::move(LoopPipeliner(original, team, target, spare_bytes)(std::move(stmt)), std::back_inserter(out));
    }
  });
}

}  // namespace tile
