// A matrix instruction leaves each wave with short runs of many rows, which would reach memory as partial sectors.
// Such a loop is cut into strips. Each strip is computed into shared memory and copied out from there, so that with
// bulk stores it drains while the next strip, or the next tile, is under way.
#include <algorithm>

#include "passes/memory_access.h"
#include "passes/parallel_loops.h"
#include "passes/passes.h"
#include "passes/shared_lifetimes.h"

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
    if (!box || std::ranges::count(touched, buffer, &Access::buffer) != 1) continue;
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
    if (elements * byte_size(buffer->scalar) < kSectorBytes) found.push_back({position, *box, dim});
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

Block staged(const Stmt& stmt, int64_t spare_bytes, const Target& target) {
  const Parallel& loop = *stmt.as<Parallel>();
  const std::vector<ScatteredStore> stores = scattered_stores(loop, target);
  int64_t element_bytes = 0;
  for (const ScatteredStore& store : stores)
    element_bytes += loop.body[store.position].as<Store>()->value->type.bytes();
  const std::optional<Strips> strips = stores.empty() ? std::nullopt : choose_strips(loop, element_bytes, spare_bytes);
  if (!strips) return {};

  const Shape& extents = strips->layout.shape();
  std::vector<Buffer> staging;  // by buffer, then by store
  for (int64_t i = 0; i < strips->buffers; ++i) {
    for (const ScatteredStore& store : stores) {
      const Buffer& global = loop.body[store.position].as<Store>()->buffer;
      staging.push_back(shared_tile(global->name + "_strip", global->scalar, extents, store.contiguous));
    }
  }
  Builder b(stmt.where);
  for (int64_t strip = 0; strip < strips->count; ++strip) {
    const int64_t first_column = strip * extents[1];
    Block copies;
    Block part = b.nested([&] {
      b.parallel(extents, [&](const Exprs& at) {
        Block body = instantiate(loop.body, loop.variables, {at[0], at[1] + first_column});
        for (size_t i = 0; i < stores.size(); ++i) {
          Store& store = *body[stores[i].position].as<Store>();
          Region region(store.buffer, stores[i].box.origin, {});
          const std::vector<int> indices = stores[i].box.inverse(loop);
          for (const int dim : {0, 1}) region.extents[indices[dim]] = extents[dim];
          region.origin[indices[1]] = region.origin[indices[1]] + first_column;
          store.buffer = staging[strip % strips->buffers * stores.size() + i];
          store.indices = at;
          copies.push_back({Copy{store.buffer, region}, stmt.where});
        }
        b.append(std::move(body));
      });
    });
    part[0].as<Parallel>()->layout = strips->layout;
    b.append(std::move(part));
    b.append(std::move(copies));
  }
  return b.finish();
}

}  // namespace

void stage_stores(Kernel& kernel, const Target& target) {
  // Strips of different loops may be live together, so each loop's come out of the spare memory for good.
  int64_t budget = target.shared_budget(kernel.blocks_per_unit);
  const SharedLifetimes lifetimes(kernel);
  std::unordered_map<const Stmt*, Block> replacements;
  walk(kernel.body, [&](Stmt& stmt) {
    if (stmt.as<Parallel>() == nullptr) return;
    Block strips = staged(stmt, budget - lifetimes.bytes_live_at(stmt), target);
    for (const Buffer& buffer : buffers_in(strips)) {
      if (buffer->scope == Scope::Shared && !touches(stmt, buffer)) budget -= buffer->bytes();
    }
    if (!strips.empty()) replacements[&stmt] = std::move(strips);
  });
  if (replacements.empty()) return;
  Block unstaged = kernel.body;
  rewrite(kernel.body, [&](Stmt& stmt, Block& out) {
    const auto replacement = replacements.extract(&stmt);
    if (replacement.empty()) {
      out.push_back(std::move(stmt));
    } else {
      std::ranges::move(replacement.mapped(), std::back_inserter(out));
    }
  });
  // The spare memory may lie in gaps that are too small to use.
  if (SharedLifetimes(kernel).plan().bytes > target.shared_bytes_per_block) kernel.body = std::move(unstaged);
}

}  // namespace tile
