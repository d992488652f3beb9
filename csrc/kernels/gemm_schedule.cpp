#include "kernels/gemm_schedule.h"

#include <algorithm>
#include <cmath>

namespace tile {
namespace {

constexpr Bounds kNatural = {0, Arguments::kLargestSize};
// Partial sums are stored in columns of this width, which a wave writes as one contiguous piece.
constexpr int64_t kSlotWidth = 8;

// A cluster's width over its height.
constexpr double kTallAspect = 0.65;
// Tiles start on 16 bytes at least.
constexpr int64_t kOriginUnit = 8;

}  // namespace

int partial_sums_read_together(const GemmConfig& config) {
  constexpr int kRegistersToSpare = 64;
  constexpr int kMostTogether = 8;
  return std::clamp(kRegistersToSpare * config.threads / (config.tile_m * config.tile_n), 1, kMostTogether);
}

GemmTiling::GemmTiling(const GemmProblem& problem, const GemmConfig& config, const Target& target)
    : rows(ceil_div(problem.m, int64_t{config.tile_m} * config.cluster_m)),
      columns(ceil_div(problem.n, int64_t{config.tile_n} * config.cluster_n)),
      tiles(problem.batch * rows * columns),
      steps(std::max<int64_t>(ceil_div(problem.k, config.tile_k), 1)),
      resident(std::max(target.units * config.blocks_per_unit / (config.cluster_m * config.cluster_n), 1)),
      dies(config.sharers == 0 ? target.dies : 1) {
  if (config.sharers != 0) {
    shared_tiles = tiles % resident;
    sharers = std::clamp<int64_t>(config.sharers, shared_tiles, std::min(resident, shared_tiles * steps));
  }
  if (target.bulk_copy && config.sharers == 0) {
    last_row = std::max<int64_t>(round_up(problem.m, kOriginUnit) - config.tile_m, 0);
    last_column = std::max<int64_t>(round_up(problem.n, kOriginUnit) - config.tile_n, 0);
  }
  // The host's thread pool balances blocks by itself.
  clusters = target.is_sequential() ? tiles : std::max(std::min(tiles, resident), sharers);
  // A block that stays would hold the registers that operands pass through, and much else, all through its epilogue.
  constexpr int64_t kMostBlocks = int64_t{1} << 21;
  persistent = !target.loads_operands_plainly() || config.sharers != 0 || tiles > kMostBlocks;
  // A wave of tiles reads the least when it covers a square.
  const double aspect = static_cast<double>(config.tile_n * config.cluster_n) / (config.tile_m * config.cluster_m);
  const double square = std::sqrt(static_cast<double>(ceil_div(clusters, dies)) * aspect);
  band_height = ceil_div(rows, std::max<int64_t>(std::llround(static_cast<double>(rows) / square), 1));
  // Neighbouring clusters merge their requests, so tall ones go side by side, where the cache can hold all of b.
  constexpr int64_t kSurelyCachedBytes = int64_t{16} << 20;
  const bool keeps_b = tiles <= resident || problem.n * problem.k * byte_size(problem.b.scalar) <= kSurelyCachedBytes;
  if (config.cluster_m > 1 && aspect <= kTallAspect && rows > 2 && keeps_b) band_height = 1;
}

GemmSchedule::GemmSchedule(Program& program, Arguments& arguments, const GemmTiling& tiling, const GemmConfig& config,
                           const Buffer& sums)
    : config_(config), dies_(tiling.dies), persistent_(tiling.persistent) {
  const int64_t height = tiling.band_height;
  tiles_ = arguments.size("tiles", tiling.tiles);
  clusters_ = arguments.size("clusters", tiling.clusters);
  per_batch_ = arguments.divisor("tiles_per_batch", tiling.rows * tiling.columns);
  per_band_ = arguments.divisor("tiles_per_band", height * tiling.columns);
  band_height_ = arguments.divisor("band_height", height);
  last_band_height_ = arguments.divisor("last_band_height", std::max<int64_t>(tiling.rows % height, 1));
  full_bands_ = arguments.size("full_bands", tiling.rows / height);
  steps_ = arguments.divisor("steps", tiling.steps);
  if (tiling.last_row && tiling.last_column) {
    last_row_ = arguments.size("last_row", *tiling.last_row, 0, kOriginUnit);
    last_column_ = arguments.size("last_column", *tiling.last_column, 0, kOriginUnit);
  }
  if (config.sharers == 0) return;

  const int64_t sharers = std::max<int64_t>(tiling.sharers, 1);
  round_ = arguments.divisor("round", tiling.clusters);
  sharers_ = arguments.divisor("sharers", sharers);
  shared_tiles_ = arguments.size("shared_tiles", tiling.shared_tiles, 0);
  share_ = arguments.size("share", tiling.shared_tiles * tiling.steps / sharers, 0);
  share_rest_ = arguments.size("share_rest", tiling.shared_tiles * tiling.steps % sharers, 0);
  // Constant, so that no access to the workspaces needs a guard.
  resident_ = tiling.resident;
  const Shape shape = sums->constant_shape();
  together_ = partial_sums_read_together(
      {.tile_m = static_cast<int>(shape[0]), .tile_n = static_cast<int>(shape[1]), .threads = config.threads});
  const int64_t slots = (resident_ + together_) * cluster_size();
  partial_sums_ = program.workspaces.emplace_back(
      dense_global_buffer("partial_sums", sums->scalar, {slots, ceil_div(shape[1], kSlotWidth), shape[0], kSlotWidth}));
  flags_ = program.workspaces.emplace_back(dense_global_buffer("flags", Scalar::I64, {slots}));
  nonce_ = program.nonce = data_variable("nonce", Scalar::I64);
}

Expr GemmSchedule::share_start(Builder& b, const Expr& cluster) const {
  const Expr sharer = minimum(cluster, sharers_.value);
  return b.let("share_start", sharer * share_ + sharers_.divide(b, sharer * share_rest_).first, kNatural);
}

GemmWork GemmSchedule::place(Builder& b, const Expr& tile, const Expr& first_step, const Expr& end_step) const {
  const auto [batch, in_batch] = per_batch_.divide(b, tile);
  const auto [band, in_band] = per_band_.divide(b, in_batch);
  const auto [column, in_column] = select(band < full_bands_, band_height_, last_band_height_).divide(b, in_band);
  const Expr row = band * band_height_.value + in_column;
  const Expr rank = cluster_rank(cluster_size());
  const auto origin = [&](const char* name, const Expr& start, const Expr& last) {
    return b.let(name, last.defined() ? minimum(start, last) : start);
  };
  return {tile,
          batch,
          origin("row", (row * config_.cluster_m + rank % config_.cluster_m) * config_.tile_m, last_row_),
          origin("column", (column * config_.cluster_n + rank / config_.cluster_m) * config_.tile_n, last_column_),
          first_step,
          end_step,
          row,
          column};
}

void GemmSchedule::for_each_work(Builder& b, FunctionRef<void(const GemmWork&)> body) const {
  const Expr& steps = steps_.value;
  if (!persistent_) return body(place(b, grouped_by_die(b, own_cluster(), tiles_, dies_), 0, steps));
  if (config_.sharers == 0) {
    const Expr own = grouped_by_die(b, own_cluster(), clusters_, dies_);
    b.loop(own, tiles_, clusters_, [&](const Expr& tile) { body(place(b, tile, 0, steps)); });
    return;
  }
  // A share touches at most two tiles. The later goes first: others may be waiting for it, and it waits for nobody.
  const Expr start = share_start(b, own_cluster());
  const Expr end = share_start(b, own_cluster() + 1);
  const Expr last_shared = steps_.divide(b, maximum(end - 1, 0)).first;
  const Expr pieces =
      b.let("pieces", select(start < end, last_shared - steps_.divide(b, start).first + 1, 0), Bounds{0, 2});
  const Expr whole = round_.divide(b, tiles_ - shared_tiles_).first;
  b.loop(0, pieces + whole, 1, [&](const Expr& item) {
    const Expr is_piece = item < pieces;
    const Expr tile =
        b.let("tile", select(is_piece, last_shared - item, shared_tiles_ + (item - pieces) * clusters_ + own_cluster()),
              kNatural);
    const Expr before = select(is_piece, tile, 0) * steps;
    const Expr first_step = b.let("first_step", select(is_piece, maximum(start - before, 0), 0), kNatural);
    const Expr end_step = b.let("end_step", select(is_piece, minimum(end - before, steps), steps), kNatural);
    body(place(b, tile, first_step, end_step));
  });
}

Exprs GemmSchedule::slot(const Expr& cluster, const Exprs& element) const {
  return {cluster * cluster_size() + cluster_rank(cluster_size()), element[1] / kSlotWidth, element[0],
          element[1] % kSlotWidth};
}

Expr GemmSchedule::flag(const Expr& cluster) const { return address_of(flags_, {slot(cluster, {0, 0})[0]}); }

Expr GemmSchedule::as_sharer(Builder& b, const Expr& cluster) const {
  return b.let("sharer", cluster, Bounds{0, resident_ - 1});
}

void GemmSchedule::hand_on(Builder& b, const Buffer& sums) const {
  const Expr own = as_sharer(b, own_cluster());
  b.parallel(sums->constant_shape(), [&](const Exprs& at) { b.store(partial_sums_, slot(own, at), load(sums, at)); });
  b.instruction(Opcode::Barrier, {0, config_.threads});
  b.when(equal(thread_index(config_.threads), 0), [&] { b.instruction(Opcode::Signal, {flag(own), nonce_}); });
}

void GemmSchedule::collect(Builder& b, const GemmWork& work, const Buffer& sums) const {
  // The cluster whose share holds the tile's first step, in terms that stay within 32 bits.
  const Expr scaled = work.tile * sharers_.value;
  const Expr tiles = maximum(shared_tiles_, 1);
  const Expr first =
      b.let("first_sharer",
            scaled / tiles + (scaled % tiles * steps_.value + sharers_.value - 1) / (tiles * steps_.value), kNatural);
  b.loop(first + thread_index(config_.threads), own_cluster(), config_.threads,
         [&](const Expr& other) { b.instruction(Opcode::AwaitSignal, {flag(other), nonce_}); });
  b.instruction(Opcode::Barrier, {0, config_.threads});
  b.loop(first, own_cluster(), together_, [&](const Expr& next) {
    const Expr other = as_sharer(b, next);
    b.parallel(sums->constant_shape(), [&](const Exprs& at) {
      Expr total = load(sums, at);
      for (int i = 0; i < together_; ++i) {
        total = total + load(partial_sums_, slot(other + i, at), i == 0 ? Expr(true) : other + i < own_cluster());
      }
      b.store(sums, at, total);
    });
  });
}

void GemmSchedule::complete(Builder& b, const GemmWork& work, const Buffer& sums, Builder::Body store) const {
  b.when(
      work.end_step < steps_.value, [&] { hand_on(b, sums); },
      [&] {
        b.when(work.first_step > 0, [&] { collect(b, work, sums); });
        store();
      });
}

}  // namespace tile
