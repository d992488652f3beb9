#include "ir/running_products.h"

#include <algorithm>

#include "ir/walk.h"

namespace tile {
namespace {

using Visitor = FunctionRef<void(const Stmt&, const RunningProducts&)>;

void merge(RunningProducts& running, const RunningProducts& other_path) {
  for (const Buffer& accumulator : other_path) {
    if (!std::ranges::contains(running, accumulator)) running.push_back(accumulator);
  }
}

void follow(const Block& block, RunningProducts& running, Visitor visitor) {
  for (const Stmt& stmt : block) {
    visitor(stmt, running);
    const RunningProducts before = running;
    if (const auto* wait = stmt.as<GemmWait>()) {
      const auto found = std::ranges::find(running, wait->accumulator);
      if (found != running.end()) running.erase(running.begin(), found + 1);
    } else if (const auto* gemm = stmt.as<Gemm>()) {
      std::erase(running, gemm->c);
      if (gemm->async) running.push_back(gemm->c);
    } else if (const auto* loop = stmt.as<For>()) {
      follow(loop->body, running, visitor);
      // One more round meets what the first left running.
      if (running != before) follow(loop->body, running, visitor);
      if (loop->begin->bounds.max >= loop->end->bounds.min) merge(running, before);
    } else if (const std::vector<const Block*> paths = children(stmt); !paths.empty()) {
      running.clear();
      for (const Block* path : paths) {
        RunningProducts after = before;
        follow(*path, after, visitor);
        merge(running, after);
      }
    }
  }
}

}  // namespace

void follow_products(const Block& block, Visitor visitor) {
  RunningProducts running;
  follow(block, running, visitor);
}

}  // namespace tile
