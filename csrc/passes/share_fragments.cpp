#include "ir/walk.h"
#include "passes/parallel_loops.h"
#include "passes/passes.h"

namespace tile {
namespace {

// A product's b, or the source of a copy that each thread makes for itself.
Region* read_by_every_wave(Stmt& stmt) {
  if (auto* gemm = stmt.as<Gemm>()) return &gemm->b;
  auto* copy = stmt.as<Copy>();
  return copy != nullptr && copy->destination.buffer->scope == Scope::Local ? &copy->source : nullptr;
}

// Appends the copies that one statement needs, and points it at them.
void share_before(Stmt& stmt, bool with_inner_statements, Block& out, int cluster) {
  BufferMap copies;
  const auto shared = [&](const Buffer& fragment) {
    if (fragment->spans_cluster && cluster > 1) {
      fail_at(stmt.where, "{} spans a cluster, so it can be used only element by element and in reductions",
              fragment->name);
    }
    Buffer& copy = copies[fragment];
    if (!copy) {
      copy = shared_buffer(fragment->name, fragment->scalar, fragment->constant_shape());
      out.push_back({Copy{fragment, copy}, stmt.where});
    }
    return copy;
  };
  const auto redirect = [&](const Expr& node) {
    if (node->op != Op::Load || node->buffer->scope != Scope::Fragment) return node;
    if (node->buffer->layout && is_whole_in_each_thread(node->buffer)) return node;
    return load(shared(node->buffer), Exprs(node->args.begin() + 1, node->args.end()), node->args[0], node->type.lanes);
  };
  if (Region* region = read_by_every_wave(stmt); region != nullptr && region->buffer->scope == Scope::Fragment) {
    region->buffer = shared(region->buffer);
  }
  for_each_expr(stmt, [&](Expr& expr) { expr = transform(expr, redirect); });
  if (!with_inner_statements) return;
  for (Block* child : children(stmt)) transform(*child, redirect);
}

void share_in(Block& block, int cluster) {
  Block result;
  for (Stmt& stmt : block) {
    if (stmt.as<Parallel>() == nullptr) {
      // A copy is collective, so it may go inside only where all threads are known to go.
      bool collective = stmt.as<Roles>() != nullptr;
      walk(stmt, [&](const Stmt& inner) { collective |= is_collective(inner); });
      share_before(stmt, !collective, result, cluster);
      for (Block* child : children(stmt)) share_in(*child, cluster);
    }
    result.push_back(std::move(stmt));
  }
  block = std::move(result);
}

}  // namespace

void share_fragments(Kernel& kernel, const Target& /*target*/) { share_in(kernel.body, kernel.cluster); }

}  // namespace tile
