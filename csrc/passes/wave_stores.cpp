#include "passes/wave_stores.h"

#include <algorithm>
#include <numeric>

#include "passes/bulk_copies.h"
#include "passes/memory_access.h"

namespace tile {
namespace {

// How far along `dim` a wave's elements run without a gap.
int64_t wave_extent(const Layout& layout, int dim, int wave_size) {
  std::vector<Digit> own = layout.digits(Axis::Register);
  int64_t lanes = wave_size;
  for (Digit digit : layout.digits(Axis::Thread)) {
    if (lanes % digit.extent != 0 && digit.extent % lanes != 0) return 1;
    digit.extent = std::min(digit.extent, lanes);
    lanes /= digit.extent;
    own.push_back(digit);
  }
  std::ranges::sort(own, {}, &Digit::stride);
  int64_t extent = 1;
  for (const Digit& digit : own) extent *= digit.dim == dim && digit.stride == extent ? digit.extent : 1;
  return extent;
}

// The copy in boxes that each belong to one wave.
std::optional<BulkPlan> plan_by_wave(const Copy& copy, const Layout& layout, int wave_size) {
  constexpr int64_t kRowsPerSwizzle = 8;
  std::optional<BulkPlan> plan = plan_bulk_copy(copy);
  if (!plan || plan->map.swizzle_bytes == 0) return std::nullopt;
  const int along = copy.source.buffer->layout->run(Axis::Offset).dim;
  const int64_t rows = std::gcd(wave_extent(layout, 1 - along, wave_size), plan->box[1 - along]);
  if (wave_extent(layout, along, wave_size) % plan->box[along] != 0 || rows % kRowsPerSwizzle != 0) return std::nullopt;
  plan->box[1 - along] = plan->map.box[1] = rows;
  return plan;
}

}  // namespace

bool is_bulk_sum(const Store& store) {
  const Atomic& atomic = *store.atomic;
  return atomic.combine == Op::Add && atomic.order == MemoryOrder::Relaxed && !atomic.previous &&
         store.buffer->scalar == Scalar::F32;
}

bool can_store_by_wave(const Copy& copy, const Layout& layout, const Team& team, bool adds) {
  if (!team.has_whole_waves() || layout.is_padded() || layout.is_replicated()) return false;
  // Waves do not order their stores with each other's, so an element must fall to the same wave every time.
  const Region& global = copy.destination;
  const auto on_grid = [&](int dim) { return is_multiple(global.origin[dim], global.extents[dim]); };
  return (adds || std::ranges::all_of(global.spanned_dims(), on_grid)) && plan_by_wave(copy, layout, team.wave_size);
}

void store_by_wave(Builder& b, Kernel& kernel, const std::vector<Copy>& copies, const Layout& layout, const Team& team,
                   bool adds) {
  b.instruction(Opcode::AsyncProxyFence);
  b.instruction(Opcode::WaveBarrier);
  const Exprs own = layout.coordinates(Axis::Thread, team.wave() * team.wave_size);
  b.when(elected(), [&] {
    for (const Copy& copy : copies) {
      const BulkPlan plan = *plan_by_wave(copy, layout, team.wave_size);
      // A box may start at any lane's element.
      for (int64_t i = 0; i < layout.size(Axis::Register) * team.wave_size; ++i) {
        const Shape in_lane = layout.coordinates(Axis::Register, i / team.wave_size);
        const Shape of_lane = layout.coordinates(Axis::Thread, i % team.wave_size);
        const Shape at = {in_lane[0] + of_lane[0], in_lane[1] + of_lane[1]};
        if (at[0] % plan.box[0] != 0 || at[1] % plan.box[1] != 0) continue;
        const Exprs position = {own[0] + at[0], own[1] + at[1]};
        const Exprs coordinates = copy.destination.indices(position);
        Exprs inputs = {index_of(kernel, plan.map), address_of(copy.source.buffer, position)};
        for (const int dim : plan.map.dims) inputs.push_back(coordinates[dim]);
        b.instruction(adds ? Opcode::BulkAdd : Opcode::BulkStore, inputs);
      }
    }
    b.instruction(Opcode::BulkCommit);
  });
}

Stmt await_wave_stores(int64_t pending, bool reads_only, Location where) {
  Builder b(where);
  b.when(elected(), [&] { b.instruction(Opcode::BulkWait, {pending, reads_only}); });
  return std::move(b.finish().front());
}

}  // namespace tile
