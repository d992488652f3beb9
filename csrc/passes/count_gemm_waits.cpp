#include <unordered_set>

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

}  // namespace

void count_gemm_waits(Kernel& kernel, const Target& target) {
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
