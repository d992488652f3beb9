#include <algorithm>
#include <unordered_set>

#include "ir/checks.h"
#include "ir/dependence.h"
#include "ir/running_products.h"
#include "ir/text.h"
#include "ir/walk.h"

namespace tile::checks {
namespace {

// Finds the variables and local buffers that may differ between threads. It refuses programs, so it follows what
// is stored to each local buffer, where passes take all of them to differ.
class Divergence {
 public:
  void check(const Block& body) {
    // What a loop stores may reach the statements before it.
    for (size_t known = SIZE_MAX; known != varying_.size();) {
      known = varying_.size();
      scan(body, {}, false);
    }
  }

 private:
  bool varies(const Expr& expr) const {
    return contains(expr, [&](const Expr& node) {
      if (node->op == Op::Load) return varying_.contains(node->buffer.get());
      return varies_by_thread(node) || varying_.contains(node.get());
    });
  }

  // `cause` is a condition or loop bound around the block that differs between threads, if there is one.
  void scan(const Block& block, const Expr& cause, bool in_parallel) {
    for (const Stmt& stmt : block) {
      if (cause.defined() && is_collective(stmt)) {
        fail_at(stmt.where,
                "{}: every thread must reach a tile operation, but {} differs between threads. Move it out "
                "of the condition or loop",
                tile_operation_name(stmt), print(cause));
      }
      Expr varying_operand;
      for_each_expr(stmt, [&](const Expr& expr) {
        if (!varying_operand.defined() && varies(expr)) varying_operand = expr;
      });
      if (varying_operand.defined()) {
        if (const auto* let = stmt.as<Let>()) varying_.insert(let->variable.get());
        if (const auto* loop = stmt.as<For>()) varying_.insert(loop->variable.get());
      }
      if (varying_operand.defined() || cause.defined() || in_parallel || stmt.as<Instruction>() != nullptr) {
        for (const Access& access : own_accesses(stmt)) {
          if (access.writes && access.buffer->scope == Scope::Local) varying_.insert(access.buffer.get());
        }
      }
      for (const Block* child : children(stmt)) {
        scan(*child, cause.defined() ? cause : varying_operand, in_parallel || stmt.as<Parallel>() != nullptr);
      }
    }
  }

  std::unordered_set<const void*> varying_;
};

void check_untouched(const Stmt& stmt, const RunningProducts& running) {
  if (running.empty() || stmt.as<GemmWait>() != nullptr) return;
  const auto* gemm = stmt.as<Gemm>();
  for (const Access& access : own_accesses(stmt)) {
    const bool accumulates = gemm != nullptr && gemm->c == access.buffer && !is_constant(gemm->accumulate, 0);
    if (std::ranges::count(running, access.buffer) != 0 && !accumulates) {
      fail_at(stmt.where, "{0} is used while an asynchronous gemm may still be writing it. Wait for {0} first",
              access.buffer->name);
    }
  }
}

}  // namespace

void collective_control_flow(const Block& body) { Divergence().check(body); }

void asynchronous_products(const Block& body) {
  follow_products(body, [](const Stmt& stmt, const RunningProducts& running) { check_untouched(stmt, running); });
}

}  // namespace tile::checks
