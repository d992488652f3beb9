#include "passes/register_trips.h"

#include <algorithm>
#include <bit>
#include <numeric>

#include "passes/memory_access.h"
#include "passes/parallel_loops.h"

namespace tile {
namespace {

// What a copy's loop loads, before any conversion.
Expr source_of(const Store& store) { return store.value->op == Op::Cast ? store.value->args[0] : store.value; }

}  // namespace

std::optional<Layout> transposing_layout(const Parallel& loop, const Team& team, const Target& target) {
  // Four neighbouring lanes load one piece of a line of the cache, and four such groups store side by side.
  constexpr int64_t kSide = 4;
  constexpr int64_t kBankBytes = 4;
  const Store& store = *loop.body.back().as<Store>();
  const Expr source = source_of(store);
  if (loop.extents.size() != 2 || store.buffer->scope != Scope::Shared || source->op != Op::Load ||
      source->buffer->scope != Scope::Global || team.threads % (kSide * kSide) != 0) {
    return std::nullopt;
  }
  const std::optional<BoxAccess> box = box_access(loop, store.indices);
  const int stored = box ? box->dims[store.buffer->layout->run(Axis::Offset).dim] : Digit::kReplica;
  const Digit loaded = coalesced_layout(loop, team, 1, target).running_along(stored == 0 ? 1 : 0).run(Axis::Register);
  if (stored == Digit::kReplica || loaded.dim == stored || loaded.extent == 1) return std::nullopt;

  const int element = byte_size(store.buffer->scalar);
  const int64_t vector = std::gcd<int64_t>(loaded.extent, target.vector_bytes / byte_size(source->type.scalar));
  const int64_t vectors_each = ceil_div(element_count(loop.extents), vector * team.threads);
  int64_t run = std::clamp<int64_t>(static_cast<int64_t>(std::bit_floor<uint64_t>(vectors_each)),
                                    ceil_div(kBankBytes, element), target.vector_bytes / element);
  while (run > 1 && loop.extents[stored] % (run * kSide) != 0) run /= 2;
  Shape block(2, vector * kSide);
  block[stored] = run * kSide;
  if (loop.extents[0] % block[0] != 0 || loop.extents[1] % block[1] != 0) return std::nullopt;
  const Layout atom(block, {{Axis::Register, vector, loaded.dim, 1},
                            {Axis::Register, run, stored, 1},
                            {Axis::Thread, kSide, loaded.dim, vector},
                            {Axis::Thread, kSide, stored, run}});
  return atom.tiled(spread({loop.extents[0] / block[0], loop.extents[1] / block[1]}, {loaded.dim, stored}, 1,
                           team.threads / (kSide * kSide)));
}

RegisterTrip through_registers(const Stmt& fill, const Team& team, const Target& target) {
  const auto* copy = fill.as<Copy>();
  RegisterTrip trip = {copy != nullptr ? copy_loop(*copy, fill.where) : fill, {}};
  Parallel& loop = *trip.load.as<Parallel>();
  loop.layout = transposing_layout(loop, team, target);
  if (!loop.layout) loop.layout = coalesced_layout(loop, team, 1, target);

  // Converting waits for the load, so it is left to the store.
  Store& store = *loop.body.back().as<Store>();
  const Expr source = source_of(store);
  const Buffer held =
      with_layout(fragment_buffer(store.buffer->name + "_held", source->type.scalar, loop.extents), *loop.layout);
  Builder b(fill.where);
  b.parallel(loop.extents, [&](const Exprs& at) {
    Exprs indices;
    for (const Expr& index : store.indices) indices.push_back(substitute(index, loop.variables, at));
    b.store(store.buffer, indices, load(held, at));
  });
  trip.store = std::move(b.finish().front());
  trip.store.as<Parallel>()->layout = loop.layout;
  store = {held, loop.variables, source};
  return trip;
}

}  // namespace tile
