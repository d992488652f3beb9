#include <algorithm>

#include "ir/builder.h"
#include "ir/checks.h"
#include "ir/walk.h"
#include "passes/passes.h"

namespace tile {
namespace {

bool holds_jump(const Stmt& stmt) {
  bool found = false;
  walk(stmt, [&](const Stmt& inner) { found |= inner.as<Jump>() != nullptr; });
  return found;
}

bool ends_in_jump(const Block& block) { return !block.empty() && block.back().as<Jump>() != nullptr; }

// For one loop, whose inner loops have lost their jumps already.
class JumpRemover {
 public:
  Block operator()(Stmt stmt) {
    Builder b(stmt.where);
    Block& body = *children(stmt).front();
    body = b.nested([&] {
      b.store(unfinished_, {0}, true);
      b.append(structured(body));
    });
    if (auto* loop = stmt.as<For>(); breaks_) {
      b.store(running_, {0}, true);
      loop->kind = LoopKind::Serial;
      loop->stages = 0;
      loop->condition = load(running_, {0}) && (loop->condition.defined() ? loop->condition : Expr(true));
    }
    b.append(std::move(stmt));
    return b.finish();
  }

 private:
  Block structured(const Block& block) {
    const auto first = std::ranges::find_if(block, holds_jump);
    if (first == block.end()) return block;
    Builder b(first->where);
    b.append(Block(block.begin(), first));
    if (const auto* jump = first->as<Jump>()) {
      b.store(unfinished_, {0}, false);
      if (jump->leaves_loop) b.store(running_, {0}, false);
      breaks_ |= jump->leaves_loop;
      return b.finish();
    }
    If branch = *first->as<If>();
    Block rest(first + 1, block.end());
    // Where one arm always jumps, the rest belongs to the other, under a condition that passes can still reason about.
    if (ends_in_jump(branch.then) || ends_in_jump(branch.otherwise)) {
      std::ranges::move(rest, std::back_inserter(ends_in_jump(branch.then) ? branch.otherwise : branch.then));
      rest.clear();
    }
    b.append({If{branch.condition, structured(branch.then), structured(branch.otherwise)}, first->where});
    if (!rest.empty()) b.when(load(unfinished_, {0}), [&] { b.append(structured(rest)); });
    return b.finish();
  }

  Buffer unfinished_ = local_buffer("unfinished", Scalar::Bool);  // this iteration
  Buffer running_ = local_buffer("running", Scalar::Bool);
  bool breaks_ = false;
};

}  // namespace

void lower_jumps(Kernel& kernel, const Target& /*target*/) {
  if (std::ranges::none_of(kernel.body, holds_jump)) return;
  rewrite(kernel.body, [](Stmt& stmt, Block& out) {
    if ((stmt.as<For>() != nullptr || stmt.as<Parallel>() != nullptr) && holds_jump(stmt)) {
      std::ranges::move(JumpRemover()(std::move(stmt)), std::back_inserter(out));
    } else {
      out.push_back(std::move(stmt));
    }
  });
  // Only now does it show what the jumps skip.
  checks::collective_control_flow(kernel.body);
  checks::asynchronous_products(kernel.body);
}

}  // namespace tile
