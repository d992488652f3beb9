#include "kernels/nest.h"

#include <algorithm>
#include <map>
#include <numbers>

#include "ir/compose.h"
#include "kernels/nest_body.h"

namespace tile {
namespace {

using Kind = Nest::Kind;
using Pairing = Nest::Pairing;
using Point = NestBody::Point;
using Terms = std::vector<int>;

// A block of one thread works through tiles of about this many elements in all.
constexpr int64_t kHostBlockElements = 16384;

// Where one point of a tile lies.
struct Place {
  Exprs position;
  Expr inside;  // the nest
  Expr counts;  // whether it is inside the reduced axes
};

// A nest is run in passes over its reduced axes. Each makes the stores and reductions whose operands are known by then.
class NestKernels {
 public:
  NestKernels(const std::string& name, const Nest& nest, const NestVariant& variant, const Target& target,
              Program& program)
      : name_(name),
        nest_(nest),
        tiling_(variant.tiling),
        target_(target),
        program_(program),
        body_(nest, variant.facts, target, program),
        facts_(body_.analysis()),
        last_(static_cast<int>(nest.axes.size()) - 1),
        by_rows_(nest.axes.back().reduced) {
    for (int axis = 0; axis < last_; ++axis) {
      const bool along_rows = !facts_.reduces() || nest.axes[axis].reduced != by_rows_;
      (along_rows ? row_axes_ : outer_axes_).push_back(axis);
    }
    if (std::erase(row_axes_, tiling_.neighbour) != 0) row_axes_.push_back(tiling_.neighbour);
    assign_stages();
    if (!tiling_.split) return;
    splits_ = program.scalars.emplace_back(variable("splits", body_.index_type(), {2, 1 << 16}));
    for (const int term : terms_of(Kind::Reduce)) {
      partials_[term] = program.workspaces.emplace_back(
          dense_global_buffer("partials", scalar_of(term), {splits_, units(), line_length()}));
    }
  }

  void build() {
    if (!tiling_.split) return add_kernel(0, last_stage_);
    for (int stage = 0; stage <= last_stage_; ++stage) add_kernel(stage, stage);
  }

 private:
  Scalar scalar_of(int term) const { return nest_.terms[term].variable->type.scalar; }
  Expr index(const Expr& value) const { return cast(body_.index_type(), value); }
  int reduced_dim() const { return by_rows_ ? 1 : 0; }
  // How many reductions a tile holds side by side.
  int64_t line_length() const { return by_rows_ ? tiling_.rows : tiling_.columns; }
  bool is_paired(int term) const {
    return nest_.terms[term].pairing != Pairing::None && !tiling_.resident && !tiling_.split &&
           !target_.is_sequential();
  }
  // So many blocks lack the registers for their rows, which wait in shared memory between passes.
  bool stashes() const { return tiling_.resident && tiling_.blocks_per_unit > 2; }
  bool in_tile(int term) const { return !facts_.reduces() || facts_.varies_in_row(term); }

  Terms terms_of(Kind kind, std::optional<int> stage = std::nullopt) const {
    Terms found;
    for (int term = 0; term < std::ssize(nest_.terms); ++term) {
      if (nest_.terms[term].kind == kind && stage.value_or(stages_[term]) == stages_[term]) found.push_back(term);
    }
    return found;
  }

  void assign_stages() {
    for (int term = 0; term < std::ssize(nest_.terms); ++term) {
      int stage = 0;
      for (const int operand : facts_[term].operands) stage = std::max(stage, stages_[operand]);
      if (nest_.terms[term].kind == Kind::Reduce)
        stage = is_paired(term) ? stages_[nest_.terms[term].partner] : stage + 1;
      stages_.push_back(stage);
      follows_scan_.push_back(
          nest_.terms[term].kind == Kind::Scan ||
          std::ranges::any_of(facts_[term].operands, [&](int each) { return follows_scan_[each]; }));
      last_stage_ = std::max(last_stage_, stage);
    }
  }

  // Tiles: the kept axes are cut into units, and the reduced ones into steps.

  Expr column_tiles() const { return ceil_div(body_.extent(last_), tiling_.columns); }
  Expr row_tiles() const { return ceil_div(body_.count(row_axes_), tiling_.rows); }
  Expr outer_tiles() const { return body_.count(outer_axes_) * column_tiles(); }
  Expr units() const {
    return !facts_.reduces() ? row_tiles() * column_tiles() : by_rows_ ? row_tiles() : outer_tiles();
  }
  Expr steps() const { return by_rows_ ? outer_tiles() : row_tiles(); }

  // The first row, outer point and first column of a tile.
  std::array<Expr, 3> origin_of(const Expr& step) {
    const Expr& across = by_rows_ ? step : unit_;
    const bool wraps = facts_.reduces() ? !outer_axes_.empty() : !row_axes_.empty();
    const Expr outer = wraps ? across / column_tiles() : index(0);
    const Expr down = !facts_.reduces() ? outer : by_rows_ ? unit_ : step;
    return {k_.let("first_row", down * tiling_.rows), k_.let("outer", outer),
            k_.let("first_column", (wraps ? across % column_tiles() : across) * tiling_.columns)};
  }

  Place place_of(const Exprs& at) const {
    Exprs position(nest_.axes.size());
    const Expr row = origin_[0] + index(at[0]);
    body_.locate(row, row_axes_, position);
    const Expr column = origin_[2] + index(at[1]);
    const Expr has_row = row < body_.count(row_axes_);
    if (tiling_.resident && by_rows_ && !outer_axes_.empty()) {
      // The columns count the points of all reduced axes. Dividing whole vectors keeps their accesses wide.
      const int64_t lanes = vector_length();
      const Expr vectors = body_.extent(last_) / lanes;
      body_.locate(column / lanes / vectors, outer_axes_, position);
      position.back() = column / lanes % vectors * lanes + column % lanes;
      const Expr has_vector = column / lanes < body_.count(outer_axes_) * vectors;
      return {position, has_row && has_vector, has_vector};
    }
    body_.locate(origin_[1], outer_axes_, position);
    position.back() = column;
    const Expr has_column = column < body_.extent(last_);
    return {position, has_row && has_column, by_rows_ ? has_column : has_row};
  }

  // Fragments.

  Buffer tile_buffer(const char* name, Scalar scalar) const {
    BufferNode node = *fragment_buffer(name, scalar, {tiling_.rows, tiling_.columns});
    if (target_.is_sequential() || !facts_.reduces()) return make_buffer(std::move(node));
    const int64_t threads = tiling_.column_threads;
    const int64_t share = tiling_.columns / (threads * tiling_.cluster);
    const int64_t run = std::min(share, vector_length());
    node.spans_cluster = tiling_.cluster > 1;
    node.layout = Layout({tiling_.rows, tiling_.columns},
                         {{Axis::Register, run, 1, 1},
                          {Axis::Thread, threads, 1, run},
                          {Axis::Register, share / run, 1, run * threads},
                          {Axis::Block, tiling_.cluster, 1, share * threads},
                          {Axis::Thread, tiling_.row_threads, 0, 1},
                          {Axis::Register, tiling_.rows / tiling_.row_threads, 0, tiling_.row_threads}});
    return make_buffer(std::move(node));
  }

  // How many neighbours each thread should hold for its accesses to be as wide as they can.
  int64_t vector_length() const {
    int64_t longest = 1;
    for (int tensor = 0; tensor < std::ssize(nest_.tensors); ++tensor) {
      const BufferNode& buffer = *body_.buffer(tensor);
      int64_t length = std::min<int64_t>(buffer.alignment / byte_size(buffer.scalar), 8);
      if (!is_constant(nest_.tensors[tensor].strides.back(), 1)) continue;
      for (int dim = 0; dim < buffer.rank(); ++dim) {
        const Expr& step = dim + 1 < buffer.rank() ? buffer.strides[dim] : buffer.shape[dim];
        while (step->bounds.multiple_of % length != 0) length /= 2;
      }
      longest = std::max(longest, length);
    }
    return longest;
  }

  Buffer line_buffer(const char* name, Scalar scalar) const { return fragment_buffer(name, scalar, {line_length()}); }

  using PointBody = FunctionRef<void(Point&, const Exprs& at, const Place&)>;

  void for_tile(PointBody body) { for_points({tiling_.rows, tiling_.columns}, true, body); }

  void for_points(const Shape& extents, bool is_whole, PointBody body) {
    k_.parallel(extents, [&](const Exprs& at) {
      const Place place = place_of(at);
      Point point(body_, k_, place.position, place.inside);
      for (const auto& [term, line] : lines_) point.give(term, load(line, {at[1 - reduced_dim()]}));
      for (const auto& [term, tile] : tiles_) {
        if (is_whole) point.give(term, load(tile, at));
      }
      body(point, at, place);
    });
  }

  // Once for each reduction of the unit.
  void for_line(FunctionRef<void(Point&, const Expr& at)> body) {
    origin_ = origin_of(index(0));
    k_.parallel({line_length()}, [&](const Exprs& at) {
      const Place place = place_of(by_rows_ ? Exprs{at[0], 0} : Exprs{0, at[0]});
      const Expr inside =
          by_rows_ ? origin_[0] + index(at[0]) < body_.count(row_axes_) : place.position.back() < body_.extent(last_);
      Point point(body_, k_, place.position, inside);
      for (const auto& [term, line] : lines_) point.give(term, load(line, at));
      body(point, at[0]);
    });
  }

  // The loads behind some terms that no fragment holds yet.
  void find_loads(int term, std::vector<bool>& seen, Terms& loads) const {
    for (const int operand : facts_[term].operands) {
      if (seen[operand] || tiles_.contains(operand) || lines_.contains(operand)) continue;
      seen[operand] = true;
      if (nest_.terms[operand].kind == Kind::Load) {
        if (facts_.varies_along_last(operand) && !facts_[operand].locates) loads.push_back(operand);
      } else if (nest_.terms[operand].kind != Kind::Reduce) {
        find_loads(operand, seen, loads);
      }
    }
  }

  Exprs in_stash(const Exprs& at) const { return {at[0], at[1] % (tiling_.columns / tiling_.cluster)}; }

  // A GPU's threads stall at their first store, so they load their whole share before it.
  void load_ahead(const Terms& users) {
    if (target_.is_sequential()) return;
    std::vector<bool> seen(nest_.terms.size());
    Terms loads;
    for (const int user : users) find_loads(user, seen, loads);
    std::erase_if(loads, [&](int term) { return stages_[term] > stage_ || follows_scan_[term]; });
    if (loads.empty()) return;
    std::map<int, Buffer> loaded;
    for (const int term : loads) loaded[term] = tile_buffer("loaded", scalar_of(term));
    for_tile([&](Point& point, const Exprs& at, const Place&) {
      for (const auto& [term, tile] : loaded)
        k_.store(tile, at, stashed_.contains(term) ? load(stashed_.at(term), in_stash(at)) : point[term]);
    });
    for (const auto& [term, tile] : loaded) {
      if (!stashes() || stage_ == last_stage_ || stashed_.contains(term)) continue;
      stashed_[term] = shared_buffer("stash", tile->scalar, {tiling_.rows, tiling_.columns / tiling_.cluster});
      for_tile([&](Point&, const Exprs& at, const Place&) { k_.store(stashed_[term], in_stash(at), load(tile, at)); });
    }
    tiles_.merge(loaded);
  }

  // A check is an instruction, which would keep the accesses beside it from becoming vectors.
  void check(const Terms& checks) {
    for (const int term : checks) {
      const bool is_whole = facts_.varies_along_last(term);
      for_points({tiling_.rows, is_whole ? tiling_.columns : 1}, is_whole,
                 [&](Point& point, const Exprs&, const Place&) { point.perform(term); });
    }
  }

  // Passes.

  // What each point of a tile has gathered of one reduction.
  struct Lanes {
    Buffer values;
    Buffer counts;  // for deviations
  };

  // As accurate as those that the term sums.
  Expr exponential(int term, const Expr& x) const {
    const int operand = facts_.term_of(nest_.terms[term].value);
    const bool is_quick =
        operand >= 0 && nest_.terms[operand].kind == Kind::Compute && nest_.terms[operand].value->op == Op::FastExp2;
    return is_quick ? apply(Op::FastExp2, {x * std::numbers::log2e}) : apply(Op::Exp, {x});
  }

  void accumulate(int term, std::map<int, Lanes>& lanes, Point& point, const Exprs& at, const Expr& counts) {
    const Nest::Term& reduction = nest_.terms[term];
    const Scalar scalar = scalar_of(term);
    const Buffer& values = lanes[term].values;
    if (!is_paired(term)) {
      const Expr value = select(counts, point.evaluate(reduction.value), neutral_element(*reduction.combine, scalar));
      k_.store(values, at, tiling_.resident ? value : apply(*reduction.combine, {load(values, at), value}));
      return;
    }
    const Expr x = point.evaluate(nest_.terms[reduction.partner].value);
    const Expr before = load(lanes[reduction.partner].values, at);
    const Expr sum = load(values, at);
    const Expr one = constant(scalar, 1);
    if (reduction.pairing == Pairing::Exponentials) {
      // Minus infinity counts for nothing once the sum is rebased.
      const Expr y = k_.let("y", select(counts, x, neutral_element(Op::Max, scalar)));
      const Expr ratio =
          k_.let("ratio", select(equal(y, before), one, exponential(term, -apply(Op::Abs, {y - before}))));
      k_.store(values, at, select(y > before, apply(Op::Fma, {sum, ratio, one}), sum + ratio));
      return;
    }
    const Expr seen = k_.let("seen", load(lanes[term].counts, at));
    const Expr gap = k_.let("gap", x * seen - before);
    k_.store(values, at, select(counts && seen >= one, sum + gap / seen * (gap / (seen + one)), sum));
    k_.store(lanes[term].counts, at, select(counts, seen + one, seen));
  }

  // Each lane's sum is relative to its own maximum or mean, and has to be to the row's.
  void rebase(int term, std::map<int, Lanes>& lanes) {
    const Nest::Term& reduction = nest_.terms[term];
    const Lanes& own = lanes[term];
    k_.parallel({tiling_.rows, tiling_.columns}, [&](const Exprs& at) {
      const Expr part = load(lanes[reduction.partner].values, at);
      const Expr whole = load(lines_.at(reduction.partner), {at[1 - reduced_dim()]});
      const Expr sum = load(own.values, at);
      if (reduction.pairing == Pairing::Exponentials)
        return k_.store(own.values, at, sum * exponential(term, part - whole));
      const Expr all = by_rows_ ? body_.count(outer_axes_) * body_.extent(last_) : body_.count(row_axes_);
      const Expr seen = load(own.counts, at);
      const Expr gap = k_.let("gap", part / seen - whole / cast(scalar_of(term), all));
      k_.store(own.values, at, select(seen > constant(scalar_of(term), 0), sum + gap * gap * seen, sum));
    });
  }

  // The running totals of this step become a tile, and `carries` moves past it.
  void scan_step(int term, const Buffer& carries) {
    const Op combine = *nest_.terms[term].combine;
    const Buffer values = tile_buffer("values", scalar_of(term));
    const Buffer totals = tile_buffer("totals", scalar_of(term));
    for_tile([&](Point& point, const Exprs& at, const Place& place) {
      k_.store(
          values, at,
          select(place.counts, point.evaluate(nest_.terms[term].value), neutral_element(combine, scalar_of(term))));
    });
    scan(k_, combine, values, reduced_dim(), totals);
    k_.parallel({tiling_.rows, tiling_.columns}, [&](const Exprs& at) {
      k_.store(totals, at, apply(combine, {load(carries, {at[1 - reduced_dim()]}), load(totals, at)}));
    });
    k_.reduce(combine, values, reduced_dim(), carries, true);
    tiles_[term] = totals;
  }

  void for_steps(FunctionRef<void()> body) {
    const auto run = [&](const Expr& step) {
      origin_ = origin_of(step);
      body();
    };
    if (tiling_.resident || !facts_.reduces()) return run(index(0));
    k_.loop(tiling_.split ? share_ : index(0), steps(), tiling_.split ? splits_ : index(1), run);
    tiles_.clear();
  }

  // The same for a pass that only reads. Loading several steps at once needs no further lanes to gather into.
  void for_steps_in_batches(const Terms& users, FunctionRef<void()> body) {
    constexpr int kBatch = 4;
    k_.loop(index(0), steps(), index(kBatch), [&](const Expr& first) {
      std::vector<std::pair<decltype(origin_), decltype(tiles_)>> batch;
      for (int step = 0; step < kBatch; ++step) {
        origin_ = origin_of(first + step);
        load_ahead(users);
        batch.emplace_back(origin_, std::exchange(tiles_, {}));
      }
      for (const auto& step : batch) {
        std::tie(origin_, tiles_) = step;
        body();
      }
    });
    tiles_.clear();
  }

  Terms tile_actions(Kind kind, int stage) const {
    Terms actions = terms_of(kind, stage);
    std::erase_if(actions, [&](int term) { return !in_tile(term); });
    return actions;
  }

  void pass() {
    const Terms stores = tile_actions(Kind::Store, stage_);
    const Terms checks = tile_actions(Kind::Check, stage_);
    Terms reductions = terms_of(Kind::Reduce, stage_ + 1);
    if (stores.empty() && checks.empty() && reductions.empty()) return;

    std::map<int, Lanes> lanes;
    std::map<int, Buffer> carries;
    for (const int term : reductions) {
      lanes[term].values = tile_buffer("lanes", scalar_of(term));
      if (!tiling_.resident) k_.fill(lanes[term].values, neutral_element(*nest_.terms[term].combine, scalar_of(term)));
      if (!is_paired(term) || nest_.terms[term].pairing != Pairing::Deviations) continue;
      lanes[term].counts = tile_buffer("counts", scalar_of(term));
      k_.fill(lanes[term].counts, 0);
    }
    for (const int term : terms_of(Kind::Scan)) {
      carries[term] = line_buffer("carries", scalar_of(term));
      k_.fill(carries[term], neutral_element(*nest_.terms[term].combine, scalar_of(term)));
    }
    Terms users = stores;
    std::ranges::copy_if(reductions, std::back_inserter(users), [&](int term) { return !is_paired(term); });
    // With one run in each thread there are registers to spare, and a later load would only add its latency.
    if (tiling_.resident && tiling_.columns <= 8 * tiling_.column_threads) {
      std::ranges::copy_if(terms_of(Kind::Store), std::back_inserter(users), [&](int term) { return in_tile(term); });
    }
    const auto compute = [&] {
      for_tile([&](Point& point, const Exprs& at, const Place& place) {
        // A paired sum comes after its partner, and needs that one's old value.
        for (size_t i = reductions.size(); i-- > 0;) accumulate(reductions[i], lanes, point, at, place.counts);
        point.store(stores);
      });
    };
    const bool only_reads = stores.empty() && checks.empty() && carries.empty() && by_rows_ && outer_axes_.empty();
    if (only_reads && std::ranges::any_of(reductions, [&](int term) { return is_paired(term); }) &&
        tiling_.columns <= 8 * tiling_.column_threads) {
      for_steps_in_batches(users, compute);
    } else {
      for_steps([&] {
        load_ahead(users);
        for (const auto& [term, carry] : carries) scan_step(term, carry);
        check(checks);
        compute();
      });
    }
    for (const int term : reductions) {
      if (is_paired(term)) rebase(term, lanes);
      lines_[term] = line_buffer("total", scalar_of(term));
      k_.reduce(*nest_.terms[term].combine, lanes[term].values, reduced_dim(), lines_[term]);
      if (tiling_.split) k_.copy(lines_[term], {partials_.at(term), {share_, unit_, 0}, {line_length()}});
      // What was reduced, such as softmax's exponentials, need not be computed again.
      const int operand = facts_.term_of(nest_.terms[term].value);
      if (tiling_.resident && operand >= 0 && in_tile(operand) && !facts_[operand].locates)
        tiles_.emplace(operand, lanes[term].values);
    }
    if (stashes()) tiles_.clear();
  }

  // Finishes the reductions that earlier kernels left in parts.
  void gather_partials() {
    for (const int term : terms_of(Kind::Reduce)) {
      if (stages_[term] > stage_) continue;
      const Op combine = *nest_.terms[term].combine;
      const Buffer lanes = tile_buffer("lanes", scalar_of(term));
      const Expr neutral = neutral_element(combine, scalar_of(term));
      k_.fill(lanes, neutral);
      k_.loop(index(0), splits_, index(by_rows_ ? tiling_.columns : tiling_.rows), [&](const Expr& first) {
        k_.parallel({tiling_.rows, tiling_.columns}, [&](const Exprs& at) {
          const Expr share = first + index(at[reduced_dim()]);
          const Expr part = load(partials_.at(term), {share, unit_, at[1 - reduced_dim()]});
          k_.store(lanes, at, apply(combine, {load(lanes, at), select(share < splits_, part, neutral)}));
        });
      });
      lines_[term] = line_buffer("total", scalar_of(term));
      k_.reduce(combine, lanes, reduced_dim(), lines_[term]);
    }
  }

  // Computes once what all points of a row would, such as the reciprocal of a sum.
  void settle_lines(int first_stage) {
    std::map<int, Buffer> settled;
    for (int user = 0; user < std::ssize(nest_.terms); ++user) {
      if (!in_tile(user) && nest_.terms[user].kind != Kind::Reduce) continue;
      for (const int term : facts_[user].operands) {
        const bool is_due = stages_[term] > 0 && stages_[term] >= first_stage && stages_[term] <= stage_;
        if (is_due && !in_tile(term) && !lines_.contains(term))
          settled.emplace(term, line_buffer("line", scalar_of(term)));
      }
    }
    if (settled.empty()) return;
    for_line([&](Point& point, const Expr& at) {
      for (const auto& [term, line] : settled) k_.store(line, {at}, point[term]);
    });
    lines_.merge(settled);
  }

  void finish_lines() {
    for (const Kind kind : {Kind::Check, Kind::Store}) {
      Terms actions = terms_of(kind);
      std::erase_if(actions, [&](int term) { return in_tile(term); });
      if (actions.empty()) continue;
      const Expr is_first = equal(tiling_.split ? share_ : cluster_rank(tiling_.cluster), 0);
      for_line([&](Point& point, const Expr&) {
        k_.when(is_first, [&] {
          for (const int term : actions) point.perform(term);
        });
      });
    }
  }

  // The host scatters in one block and in order, as eager does.
  Expr units_per_block() const {
    if (!target_.is_sequential()) return index(1);
    const bool scatters = std::ranges::any_of(nest_.terms, [](const Nest::Term& term) {
      return term.kind == Kind::Store && (term.combine || !term.indices.empty());
    });
    if (scatters) return units();
    const bool is_one_tile = tiling_.resident || !facts_.reduces();
    return index(is_one_tile ? ceil_div(kHostBlockElements, int64_t{tiling_.rows} * tiling_.columns) : 1);
  }

  void add_kernel(int first_stage, int end_stage) {
    const bool has_pass = end_stage < last_stage_ || !tile_actions(Kind::Store, end_stage).empty() ||
                          !tile_actions(Kind::Check, end_stage).empty();
    const Expr sharers = tiling_.split && has_pass ? splits_ : index(1);
    const auto run_unit = [&](const Expr& unit) {
      unit_ = unit;
      lines_.clear();
      tiles_.clear();
      for (stage_ = first_stage; stage_ <= end_stage; ++stage_) {
        if (tiling_.split) gather_partials();
        settle_lines(tiling_.split ? 0 : stage_);
        pass();
      }
      if (end_stage == last_stage_) finish_lines();
    };
    const Expr block = index(block_index() / tiling_.cluster);
    share_ = k_.let("share", block % sharers);
    const Expr per_block = units_per_block();
    const Expr first_unit = k_.let("first_unit", block / sharers * per_block);
    if (is_constant(per_block, 1)) {
      run_unit(first_unit);
    } else {
      k_.loop(first_unit, minimum(first_unit + per_block, units()), index(1), run_unit);
    }
    program_.kernels.push_back({.name = first_stage == 0 ? name_ : format("{}_pass{}", name_, first_stage + 1),
                                .grid = {ceil_div(units(), per_block) * sharers * tiling_.cluster, 1, 1},
                                .threads = tiling_.row_threads * tiling_.column_threads,
                                .cluster = tiling_.cluster,
                                .blocks_per_unit = tiling_.blocks_per_unit,
                                .body = k_.finish()});
  }

  const std::string& name_;
  const Nest& nest_;
  const NestTiling& tiling_;
  const Target& target_;
  Program& program_;
  NestBody body_;
  const NestAnalysis& facts_;
  int last_;
  bool by_rows_;
  std::vector<int> row_axes_;
  std::vector<int> outer_axes_;     // those that are neither the tile's rows nor its columns
  std::vector<int> stages_;         // by term
  std::vector<bool> follows_scan_;  // likewise
  int last_stage_ = 0;
  Expr splits_;
  std::map<int, Buffer> partials_;

  // Where the kernel has got to.
  Builder k_;
  Expr unit_;
  Expr share_;
  int stage_ = 0;
  std::array<Expr, 3> origin_;
  std::map<int, Buffer> lines_;  // terms with one value for each reduction
  std::map<int, Buffer> tiles_;  // terms with one for each point
  std::map<int, Buffer> stashed_;
};

}  // namespace

Program build_nest(const std::string& name, const Nest& nest, const NestVariant& variant, const Target& target) {
  Program program;
  NestKernels(name, nest, variant, target, program).build();
  return program;
}

}  // namespace tile
