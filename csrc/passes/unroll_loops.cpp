#include <algorithm>

#include "ir/dependence.h"
#include "ir/walk.h"
#include "passes/passes.h"

namespace tile {
namespace {

// Beyond this, the time to compile outweighs what registers save.
constexpr int64_t kMostStatements = 1024;

bool is_worth_unrolling(const For& loop) {
  const auto begin = as_integer(loop.begin);
  const auto end = as_integer(loop.end);
  const auto step = as_integer(loop.step);
  if (!begin || !end || !step || loop.condition.defined() || loop.variable->type != Scalar::I32) return false;
  const Dependence on_counter(loop.body, [&](const Expr& node) { return node.get() == loop.variable.get(); });
  const auto picks_register = [&](const Access& access) {
    return access.buffer->scope == Scope::Local && !access.indices.empty() && !access.indices[0]->is_data &&
           on_counter.of(access.indices[0]);
  };
  int64_t statements = 0;
  walk(loop.body, [&](const Stmt&) { ++statements; });
  return ceil_div(*end - *begin, *step) * statements <= kMostStatements &&
         std::ranges::any_of(accesses(loop.body), picks_register);
}

// Puts constants in place of the variables that they are bound to.
void propagate_constants(Block& block, Exprs variables, Exprs values) {
  for (Stmt& stmt : block) {
    for_each_expr(stmt, [&](Expr& expr) { expr = substitute(expr, variables, values); });
    if (const auto* let = stmt.as<Let>(); let != nullptr && as_integer(let->value)) {
      variables.push_back(let->variable);
      values.push_back(let->value);
    }
    for (Block* child : children(stmt)) propagate_constants(*child, variables, values);
  }
}

}  // namespace

void unroll_loops(Kernel& kernel, const Target& /*target*/) {
  rewrite(kernel.body, [](Stmt& stmt, Block& out) {
    const auto* loop = stmt.as<For>();
    if (loop == nullptr || !is_worth_unrolling(*loop)) return out.push_back(std::move(stmt));
    for (int64_t i = loop->begin->integer; i < loop->end->integer; i += loop->step->integer) {
      Block turn = instantiate(loop->body, {loop->variable}, {i});
      propagate_constants(turn, {}, {});
      std::ranges::move(turn, std::back_inserter(out));
    }
  });
}

}  // namespace tile
