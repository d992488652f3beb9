#include "passes/bulk_copies.h"
#include "passes/parallel_loops.h"
#include "passes/register_trips.h"
#include "passes/tile_lowering.h"

namespace tile {
namespace {

void lower_bulk_copy(const TileLowering& context, const Copy& copy) {
  const int sharers = copy.multicast ? context.kernel.cluster : 1;
  const std::optional<BulkPlan> plan = plan_bulk_copy(copy, sharers);
  if (!plan) {
    fail_at(context.where, "the copy engine cannot move {} to {}: it needs one type, whole tiles and rows of 16 bytes",
            copy.source.buffer->name, copy.destination.buffer->name);
  }
  const bool stores = copy.destination.buffer->scope == Scope::Global;
  const Region& global = stores ? copy.destination : copy.source;
  const Region& shared = stores ? copy.source : copy.destination;
  const size_t map = index_of(context.kernel, plan->map);
  const int64_t own_boxes = plan->box_count() / sharers;

  Builder& b = context.b;
  const auto issue = [&] {
    for (int64_t box = 0; box < own_boxes; ++box) {
      const Exprs position = plan->position(cluster_rank(sharers) * own_boxes + box);
      Exprs inputs = {map, address_of(shared.buffer, shared.indices(position))};
      if (!stores) inputs.insert(inputs.end(), {copy.mbarrier, copy.multicast ? (1 << sharers) - 1 : 0});
      const Exprs coordinates = global.indices(position);
      for (const int dim : plan->map.dims) inputs.push_back(coordinates[dim]);
      b.instruction(stores ? Opcode::BulkStore : Opcode::BulkLoad, inputs);
    }
  };
  if (!stores) {
    issue();
    return;
  }
  context.team.on_leader(b, [&] {
    issue();
    b.instruction(Opcode::BulkCommit);
  });
}

}  // namespace

void lower_copy(const TileLowering& context, const Copy& copy) {
  if (copy.mode == CopyMode::Bulk) {
    lower_bulk_copy(context, copy);
    return;
  }
  Parallel loop = *copy_loop(copy, context.where).as<Parallel>();
  if (context.target.loads_operands_plainly() && transposing_layout(loop, context.team, context.target)) {
    RegisterTrip trip = through_registers({std::move(loop), context.where}, context.team, context.target);
    lower_parallel(context, std::move(*trip.load.as<Parallel>()));
    lower_parallel(context, std::move(*trip.store.as<Parallel>()));
    return;
  }
  // Each thread has its own copy of a local buffer, and moves all of it.
  const bool is_private = copy.source.buffer->scope == Scope::Local || copy.destination.buffer->scope == Scope::Local;
  const Team alone{0, 1, 0, context.team.wave_size};
  loop.layout = coalesced_layout(loop, is_private ? alone : context.team, 1, context.target);
  lower_parallel(context, std::move(loop));
}

}  // namespace tile
