#include <algorithm>
#include <unordered_set>

#include "ir/running_products.h"
#include "ir/walk.h"
#include "passes/passes.h"
#include "passes/products.h"

namespace tile {
namespace {

// The asynchronous products issued since the last into `accumulator`; none if that one is not plainly in `before`.
int newer_products(const Block& before, const Buffer& accumulator) {
  int newer = 0;
  for (size_t i = before.size(); i-- > 0;) {
    const auto* gemm = before[i].as<Gemm>();
    if (touches(before[i], accumulator)) return gemm != nullptr ? newer : 0;
    if (gemm != nullptr && gemm->async) ++newer;
  }
  return 0;
}

// Gives each accumulator a wait of its own, since a wait holds back the uses of only the registers that it names.
void add_implied_waits(Block& body, const Target& target) {
  std::unordered_map<const Stmt*, std::vector<Buffer>> implied;
  follow_products(body, [&](const Stmt& stmt, const RunningProducts& running) {
    const auto add = [&](const Buffer& accumulator) {
      if (!std::ranges::contains(implied[&stmt], accumulator)) implied[&stmt].push_back(accumulator);
    };
    if (const auto* wait = stmt.as<GemmWait>()) {
      const auto named = std::ranges::find(running, wait->accumulator);
      if (named != running.end()) std::for_each(running.begin(), named, add);
    } else if (const auto* gemm = stmt.as<Gemm>(); gemm != nullptr && !is_warpgroup_product(*gemm, target)) {
      // Only the unit that is still writing an accumulator can go on adding to it.
      if (std::ranges::contains(running, gemm->c)) add(gemm->c);
    }
  });
  rewrite(body, [&](Stmt& stmt, Block& out) {
    if (const auto waits = implied.extract(&stmt)) {
      for (const Buffer& accumulator : waits.mapped()) out.push_back({GemmWait{accumulator}, stmt.where});
    }
    out.push_back(std::move(stmt));
  });
}

}  // namespace

void count_gemm_waits(Kernel& kernel, const Target& target) {
  add_implied_waits(kernel.body, target);
  std::unordered_set<Buffer> in_background;
  walk(kernel.body, [&](Stmt& stmt) {
    if (auto* gemm = stmt.as<Gemm>()) {
      gemm->async = gemm->async && is_warpgroup_product(*gemm, target);
      if (gemm->async) in_background.insert(gemm->c);
    }
  });
  rewrite(kernel.body, [&](Stmt& stmt, Block& out) {
    if (auto* wait = stmt.as<GemmWait>()) {
      if (wait->accumulator ? !in_background.contains(wait->accumulator) : in_background.empty()) return;
      if (wait->accumulator) wait->pending = newer_products(out, wait->accumulator);
    }
    out.push_back(std::move(stmt));
  });
}

}  // namespace tile
