#include <algorithm>

#include "ir/checks.h"
#include "ir/divergence.h"
#include "ir/running_products.h"
#include "ir/text.h"
#include "ir/walk.h"

namespace tile::checks {
namespace {

void check_untouched(const Stmt& stmt, const RunningProducts& running) {
  if (running.empty() || stmt.as<GemmWait>() != nullptr) return;
  const auto* gemm = stmt.as<Gemm>();
  for (const Access& access : own_accesses(stmt)) {
    const bool accumulates = gemm != nullptr && gemm->c == access.buffer && !is_constant(gemm->accumulate, 0);
    if (std::ranges::contains(running, access.buffer) && !accumulates) {
      fail_at(stmt.where, "{0} is used while an asynchronous gemm may still be writing it. Wait for {0} first",
              access.buffer->name);
    }
  }
}

}  // namespace

void collective_control_flow(const Block& body) {
  const Divergence divergence(body);
  walk(body, [&](const Stmt& stmt) {
    if (const Expr cause = divergence.obstacle(stmt); cause.defined()) {
      fail_at(stmt.where,
              "{}: every thread must reach a tile operation, but {} differs between threads. Move it out "
              "of the condition or loop",
              tile_operation_name(stmt), print(cause));
    }
  });
}

void asynchronous_products(const Block& body) {
  follow_products(body, [](const Stmt& stmt, const RunningProducts& running) { check_untouched(stmt, running); });
}

}  // namespace tile::checks
