// A matrix instruction leaves each wave with short runs of many rows, which would reach memory as partial sectors.
// Such a loop is cut into strips. Each strip is computed into shared memory and copied out from there, so that with
// bulk stores it drains while the next strip, or the next tile, is under way. Where it can, each wave hands its own
// part to the copy engine, and so waits for no other. Atomic sums are staged only in that way.
#include <algorithm>

#include "passes/memory_access.h"
#include "passes/parallel_loops.h"
#include "passes/passes.h"
#include "passes/shared_lifetimes.h"
#include "passes/wave_stores.h"

namespace tile {
namespace {

constexpr int64_t kSectorBytes = 32;
constexpr int64_t kFewRegisters = 16;  // so few stores are quicker than a trip through shared memory
constexpr int64_t kBestStripBytes = 128;

// The contiguous elements along `dim` that a wave stores with one instruction.
int64_t wave_run(const Layout& layout, int dim, int64_t vector, int wave_size) {
  int64_t run = vector;
  int64_t weight = 1;
  for (const Digit& digit : layout.digits(Axis::Thread)) {
    if (weight < wave_size && digit.dim == dim && digit.stride == run)
      run *= std::min(digit.extent, wave_size / weight);
    weight *= digit.extent;
  }
  return run;
}

struct ScatteredStore {
  size_t position;  // in the loop's body
  BoxAccess box;
  int contiguous;  // the loop's dimension
};

std::vector<ScatteredStore> scattered_stores(const Parallel& loop, const Target& target) {
  std::vector<ScatteredStore> found;
  const Layout& layout = *loop.layout;
  if (layout.rank() != 2 || layout.size(Axis::Register) <= kFewRegisters || layout.size(Axis::Block) > 1) return found;
  const std::vector<Access> touched = accesses(loop.body);
  for (size_t position = 0; position < loop.body.size(); ++position) {
    const auto* store = loop.body[position].as<Store>();
    if (store == nullptr || store->buffer->scope != Scope::Global || !is_constant(store->mask, 1)) continue;
    const Buffer& buffer = store->buffer;
    const std::optional<BoxAccess> box = box_access(loop, store->indices);
    if (!box || std::ranges::count(touched, buffer, &Access::buffer) != (store->atomic ? 2 : 1)) continue;
    const std::vector<int> indices = box->inverse(loop);
    if (indices[0] == Digit::kReplica || indices[0] > indices[1]) continue;
    const std::optional<int> contiguous = contiguous_dim(buffer, indices);
    if (!contiguous) continue;
    const int dim = box->dims[*contiguous];
    const Digit run = layout.running_along(dim).run(Axis::Register);
    const int64_t vector =
        vector_width(buffer, element_offset(buffer, store->indices), in_bounds(buffer, store->indices),
                     loop.variables[dim], loop.extents[dim], target);
    const int64_t elements = wave_run(layout, dim, run.dim == dim ? std::min(run.extent, vector) : 1, target.wave_size);
    if (store->atomic || elements * byte_size(buffer->scalar) < kSectorBytes) found.push_back({position, *box, dim});
  }
  return found;
}

struct Strips {
  Layout layout;
  int64_t count = 1;
  int64_t buffers = 1;
};

// Strips run across dimension 1, along which accumulators repeat in registers.
std::optional<Strips> choose_strips(const Parallel& loop, int64_t element_bytes, int64_t spare_bytes) {
  std::optional<Strips> best;
  const auto merit = [&](const Strips& strips) {
    const int64_t row_bytes = strips.layout.shape()[1] * element_bytes;
    const bool alternates = strips.buffers > 1 || strips.count == 1;
    return std::tuple(alternates, row_bytes == kBestStripBytes, row_bytes);
  };
  for (int64_t width = 1; width <= loop.extents[1]; ++width) {
    if (loop.extents[1] % width != 0) continue;
    const std::optional<Layout> layout = loop.layout->corner({loop.extents[0], width});
    const int64_t count = loop.extents[1] / width;
    const int64_t buffers = std::min(count, spare_bytes / (loop.extents[0] * width * element_bytes));
    if (!layout || buffers < 1) continue;
    const Strips strips{*layout, count, buffers};
    if (!best || merit(strips) > merit(*best)) best = strips;
  }
  return best;
}

// One strip of a loop, and the copies that take its results out of shared memory.
struct Strip {
  Stmt loop;
  std::vector<Copy> copies;
};

std::vector<Strip> cut(const Stmt& stmt, const std::vector<ScatteredStore>& stores, const Strips& strips,
                       bool by_wave) {
  const Parallel& loop = *stmt.as<Parallel>();
  const Shape& extents = strips.layout.shape();
  std::vector<Buffer> staging;  // by buffer, then by store
  for (int64_t i = 0; i < strips.buffers; ++i) {
    for (const ScatteredStore& store : stores) {
      const Buffer& global = loop.body[store.position].as<Store>()->buffer;
      BufferNode tile = *shared_tile(global->name + "_strip", global->scalar, extents, store.contiguous);
      tile.by_wave = by_wave;
      staging.push_back(make_buffer(std::move(tile)));
    }
  }
  std::vector<Strip> result;
  for (int64_t strip = 0; strip < strips.count; ++strip) {
    const int64_t first_column = strip * extents[1];
    std::vector<Copy> copies;
    Builder b(stmt.where);
    b.parallel(extents, [&](const Exprs& at) {
      Block body = instantiate(loop.body, loop.variables, {at[0], at[1] + first_column});
      for (size_t i = 0; i < stores.size(); ++i) {
        Store& store = *body[stores[i].position].as<Store>();
        Region region(store.buffer, stores[i].box.origin, {});
        const std::vector<int> indices = stores[i].box.inverse(loop);
        for (const int dim : {0, 1}) region.extents[indices[dim]] = extents[dim];
        region.origin[indices[1]] = region.origin[indices[1]] + first_column;
        store = {staging[strip % strips.buffers * stores.size() + i], at, store.value};
        copies.push_back({store.buffer, region});
      }
      b.append(std::move(body));
    });
    result.push_back({std::move(b.finish().front()), std::move(copies)});
    result.back().loop.as<Parallel>()->layout = strips.layout;
  }
  return result;
}

class Stager {
 public:
  Stager(Kernel& kernel, const Target& target)
      : kernel_(kernel),
        target_(target),
        lifetimes_(kernel),
        everything_(accesses(kernel.body)),
        budget_(target.shared_budget(kernel.blocks_per_unit)) {}

  // Returns whether anything changed.
  bool run() {
    for_each_team(kernel_, target_, [&](Block& body, const Team& team) {
      has_wave_stores_ = false;
      stage(body, team, false);
      if (has_wave_stores_) body.push_back(await_wave_stores(0, true, body.back().where));
    });
    return changed_;
  }

 private:
  struct Staged {
    std::vector<Strip> strips;
    int64_t buffers = 1;
    bool by_wave = false;
    bool adds = false;
  };

  void stage(Block& block, const Team& team, bool in_loop) {
    std::vector<Staged> staged;
    int64_t wave_groups = 0;
    for (Stmt& stmt : block) {
      staged.push_back(stmt.as<Parallel>() != nullptr ? plan(stmt, team, in_loop) : Staged());
      if (staged.back().by_wave) wave_groups += std::ssize(staged.back().strips);
      const int64_t before = budget_;
      int64_t after = budget_;
      for (Block* child : stmt.as<Parallel>() != nullptr ? std::vector<Block*>() : children(stmt)) {
        // Branches can have their strips in the same memory, unless waves go on draining them.
        if (stmt.as<If>() != nullptr && !has_wave_stores_ && wave_groups == 0) budget_ = before;
        stage(*child, team, in_loop || stmt.as<For>() != nullptr);
        after = std::min(after, budget_);
      }
      budget_ = after;
    }
    Builder b;
    for (size_t i = 0; i < block.size(); ++i) {
      if (staged[i].strips.empty()) {
        b.append(std::move(block[i]));
      } else {
        b.append(emit(std::move(staged[i]), wave_groups, team));
      }
    }
    block = b.finish();
  }

  Staged plan(const Stmt& stmt, const Team& team, bool in_loop) {
    const Parallel& loop = *stmt.as<Parallel>();
    const std::vector<ScatteredStore> stores = scattered_stores(loop, target_);
    int64_t element_bytes = 0;
    bool by_wave = target_.bulk_copy;
    size_t atomics = 0;
    for (const ScatteredStore& scattered : stores) {
      const Store& store = *loop.body[scattered.position].as<Store>();
      element_bytes += store.value->type.bytes();
      atomics += store.atomic ? 1 : 0;
      // The engine's writes are not ordered with other accesses.
      by_wave &= std::ranges::count(everything_, store.buffer, &Access::buffer) == (store.atomic ? 2 : 1) &&
                 (!store.atomic || is_bulk_sum(store));
    }
    if (stores.empty()) return {};
    // A wave's strips may be draining at any point of a loop.
    const int64_t taken = by_wave && in_loop ? lifetimes_.plan().bytes : lifetimes_.bytes_live_at(stmt);
    const std::optional<Strips> strips = choose_strips(loop, element_bytes, budget_ - taken);
    if (!strips || (atomics != 0 && atomics != stores.size())) return {};

    Staged staged = {cut(stmt, stores, *strips, by_wave), strips->buffers, by_wave, atomics != 0};
    const auto suits_waves = [&](const Copy& copy) {
      return can_store_by_wave(copy, strips->layout, team, staged.adds);
    };
    if (by_wave && !std::ranges::all_of(staged.strips[0].copies, suits_waves)) {
      staged = {cut(stmt, stores, *strips, false), strips->buffers, false, staged.adds};
    }
    if (staged.adds && !staged.by_wave) return {};
    // Strips of different loops may be live together, so each loop's come out of the spare memory for good.
    budget_ -= strips->buffers * element_count(strips->layout.shape()) * element_bytes;
    return staged;
  }

  // Each round of the block commits `wave_groups` groups of bulk stores.
  Block emit(Staged staged, int64_t wave_groups, const Team& team) {
    changed_ = true;
    has_wave_stores_ |= staged.by_wave;
    const Location where = staged.strips[0].loop.where;
    const auto count = std::ssize(staged.strips);
    Builder b(where);
    for (int64_t i = 0; i < count; ++i) {
      Strip& strip = staged.strips[i];
      const Layout layout = *strip.loop.as<Parallel>()->layout;
      if (staged.by_wave && (i == 0 || i >= staged.buffers)) {
        // A store must also come after the last round's, which may have had the same place.
        b.append(i == 0 ? await_wave_stores(wave_groups - count, staged.adds, where)
                        : await_wave_stores(staged.buffers - 1, true, where));
        b.instruction(Opcode::WaveBarrier);
      }
      b.append(std::move(strip.loop));
      if (staged.by_wave) {
        store_by_wave(b, kernel_, strip.copies, layout, team, staged.adds);
      } else {
        for (Copy& copy : strip.copies) b.append({std::move(copy), where});
      }
    }
    return b.finish();
  }

  Kernel& kernel_;
  const Target& target_;
  SharedLifetimes lifetimes_;
  std::vector<Access> everything_;
  int64_t budget_;
  bool changed_ = false;
  bool has_wave_stores_ = false;
};

}  // namespace

void stage_stores(Kernel& kernel, const Target& target) {
  Kernel staged = kernel;
  // The spare memory may lie in gaps that are too small to use.
  if (Stager(staged, target).run() && SharedLifetimes(staged).plan().bytes <= target.shared_bytes_per_block) {
    kernel = std::move(staged);
  }
}

}  // namespace tile
