// The standard layouts, and how two layouts relate; declared in layout.h.
#include <algorithm>

#include "layout/layout.h"

namespace tile {
namespace {

constexpr int64_t kLineBytes = 128;  // one word from each bank of shared memory

struct Share {
  Shape threads;  // along each dimension, innermost first
  int64_t registers = 1;
};

// Deals `threads` to the dimensions from `level` on so that each thread holds the fewest runs. Among equals, inner
// dimensions get the most.
Share share_out(const Shape& runs, size_t level, int64_t threads) {
  if (level == runs.size()) return {};
  Share best{{}, 0};
  for (int64_t here = threads; here >= 1; --here) {
    const bool idles_half = here >= 2 * runs[level] && here > 1;
    if (threads % here != 0 || idles_half) continue;
    Share share = share_out(runs, level + 1, threads / here);
    share.threads.insert(share.threads.begin(), here);
    share.registers *= ceil_div(runs[level], here);
    if (best.registers == 0 || share.registers < best.registers) best = share;
  }
  return best;
}

Shape sum(Shape a, const Shape& b) {
  for (size_t i = 0; i < a.size(); ++i) a[i] += b[i];
  return a;
}

Shape picked(const Shape& loop_coordinates, const Indexing& indexing) {
  Shape result;
  for (const int dim : indexing.dims) result.push_back(dim == Digit::kReplica ? 0 : loop_coordinates[dim]);
  return result;
}

}  // namespace

Layout spread(const Shape& shape, const std::vector<int>& order, int64_t run, int64_t threads, int64_t blocks) {
  if (order.empty()) return {shape, {{Axis::Thread, threads}, {Axis::Block, blocks}}};
  Shape runs;
  for (const int dim : order) runs.push_back(runs.empty() ? ceil_div(shape[dim], run * blocks) : shape[dim]);
  const Share share = share_out(runs, 0, threads);
  std::vector<Digit> digits = {{Axis::Register, run, order[0], 1}};
  for (size_t level = 0; level < order.size(); ++level) {
    const int64_t unit = level == 0 ? run : 1;
    const int64_t here = share.threads[level];
    const int64_t rounds = ceil_div(runs[level], here);
    digits.push_back({Axis::Thread, here, order[level], unit});
    digits.push_back({Axis::Register, rounds, order[level], unit * here});
    if (level == 0) digits.push_back({Axis::Block, blocks, order[level], unit * here * rounds});
  }
  digits.push_back({Axis::Thread, threads / element_count(share.threads)});
  return {shape, digits};
}

Layout swizzled_slabs(const Shape& shape, const std::vector<int>& order, int64_t element_bytes) {
  constexpr int64_t kRowsPerPattern = 8;
  constexpr int64_t kChunkBytes = 16;
  if (order.size() < 2 || shape[order[1]] % kRowsPerPattern != 0) return Layout::dense(shape, order);
  for (int64_t row_bytes = kLineBytes; row_bytes > kChunkBytes; row_bytes /= 2) {
    const int64_t width = row_bytes / element_bytes;
    if (shape[order[0]] % width != 0) continue;
    std::vector<Digit> digits = {{Axis::Offset, width, order[0], 1},
                                 {Axis::Offset, shape[order[1]], order[1], 1},
                                 {Axis::Offset, shape[order[0]] / width, order[0], width}};
    for (size_t level = 2; level < order.size(); ++level) {
      digits.push_back({Axis::Offset, shape[order[level]], order[level], 1});
    }
    return {shape, digits, {kChunkBytes / element_bytes, row_bytes / kChunkBytes, kLineBytes / element_bytes}};
  }
  return Layout::dense(shape, order);
}

std::optional<std::vector<int64_t>> local_registers(const Layout& loop, const Layout& tile, const Indexing& indexing) {
  // Coordinates are a sum over the axes, so the axes can be matched one at a time.
  for (const Axis axis : {Axis::Thread, Axis::Block}) {
    const int64_t count = std::max(loop.size(axis), tile.size(axis));
    for (int64_t index = 0; index < count; ++index) {
      if (picked(loop.coordinates(axis, index), indexing) != tile.coordinates(axis, index)) return std::nullopt;
    }
  }
  std::vector<int64_t> registers;
  for (int64_t index = 0; index < loop.size(Axis::Register); ++index) {
    const Shape wanted = sum(picked(loop.coordinates(Axis::Register, index), indexing), indexing.offsets);
    const int64_t holder = tile.index(Axis::Register, wanted);
    if (holder < 0 || tile.coordinates(Axis::Register, holder) != wanted) return std::nullopt;
    registers.push_back(holder);
  }
  return registers;
}

}  // namespace tile
