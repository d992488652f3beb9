#include <algorithm>
#include <numeric>

#include "passes/parallel_loops.h"
#include "passes/passes.h"
#include "passes/products.h"
#include "passes/reductions.h"

namespace tile {
namespace {

// Copies between a fragment and shared memory of its shape, in the fragment's layout.
Stmt laid_out_copy(const Buffer& source, const Buffer& destination, Location where) {
  Builder b(where);
  b.parallel(source->constant_shape(), [&](const Exprs& at) { b.store(destination, at, load(source, at)); });
  Stmt loop = std::move(b.finish().front());
  loop.as<Parallel>()->layout = (source->scope == Scope::Fragment ? source : destination)->layout;
  return loop;
}

// Copies a fragment to shared memory, where any thread can reach it.
Buffer spill(Builder& b, const Buffer& fragment, int contiguous_dim, Location where) {
  if (!fragment->layout->in_one_block()) {
    fail_at(where, "{} spans a cluster, so it can be used only element by element and in reductions", fragment->name);
  }
  Buffer shared = shared_tile(fragment->name, fragment->scalar, fragment->constant_shape(), contiguous_dim);
  b.append(laid_out_copy(fragment, shared, where));
  return shared;
}

bool updates_memory(const std::vector<Access>& touched) {
  return std::ranges::any_of(touched, [&](const Access& write) {
    const bool to_memory = write.buffer->scope == Scope::Global || write.buffer->scope == Scope::Shared;
    return write.writes && to_memory && std::ranges::any_of(touched, [&](const Access& read) {
             return !read.writes && read.buffer == write.buffer;
           });
  });
}

// The fragments that the loop cannot use in registers.
std::vector<Buffer> out_of_reach(const Parallel& loop) {
  const std::vector<Access> touched = accesses(loop.body);
  std::vector<Buffer> result;
  const auto add = [&](const Buffer& fragment) {
    if (std::ranges::find(result, fragment) == result.end()) result.push_back(fragment);
  };
  for (const Access& access : touched) {
    if (access.buffer->scope != Scope::Fragment) continue;
    if (is_whole_in_each_thread(access.buffer) && !writes(loop.body, access.buffer)) continue;
    if (!fragment_registers(loop, *loop.layout, *access.buffer->layout, access.indices)) add(access.buffer);
  }
  // Replicas would race with the one that stores, so only that one may run, and it cannot reach their registers.
  const auto is_written = [&](const Buffer& fragment) { return writes(loop.body, fragment); };
  if (loop.layout->is_replicated() && (updates_memory(touched) || std::ranges::any_of(result, is_written))) {
    for (const Access& access : touched) {
      if (access.buffer->scope == Scope::Fragment && access.writes) add(access.buffer);
    }
  }
  return result;
}

void convert_loop(Builder& b, Stmt stmt) {
  const Location where = stmt.where;
  const Parallel& loop = *stmt.as<Parallel>();
  BufferMap spilled;
  Block reloads;
  for (const Buffer& fragment : out_of_reach(loop)) {
    spilled[fragment] = spill(b, fragment, fragment->rank() - 1, where);
    if (writes(loop.body, fragment)) reloads.push_back(laid_out_copy(spilled[fragment], fragment, where));
  }
  replace_buffers(stmt, spilled);
  b.append(std::move(stmt));
  b.append(std::move(reloads));
}

void convert_product(Builder& b, Stmt stmt, const Target& target) {
  Gemm& gemm = *stmt.as<Gemm>();
  if (Operand::a(gemm).in_registers()) {
    const std::optional<Layout> wanted = register_operand_layout(gemm, *gemm.c->layout, target);
    if (!wanted || !local_registers(*wanted, *gemm.a.buffer->layout, {{0, 1}, {0, 0}})) {
      // The instruction is chosen already, and one for other than 16-bit operands reads only along K.
      const Buffer& a = gemm.a.buffer;
      gemm.a = spill(b, a, byte_size(a->scalar) == 2 ? a->rank() - 1 : Operand::a(gemm).k_dim, stmt.where);
    }
  }
  b.append(std::move(stmt));
}

void convert_reduction(Builder& b, Stmt stmt, const Team& team) {
  Reduce& reduce = *stmt.as<Reduce>();
  const Reduce asked = reduce;

  const Layout& source = *asked.source->layout;
  const ReductionPlan plan(asked, team);
  const Layout natural = source.select(plan.kept_dims);
  if (plan.needs_scratch()) {
    Shape shape = {plan.part_count()};
    for (int dim = 0; dim < natural.rank(); ++dim) shape.push_back(natural.padded_extent(dim));
    reduce.scratch = with_layout(shared_buffer("partials", plan.scalar, shape), Layout::row_major(shape));
  }
  if (natural == asked.destination->layout || natural.in_one_block() == asked.destination->layout) {
    b.append(std::move(stmt));
    return;
  }
  const Buffer result = with_layout(asked.destination, natural);
  reduce.destination = result;
  reduce.accumulate = false;
  b.append(std::move(stmt));
  Block merge = b.nested([&] {
    b.parallel(natural.shape(), [&](const Exprs& at) {
      const Expr value = load(result, at);
      b.store(asked.destination, at,
              asked.accumulate ? apply(asked.combine, {load(asked.destination, at), value}) : value);
    });
  });
  merge[0].as<Parallel>()->layout = asked.destination->layout;
  convert_loop(b, std::move(merge[0]));
}

}  // namespace

void convert_layouts(Kernel& kernel, const Target& target) {
  rewrite_by_team(kernel, target, [&](Stmt& stmt, Block& out, const Team& team) {
    Builder b(stmt.where);
    if (stmt.as<Parallel>() != nullptr) {
      convert_loop(b, std::move(stmt));
    } else if (stmt.as<Gemm>() != nullptr) {
      convert_product(b, std::move(stmt), target);
    } else if (stmt.as<Reduce>() != nullptr) {
      convert_reduction(b, std::move(stmt), team);
    } else {
      b.append(std::move(stmt));
    }
    std::ranges::move(b.finish(), std::back_inserter(out));
  });
}

}  // namespace tile
