#include <algorithm>
#include <unordered_set>
#include <utility>

#include "ir/checks.h"
#include "ir/text.h"
#include "ir/walk.h"

namespace tile::checks {
namespace {

bool is_bulk_load(const Stmt& stmt) {
  const auto* copy = stmt.as<Copy>();
  return copy != nullptr && copy->mode == CopyMode::Bulk && copy->source.buffer->scope == Scope::Global;
}

// Finds the variables and local buffers that may differ between threads.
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
      return node->op == Op::ThreadIndex || node->op == Op::WaveIndex || node->op == Op::Elected ||
             varying_.contains(node.get()) || (node->op == Op::Load && varying_.contains(node->buffer.get()));
    });
  }

  // `cause` is a condition or loop bound around the block that differs between threads, if there is one.
  void scan(const Block& block, const Expr& cause, bool in_parallel) {
    for (const Stmt& stmt : block) {
      const std::string_view operation = tile_operation_name(stmt);
      if (cause.defined() && !operation.empty() && !is_bulk_load(stmt)) {
        fail_at(stmt.where,
                "{}: every thread must reach a tile operation, but {} differs between threads. Move it out "
                "of the condition or loop",
                operation, print(cause));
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

// The accumulators of products that may still be running, oldest first.
using InFlight = std::vector<Buffer>;

bool holds(const InFlight& running, const Buffer& buffer) { return std::ranges::count(running, buffer) != 0; }

void merge(InFlight& running, const InFlight& other_path) {
  for (const Buffer& accumulator : other_path) {
    if (!holds(running, accumulator)) running.push_back(accumulator);
  }
}

void finish(InFlight& running, const Buffer& accumulator) {
  const auto found = std::ranges::find(running, accumulator);
  if (found != running.end()) running.erase(running.begin(), found + 1);
}

void check_untouched(const Stmt& stmt, const InFlight& running) {
  if (running.empty()) return;
  const auto* gemm = stmt.as<Gemm>();
  for (const Access& access : own_accesses(stmt)) {
    const bool accumulates = gemm != nullptr && gemm->c == access.buffer && !is_constant(gemm->accumulate, 0);
    if (holds(running, access.buffer) && !accumulates) {
      fail_at(stmt.where, "{0} is used while an asynchronous gemm may still be writing it. Wait for {0} first",
              access.buffer->name);
    }
  }
}

void follow(const Block& block, InFlight& running);

void follow(const For& loop, InFlight& running) {
  const InFlight before = running;
  follow(loop.body, running);
  // One more round meets what the first left running.
  if (running != before) follow(loop.body, running);
  if (loop.begin->bounds.max >= loop.end->bounds.min) merge(running, before);
}

void follow(const Block& block, InFlight& running) {
  for (const Stmt& stmt : block) {
    if (const auto* wait = stmt.as<GemmWait>()) {
      finish(running, wait->accumulator);
      continue;
    }
    check_untouched(stmt, running);
    if (const auto* gemm = stmt.as<Gemm>()) {
      std::erase(running, gemm->c);
      if (gemm->async) running.push_back(gemm->c);
    } else if (const auto* loop = stmt.as<For>()) {
      follow(*loop, running);
    } else if (const std::vector<const Block*> paths = children(stmt); !paths.empty()) {
      const InFlight before = std::exchange(running, {});
      for (const Block* path : paths) {
        InFlight after = before;
        follow(*path, after);
        merge(running, after);
      }
    }
  }
}

}  // namespace

void collective_control_flow(const Block& body) { Divergence().check(body); }

void asynchronous_products(const Block& body) {
  InFlight running;
  follow(body, running);
}

}  // namespace tile::checks
