// With S stages, iteration i waits for its own copies and then issues those of iteration i + S - 1, into the stage
// that iteration i - 1 has just left. Without asynchronous copies the same schedule still needs only one barrier a
// step.
#include <algorithm>
#include <set>

#include "ir/walk.h"
#include "passes/passes.h"
#include "passes/products.h"
#include "passes/rings.h"
#include "passes/stages.h"
#include "passes/tile_fills.h"

namespace tile {
namespace {

class LoopPipeliner {
 public:
  LoopPipeliner(const Block& kernel_body, const Team& team, const Target& target)
      : kernel_body_(kernel_body), team_(team), target_(target) {}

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
    b.loop(0, loop.stages - 1, 1, [&](const Expr& ahead) { prefetch(b, loop, ahead, count); });
    b.loop(0, count, 1, [&](const Expr& iteration) {
      if (target_.async_copy) b.instruction(Opcode::CopyAsyncWait, {loop.stages - 2});
      if (feeds_warpgroup_) b.instruction(Opcode::AsyncProxyFence);
      team_.synchronize(b);
      prefetch(b, loop, iteration + (loop.stages - 1), count);
      b.append(at_iteration(b, rest_, loop, iteration));
    });
    team_.synchronize(b);
    return b.finish();
  }

 private:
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
          staged_[tile] = with_stages(tile, loop.stages);
        }
      }
      if (fills.contains(position)) {
        defer(ahead_.emplace_back(stmt));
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
    replace_buffers(block, staged_, {b.let("stage", iteration % loop.stages)});
    return block;
  }

  void prefetch(Builder& b, const For& loop, const Expr& iteration, const Expr& count) const {
    b.when(iteration < count, [&] { b.append(at_iteration(b, ahead_, loop, iteration)); });
    if (target_.async_copy) b.instruction(Opcode::CopyAsyncCommit);
  }

  const Block& kernel_body_;
  const Team& team_;
  const Target& target_;
  Block ahead_;
  Block rest_;
  BufferMap staged_;
  bool feeds_warpgroup_ = false;
};

}  // namespace

void pipeline_loops(Kernel& kernel, const Target& target) {
  const Block original = kernel.body;
  rewrite_by_team(kernel, target, [&](Stmt& stmt, Block& out, const Team& team) {
    const auto* loop = stmt.as<For>();
    if (loop == nullptr || loop->kind != LoopKind::Pipelined) {
      out.push_back(std::move(stmt));
    } else {
      std::ranges::move(LoopPipeliner(original, team, target)(std::move(stmt)), std::back_inserter(out));
    }
  });
}

}  // namespace tile
