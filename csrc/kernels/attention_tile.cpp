#include "kernels/attention_tile.h"

#include <limits>
#include <numbers>

namespace tile {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();

// A softmax of `scale` times scores that arrive a tile at a time. A weight is exp2(score * rate - shift): one fused
// multiply-add and one exponential.
class OnlineSoftmax {
 public:
  OnlineSoftmax(Builder& k, int64_t rows, const Expr& scale)
      : k_(k),
        rows_(rows),
        scale_(scale),
        usual_rate_(k.let("usual_rate", scale * std::numbers::log2e)),
        peak_(by_row("peak")),
        rate_(by_row("rate")),
        shift_(by_row("shift")),
        excess_(by_row("excess")),
        total_(by_row("total")),
        decay_(by_row("decay")) {
    k.fill(peak_, -kInfinity);
    k.fill(excess_, 0);
    k.fill(total_, 0);
  }

  // Turns scores into weights, relative to the highest score so far.
  void update(const Buffer& scores) const {
    k_.copy(peak_, decay_);
    k_.reduce(Op::Max, scores, 1, peak_, true);
    k_.parallel({rows_}, [&](const Exprs& row) { follow_peak(row); });
    k_.parallel(scores->constant_shape(),
                [&](const Exprs& at) { k_.store(scores, at, exp2(exponent(load(scores, at), {at[0]}))); });
    k_.reduce(Op::Add, scores, 1, total_, true);
  }

  // What the last update multiplied earlier weights by.
  Expr decay(const Expr& row) const { return load(decay_, {row}); }

  struct Denominator {
    Expr inverse;  // zero for a row with no weight
    Expr log;
    Expr log_remainder;
  };

  // `sink` is one more scaled score, or absent.
  Denominator denominator(const Expr& row, const Expr& sink) const {
    const Expr own_peak = k_.let("own_peak", load(peak_, {row}) * scale_);
    const Expr peak = k_.let("top", finite(sink.defined() ? maximum(own_peak, sink) : own_peak));
    const auto relative = [&](const Expr& score) { return (score - peak) * std::numbers::log2e; };
    const Expr share = k_.let("share", exp2(relative(own_peak) - load(excess_, {row})));
    const Expr keys = load(total_, {row}) * share;
    const Expr total = k_.let("total", sink.defined() ? keys + exp2(relative(sink)) : keys);
    const Expr rest = k_.let("rest", apply(Op::FastLog2, {total}) * std::numbers::ln2);
    const Expr log = k_.let("lse", peak + rest);
    const Expr is_empty = equal(total, 0);
    return {select(is_empty, 0, apply(Op::FastDiv, {share, total})), log, select(is_empty, 0, peak - log + rest)};
  }

 private:
  static Expr exp2(const Expr& x) { return apply(Op::FastExp2, {x}); }
  static Expr finite(const Expr& peak) { return select(equal(peak, -kInfinity), 0, peak); }

  Buffer by_row(const char* name) const { return fragment_buffer(name, Scalar::F32, {rows_}); }

  Expr exponent(const Expr& score, const Exprs& row) const {
    return apply(Op::Fma, {score, load(rate_, row), -load(shift_, row)});
  }

  void follow_peak(const Exprs& row) const {
    // Beyond this, rounding the shift could overflow a weight. A power of two as the rate needs no rounding, and does
    // no harm, as scores so large are not known to within one.
    constexpr double kHuge = 0x1p22;
    constexpr int kExponentBits = 0x7F800000;
    const Expr exact_rate = bitcast(Scalar::F32, apply(Op::And, {bitcast(Scalar::I32, usual_rate_), kExponentBits}));
    const Expr peak = k_.let("top", finite(load(peak_, row)));
    k_.store(rate_, row, select(apply(Op::Abs, {peak * usual_rate_}) > kHuge, exact_rate, usual_rate_));
    k_.store(shift_, row, peak * load(rate_, row));
    k_.store(decay_, row, exp2(exponent(load(decay_, row), row) - load(excess_, row)));
    k_.store(excess_, row, exponent(peak, row));
    k_.store(total_, row, load(total_, row) * load(decay_, row));
  }

  Builder& k_;
  int64_t rows_;
  Expr scale_;
  Expr usual_rate_;
  Buffer peak_;
  Buffer rate_;
  Buffer shift_;
  Buffer excess_;  // the exponent of the peak's own weight
  Buffer total_;
  Buffer decay_;
};

class Attention {
 public:
  Attention(Builder& k, Scalar scalar, const AttentionConfig& config, const AttentionHooks& hooks,
            const QueryTile& tile)
      : k_(k),
        config_(config),
        hooks_(hooks),
        tile_(tile),
        queries_((config.holds_own ? fragment_buffer : shared_buffer)("queries", scalar,
                                                                      {config.tile_queries, config.tile_width})),
        keys_(shared_buffer("keys", scalar, {config.tile_keys, config.tile_width})),
        values_(tile.load_values ? shared_buffer("values", scalar, {config.tile_keys, config.tile_value_width})
                                 : keys_),
        scores_(fragment_buffer("scores", Scalar::F32, {config.tile_queries, config.tile_keys})),
        weights_(fragment_buffer("weights", scalar, {config.tile_queries, config.tile_keys})),
        sums_(fragment_buffer("sums", Scalar::F32, {config.tile_queries, config.tile_value_width})),
        softmax_(k, config.tile_queries, hooks.score_mod ? real_constant(Scalar::F32, 1) : hooks.scale) {}

  void step_by_step() const {
    tile_.load_queries(k_, queries_);
    k_.fill(sums_, 0);
    k_.pipelined(0, tile_.visits.count, config_.stages, [&](const Expr& step) {
      const Visit visit = tile_.visits.at(k_, step);
      tile_.load_keys(k_, visit.first, keys_);
      multiply_keys();
      weigh(visit);
      k_.copy(scores_, weights_);
      decay_sums();
      multiply_values(visit);
    });
  }

  // The softmax of one step runs while the matrix unit multiplies the values of the step before.
  void overlapped() const {
    const Visit first = tile_.visits.at(k_, 0);
    const Expr last = k_.let("last", maximum(tile_.visits.count - 1, 0));
    tile_.load_keys(k_, first.first, keys_);
    tile_.load_queries(k_, queries_);
    multiply_keys();
    k_.fill(sums_, 0);
    k_.await_gemm(scores_);
    weigh(first);
    k_.copy(scores_, weights_);
    k_.pipelined(1, tile_.visits.count, config_.stages, [&](const Expr& step) {
      const Visit before = tile_.visits.at(k_, step - 1);
      const Visit visit = tile_.visits.at(k_, step);
      tile_.load_keys(k_, visit.first, keys_);
      multiply_keys();
      decay_sums();
      multiply_values(before);
      k_.await_gemm(scores_);
      weigh(visit);
      k_.await_gemm(sums_);
      k_.copy(scores_, weights_);
    });
    decay_sums();
    multiply_values(tile_.visits.at(k_, last));
    k_.await_gemm(sums_);
  }

  void finish() const {
    const Buffer factor = fragment_buffer("factor", Scalar::F32, {config_.tile_queries});
    k_.parallel({config_.tile_queries}, [&](const Exprs& row) {
      const auto [inverse, log, remainder] =
          softmax_.denominator(row[0], hooks_.sink ? hooks_.sink(k_, tile_.index(row[0], 0).head) : Expr());
      k_.store(factor, row, hooks_.keeps ? inverse * hooks_.kept_factor : inverse);
      if (tile_.store_lse) tile_.store_lse(k_, row[0], log, remainder);
    });
    k_.parallel(sums_->constant_shape(),
                [&](const Exprs& at) { tile_.store(k_, at[0], at[1], load(sums_, at) * load(factor, {at[0]})); });
  }

 private:
  void multiply_keys() const {
    k_.gemm(queries_, keys_, scores_, {.transpose_b = true, .accumulate = false, .async = config_.overlap});
  }

  void multiply_values(const Visit& visit) const {
    if (tile_.load_values) tile_.load_values(k_, visit.first, values_);
    k_.gemm(weights_, {values_, {0, 0}, {config_.tile_keys, config_.tile_value_width}}, sums_,
            {.async = config_.overlap});
  }

  void map_scores(const Visit& visit, FunctionRef<Expr(const ScoreIndex&, const Expr&)> map) const {
    k_.parallel(scores_->constant_shape(), [&](const Exprs& at) {
      k_.store(scores_, at, map(tile_.index(at[0], visit.first + at[1]), load(scores_, at)));
    });
  }

  void weigh(const Visit& visit) const {
    if (hooks_.score_mod) {
      map_scores(visit, [&](const ScoreIndex& index, const Expr& score) {
        return hooks_.score_mod(k_, index, score * hooks_.scale);
      });
    }
    k_.when(visit.is_partial, [&] {
      map_scores(visit, [&](const ScoreIndex& index, const Expr& score) {
        return select(is_seen(k_, hooks_, index), score, -kInfinity);
      });
    });
    softmax_.update(scores_);
    if (hooks_.keeps) {
      map_scores(visit, [&](const ScoreIndex& index, const Expr& weight) {
        return select(hooks_.keeps(k_, index), weight, 0);
      });
    }
  }

  void decay_sums() const {
    k_.parallel(sums_->constant_shape(),
                [&](const Exprs& at) { k_.store(sums_, at, load(sums_, at) * softmax_.decay(at[0])); });
  }

  Builder& k_;
  const AttentionConfig& config_;
  const AttentionHooks& hooks_;
  const QueryTile& tile_;
  Buffer queries_;
  Buffer keys_;
  Buffer values_;
  Buffer scores_;
  Buffer weights_;
  Buffer sums_;
  OnlineSoftmax softmax_;
};

}  // namespace

void attend(Builder& k, Scalar scalar, const AttentionConfig& config, const AttentionHooks& hooks,
            const QueryTile& tile) {
  ensure(!config.overlap || tile.load_values, "values that outlast their step have a tile of their own");
  const Attention attention(k, scalar, config, hooks, tile);
  if (config.overlap) {
    attention.overlapped();
  } else {
    attention.step_by_step();
  }
  attention.finish();
}

}  // namespace tile
