#include <algorithm>
#include <unordered_set>
#include <utility>

#include "ir/dependence.h"
#include "ir/operations.h"
#include "passes/memory_access.h"
#include "passes/micro_kernel.h"
#include "passes/passes.h"
#include "passes/serial_loops.h"
#include "passes/serial_storage.h"

namespace tile {
namespace {

using serial::for_each_box;
using serial::for_each_run;
using serial::lanes_of;
using serial::moved;
using serial::widths_along;

void refuse_gpu_features(const Kernel& kernel, const Target& target) {
  const auto refuse = [&](Location where, std::string_view feature) {
    fail_at(where,
            "kernel {} uses {}, but on {} a block is a single thread. Write it with parallel loops and tile "
            "operations, or run it on a GPU or in the simulator",
            kernel.name, feature, target.name);
  };
  if (kernel.cluster != 1) refuse({}, format("clusters of {} blocks", kernel.cluster));
  std::unordered_set<const Stmt*> once_per_point;
  walk(kernel.body, [&](const Stmt& stmt) {
    if (stmt.as<Parallel>() != nullptr) walk(stmt, [&](const Stmt& inner) { once_per_point.insert(&inner); });
    if (const auto* store = stmt.as<Store>();
        store != nullptr && store->atomic && kernel.threads > 1 && !once_per_point.contains(&stmt)) {
      const auto& [combine, order, previous] = *store->atomic;
      if (combine == Op::Add || combine == Op::Xor || previous)
        refuse(stmt.where, format("an atomic that each of {} threads makes", kernel.threads));
    }
    if (const auto* instruction = stmt.as<Instruction>(); instruction != nullptr && instruction->text.empty() &&
                                                          instruction->opcode != Opcode::Barrier &&
                                                          instruction->opcode != Opcode::WaveBarrier) {
      refuse(stmt.where, format("the instruction {}", name_of(instruction->opcode)));
    }
    if (stmt.as<Roles>() != nullptr) refuse(stmt.where, "roles");
    for_each_expr(stmt, [&](const Expr& root) {
      visit(root, [&](const Expr& expr) {
        if ((is_hardware_index(expr->op) && expr->op != Op::BlockIndex) || expr->op == Op::AddressOf) {
          refuse(stmt.where, name_of(expr->op));
        }
      });
    });
  });
}

// Whether the points of a parallel loop can run as the lanes of a vector. They cannot share a local buffer, and their
// loops must keep in step.
bool runs_in_lanes(const Parallel& points) {
  const Dependence varies(points.body, [&](const Expr& node) {
    return node->op == Op::Load || std::ranges::contains(points.variables, node.get(), &Expr::get);
  });
  bool possible = true;
  walk(points.body, [&](const Stmt& stmt) {
    if (const auto* store = stmt.as<Store>()) possible &= store->buffer->scope != Scope::Local && !store->atomic;
    possible &= stmt.as<Instruction>() == nullptr;
    if (const auto* loop = stmt.as<For>()) possible &= loop->kind != LoopKind::Vectorized && !varies.of(stmt);
    for_each_expr(stmt, [&](const Expr& expr) {
      possible &= !contains(expr, [](const Expr& node) { return node->type.lanes != 1; });
    });
  });
  return possible;
}

// Appends `block` without its branches: their loads and stores are masked instead.
void predicate(Builder& b, Block block, const Expr& mask) {
  const auto mask_load = [&](const Expr& node) {
    if (node->op != Op::Load) return node;
    Exprs args = node->args;
    args[0] = args[0] && mask;
    return with_args(node, std::move(args));
  };
  for (Stmt& stmt : block) {
    if (!is_constant(mask, 1)) for_each_expr(stmt, [&](Expr& expr) { expr = transform(expr, mask_load); });
    if (auto* store = stmt.as<Store>()) store->mask = store->mask && mask;
    if (auto* loop = stmt.as<For>()) loop->body = b.nested([&] { predicate(b, loop->body, mask); });
    if (auto* branch = stmt.as<If>()) {
      const Expr taken = b.let("taken", branch->condition);
      predicate(b, instantiate(branch->then, {}, {}), mask && taken);
      predicate(b, instantiate(branch->otherwise, {}, {}), mask && !taken);
    } else {
      b.append(std::move(stmt));
    }
  }
}

// Whether the source of a copy is a matrix that reads the same at any later time, and can be read as vectors.
bool can_stand_in(const Copy& copy, const Block& kernel_body) {
  const Buffer& source = copy.source.buffer;
  const std::vector<int> matrix = {source->rank() - 2, source->rank() - 1};
  const auto reads_memory = [](const Expr& origin) {
    return contains(origin, [](const Expr& node) { return node->op == Op::Load; });
  };
  return source->scope == Scope::Global && source->scalar == copy.destination.buffer->scalar &&
         copy.destination.is_whole() && copy.source.spanned_dims() == matrix && contiguous_dim(source, matrix) &&
         std::ranges::none_of(copy.source.origin, reads_memory) && !writes(kernel_body, source);
}

// Packing b pays only if it is then read several times. Where few rows multiply it and nothing else uses it, the copy
// goes and the product reads global memory.
void read_operands_in_place(Block& block, const Block& kernel_body) {
  for (auto stmt = block.begin(); stmt != block.end(); ++stmt) {
    for (Block* child : children(*stmt)) read_operands_in_place(*child, kernel_body);
    auto* gemm = stmt->as<Gemm>();
    if (gemm == nullptr || gemm->c->constant_shape()[0] > serial::kFewRows || !gemm->b.is_whole()) continue;
    const Buffer tile = gemm->b.buffer;
    const auto filler = std::find_if(block.begin(), stmt, [&](const Stmt& other) { return touches(other, tile); });
    const Copy* copy = filler->as<Copy>();
    if (copy == nullptr || copy->destination.buffer != tile || tile->rank() != 2 || !can_stand_in(*copy, kernel_body) ||
        std::ranges::count(accesses(kernel_body), tile, &Access::buffer) != 2) {
      continue;
    }
    gemm->b = copy->source;
    const auto position = stmt - block.begin();
    block.erase(filler);
    stmt = block.begin() + position - 1;
  }
}

// A tile lies in the panels of the first product that takes it as b. One that takes it the other way round gets a copy.
void repack_operands(Block& body) {
  std::unordered_map<Buffer, bool> is_transposed;
  rewrite(body, [&](Stmt& stmt, Block& out) {
    auto* gemm = stmt.as<Gemm>();
    if (gemm != nullptr && gemm->b.buffer->scope != Scope::Global &&
        is_transposed.emplace(gemm->b.buffer, gemm->transpose_b).first->second != gemm->transpose_b) {
      const Buffer repacked = shared_buffer(gemm->b.buffer->name, gemm->b.buffer->scalar, gemm->b.extents);
      out.push_back({Copy{std::exchange(gemm->b, repacked), repacked}, stmt.where});
    }
    out.push_back(std::move(stmt));
  });
}

// Nobody else can reach a block's own memory, so its atomics are a load and a store.
void expand_shared_atomic(Stmt& stmt, Block& out) {
  auto* store = stmt.as<Store>();
  if (store == nullptr || !store->atomic || store->buffer->scope != Scope::Shared)
    return out.push_back(std::move(stmt));
  const Atomic atomic = *std::exchange(store->atomic, std::nullopt);
  Builder b(stmt.where);
  const Expr old = b.let("old", load(store->buffer, store->indices, store->mask, store->value->type.lanes));
  store->value = apply(atomic.combine, {old, store->value});
  b.append(std::move(stmt));
  if (atomic.previous) b.store(atomic.previous, {0}, old);
  std::ranges::move(b.finish(), std::back_inserter(out));
}

class Serializer {
 public:
  Serializer(const Block& body, const Target& target) : target_(target), storage_(body, target) {}

  void run(Block& body) const {
    rewrite(body, [&](Stmt& stmt, Block& out) {
      Builder b(stmt.where);
      if (const auto* loop = stmt.as<Parallel>()) {
        lower(b, *loop);
      } else if (const auto* copy = stmt.as<Copy>()) {
        lower(b, *copy);
      } else if (const auto* gemm = stmt.as<Gemm>()) {
        lower(b, *gemm);
      } else if (const auto* reduce = stmt.as<Reduce>()) {
        lower(b, *reduce);
      } else if (stmt.as<GemmWait>() == nullptr) {
        if (auto* loop = stmt.as<For>(); loop != nullptr && loop->kind == LoopKind::Pipelined) {
          loop->kind = LoopKind::Serial;
          loop->stages = 0;
        }
        b.append(std::move(stmt));
      }
      std::ranges::move(b.finish(), std::back_inserter(out));
    });
    // The host updates one element at a time.
    walk(body, [](Stmt& stmt) {
      auto* loop = stmt.as<For>();
      if (loop == nullptr || loop->kind != LoopKind::Vectorized) return;
      walk(loop->body, [&](Stmt& inner) {
        if (const auto* store = inner.as<Store>(); store != nullptr && store->atomic) loop->kind = LoopKind::Serial;
      });
    });
    rewrite(body, [](Stmt& stmt, Block& out) { expand_shared_atomic(stmt, out); });
    storage_.redirect(body);
  }

 private:
  // The dimension along which most accesses are contiguous. Scattering costs more than gathering.
  int vector_dim(const Parallel& loop) const {
    // Indices are often named before they are used.
    Exprs names;
    Exprs values;
    walk(loop.body, [&](const Stmt& stmt) {
      const auto* let = stmt.as<Let>();
      if (let == nullptr || let->variable->is_data) return;
      values.push_back(substitute(let->value, names, values));
      names.push_back(let->variable);
    });
    std::vector<int> votes(loop.extents.size());
    for (const Access& access : accesses(loop.body)) {
      const int contiguous = storage_.contiguous_dim(access.buffer);
      if (contiguous < 0) continue;
      const Expr index = substitute(access.indices[contiguous], names, values);
      for (size_t dim = 0; dim < votes.size(); ++dim) {
        if (uses(index, loop.variables[dim])) votes[dim] += access.writes ? 3 : 2;
      }
    }
    int best = 0;
    for (int dim = 0; dim < std::ssize(votes); ++dim) {
      if (loop.extents[dim] > 1 && (votes[dim] >= votes[best] || loop.extents[best] == 1)) best = dim;
    }
    return best;
  }

  void lower(Builder& b, const Parallel& loop) const {
    int64_t lanes = 1;
    Block body = loop.body;
    if (runs_in_lanes(loop)) {
      lanes = lanes_of(Scalar::F32, target_);
      for (const Buffer& buffer : buffers_in(body)) lanes = std::min(lanes, lanes_of(buffer->scalar, target_));
      body = b.nested([&] { predicate(b, loop.body, true); });
    }
    const int dim = vector_dim(loop);
    for_each_box(b, loop.extents, widths_along(loop.extents.size(), dim, lanes), dim,
                 [&](const Exprs& origin, const Shape& counts) {
                   b.vectorized(element_count(counts), [&](const Expr& lane) {
                     b.append(instantiate(body, loop.variables, moved(origin, dim, lane)));
                   });
                 });
  }

  void lower(Builder& b, const Copy& copy) const {
    const Region& source = copy.source;
    const Region& destination = copy.destination;
    const Shape extents = source.spanned_extents();
    const int64_t lanes =
        std::min(lanes_of(source.buffer->scalar, target_), lanes_of(destination.buffer->scalar, target_));
    const int reads_along = storage_.contiguous_dim(source);
    const int writes_along = storage_.contiguous_dim(destination);
    int dim = writes_along >= 0 ? writes_along : reads_along;
    if (dim < 0) dim = static_cast<int>(extents.size()) - 1;

    Shape widths = widths_along(extents.size(), dim, lanes);
    const bool transposes = reads_along >= 0 && reads_along != dim;
    if (transposes) widths[reads_along] = lanes;
    const auto read = [&](const Exprs& at) { return load(source.buffer, source.indices(at)); };
    const auto write = [&](const Exprs& at, const Expr& value) {
      b.store(destination.buffer, destination.indices(at), value);
    };

    const auto copy_rows = [&](const Exprs& origin, const Shape& counts) {
      const int64_t width = counts.empty() ? 1 : counts[dim];
      for_each_run(b, 0, element_count(counts) / width, 1, [&](const Expr& row, int64_t) {
        b.vectorized(width, [&](const Expr& lane) {
          const Exprs at = moved(transposes ? moved(origin, reads_along, row) : origin, dim, lane);
          write(at, read(at));
        });
      });
    };
    const auto copy_square = [&](const Exprs& origin) {
      const auto row_buffer = [&] { return local_buffer("row", source.buffer->scalar, {lanes}); };
      Exprs rows;
      for (int64_t row = 0; row < lanes; ++row) {
        const Buffer held = row_buffer();
        b.vectorized(lanes, [&](const Expr& lane) {
          b.store(held, {lane}, read(moved(moved(origin, dim, row), reads_along, lane)));
        });
        rows.push_back(b.let("row", load(held, {0}, true, static_cast<int>(lanes))));
      }
      rows = serial::transposed(b, rows);
      for (int64_t row = 0; row < lanes; ++row) {
        const Buffer held = row_buffer();
        b.store(held, {0}, rows[row]);
        b.vectorized(lanes, [&](const Expr& lane) {
          write(moved(moved(origin, reads_along, row), dim, lane), load(held, {lane}));
        });
      }
    };
    // Global memory is walked in its own order, which is what the hardware prefetches.
    const int innermost = transposes && source.buffer->scope == Scope::Global ? reads_along : dim;
    for_each_box(b, extents, widths, innermost, [&](const Exprs& origin, const Shape& counts) {
      if (element_count(counts) == lanes * lanes) return copy_square(origin);
      copy_rows(origin, counts);
    });
  }

  void lower(Builder& b, Gemm gemm) const {
    gemm.accumulate = b.let("accumulate", gemm.accumulate);
    for (Region* operand : {&gemm.a, &gemm.b}) operand->buffer = Buffer(storage_.home(operand->buffer));
    serial::multiply(b, gemm, target_);
  }

  // The lanes of a vector hold either the results of neighbouring rows, or the partial results of one.
  void lower(Builder& b, const Reduce& reduce) const {
    const Scalar element = reduce.source->scalar;
    const Scalar scalar = is_float(element) ? std::max(element, Scalar::F32) : element;
    const int64_t lanes = lanes_of(scalar, target_);
    Shape rows = reduce.source->constant_shape();
    const int64_t length = std::exchange(rows[reduce.dim], 1);
    const int contiguous = storage_.contiguous_dim(reduce.source);
    const int dim = contiguous < 0 ? reduce.dim : contiguous;
    const int64_t partials = dim == reduce.dim ? std::min(lanes, length) : 1;

    for_each_box(b, rows, widths_along(rows.size(), dim, lanes), dim, [&](const Exprs& origin, const Shape& counts) {
      const int64_t results = counts[dim];
      const Buffer held = local_buffer("partial", scalar, {results * partials});
      const auto read = [&](const Expr& position, const Expr& lane) {
        return cast(scalar, load(reduce.source, moved(moved(origin, reduce.dim, position), dim, lane)));
      };
      const auto combined = [&](const Expr& lane, const Expr& value) {
        return apply(reduce.combine, {load(held, {lane}), value});
      };

      b.vectorized(results * partials, [&](const Expr& lane) { b.store(held, {lane}, read(0, lane)); });
      for_each_run(b, partials, length, partials, [&](const Expr& position, int64_t count) {
        b.vectorized(results * count,
                     [&](const Expr& lane) { b.store(held, {lane}, combined(lane, read(position, lane))); });
      });
      for (int64_t left = partials; left > 1; left -= left / 2) {
        b.vectorized(left / 2, [&](const Expr& lane) {
          b.store(held, {lane}, combined(lane, load(held, {lane + (left - left / 2)})));
        });
      }
      b.vectorized(results, [&](const Expr& lane) {
        Exprs place = moved(origin, dim, lane);
        if (reduce.destination->rank() < std::ssize(place)) place.erase(place.begin() + reduce.dim);
        const Expr old = cast(scalar, load(reduce.destination, place));
        b.store(reduce.destination, place, reduce.accumulate ? combined(lane, old) : load(held, {lane}));
      });
    });
  }

  const Target& target_;
  serial::Storage storage_;
};

}  // namespace

void serialize_tiles(Kernel& kernel, const Target& target) {
  refuse_gpu_features(kernel, target);
  read_operands_in_place(kernel.body, kernel.body);
  repack_operands(kernel.body);
  Serializer(kernel.body, target).run(kernel.body);
  kernel.threads = 1;
}

}  // namespace tile
