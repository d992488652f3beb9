#include "graph/tracer.h"

#include <algorithm>

#include "graph/element.h"
#include "ir/bounds.h"

namespace tile::graph {
namespace {

using Kind = Nest::Kind;

constexpr int64_t kLargestIndex = int64_t{1} << 48;
constexpr int kElementaryFunctionCost = 8;

bool is_same(const Argument& a, const Argument& b) {
  if (a.as<Expr>() != nullptr && b.as<Expr>() != nullptr) return same(*a.as<Expr>(), *b.as<Expr>());
  return a.as<ValueId>() != nullptr && b.as<ValueId>() != nullptr && *a.as<ValueId>() == *b.as<ValueId>();
}

}  // namespace

Pattern merged(const Pattern& pattern) {
  Pattern result;
  for (const auto& [extent, stride] : pattern) {
    if (extent == 1) continue;
    if (!result.empty() && result.back().second == stride * extent) {
      result.back() = {result.back().first * extent, stride};
    } else {
      result.emplace_back(extent, stride);
    }
  }
  return result;
}

Expr as_data(const Expr& value) {
  if (value->is_data || !is_index_type(value->type) || value->op == Op::Constant) return value;
  return cast(value->type.scalar, cast(value->type == Scalar::I64 ? Scalar::U64 : Scalar::U32, value));
}

Tracer::Tracer(const Lowered& lowered, const Spans& spans, Locate locate)
    : lowered_(lowered), locate_(std::move(locate)) {
  for (const Span& span : spans) {
    const Index axis = atoms_.add_axis(span);
    all_points_ = all_points_ * span.extent + axis;
    if (!span.reduced) kept_points_ = kept_points_ * span.extent + axis;
  }
}

Expr Tracer::add(Nest::Term term, const Expr& like, ValueId storage, std::optional<Index> index) {
  if (like.defined()) {
    term.variable = variable_for(format("t{}", terms_.size()), like);
    term_by_variable_[term.variable.get()] = static_cast<int>(terms_.size());
  }
  terms_.push_back({std::move(term), storage, std::move(index)});
  return terms_.back().term.variable;
}

int Tracer::term_of(const Expr& variable) const {
  const auto found = term_by_variable_.find(variable.get());
  return found == term_by_variable_.end() ? -1 : found->second;
}

Expr Tracer::let(const Expr& value) {
  // Index arithmetic stays in the open, where comparisons can be decided.
  if (value->op == Op::Constant || value->op == Op::Variable || !value->is_data) return value;
  for (const Term& known : terms_) {
    const bool is_equal = known.term.kind == Kind::Compute && !known.index && same(known.term.value, value);
    if (is_equal) return known.term.variable;
  }
  return add({.value = value}, value);
}

Expr Tracer::parameter(const Argument& source, bool is_data) {
  for (const auto& [known, variable] : parameters_) {
    if (is_same(known, source) && variable->is_data == is_data) return variable;
  }
  const std::string name = format("p{}", parameters_.size());
  const bool is_natural = !is_data && Size::of(*source.as<Expr>()).is_natural();
  const Bounds bounds = {is_natural ? 0 : -kLargestIndex, kLargestIndex};
  return parameters_
      .emplace_back(source, is_data ? data_variable(name, Scalar::I64) : variable(name, Scalar::I64, bounds))
      .second;
}

Expr Tracer::size(const Size& size) {
  const std::optional<int64_t> known = size.constant();
  return known ? constant(Scalar::I64, *known) : parameter({size.expr()}, false);
}

Expr Tracer::number(const Argument& argument) {
  if (argument.is_fixed()) return literal_value(argument);
  // Tracing copies a constant before each use, as in x[0] = 1, and the host's copy would interrupt a GPU's kernels.
  if (const auto* id = argument.as<ValueId>(); id != nullptr && lowered_[*id].kind == Definition::Kind::Map) {
    const Node& origin = graph().nodes[lowered_[*id].node];
    if (origin.op == "aten.lift_fresh_copy.default") return number(origin.arguments[0]);
  }
  if (const auto* id = argument.as<ValueId>(); id != nullptr && !std::ranges::contains(numbers_, *id)) {
    numbers_.push_back(*id);
  }
  const Expr bits = parameter(argument, true);
  return is_float(graph().scalar(argument)) ? bitcast(Scalar::F64, bits) : bits;
}

Expr Tracer::value(const Index& given) {
  const Index index = atoms_.current(given);
  Expr sum = size(index.offset);
  Index linear;
  for (const Index::Term& term : index.terms) {
    const Expr& computed = atoms_[term.atom].value;
    if (computed.defined()) {
      sum = sum + computed * size(term.coefficient);
    } else {
      linear.terms.push_back(term);
    }
  }
  if (linear.terms.empty()) return sum;
  for (const Term& known : terms_) {
    if (known.term.kind == Kind::Compute && known.index && atoms_.current(*known.index) == linear) {
      return sum + known.term.variable;
    }
  }
  const Bounds bounds = {0, atoms_.last(linear).constant().value_or(kLargestIndex)};
  return sum + add({}, variable("position", Scalar::I64, bounds), {}, linear);
}

Index Tracer::checked_index(const Expr& value, const Size& extent, bool wraps, const std::string& context) {
  const Expr given = let(cast(Scalar::I64, value));
  const Expr end = size(extent);
  const Expr place = wraps ? let(select(given < 0, given + end, given)) : given;
  const Expr is_outside = place < 0 || place >= end;
  check(is_outside, {"index ", format(" is out of bounds{} with size ", context), ""}, {given, end});
  // The tensor may be part of a larger one, or computed from several, so its own bounds would not do.
  return index(select(is_outside, constant(Scalar::I64, 0), place), extent);
}

Indices Tracer::unravel(Index offset, const Sizes& sizes) {
  Indices at(sizes.size());
  for (size_t dim = sizes.size(); dim-- > 0;) {
    if (sizes[dim] == 1) continue;
    const Size outer = product_of({sizes.begin(), sizes.begin() + static_cast<int>(dim)});
    if (outer == 1) {
      at[dim] = offset;
      break;
    }
    if (const auto parts = atoms_.divide(offset, sizes[dim])) {
      std::tie(offset, at[dim]) = *parts;
      continue;
    }
    const Expr whole = value(offset);
    at[dim] = index(whole % size(sizes[dim]), sizes[dim]);
    offset = index(whole / size(sizes[dim]), outer);
  }
  return at;
}

Expr Tracer::masked(const Expr& condition, FunctionRef<Expr()> body) {
  const Expr outer = std::exchange(mask_, let(mask_ && condition));
  Expr result = body();
  mask_ = outer;
  return result;
}

void Tracer::check(const Expr& fails, std::vector<std::string> text, Exprs values) {
  const Expr mask = let(mask_ && fails);
  const auto is_equal = [&](const Term& known) {
    return known.term.kind == Kind::Check && same(known.term.mask, mask);
  };
  if (is_constant(mask, 0) || std::ranges::any_of(terms_, is_equal)) return;
  add({.kind = Kind::Check, .mask = mask, .indices = std::move(values), .text = std::move(text)}, {});
}

Expr Tracer::read(ValueId id, const Indices& at) {
  const Strided& tensor = layout(id);
  ensure(std::ssize(at) >= tensor.rank(), "a formula gives an index for each dimension");
  if (tensor.storage != id) return element(tensor.storage, offset_of(tensor, at), nullptr);
  Indices own(at.end() - tensor.rank(), at.end());
  for (int dim = 0; dim < tensor.rank(); ++dim) {
    if (tensor.sizes[dim] == 1) own[dim] = {};
  }
  return element(id, offset_of(tensor, own), &own);
}

Expr Tracer::compute(ValueId id, const Index& points) {
  const Expr hosted = given(id, points);
  return hosted.defined() ? hosted : evaluate(id, points, nullptr);
}

void Tracer::give(ValueId storage, const Index& own, bool has_neighbours) {
  givens_.push_back({storage, own, has_neighbours});
}

Expr Tracer::given(ValueId id, const Index& offset) {
  const auto found = std::ranges::find(givens_, id, &Given::storage);
  if (found == givens_.end()) return {};
  const Index place = atoms_.current(offset);
  Index own = atoms_.current(found->own);
  if (place != own && !found->has_neighbours) return {};
  for (const Known& known : known_[id.index]) {
    if (atoms_.current(known.offset) == place) return known.value;
  }
  Nest::Term term = {.kind = Kind::Given, .given = static_cast<int>(found - givens_.begin())};
  if (place != own) {
    Index other = place;
    std::erase_if(other.terms, [&](const Index::Term& each) { return std::erase(own.terms, each) != 0; });
    const Expr there = value(other);
    term.indices = {there - value(own)};
  }
  nodes_.insert(lowered_[id].node);
  return known_[id.index]
      .emplace_back(Known{place, true, add(std::move(term), data_variable("", layout(id).scalar))})
      .value;
}

std::optional<int> Tracer::reach() {
  constexpr int kLongestReach = 128;
  for (int length = 1; length <= kLongestReach; length *= 2) {
    const auto stays_near = [&](const Given& each) {
      return std::ranges::all_of(known_[each.storage.index], [&](const Known& known) {
        const auto own = atoms_.divide(each.own, length);
        const auto other = atoms_.divide(known.offset, length);
        return own && other && atoms_.current(own->first) == atoms_.current(other->first);
      });
    };
    if (std::ranges::all_of(givens_, stays_near)) return length;
  }
  return std::nullopt;
}

Expr Tracer::element(ValueId id, const Index& offset, const Indices* at) {
  if (Expr hosted = given(id, offset); hosted.defined()) return hosted;
  const std::optional<ValueId> storage = locate_(id);
  if (!storage) return evaluate(id, offset, at);
  const Index place = atoms_.current(offset);
  for (const Term& known : terms_) {
    const bool covers =
        known.term.kind == Kind::Load && (is_constant(known.term.mask, 1) || same(known.term.mask, mask_));
    if (covers && known.storage == *storage && atoms_.current(*known.index) == place) return known.term.variable;
  }
  if (is_constant(mask_, 0)) return zero(layout(id).scalar);
  return add({.kind = Kind::Load, .mask = mask_}, data_variable("", layout(id).scalar), *storage, place);
}

Expr Tracer::evaluate(ValueId id, const Index& offset, const Indices* at) {
  const Definition& definition = lowered_[id];
  const Strided& tensor = layout(id);
  // Fusion has made sure that anything but a Map is read at the kernel's own point.
  const bool is_map = definition.kind == Definition::Kind::Map;
  const Index place = atoms_.current(offset);
  for (const Known& known : known_[id.index]) {
    const bool covers = is_constant(known.mask, 1) || same(known.mask, mask_);
    if (!is_map || (covers && atoms_.current(known.offset) == place)) return known.value;
  }
  nodes_.insert(definition.node);
  Expr result;
  if (is_map) {
    Indices own(tensor.sizes.size());
    if (at == nullptr) {
      const std::vector<int> order = tensor.dense_order().value();
      Sizes sizes;
      for (const int dim : order) sizes.push_back(tensor.sizes[dim]);
      const Indices found = unravel(place, sizes);
      for (size_t i = 0; i < order.size(); ++i) own[order[i]] = found[i];
    }
    result = let(convert(tensor.scalar, definition.formula(*this, at != nullptr ? *at : own)));
  } else {
    result = reduce(id);
  }
  known_[id.index].push_back({place, mask_, result});
  return result;
}

Expr Tracer::reduce(ValueId id) {
  const Definition& definition = lowered_[id];
  const Expr outer = std::exchange(mask_, true);
  Nest::Term term = {.kind = definition.kind == Definition::Kind::Scan ? Kind::Scan : Kind::Reduce,
                     .value = element(definition.source, all_points_, nullptr),
                     .combine = definition.combine};
  mask_ = outer;
  if (definition.pairing != Nest::Pairing::None && !known_[definition.partner.index].empty()) {
    term.pairing = definition.pairing;
    term.partner = term_of(known_[definition.partner.index].front().value);
  }
  return add(std::move(term), data_variable("", layout(id).scalar));
}

void Tracer::store(ValueId storage, const Index& offset, const Expr& value, const Expr& mask,
                   std::optional<Op> combine) {
  add({.kind = Kind::Store, .value = value, .mask = mask, .combine = combine}, {}, storage, offset);
}

void Tracer::update(ValueId id, ValueId storage) {
  const Definition& definition = lowered_[id];
  const Strided& target = layout(definition.kind == Definition::Kind::Overwrite ? definition.target : id);
  nodes_.insert(definition.node);
  const Update change = definition.update(*this, unravel(all_points_, definition.points));
  store(storage, change.offset ? *change.offset : offset_of(target, change.where), convert(target.scalar, change.value),
        change.mask, definition.combine);
}

std::vector<bool> Tracer::live_terms(const Exprs& results) const {
  std::vector<bool> live(terms_.size());
  const auto need = [&](const Expr& root) {
    if (!root.defined()) return;
    visit(root, [&](const Expr& node) {
      if (const int term = node->op == Op::Variable ? term_of(node) : -1; term >= 0) live[term] = true;
    });
  };
  for (const Expr& result : results) need(result);
  for (size_t i = terms_.size(); i-- > 0;) {
    const Nest::Term& term = terms_[i].term;
    if (!live[i] && term.variable.defined()) continue;
    live[i] = true;
    if (term.partner >= 0) live[term.partner] = true;
    need(term.value);
    need(term.mask);
    for (const Expr& value : term.indices) need(value);
    if (!terms_[i].index) continue;
    for (const Index::Term& part : terms_[i].index->terms) need(atoms_[part.atom].value);
  }
  return live;
}

std::vector<Tracer::Read> Tracer::reads(const Exprs& results) const {
  const std::vector<bool> live = live_terms(results);
  std::vector<Read> found;
  for (size_t i = 0; i < terms_.size(); ++i) {
    if (!live[i] || terms_[i].term.kind != Kind::Load) continue;
    const Index offset = atoms_.current(*terms_[i].index);
    Read& read = found.emplace_back(Read{terms_[i].storage, std::nullopt, atoms_.is_linear(offset), false});
    if (!read.is_linear || offset.offset != 0) continue;
    Pattern pattern;
    for (const int axis : atoms_.axes()) pattern.emplace_back(atoms_[axis].span.extent, offset.coefficient(axis));
    read.pattern = merged(pattern);
  }
  return found;
}

int Tracer::cost(const Exprs& results) const {
  const std::vector<bool> live = live_terms(results);
  int total = 0;
  for (size_t i = 0; i < terms_.size(); ++i) {
    if (!live[i] || !terms_[i].term.value.defined()) continue;
    visit(terms_[i].term.value, [&](const Expr& node) {
      const bool is_elementary = (node->op >= Op::Sqrt && node->op <= Op::Fmod) || node->op == Op::Div;
      total += is_elementary ? kElementaryFunctionCost : node->op >= Op::Select ? 1 : 0;
    });
  }
  return total;
}

std::set<int> Tracer::parts_used(const Expr& value) const {
  const std::vector<bool> live = live_terms({value});
  std::set<int> parts;
  for (size_t i = 0; i < terms_.size(); ++i) {
    if (!live[i] || !terms_[i].index) continue;
    for (const Index::Term& term : terms_[i].index->terms) {
      if (!atoms_[term.atom].value.defined()) parts.insert(atoms_[term.atom].span.part);
    }
  }
  return parts;
}

Expr Tracer::spelled_out(const Expr& value) const {
  Exprs names;
  Exprs meanings;
  for (const Term& each : terms_) {
    if (each.term.kind != Kind::Compute || each.index) continue;
    meanings.push_back(substitute(each.term.value, names, meanings));
    names.push_back(each.term.variable);
  }
  return substitute(value, names, meanings);
}

std::optional<Tracer::Walk> Tracer::as_walk(const Expr& value) const {
  const int term = term_of(value);
  if (term < 0 || terms_[term].term.kind != Kind::Load || !atoms_.is_linear(*terms_[term].index)) return std::nullopt;
  const Index offset = atoms_.current(*terms_[term].index);
  Walk walk = {{terms_[term].storage, offset.offset}};
  for (const int axis : atoms_.axes()) {
    Pattern& steps = walk.parts[atoms_[axis].span.part];
    steps.emplace_back(atoms_[axis].span.extent, offset.coefficient(axis));
    steps = merged(steps);
  }
  return walk;
}

bool Tracer::has_checks() const {
  return std::ranges::any_of(terms_, [](const Term& each) { return each.term.kind == Kind::Check; });
}

}  // namespace tile::graph
