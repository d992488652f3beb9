// Registers first, then lanes by shuffles, then waves and blocks through shared memory. Every holder of a result
// combines the same values in the same order, so all end with the same bits.
#include <limits>

#include "ir/bounds.h"
#include "passes/reductions.h"
#include "passes/tile_lowering.h"

namespace tile {
namespace {

Expr identity_of(Op combine, Scalar scalar) {
  const bool extreme = combine == Op::Min || combine == Op::Max;
  if (combine == Op::Mul) return constant(scalar, 1);
  if (is_float(scalar)) return real_constant(scalar, extreme ? std::numeric_limits<double>::quiet_NaN() : -0.0);
  if (!extreme) return constant(scalar, combine == Op::And ? -1 : 0);
  if (!is_signed(scalar)) return constant(scalar, combine == Op::Min ? -1 : 0);
  return constant(scalar, combine == Op::Min ? bounds_of(scalar).max : bounds_of(scalar).min);
}

class ReduceLowering {
 public:
  ReduceLowering(const TileLowering& context, const Reduce& reduce)
      : context_(context),
        b_(context.b),
        reduce_(reduce),
        source_(*reduce.source->layout),
        result_(*reduce.destination->layout),
        plan_(reduce, context.team),
        count_(result_.size(Axis::Register)),
        totals_(local_buffer("total", plan_.scalar, {count_})),
        incoming_(local_buffer("incoming", plan_.scalar)) {}

  void run() {
    fold_registers();
    for (const int64_t mask : plan_.shuffle_masks) shuffle(mask);
    if (plan_.needs_scratch()) exchange();
    const Buffer& destination = context_.registers.of(reduce_.destination);
    for (int64_t i = 0; i < count_; ++i) {
      if (reduce_.accumulate) {
        add(destination, i, load(totals_, {i}));
      } else {
        b_.store(destination, {i}, load(totals_, {i}));
      }
    }
  }

 private:
  Expr identity() const { return identity_of(reduce_.combine, plan_.scalar); }

  void add(const Buffer& totals, int64_t i, const Expr& value) {
    b_.store(totals, {i}, apply(reduce_.combine, {cast(plan_.scalar, load(totals, {i})), value}));
  }

  void fold_registers() {
    const std::vector<int64_t> into =
        local_registers(source_, result_, {plan_.kept_dims, Shape(result_.rank(), 0)}).value();
    const Expr own = context_.thread_coordinates(source_, context_.team.thread())[reduce_.dim];
    std::vector<Exprs> terms(count_);
    for (int64_t i = 0; i < source_.size(Axis::Register); ++i) {
      const Expr inside = own + source_.coordinates(Axis::Register, i)[reduce_.dim] < source_.shape()[reduce_.dim];
      terms[into[i]].push_back(
          select(inside, cast(plan_.scalar, load(context_.registers.of(reduce_.source), {i})), identity()));
    }
    // Independent chains hide each other's latency.
    constexpr int64_t kChains = 4;
    const size_t chains = ceil_div(kChains, count_);
    for (int64_t i = 0; i < count_; ++i) {
      Exprs& row = terms[i];
      for (size_t j = chains; j < row.size(); ++j)
        row[j % chains] = b_.let("partial", apply(reduce_.combine, {row[j % chains], row[j]}));
      b_.store(totals_, {i}, row[0]);
      for (size_t j = 1; j < std::min(chains, row.size()); ++j) add(totals_, i, row[j]);
    }
  }

  void shuffle(int64_t mask) {
    for (int64_t i = 0; i < count_; ++i) {
      b_.instruction(Opcode::ShuffleXor, {load(totals_, {i}), mask}, {load(incoming_, {0})});
      add(totals_, i, load(incoming_, {0}));
    }
  }

  Exprs slot(const Expr& part, int64_t i) const {
    Exprs indices = plus(context_.thread_coordinates(result_, context_.team.thread()),
                         result_.coordinates(Axis::Register, Expr(i)));
    indices.insert(indices.begin(), part);
    return indices;
  }

  void meet() {
    if (plan_.blocks > 1) {
      b_.instruction(Opcode::ClusterBarrier, {true});
    } else {
      context_.team.synchronize(b_);
    }
  }

  void exchange() {
    const Expr thread = context_.team.thread();
    Expr speaks = equal(source_.replica(Axis::Thread, thread), 0);
    for (const int64_t mask : plan_.shuffle_masks) speaks = speaks && equal(thread / mask % 2, 0);
    Expr own_part = 0;
    for (const auto& [weight, extent] : plan_.parts) own_part = own_part * extent + thread / weight % extent;
    b_.when(speaks, [&] {
      for (int64_t i = 0; i < count_; ++i) b_.store(reduce_.scratch, slot(own_part, i), load(totals_, {i}));
    });
    meet();
    for (int64_t i = 0; i < count_; ++i) b_.store(totals_, {i}, identity());
    if (plan_.blocks > 1) return gather_from_cluster();
    for (int64_t part = 0; part < plan_.part_count(); ++part) {
      for (int64_t i = 0; i < count_; ++i) add(totals_, i, load(reduce_.scratch, slot(part, i)));
    }
  }

  // Another block's memory is slow, so the lanes that hold the same results each read some of the parts.
  void gather_from_cluster() {
    const int64_t parts = plan_.part_count();
    std::vector<int64_t> masks;
    int64_t share = plan_.blocks * parts;
    Expr reader = 0;
    for (const int64_t mask : plan_.shuffle_masks) {
      if (share % 2 != 0) break;
      share /= 2;
      masks.push_back(mask);
      reader = reader * 2 + context_.team.thread() / mask % 2;
    }
    for (int64_t turn = 0; turn < share; ++turn) {
      const Expr entry = reader * share + turn;
      for (int64_t i = 0; i < count_; ++i) {
        b_.instruction(Opcode::LoadPeer, {address_of(reduce_.scratch, slot(entry % parts, i)), entry / parts},
                       {load(incoming_, {0})});
        add(totals_, i, load(incoming_, {0}));
      }
    }
    for (const int64_t mask : masks) shuffle(mask);
    // No block may reuse its scratch, or exit, while others read it.
    meet();
  }

  const TileLowering& context_;
  Builder& b_;
  const Reduce& reduce_;
  const Layout& source_;
  const Layout& result_;
  ReductionPlan plan_;
  int64_t count_;
  Buffer totals_;
  Buffer incoming_;
};

}  // namespace

void lower_reduce(const TileLowering& context, const Reduce& reduce) { ReduceLowering(context, reduce).run(); }

}  // namespace tile
