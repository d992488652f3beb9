#include "kernels/nest_hosting.h"

#include <algorithm>
#include <span>

#include "ir/walk.h"
#include "kernels/arguments.h"
#include "passes/memory_access.h"

namespace tile {
namespace {

using Kind = Nest::Kind;

Block as_block(Block body, const Expr& block) {
  transform(body, [&](const Expr& node) { return node->op == Op::BlockIndex ? block : node; });
  return body;
}

void choose_kernel(Builder& k, std::span<Kernel> kernels, const Expr& block) {
  const auto run = [&] { k.append(as_block(std::move(kernels.front().body), block)); };
  if (kernels.size() == 1) return run();
  const Expr blocks = cast(Scalar::I32, kernels.front().grid[0]);
  k.when(block < blocks, run, [&] {
    choose_kernel(k, kernels.subspan(1), k.let("block", block - blocks, Bounds{0, Arguments::kLargestSize}));
  });
}

}  // namespace

void append_arguments(Program& program, const Program& other) {
  program.scalars.append_range(other.scalars);
  program.tensors.append_range(other.tensors);
  program.workspaces.append_range(other.workspaces);
}

Kernel side_by_side(std::string name, std::vector<Kernel> kernels) {
  Kernel joint = {.name = std::move(name), .grid = {0, 1, 1}, .threads = kernels.front().threads};
  for (const Kernel& kernel : kernels) {
    ensure(kernel.threads == joint.threads && kernel.cluster == 1, "kernels that share a launch have like blocks");
    joint.grid[0] = joint.grid[0] + cast(Scalar::I32, kernel.grid[0]);
  }
  Builder k;
  choose_kernel(k, kernels, block_index());
  joint.body = k.finish();
  return joint;
}

HostedNest::HostedNest(const Nest& nest, const NestProblem& problem, const Target& target, Program& arguments)
    : body_(nest, find_facts(nest, problem, target), target, arguments) {}

Exprs HostedNest::run(Builder& k, const Exprs& at, Given given) const {
  const Nest& nest = body_.nest();
  Exprs position(nest.axes.size(), zero(body_.index_type()));
  Expr inside = true;
  Expr has_dimensions = true;
  for (int part = 0; part < std::ssize(at); ++part) {
    std::vector<int> axes;
    for (int axis = 0; axis < std::ssize(nest.axes); ++axis) {
      if (nest.axes[axis].part == part) axes.push_back(axis);
    }
    const Expr index = cast(body_.index_type(), at[part]);
    body_.locate(index, axes, position);
    // No tensor has a dimension for a part of size 1, so none would drop what overhangs it. Batches never overhang.
    if (axes.empty() && part != 0) has_dimensions = has_dimensions && index < 1;
    if (!axes.empty()) inside = inside && index < body_.count(axes);
  }
  NestBody::Point point(body_, k, position, inside && has_dimensions);
  const bool has_stores = std::ranges::contains(nest.terms, Kind::Store, &Nest::Term::kind);
  Exprs results;
  const auto run_terms = [&] {
    for (int index = 0; index < std::ssize(nest.terms); ++index) {
      const Nest::Term& term = nest.terms[index];
      if (term.kind == Kind::Check) point.perform(index);
      if (term.kind == Kind::Result) results.push_back(point.evaluate(term.value));
      if (term.kind != Kind::Given) continue;
      Exprs indices;
      for (const Expr& each : term.indices) indices.push_back(point.evaluate(each));
      point.give(index, k.let("given", given(term.given, indices)));
    }
    point.store_all();
  };
  if (has_stores) {
    k.when(has_dimensions, run_terms);
  } else {
    run_terms();
  }
  return results;
}

Block nest_in_each_block(const Nest& nest, const NestProblem& problem, int threads, int tensor, const Buffer& panel,
                         const Target& target, Program& arguments) {
  Program own = build_nest("", nest, choose_nest_for_block(nest, problem, threads, target), target);
  append_arguments(arguments, own);
  Kernel& kernel = own.kernels.at(0);
  Builder k;
  k.loop(0, cast(Scalar::I32, kernel.grid[0]), 1,
         [&](const Expr& block) { k.append(as_block(std::move(kernel.body), block)); });
  Block body = k.finish();
  rewrite(body, [&](Stmt& stmt, Block& out) {
    auto* store = stmt.as<Store>();
    if (store != nullptr && store->buffer == own.tensors[tensor]) {
      const Expr place = cast(Scalar::I32, element_offset(store->buffer, store->indices));
      const Expr is_inside = store->mask && in_bounds(store->buffer, store->indices);
      out.push_back({Store{panel, {place}, store->value, is_inside}, stmt.where});
    }
    if (store != nullptr && store->buffer->scope == Scope::Global) store->mask = store->mask && equal(block_index(), 0);
    out.push_back(std::move(stmt));
  });
  return body;
}

}  // namespace tile
