// The two passes of torch.ops.tile.cross_entropy. A row's loss is the sum of share * -log(softmax) over its classes.
// The target's class has a hard share, and with smoothing or probabilities as targets every class has a soft one.
#include <numeric>

#include "graph/lowering.h"

namespace tile::graph {
namespace {

enum class Reduction : uint8_t { None, Mean, Sum };

// Positions in both schemas.
enum Position : uint8_t { kLogits, kTargets, kWeights, kIgnored, kReduction, kSmoothing, kOwnArguments };

Expr times(Tracer& /*t*/, const Exprs& v) { return v[0] * v[1]; }

class Loss {
 public:
  // The logits may be those of only some of the `classes`.
  Loss(Lowering& l, const std::optional<Size>& classes)
      : l_(l),
        math_(math_type(l[l.tensor(kLogits)].scalar)),
        x_(l.converted(math_, l.tensor(kLogits))),
        dim_(l[x_].rank() == 1 ? 0 : 1),
        rows_(l[x_].sizes),
        classes_(classes.value_or(rows_[dim_])),
        smoothing_(l.real(kSmoothing)),
        reduction_(static_cast<Reduction>(l.integer(kReduction))) {
    rows_[dim_] = 1;
    if (!has_probabilities()) targets_ = l.reshape(l.tensor(kTargets), rows_);
  }

  void define_forward() const {
    const SoftmaxParts parts = softmax_parts(l_, x_, {dim_}, false);
    const ValueId log_total =
        l_.zip(math_, {parts.total}, [](Tracer&, const Exprs& v) { return apply(Op::Log, {v[0]}); });
    std::optional<ValueId> soft_loss;
    if (const std::optional<ValueId> shares = soft_shares()) {
      const auto term = [](Tracer&, const Exprs& v) { return (v[1] - v[0]) * v[2]; };
      soft_loss = sum_of(l_, l_.zip(math_, {parts.shifted, log_total, *shares}, term), {dim_});
    }
    ValueId losses = soft_loss.value_or(x_);
    ValueId counts = l_.map(math_, rows_, [math = math_](Tracer&, const Indices&) { return constant(math, 1); });
    if (targets_) {
      counts = by_target([](Tracer&, const Indices&, const Expr& weight) { return weight; });
      losses = by_target(
          [=, x = x_, peak = parts.peak, hard = 1 - smoothing_](Tracer& t, const Indices& chosen, const Expr& weight) {
            const Expr loss = (t.read(log_total, chosen) - (t.read(x, chosen) - t.read(peak, chosen))) * weight;
            return soft_loss ? loss * hard + t.read(*soft_loss, chosen) : loss;
          });
    }
    l_.define(1, parts.peak);
    l_.define(2, log_total);
    if (reduction_ == Reduction::None) return l_.define(0, losses);
    Dims all(rows_.size());
    std::iota(all.begin(), all.end(), 0);
    const ValueId loss = sum_of(l_, losses, all);
    if (reduction_ == Reduction::Sum) return l_.define(0, loss);
    const ValueId count = sum_of(l_, counts, all);
    l_.define(0, l_.zip(math_, {loss, count}, [](Tracer&, const Exprs& v) { return v[0] / v[1]; }));
    l_.define(3, count);
  }

  // The further arguments are the loss's gradient, the forward pass's other three results, and the first class.
  void define_backward() const {
    const ValueId given = l_.tensor(kOwnArguments);
    ValueId change = l_.converted(math_, reduction_ == Reduction::None ? l_.reshape(given, rows_) : given);
    if (reduction_ == Reduction::Mean) {
      change =
          l_.zip(math_, {change, l_.tensor(kOwnArguments + 3)}, [](Tracer&, const Exprs& v) { return v[0] / v[1]; });
    }
    const ValueId odds =
        exponentials(l_, l_.zip(math_, {x_, l_.tensor(kOwnArguments + 1), l_.tensor(kOwnArguments + 2)},
                                [](Tracer&, const Exprs& v) { return v[0] - v[1] - v[2]; }));
    const std::optional<ValueId> shares = soft_shares();
    std::optional<ValueId> soft_total;
    if (shares && (has_probabilities() || l_.has(kWeights))) soft_total = sum_of(l_, *shares, {dim_});
    l_.define(0, [=, targets = targets_, weights = l_.optional_tensor(kWeights), ignored = l_.integer(kIgnored),
                  first = l_.size(kOwnArguments + 4), smoothing = smoothing_, dim = dim_,
                  math = math_](Tracer& t, const Indices& at) {
      Expr share = shares ? t.read(*shares, at) : zero(math);
      Expr total = soft_total ? t.read(*soft_total, at) : real_constant(math, smoothing);
      Expr counts = true;
      if (targets) {
        // The forward pass has checked them.
        const Expr target = convert(Scalar::I64, t.read(*targets, at));
        counts = t.let(!equal(target, constant(Scalar::I64, ignored)));
        Expr hard = real_constant(math, 1 - smoothing);
        if (weights)
          hard = t.let(hard * convert(math, t.read(*weights, {t.index(target, t.layout(*weights).sizes[0])})));
        const Expr own = t.let(cast(Scalar::I32, target - t.size(first)));
        const Expr is_target = equal(own, cast(Scalar::I32, t.value(at[dim])));
        share = shares ? share + select(is_target, hard, zero(math)) : select(is_target, hard, zero(math));
        total = total + hard;
      }
      return (t.read(odds, at) * total - share) * t.let(select(counts, t.read(change, at), zero(math)));
    });
  }

 private:
  bool has_probabilities() const { return is_float(l_[l_.tensor(kTargets)].scalar); }

  // They broadcast to the logits, and have their classes.
  std::optional<ValueId> soft_shares() const {
    if (smoothing_ == 0 && !has_probabilities()) return std::nullopt;
    Sizes along(rows_.size(), 1);
    along[dim_] = l_[x_].sizes[dim_];
    ValueId shares =
        l_.map(math_, along, [math = math_, smoothing = smoothing_, classes = classes_](Tracer& t, const Indices&) {
          return real_constant(math, smoothing) / convert(math, t.size(classes));
        });
    if (has_probabilities()) {
      shares = l_.zip(math_, {l_.tensor(kTargets), shares},
                      [kept = 1 - smoothing_](Tracer&, const Exprs& v) { return v[0] * kept + v[1]; });
    }
    return l_.has(kWeights) ? l_.zip(math_, {shares, l_.reshape(l_.tensor(kWeights), along)}, times) : shares;
  }

  // For each row, `body` at its target's logit and with its class's weight, or zero if it is ignored.
  ValueId by_target(std::function<Expr(Tracer&, const Indices& chosen, const Expr& weight)> body) const {
    const auto formula = [=, targets = targets_.value(), weights = l_.optional_tensor(kWeights),
                          ignored = l_.integer(kIgnored), classes = classes_, dim = dim_,
                          math = math_](Tracer& t, const Indices& at) {
      const Expr target = convert(Scalar::I64, t.read(targets, at));
      const Expr counts = t.let(!equal(target, constant(Scalar::I64, ignored)));
      const Expr value = t.masked(counts, [&] {
        Indices chosen = at;
        chosen[dim] = t.checked_index(target, classes, false, " for the classes");
        return body(t, chosen, weights ? convert(math, t.read(*weights, {chosen[dim]})) : constant(math, 1));
      });
      return select(counts, value, zero(math));
    };
    return l_.map(math_, rows_, formula, x_);
  }

  Lowering& l_;
  Scalar math_;
  ValueId x_;
  int dim_;     // of the classes
  Sizes rows_;  // with size 1 along it
  Size classes_;
  double smoothing_;
  Reduction reduction_;
  std::optional<ValueId> targets_;  // if they are classes, with the sizes of the rows
};

constexpr Rule kRules[] = {
    {"tile._cross_entropy", "default", [](Lowering& l) { Loss(l, std::nullopt).define_forward(); }},
    {"tile._cross_entropy_backward", "default",
     [](Lowering& l) { Loss(l, l.size(kOwnArguments + 5)).define_backward(); }},
};

}  // namespace

std::span<const Rule> cross_entropy_rules() { return kRules; }

}  // namespace tile::graph
