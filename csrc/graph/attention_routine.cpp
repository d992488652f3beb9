#include <algorithm>

#include "graph/element.h"
#include "graph/routine.h"
#include "kernels/nest_hosting.h"

namespace tile::graph {
namespace {

using enum AttentionProblem::Role;

bool varies_along(const Nest& nest, int part) {
  const NestAnalysis analysis(nest);
  const uint64_t axes = analysis[static_cast<int>(nest.terms.size()) - 1].axes;
  for (size_t axis = 0; axis < nest.axes.size(); ++axis) {
    if (nest.axes[axis].part == part && (axes >> axis & 1U) != 0) return true;
  }
  return false;
}

Expr run_hook(const HostedNest& hook, Builder& b, const ScoreIndex& at, const Expr& score = {}) {
  return hook.run(b, {at.sequence.batch, at.head, at.query, at.key}, [&](int, const Exprs&) { return score; }).at(0);
}

void install(Attention::Hook which, const Nest& nest, const HostedNest& hook, AttentionHooks& hooks) {
  if (which == Attention::kMaskMod) {
    hooks.mask_mod = {[=](Builder& b, const ScoreIndex& at) { return run_hook(hook, b, at); }, varies_along(nest, 0),
                      varies_along(nest, 1)};
  } else if (which == Attention::kScoreMod) {
    hooks.score_mod = [=](Builder& b, const ScoreIndex& at, const Expr& score) {
      return convert(Scalar::F32, run_hook(hook, b, at, score));
    };
  } else if (which == Attention::kKeyCount) {
    hooks.locate = [=, whole = hooks.locate](Builder& b, const Expr& batch) {
      Sequence sequence = whole(b, batch);
      sequence.keys.count = run_hook(hook, b, {sequence, 0, 0, 0});
      return sequence;
    };
  } else {
    // The slope at a score that nobody sees need not be finite.
    hooks.score_gradient = [=](Builder& b, const ScoreIndex& at, const Expr& score, const Expr& gradient) {
      return select(equal(gradient, 0), 0, gradient * convert(Scalar::F32, run_hook(hook, b, at, score)));
    };
  }
}

// Its addresses are the operands', and then the hooks'.
class AttentionRoutine final : public Routine {
 public:
  using Operands = std::vector<std::pair<AttentionProblem::Role, Strided>>;

  AttentionRoutine(Operands operands, const Attention& attention)
      : operands_(std::move(operands)), options_(attention.options), hooks_(attention.hooks) {}

 private:
  size_t place_of(AttentionProblem::Role role) const {
    return std::ranges::find(operands_, role, &Operands::value_type::first) - operands_.begin();
  }

  AttentionProblem describe(SituationReader& reader) const {
    const auto size = [&](AttentionProblem::Role role, int dim) {
      return reader.value(operands_[place_of(role)].second.sizes[dim]);
    };
    AttentionProblem problem = {.sizes = {.scalar = operands_[place_of(kQ)].second.scalar,
                                          .batch = size(kQ, 0),
                                          .heads = size(kQ, 1),
                                          .key_heads = size(kK, 1),
                                          .queries = size(kQ, 2),
                                          .keys = size(kK, 2),
                                          .all_queries = size(kQ, 0) * size(kQ, 2),
                                          .width = size(kQ, 3),
                                          .value_width = size(kV, 3)},
                                .all_keys = size(kK, 2),
                                .options = options_,
                                .deterministic = reader.graph().deterministic};
    for (const auto& [role, tensor] : operands_) {
      AttentionOperand& operand =
          problem.operands[role].emplace(AttentionOperand{tensor.scalar, {}, reader.next_alignment()});
      std::ranges::copy(reader.strides(tensor), operand.strides.begin());
    }
    return problem;
  }

  BoundRoutine bind_afresh(const Situation& situation, SituationReader& reader) const override {
    const Target& target = situation.device->target();
    Program added;
    Shape values;
    AttentionProgram built = build_attention(describe(reader), target, [&](AttentionHooks& hooks) {
      for (const auto which :
           {Attention::kMaskMod, Attention::kScoreMod, Attention::kScoreSlope, Attention::kKeyCount}) {
        if (hooks_[which] == nullptr) continue;
        const Nest& nest = hooks_[which]->nest;
        install(which, nest, HostedNest(nest, reader.next_nest(*hooks_[which], values), target, added), hooks);
      }
    });
    append_arguments(built.program, added);
    built.scalars.append_range(values);
    BoundRoutine bound = {situation.device->compile(built.program).bind(built.scalars)};
    for (const auto& [role, offset] : built.tensors) bound.tensors.push_back({place_of(role), offset});
    for (size_t i = 0; i < added.tensors.size(); ++i) bound.tensors.push_back({operands_.size() + i});
    return bound;
  }

  Operands operands_;
  AttentionOptions options_;
  decltype(Attention::hooks) hooks_;
};

}  // namespace

KernelCall attention_call(const Lowered& lowered, const Attention& attention) {
  const AttentionOptions& options = attention.options;
  KernelCall call = {.name = "attention",
                     .signature = format("{} {} {} {} {} {}", options.scale, options.softcap, options.dropout,
                                         options.before, options.after, options.bottom_right),
                     .needs_alignment = true};
  AttentionRoutine::Operands operands;
  for (const auto& [role, id] : attention.operands) {
    if (role == kGradQ) call.name = "attention_backward";
    call.add(operands.emplace_back(role, lowered.layout(id)).second);
    call.signature += format(" as {}", static_cast<int>(role));
  }
  for (const std::shared_ptr<const TracedNest>& hook : attention.hooks) {
    call.signature += "\nhook";
    if (hook != nullptr) call.add(*hook);
  }
  call.routine = std::make_shared<AttentionRoutine>(std::move(operands), attention);
  return call;
}

}  // namespace tile::graph
