// Chooses how a nest is cut into tiles.
#include <algorithm>
#include <bit>
#include <ranges>

#include "kernels/nest_body.h"

namespace tile {
namespace {

using Kind = Nest::Kind;

constexpr int64_t kRun = 8;  // elements that a thread takes together
constexpr int64_t kPointwiseThreads = 128;
constexpr int64_t kReductionThreads = 256;
constexpr int64_t kMostThreads = 512;
constexpr int64_t kLargestCluster = 8;
constexpr int64_t kHostTile = 256;
constexpr int64_t kLongestResidentHostRow = 4096;
// Each lane adds this many values at most before the host splits a sum, which bounds its rounding error.
constexpr int64_t kMostHostSteps = 128;

int64_t power_of_two_from(int64_t value) {
  return static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(std::max<int64_t>(value, 1))));
}

// The widest of a few widths that wastes at most a quarter of a row.
int64_t fitting_width(int64_t length, int64_t widest) {
  int64_t width = widest;
  while (width > 4 && round_up(length, width) * 3 > length * 4) width /= 4;
  return width;
}

class Chooser {
 public:
  Chooser(const Nest& nest, const NestProblem& problem, const Target& target)
      : nest_(nest),
        problem_(problem),
        analysis_(nest),
        target_(target),
        last_(problem.value_of(nest, nest.axes.back().extent)) {
    for (size_t axis = 0; axis + 1 < nest.axes.size(); ++axis) {
      (nest.axes[axis].reduced ? reduced_ : kept_) *= problem.value_of(nest, nest.axes[axis].extent);
    }
  }

  bool is_empty() const { return kept_ == 0 || (last_ == 0 && !nest_.axes.back().reduced); }

  NestTiling tiling() const {
    if (!analysis_.reduces()) return pointwise();
    if (target_.is_sequential()) return nest_.axes.back().reduced ? host_rows() : host_columns();
    return nest_.axes.back().reduced ? rows() : columns();
  }

  // How many blocks should share each reduction.
  int64_t splits(const NestTiling& tiling) const {
    if (tiling.resident || !analysis_.reduces() || count(Kind::Scan) != 0) return 1;
    const bool by_rows = nest_.axes.back().reduced;
    const int64_t across = ceil_div(last_, tiling.columns);
    const int64_t blocks = by_rows ? ceil_div(kept_, tiling.rows) : kept_ * across;
    const int64_t steps = by_rows ? reduced_ * across : ceil_div(reduced_, tiling.rows);
    if (target_.is_sequential()) return std::clamp<int64_t>(ceil_div(steps, kMostHostSteps), 1, 4096);
    // A second launch costs about as much as a few steps.
    if (steps <= 4 || blocks >= 2 * int64_t{target_.units}) return 1;
    // All blocks should be resident at once, and several sums or loads take the registers of a fourth in each unit.
    const int64_t resident = int64_t{target_.units} * (count(Kind::Reduce) + loads_in_row() > 2 ? 3 : 4);
    return std::min({steps / 2, std::max<int64_t>(resident / blocks, 2), by_rows ? int64_t{1024} : 128});
  }

  NestTiling in_block(int threads) const {
    if (target_.is_sequential()) return tiling();
    return {.rows = static_cast<int>(kept_),
            .columns = static_cast<int>(round_up(reduced_ * last_, threads * kRun)),
            .column_threads = threads,
            .resident = true};
  }

 private:
  int64_t count(Kind kind) const { return std::ranges::count(nest_.terms, kind, &Nest::Term::kind); }

  int64_t loads_in_row() const {
    return std::ranges::count_if(std::views::iota(0, static_cast<int>(nest_.terms.size())), [&](int term) {
      return nest_.terms[term].kind == Kind::Load && analysis_.varies_in_row(term);
    });
  }

  NestTiling pointwise() const {
    NestTiling tiling;
    for (const Nest::Tensor& tensor : nest_.tensors) {
      const auto unit = std::ranges::find_if(tensor.strides, [](const Expr& stride) { return is_constant(stride, 1); });
      if (unit < tensor.strides.end() - 1 && !is_constant(tensor.strides.back(), 0)) {
        tiling.neighbour = static_cast<int>(unit - tensor.strides.begin());
      }
    }
    const int64_t elements = target_.is_sequential() ? kHostTile : kPointwiseThreads * kRun;
    const int64_t widest = tiling.neighbour >= 0 ? elements / 16 : 256;
    tiling.columns = static_cast<int>(nest_.axes.size() == 1 ? elements : fitting_width(last_, widest));
    tiling.rows = static_cast<int>(elements / tiling.columns);
    tiling.column_threads = target_.is_sequential() ? 1 : kPointwiseThreads;
    return tiling;
  }

  NestTiling host_rows() const {
    const bool resident = reduced_ == 1 && last_ <= kLongestResidentHostRow && count(Kind::Scan) == 0;
    const int64_t granule = std::max<int64_t>(16, power_of_two_from(last_) / 8);
    const int64_t whole = as_integer(nest_.axes.back().extent) ? last_ : round_up(last_, granule);
    const int64_t columns = std::max<int64_t>(resident ? whole : std::min(whole, kHostTile), 1);
    return {.columns = static_cast<int>(columns), .resident = resident};
  }

  NestTiling host_columns() const {
    return {.columns = static_cast<int>(std::min(power_of_two_from(last_), kHostTile))};
  }

  // The runs of a row that each thread has registers for.
  int64_t runs_per_thread() const {
    int64_t words = 0;
    for (int term = 0; term < std::ssize(nest_.terms); ++term) {
      const Nest::Term& each = nest_.terms[term];
      // What every row shares, such as a norm's weights, is only loaded for the last pass.
      if (each.kind != Kind::Load || !analysis_.varies_in_row(term)) continue;
      if (nest_.axes.size() > 1 && std::popcount(analysis_[term].axes) == 1 && each.indices.empty()) continue;
      words += byte_size(each.variable->type.scalar) > 4 ? 2 : 1;
    }
    return words <= 1 ? 4 : words <= 4 ? 2 : 1;
  }

  // As a loss does. One pass over a row then finds all that is wanted of it.
  bool only_normalises_exponentials() const {
    return analysis_.passes() == 2 && count(Kind::Reduce) == 2 &&
           std::ranges::contains(nest_.terms, Nest::Pairing::Exponentials, &Nest::Term::pairing);
  }

  // The sizes of what a row loads, for its reductions and only after them. Nothing unless all of that comes in vectors,
  // and nothing is stored before the last pass.
  std::optional<std::array<Shape, 2>> loaded_element_bytes() const {
    std::array<Shape, 2> bytes;
    std::vector<bool> is_reduced(nest_.terms.size());
    for (int term = static_cast<int>(nest_.terms.size()); term-- > 0;) {
      const Nest::Term& each = nest_.terms[term];
      if (is_reduced[term] || each.kind == Kind::Reduce) {
        for (const int operand : analysis_[term].operands) is_reduced[operand] = true;
      }
      if (each.tensor < 0 || !analysis_.varies_along_last(term)) continue;
      const Exprs& strides = nest_.tensors[each.tensor].strides;
      const auto is_whole = [&](const Expr& stride) { return problem_.value_of(nest_, stride) % kRun == 0; };
      if (!is_constant(strides.back(), 1) || !std::all_of(strides.begin(), strides.end() - 1, is_whole) ||
          problem_.alignments[each.tensor] != 16 || !each.indices.empty() || !is_constant(each.mask, 1) ||
          (each.kind == Kind::Store && analysis_[term].stage + 1 < analysis_.passes())) {
        return std::nullopt;
      }
      if (each.kind == Kind::Load) bytes[is_reduced[term] ? 0 : 1].push_back(byte_size(each.variable->type.scalar));
    }
    return bytes;
  }

  // Registers hold 16-bit rows as f32, and so too few bytes to keep memory busy while long rows are reduced. Shared
  // memory holds twice as many, in half as many blocks for each row.
  std::optional<NestTiling> stashed_rows(int64_t length) const {
    constexpr int64_t kShare = kReductionThreads * 8 * kRun;
    const int64_t cluster = power_of_two_from(ceil_div(length, kShare));
    if (2 * length <= kShare || last_ % kRun != 0 || kept_ * cluster < 4 * int64_t{target_.units} ||
        cluster > std::min<int64_t>(target_.max_cluster, kLargestCluster) || target_.shared_budget(4) <= 2 * kShare ||
        analysis_.passes() == 1 || only_normalises_exponentials() || count(Kind::Scan) != 0) {
      return std::nullopt;
    }
    const std::optional<std::array<Shape, 2>> bytes = loaded_element_bytes();
    if (!bytes || (*bytes)[0] != Shape{2}) return std::nullopt;
    const int64_t later = std::ranges::fold_left((*bytes)[1], 0, std::plus());
    if (later > 4) return std::nullopt;
    return NestTiling{.columns = static_cast<int>(round_up(length, cluster * kReductionThreads * kRun)),
                      .column_threads = kReductionThreads,
                      .cluster = static_cast<int>(cluster),
                      .blocks_per_unit = later > 2 ? 3 : 4,
                      .resident = true};
  }

  NestTiling rows() const {
    // Registers can hold a row of several axes, but a stream follows the last.
    if (const std::optional<NestTiling> stashed = stashed_rows(reduced_ * last_)) return *stashed;
    const NestTiling whole = rows_of(reduced_ * last_, count(Kind::Scan) == 0 && (reduced_ == 1 || last_ > 0));
    return whole.resident ? whole : rows_of(last_, false);
  }

  NestTiling rows_of(int64_t length, bool may_reside) const {
    const int64_t runs = std::max<int64_t>(ceil_div(length, kRun), 1);
    const int64_t roomiest = runs_per_thread();
    // Few rows leave most of the chip idle, so each is spread widely.
    const bool few = kept_ <= target_.units && runs <= kMostThreads;
    int64_t threads = std::max(std::min<int64_t>(power_of_two_from(runs), target_.wave_size),
                               power_of_two_from(ceil_div(runs, few ? 1 : roomiest)));
    const int64_t cluster = std::clamp<int64_t>(few ? 1 : threads / kReductionThreads, 1,
                                                std::min<int64_t>(target_.max_cluster, kLargestCluster));
    const bool streams = analysis_.passes() == 1 || (only_normalises_exponentials() && kept_ >= 2 * target_.units);
    const bool fits = (cluster == 1 || !streams) && threads / cluster <= kMostThreads;
    NestTiling tiling = {.resident = may_reside && fits};
    int64_t rounds = ceil_div(runs, threads);
    if (tiling.resident) {
      tiling.cluster = static_cast<int>(cluster);
    } else {
      threads = std::min(threads, kReductionThreads);
      rounds = std::min<int64_t>(ceil_div(runs, threads), count(Kind::Reduce) + loads_in_row() > 4 ? 1 : 2);
      if (count(Kind::Scan) != 0 || (streams && analysis_.passes() > 1)) rounds = 1;
    }
    tiling.columns =
        static_cast<int>(std::min(threads * rounds * kRun, runs == 1 ? power_of_two_from(length) : 1 << 30));
    tiling.column_threads = static_cast<int>(threads / tiling.cluster);
    tiling.rows = tiling.row_threads = static_cast<int>(std::max<int64_t>(kPointwiseThreads / threads, 1));
    // While one block of a unit waits for its reductions, another should be loading.
    if (tiling.column_threads == kMostThreads && roomiest == 4) tiling.blocks_per_unit = 2;
    return tiling;
  }

  NestTiling columns() const {
    const int64_t rows_per_thread = reduced_ > 1 && count(Kind::Scan) == 0 ? 2 : 1;
    const int64_t most_down = power_of_two_from(ceil_div(reduced_, rows_per_thread));
    const int64_t across =
        std::min(kReductionThreads / std::min<int64_t>(most_down, 16), power_of_two_from(ceil_div(last_, kRun)));
    const int64_t down = std::max(std::min(most_down, kReductionThreads / across), target_.wave_size / across);
    return {.rows = static_cast<int>(down * rows_per_thread),
            .columns = static_cast<int>(std::min(across * kRun, power_of_two_from(last_))),
            .row_threads = static_cast<int>(down),
            .column_threads = static_cast<int>(across),
            .resident = reduced_ <= down * rows_per_thread && count(Kind::Scan) == 0};
  }

  const Nest& nest_;
  const NestProblem& problem_;
  NestAnalysis analysis_;
  const Target& target_;
  int64_t last_;
  // The points of the other axes.
  int64_t kept_ = 1;
  int64_t reduced_ = 1;
};

}  // namespace

std::optional<NestChoice> choose_nest(const Nest& nest, const NestProblem& problem, const Target& target) {
  const Chooser chooser(nest, problem, target);
  if (chooser.is_empty()) return std::nullopt;
  NestChoice choice = {{find_facts(nest, problem, target), chooser.tiling()}, problem.parameters};
  if (const int64_t splits = chooser.splits(choice.variant.tiling); splits > 1) {
    choice.variant.tiling.split = true;
    choice.scalars.push_back(splits);
  }
  return choice;
}

NestVariant choose_nest_for_block(const Nest& nest, const NestProblem& problem, int threads, const Target& target) {
  return {find_facts(nest, problem, target), Chooser(nest, problem, target).in_block(threads)};
}

}  // namespace tile
