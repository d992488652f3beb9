#include <algorithm>
#include <ranges>

#include "kernels/gemm_fusion.h"
#include "kernels/gemm_operands.h"
#include "kernels/gemm_pieces.h"
#include "kernels/gemm_schedule.h"

namespace tile {
namespace {

// Tiles start on a multiple of this.
constexpr int64_t kOriginUnit = 8;

struct Factor {
  Buffer given_b;
  Buffer b;  // the same, or a copy that suits the product
  Buffer c;
  Buffer bias;
  Activation activation = Activation::None;
};

struct Part {
  const GemmPart* given = nullptr;
  std::vector<Factor> factors;
  Expr first_column = 0;  // among those of all parts
  Expr end_tile;          // likewise, in tiles of a cluster
};

// Where a product lies in a tile of b and of the sums. A pair's are the halves of one tile.
struct Share {
  Buffer b_tile;
  Buffer sums;
  int64_t first_column = 0;
};

Expr broadcast_load(const Buffer& buffer, Exprs at) {
  at[0] = batch_in(buffer, at[0]);
  for (const int dim : {1, 2}) {
    if (is_constant(buffer->shape[dim], 1)) at[dim] = 0;
  }
  return load(buffer, at);
}

// Gives up stages for the panel, and for sums that threads have to exchange.
void make_room(GemmConfig& config, const GemmFusion& fusion, const Target& target) {
  constexpr int64_t kForBarriersAndRowSums = 2048;
  const GemmPart& first = fusion.parts.front();
  const bool exchanges = std::ranges::any_of(fusion.parts, [](const GemmPart& part) { return part.reach > 1; }) ||
                         (first.products.size() > 1 && config.swapped);
  if (target.is_sequential() || (!exchanges && !fusion.a_panel)) return;
  const int element = config.in_pieces ? kPieces * byte_size(kPieceScalar) : byte_size(first.products[0].a.scalar);
  const int64_t rows = config.swapped ? config.tile_n : config.tile_m;
  const int64_t stage = int64_t{config.tile_m + config.tile_n} * config.tile_k * element;
  const int64_t a_tile = fusion.a_panel ? rows * config.tile_k * element : 0;
  const int64_t others = kForBarriersAndRowSums + (fusion.a_panel ? fusion.a_panel->bytes() + a_tile : 0) +
                         (exchanges ? int64_t{config.tile_m} * config.tile_n * (element == 8 ? 8 : 4) : 0);
  const bool is_lean = target.dependent_launch && stage * config.stages <= target.shared_budget(2);
  const int64_t room = target.shared_budget(is_lean ? 2 : 1) - others;
  config.stages = static_cast<int>(std::clamp<int64_t>(room / (stage - a_tile), 1, config.stages));
}

class GemmWriter {
 public:
  GemmWriter(const GemmFusion& fusion, const GemmConfig& config, const Target& target, GemmProgram& result)
      : fusion_(fusion),
        config_(config),
        target_(target),
        program_(result.program),
        arguments_(result.program, result.scalars),
        first_(fusion.parts.front().products.front()),
        sides_{config.swapped},
        operand_(config.in_pieces ? kPieceScalar : multiplied_as(first_, target)),
        accumulator_(first_.a.scalar == Scalar::F64 ? Scalar::F64 : Scalar::F32),
        tile_depth_(config.tile_k * (config.in_pieces ? kPieces : 1)),
        rows_(sides_(config.tile_m, config.tile_n)[0]),
        columns_(sides_(config.tile_m, config.tile_n)[1] / std::ssize(fusion.parts.front().products)) {}

  void write() {
    const GemmProblem whole = declare_operands();
    allocate_tiles();
    GemmConfig spacing = config_;
    (config_.swapped ? spacing.tile_m : spacing.tile_n) = static_cast<int>(columns_);
    const GemmTiling tiling(config_.swapped ? transposed(whole) : whole, spacing, target_);
    const GemmSchedule schedule(program_, arguments_, tiling, spacing, shares_.front().sums);

    if (fusion_.a_panel) fusion_.fill_panel(k_);
    schedule.for_each_work(k_, [&](const GemmWork& work) {
      if (fusion_.loads) return with_given_loads(work, schedule);
      in_own_part(work, 0, [&](const Part& part, const Exprs& origin) { multiply(work, part, origin); });
      schedule.complete(k_, work, shares_.front().sums, [&] {
        in_own_part(work, 0, [&](const Part& part, const Exprs& origin) { finish(part, origin); });
      });
    });
    program_.kernels.push_back(
        {.name = format("gemm_{}_{}x{}x{}", name_of(first_.a.scalar), config_.tile_m, config_.tile_n, config_.tile_k),
         .grid = {schedule.blocks(), 1, 1},
         .threads = config_.threads,
         .cluster = schedule.cluster_size(),
         .blocks_per_unit = config_.blocks_per_unit,
         .body = k_.finish()});
  }

 private:
  // Returns the problem in which the parts lie side by side, each from the start of a cluster's tile.
  GemmProblem declare_operands() {
    OperandBuilder operands(program_, arguments_, first_.batch, target_);
    OperandBuilder weights(program_, arguments_, fusion_.pick_b ? fusion_.b_matrices : first_.batch, target_);
    const int64_t piece_depth = config_.in_pieces ? config_.tile_k : 0;
    const std::vector<OperandForm> forms = sides_(OperandForm{operand_, 2, piece_depth, config_.tile_k},
                                                  OperandForm{operand_, 1, piece_depth, config_.tile_k});
    const int64_t span = columns_ * sides_(config_.cluster_m, config_.cluster_n)[1];
    GemmProblem whole = first_;
    whole.n = 0;
    for (const GemmPart& given : fusion_.parts) {
      Part& part = parts_.emplace_back(Part{&given});
      for (const GemmProblem& product : given.products) {
        Factor& factor = part.factors.emplace_back(Factor{.activation = product.activation});
        if (fusion_.loads) continue;
        const GemmProblem p = config_.swapped ? transposed(product) : product;
        const Shape a_sizes = sides_(product.m, product.k);
        if (program_.tensors.empty() && fusion_.a_panel) {
          program_.tensors.push_back(dense_global_buffer("a", product.a.scalar, {1}));
        } else if (program_.tensors.empty()) {
          a_ = operands.readable("a", config_.swapped ? p.b : p.a, a_sizes[0], a_sizes[1], forms[0]);
        }
        const Shape b_sizes = sides_(product.k, product.n);
        factor.b = weights.readable("b", config_.swapped ? p.a : p.b, b_sizes[0], b_sizes[1], forms[1]);
        factor.given_b = program_.tensors.back();
        if (!given.epilogue) factor.c = program_.tensors.emplace_back(operands.tensor("c", p.c, p.m, p.n, true));
        if (p.bias) factor.bias = program_.tensors.emplace_back(operands.bias(*p.bias, p.m, p.n));
      }
      if (whole.n != 0) part.first_column = arguments_.size("first_column", whole.n, 0, kOriginUnit);
      whole.n += fusion_.parts.size() == 1 ? given.products[0].n : round_up(given.products[0].n, span);
      if (&given != &fusion_.parts.back()) part.end_tile = arguments_.size("end_tile", whole.n / span);
    }
    return whole;
  }

  void allocate_tiles() {
    const int64_t count = std::ssize(parts_.front().factors);
    // The host's micro-kernel reads a tile where it lies in memory, which it could not do with halves.
    const int64_t together = target_.is_sequential() ? 1 : count;
    a_tile_ = shared_buffer("a_tile", operand_, sides_(rows_, tile_depth_));
    const Scalar sums = is_integer(operand_) && !fusion_.multiply ? Scalar::I32 : accumulator_;
    for (int64_t product = 0; product < count; ++product) {
      if (product % together != 0) {
        shares_.push_back({shares_.back().b_tile, shares_.back().sums, product * columns_});
        continue;
      }
      shares_.push_back({shared_buffer("b_tile", operand_, sides_(tile_depth_, columns_ * together)),
                         fragment_buffer("sums", sums, sides_(rows_, columns_ * together))});
    }
  }

  // Calls `body` with the tile's part, and its batch, row and column in that.
  void in_own_part(const GemmWork& work, size_t from, FunctionRef<void(const Part&, const Exprs&)> body) {
    const Part& part = parts_[from];
    const auto run = [&] {
      Exprs origin = sides_(work.row, work.column);
      if (from != 0) {
        origin[1] =
            k_.let("own_column", origin[1] - part.first_column, Bounds{0, Arguments::kLargestSize, kOriginUnit});
      }
      body(part, {work.batch, origin[0], origin[1]});
    };
    if (from + 1 == parts_.size()) return run();
    k_.when(sides_(work.cluster_row, work.cluster_column)[1] < part.end_tile, run,
            [&] { in_own_part(work, from + 1, body); });
  }

  Region box(const Buffer& matrices, const Expr& batch, const Exprs& origin, const Shape& extents) const {
    return {matrices, {batch_in(matrices, batch), origin[0], origin[1]}, extents};
  }

  void load_a(const Exprs& origin, const Expr& depth) {
    const Shape extents = a_tile_->constant_shape();
    if (!fusion_.a_panel) return k_.copy(box(a_, origin[0], sides_(origin[1], depth), extents), a_tile_);
    k_.parallel(extents, [&](const Exprs& at) {
      // A panel has few rows, so there is one row of tiles unless they are lower still.
      const Expr row = (first_.m > rows_ ? origin[1] : Expr(0)) + sides_(at[0], at[1])[0];
      const Expr column = depth + sides_(at[0], at[1])[1];
      const Expr inside = row < first_.m && column < first_.k;
      k_.store(a_tile_, at,
               load(fusion_.a_panel, {row * first_.a.row_stride + column * first_.a.column_stride}, inside));
    });
  }

  void multiply(const GemmWork& work, const Part& part, const Exprs& origin) {
    const Expr matrix =
        fusion_.pick_b ? k_.let("matrix", fusion_.pick_b(origin[0]), Bounds{0, Arguments::kLargestSize}) : origin[0];
    const Shape extents = sides_(tile_depth_, columns_);
    // The host reads a weight where it lies only if no other part has its tile.
    if (target_.is_sequential() && &part != &parts_.front()) {
      for (Share& share : shares_) share.b_tile = make_buffer(*share.b_tile);
    }
    const auto load_b = [&](const Expr& depth) {
      for (const auto& [factor, share] : std::views::zip(part.factors, shares_)) {
        k_.copy(box(factor.b, matrix, sides_(depth, origin[2]), extents),
                {share.b_tile, sides_(Expr(0), Expr(share.first_column)), extents});
      }
    };
    take_steps(work.first_step, work.end_step, origin, [&](const Expr& depth) { load_a(origin, depth); }, load_b);
  }

  void with_given_loads(const GemmWork& work, const GemmSchedule& schedule) {
    ensure(!config_.in_pieces, "only operands that are read as they lie can be cut into pieces");
    in_own_part(work, 0, [&](const Part& part, const Exprs& origin) {
      const GemmLoads loads = fusion_.loads(k_, origin);
      const bool is_ragged = loads.steps.defined();
      ensure(!is_ragged || config_.sharers == 0, "blocks share only tiles with equal steps");
      k_.when(is_ragged ? loads.steps > 0 : Expr(true), [&] {
        take_steps(
            work.first_step, is_ragged ? loads.steps : work.end_step, origin,
            [&](const Expr& depth) { loads.a(k_, depth, a_tile_); },
            [&](const Expr& depth) { loads.b(k_, depth, shares_.front().b_tile); });
        schedule.complete(k_, work, shares_.front().sums, [&] { finish(part, origin); });
      });
    });
  }

  void take_steps(const Expr& first, const Expr& end, const Exprs& origin, Builder::LoopBody a, Builder::LoopBody b) {
    k_.pipelined(first, end, config_.stages, [&](const Expr& step) {
      const Expr depth = step * tile_depth_;
      for (const Builder::LoopBody load : sides_(a, b)) load(depth);
      for (const Share& share : shares_) {
        if (share.first_column != 0) continue;
        const std::vector<Buffer> tiles = sides_(a_tile_, share.b_tile);
        add_step({tiles[0], tiles[1], share.sums, depth, step > first, origin, config_.swapped ? 1 : 0});
      }
    });
  }

  void add_step(const GemmStep& step) {
    if (config_.in_pieces) return multiply_pieces(k_, step);
    if (fusion_.multiply) return fusion_.multiply(k_, step);
    k_.gemm(step.left, step.right, step.sums, {.accumulate = step.continues});
  }

  void settle(const Part& part, const Exprs& origin) {
    const auto element = [&](const Buffer& matrices, const Exprs& at, const Expr& is_wanted) {
      return load(matrices, {batch_in(matrices, origin[0]), at[0], at[1]}, is_wanted);
    };
    const Buffer& a = program_.tensors.front();
    settle_pieces(k_, shares_.front().sums, a->shape[config_.swapped ? 1 : 2], [&](const Exprs& at, const Expr& along) {
      const Exprs own = sides_(at[0], at[1]);
      Expr b;
      for (const auto& [factor, share] : std::views::zip(part.factors, shares_)) {
        const Expr column = own[1] - share.first_column;
        const Expr value = element(factor.given_b, sides_(along, origin[2] + column), column >= 0 && column < columns_);
        b = b.defined() ? select(column >= 0, value, b) : value;
      }
      return Exprs{element(a, sides_(origin[1] + own[0], along), true), b};
    });
  }

  void finish(const Part& part, const Exprs& origin) {
    if (config_.in_pieces) settle(part, origin);
    k_.parallel(sides_(rows_, columns_), [&](const Exprs& at) {
      const Exprs own = sides_(at[0], at[1]);
      const auto place = [&](const Expr& column) {
        const Exprs both = sides_(origin[1] + own[0], origin[2] + column);
        return Exprs{origin[0], both[0], both[1]};
      };
      const auto result = [&](int product, const Expr& shift) {
        const Factor& factor = part.factors[product];
        // A shift that the epilogue masks out may point anywhere.
        const Expr column =
            is_constant(shift, 0) ? own[1] : minimum(maximum(own[1] + cast(Scalar::I32, shift), 0), columns_ - 1);
        Expr sum = load(shares_[product].sums, sides_(own[0], column + shares_[product].first_column));
        if (fusion_.factor) sum = cast(accumulator_, sum) * fusion_.factor(origin[1] + own[0], origin[2] + column);
        if (factor.bias) sum = k_.let("biased", sum + cast(accumulator_, broadcast_load(factor.bias, place(column))));
        return activate(factor.activation, sum);
      };
      if (!part.given->epilogue) return k_.store(part.factors[0].c, place(own[1]), result(0, 0));
      part.given->epilogue(k_, {origin[0], origin[1] + own[0], origin[2] + own[1]}, result);
    });
  }

  const GemmFusion& fusion_;
  const GemmConfig& config_;
  const Target& target_;
  Program& program_;
  Arguments arguments_;
  const GemmProblem& first_;
  Sides sides_;
  Scalar operand_;  // of the tiles
  Scalar accumulator_;
  int64_t tile_depth_;
  // Of each product in a tile.
  int64_t rows_;
  int64_t columns_;

  Builder k_;
  Buffer a_;
  Buffer a_tile_;
  std::vector<Part> parts_;
  std::vector<Share> shares_;  // by product of a part
};

}  // namespace

GemmProblem joint_problem(const GemmFusion& fusion, const Target& target) {
  GemmProblem joint = fusion.parts.front().products.front();
  joint.n = 0;
  for (const GemmPart& part : fusion.parts) {
    joint.n += part.products.front().n * std::ssize(part.products);
    joint.width_unit = std::max(joint.width_unit, part.reach);
  }
  if (fusion.parts.front().products.size() > 1) {
    // The copy engine fills each half with whole slabs, or with eight rows for each of two blocks.
    const bool has_slabs = target.bulk_copy && byte_size(joint.b.scalar) == 2 && !is_column_major(joint.b);
    joint.width_unit = has_slabs ? 128 : 32;
  }
  // Each part starts a tile of its own, which the cost model does not see. Rounder widths are likelier to fit.
  for (const int unit : {32, 64, 128}) {
    if (fusion.parts.size() == 1 || target.is_sequential() || joint.m == 0 || joint.batch == 0) break;
    if (unit <= joint.width_unit) continue;
    const GemmConfig config = choose_gemm_config(joint, target);
    const int64_t span = config.swapped ? config.tile_m * config.cluster_m : config.tile_n * config.cluster_n;
    int64_t tiles = 0;
    for (const GemmPart& part : fusion.parts) {
      const int64_t width = part.products.front().n * std::ssize(part.products);
      if (width % unit != 0) return joint;
      tiles += ceil_div(width, span);
    }
    if (tiles == ceil_div(joint.n, span)) break;
    joint.width_unit = unit;
  }
  return joint;
}

GemmProgram build_gemm(const GemmFusion& fusion, GemmConfig config, const Target& target) {
  const bool splits = fusion.parts.front().products.front().a.scalar == Scalar::F32 && !target.is_sequential();
  if (config.in_pieces && (!splits || fusion.a_panel || fusion.pick_b)) {
    fail("in_pieces is only for float32 operands that a GPU reads from memory as they are");
  }
  make_room(config, fusion, target);
  GemmProgram result;
  GemmWriter(fusion, config, target, result).write();
  return result;
}

GemmProgram build_gemm(const GemmProblem& problem, const GemmConfig& config, const Target& target) {
  return build_gemm(GemmFusion{.parts = {{.products = {problem}}}}, config, target);
}

}  // namespace tile
