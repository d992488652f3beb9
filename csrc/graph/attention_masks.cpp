#include "graph/attention_masks.h"

#include <algorithm>
#include <cmath>

#include "graph/probe.h"
#include "kernels/attention_decode.h"

namespace tile::graph {
namespace {

constexpr int kQueries = 2;
constexpr int kKeys = 3;
// In arithmetic operations for each score, and in loads.
constexpr int kMostHookCost = 24;
constexpr size_t kMostHookLoads = 3;
// Fewer are all loaded at once, and looking up their count would only delay that.
constexpr int64_t kFewestCountedKeys = 2048;

Tracer::Locate inlining(const Lowering& l, const Scores& scores) {
  const int first = scores.values ? l.definition(*scores.values).node : 0;
  return [&l, first](ValueId id) {
    return l.can_look_through(id) && l.definition(id).node >= first ? std::nullopt : std::optional(id);
  };
}

bool is_fixed(const Expr& value) { return value->op == Op::Constant; }

bool is_choice_of_constants(const Expr& value) {
  return value->op == Op::Select && is_fixed(value->args[1]) && is_fixed(value->args[2]);
}

// The simplifier leaves tests of real constants alone.
Expr decided(const Expr& value) {
  const Exprs& args = value->args;
  if (value->type != Scalar::Bool || args.empty() || !is_float(args[0]->type.scalar)) return value;
  switch (value->op) {
    case Op::Cast: return args[0]->real != 0;
    case Op::Equal: return args[0]->real == args[1]->real;
    case Op::NotEqual: return args[0]->real != args[1]->real;
    case Op::Less: return args[0]->real < args[1]->real;
    default: return value;
  }
}

Expr either(const Expr& condition, const Expr& then, const Expr& otherwise) {
  return then->type == Scalar::Bool ? (condition && then) || (!condition && otherwise)
                                    : select(condition, then, otherwise);
}

// Masks are often made of two numbers, and then compared. This applies each operation to both numbers instead.
Expr with_choices_outermost(const Expr& value) {
  return transform(value, [](const Expr& node) {
    const Exprs& args = node->args;
    if (is_choice_of_constants(node)) return either(args[0], args[1], args[2]);
    if (node->op == Op::Cast && args[0]->type == Scalar::Bool)
      return select(args[0], constant(node->type.scalar, 1), zero(node->type));
    const auto choice = std::ranges::find_if(args, is_choice_of_constants);
    if (choice == args.end() || std::ranges::count_if(args, is_fixed) + 1 != std::ssize(args)) return node;
    const auto with_side = [&](int side) {
      Exprs fixed = args;
      fixed[choice - args.begin()] = (*choice)->args[side];
      return decided(with_args(node, fixed));
    };
    return either((*choice)->args[0], with_side(1), with_side(2));
  });
}

void add_conjuncts(const Expr& condition, Exprs& all) {
  if (condition->op != Op::And) return all.push_back(condition);
  for (const Expr& each : condition->args) add_conjuncts(each, all);
}

bool only_hides(const Expr& added) {
  if (added->op == Op::Select) return only_hides(added->args[1]) && only_hides(added->args[2]);
  if (added->op == Op::Cast && is_float(added->args[0]->type.scalar)) return only_hides(added->args[0]);
  return is_fixed(added) && (added->real == 0 || (std::isinf(added->real) && added->real < 0));
}

// Narrows the band if the condition is a limit on `distance`, a key's index less its query's.
bool narrows_band(const Expr& condition, const Expr& distance, AttentionOptions& options) {
  const Expr& test = condition->op == Op::Not ? condition->args[0] : condition;
  if (test->is_data || (test->op != Op::Less && test->op != Op::LessEqual) || test->args[0]->type != distance->type)
    return false;
  Expr slack = test->args[1] - test->args[0] - (test->op == Op::Less ? 1 : 0);
  if (condition->op == Op::Not) slack = -1 - slack;
  for (const auto& [limit, given] :
       {std::pair(&options.after, slack + distance), {&options.before, slack - distance}}) {
    const int64_t reach = as_integer(given).value_or(-1);
    if (reach < 0) continue;
    *limit = *limit < 0 ? reach : std::min(*limit, reach);
    return true;
  }
  return false;
}

}  // namespace

std::shared_ptr<const TracedNest> hook_for(const Lowering& l, ValueId id, const Scores& scores) {
  Probe probe(l, scores.sizes, inlining(l, scores));
  if (scores.values) probe.t.give(l[*scores.values].storage, offset_of(l[*scores.values], probe.at), false);
  probe.t.result(probe.t.read(id, probe.at));
  return std::make_shared<const TracedNest>(probe.t.finish());
}

void add_mask(Lowering& l, ValueId mask, const Scores& scores, Attention& attention) {
  Probe probe(l, scores.sizes, inlining(l, scores));
  Tracer& t = probe.t;
  const bool is_bool = l[mask].scalar == Scalar::Bool;
  const Expr element = t.read(mask, probe.at);
  const Expr plain = with_choices_outermost(t.spelled_out(element));
  if (!is_bool && only_hides(plain)) {
    const auto is_zero = [](Tracer&, const Exprs& v) { return equal(v[0], 0); };
    const auto shown = [&] { return l.zip(Scalar::F32, {mask}, is_zero, Scalar::Bool); };
    return add_mask(l, l.shared("shown", mask, shown), scores, attention);
  }
  Exprs conditions = {element};
  bool has_band = false;
  if (is_bool) {
    const Expr distance = t.value(probe.at[kKeys]) - t.value(probe.at[kQueries]);
    conditions.clear();
    add_conjuncts(plain, conditions);
    std::erase_if(conditions, [](const Expr& each) { return is_constant(each, 1); });
    has_band = !attention.options.bottom_right && std::erase_if(conditions, [&](const Expr& each) {
                                                    return narrows_band(each, distance, attention.options);
                                                  }) != 0;
    if (conditions.empty()) return;
  }
  std::set<int> used;
  for (const Expr& each : conditions) used.merge(t.parts_used(each));

  Sizes sizes = l[mask].sizes;
  Sizes strides = l[mask].strides;
  if (has_band && (used.contains(kQueries) || sizes[kQueries] != sizes[kKeys])) {
    used.insert({kQueries, kKeys});
  } else if (has_band) {
    // The diagonal lies within every band, so it shows the other conditions alone.
    strides[kKeys] = strides[kKeys] + strides[kQueries];
  }
  const bool is_cheap =
      !t.has_checks() && t.cost({element}) <= kMostHookCost && t.reads({element}).size() <= kMostHookLoads;
  const bool is_computed = l.can_look_through(l[mask].storage) && !t.as_walk(element);
  if (is_bool && used.contains(kQueries) && used.contains(kKeys) && (scores.values || (is_computed && is_cheap))) {
    attention.hooks[Attention::kMaskMod] = hook_for(l, mask, scores);
    return;
  }
  for (int dim = 0; dim < std::ssize(sizes); ++dim) {
    if (!used.contains(dim)) sizes[dim] = 1;
  }
  if (sizes != l[mask].sizes) {
    mask = l.view(mask, sizes, strides);
    if (l.definition(l[mask].storage).kind == Definition::Kind::Map)
      mask = l.shared("contiguous", mask, [&] { return l.contiguous(mask); });
  }
  attention.operands.emplace_back(AttentionProblem::kMask, mask);
}

void end_at_last_key(Lowering& l, ValueId mask, const Scores& scores, Attention& attention) {
  const bool is_masked =
      attention.hooks[Attention::kMaskMod] != nullptr || attention.operands.back().first == AttentionProblem::kMask;
  const int64_t queries = scores.sizes[kQueries].constant().value_or(kMostDecodedQueries + 1);
  if (!is_masked || l[mask].scalar != Scalar::Bool || l[mask].sizes[kKeys] == 1 || queries > kMostDecodedQueries ||
      attention.options.bottom_right || l.lowered().estimate(scores.sizes[kKeys]) < kFewestCountedKeys) {
    return;
  }
  const auto end = [mask](Tracer& t, const Indices& at) {
    return cast(Scalar::I32, select(t.read(mask, at), t.value(at[kKeys]) + 1, zero(Scalar::I64)));
  };
  const auto count = [&] { return l.reduce(Op::Max, l.map(Scalar::I32, l[mask].sizes, end), {1, kQueries, kKeys}); };
  attention.hooks[Attention::kKeyCount] = hook_for(l, l.shared("key count", mask, count), {scores.sizes});
}

}  // namespace tile::graph
