#include "kernels/nest_body.h"

#include <algorithm>
#include <limits>

#include "ir/bounds.h"

namespace tile {
namespace {

using Kind = Nest::Kind;
using Range = NestFacts::Range;

constexpr int64_t kVectorElements = 8;
// Leaves room for the padding of tiles.
constexpr int64_t kLargestNarrowIndex = int64_t{1} << 30;

Bounds bounds_for(Range range, bool wide) {
  const int64_t largest = wide ? int64_t{1} << 62 : kLargestNarrowIndex;
  switch (range) {
    case Range::Any: return {-largest, largest};
    case Range::Natural: return {0, largest};
    case Range::Positive: return {1, largest};
    default: return {kVectorElements, largest, kVectorElements};
  }
}

}  // namespace

int64_t NestProblem::value_of(const Nest& nest, const Expr& size) const {
  if (const std::optional<int64_t> known = as_integer(size)) return *known;
  return parameters.at(std::ranges::find(nest.parameters, size.get(), &Expr::get) - nest.parameters.begin());
}

NestFacts find_facts(const Nest& nest, const NestProblem& problem, const Target& target) {
  NestFacts facts;
  int64_t points = 1;
  for (const Nest::Axis& axis : nest.axes) points *= std::max<int64_t>(problem.value_of(nest, axis.extent), 1);
  facts.wide_indices = points > kLargestNarrowIndex;
  for (size_t i = 0; i < nest.parameters.size(); ++i) {
    const int64_t value = nest.parameters[i]->is_data ? -1 : problem.parameters[i];
    facts.wide_indices |= std::abs(value) > kLargestNarrowIndex;
    // Only the last axis is read in vectors, so the extent of the first need not multiply the variants.
    const bool counts_rows = nest.axes.size() > 1 && nest.axes.front().extent.get() == nest.parameters[i].get();
    const bool whole = value % kVectorElements == 0 && !counts_rows && !target.masked_vectors;
    facts.parameters.push_back(value < 0    ? Range::Any
                               : value == 0 ? Range::Natural
                               : whole      ? Range::WholeVectors
                                            : Range::Positive);
  }
  for (size_t i = 0; i < nest.tensors.size(); ++i) {
    const Nest::Tensor& tensor = nest.tensors[i];
    const auto is_one = [](const Expr& stride) { return is_constant(stride, 1); };
    const bool has_runs = std::ranges::any_of(tensor.strides, is_one) ||
                          std::ranges::any_of(tensor.lookups, is_one, &Nest::Lookup::stride);
    const bool in_vectors = has_runs && problem.alignments[i] == 16 && !target.masked_vectors;
    facts.alignments.push_back(in_vectors ? 16 : target.element_alignment(tensor.scalar));
  }
  return facts;
}

NestAnalysis::NestAnalysis(const Nest& nest) : last_axis_(uint64_t{1} << (nest.axes.size() - 1)) {
  ensure(nest.axes.size() < 64, "a nest has few axes");
  for (size_t axis = 0; axis < nest.axes.size(); ++axis) {
    if (nest.axes[axis].reduced) reduced_axes_ |= uint64_t{1} << axis;
  }
  const uint64_t all_axes = last_axis_ * 2 - 1;
  for (const Nest::Term& term : nest.terms) {
    Facts facts;
    const auto note = [&](const Expr& root, bool locates) {
      visit(root, [&](const Expr& node) {
        if (node->op != Op::Variable) return;
        if (const int operand = term_of(node); operand >= 0) {
          facts.operands.push_back(operand);
          facts.axes |= terms_[operand].axes;
          facts.stage = std::max(facts.stage, terms_[operand].stage);
          terms_[operand].locates |= locates;
        }
        for (size_t axis = 0; axis < nest.axes.size(); ++axis) {
          if (nest.axes[axis].index.get() == node.get()) facts.axes |= uint64_t{1} << axis;
        }
      });
    };
    if (term.value.defined()) note(term.value, false);
    note(term.mask, term.kind != Kind::Check);
    for (const Expr& index : term.indices) note(index, term.kind != Kind::Check);
    for (size_t axis = 0; term.tensor >= 0 && axis < nest.axes.size(); ++axis) {
      if (!is_constant(nest.tensors[term.tensor].strides[axis], 0)) facts.axes |= uint64_t{1} << axis;
    }
    if (term.kind == Kind::Given || term.kind == Kind::Scan || (term.kind == Kind::Store && term.combine)) {
      facts.axes = all_axes;
    }
    if (term.kind == Kind::Reduce) {
      facts.axes = all_axes & ~reduced_axes_;
      passes_ = std::max(passes_, ++facts.stage);
    }
    if (term.kind == Kind::Store && (facts.axes & reduced_axes_) != 0) passes_ = std::max(passes_, facts.stage + 1);
    if (term.variable.defined()) by_variable_[term.variable.get()] = static_cast<int>(terms_.size());
    terms_.push_back(std::move(facts));
  }
  for (size_t term = terms_.size(); term-- > 0;) {
    if (!terms_[term].locates || nest.terms[term].kind != Kind::Compute) continue;
    for (const int operand : terms_[term].operands) terms_[operand].locates = true;
  }
}

int NestAnalysis::term_of(const Expr& variable) const {
  const auto found = by_variable_.find(variable.get());
  return found == by_variable_.end() ? -1 : found->second;
}

NestBody::NestBody(const Nest& nest, const NestFacts& facts, const Target& target, Program& program)
    : nest_(nest),
      analysis_(nest),
      sequential_(target.is_sequential()),
      index_type_(facts.wide_indices ? Scalar::I64 : Scalar::I32) {
  for (size_t i = 0; i < nest.parameters.size(); ++i) {
    const Expr& parameter = nest.parameters[i];
    program.scalars.push_back(parameter->is_data
                                  ? data_variable("number", Scalar::I64)
                                  : variable("size", index_type_, bounds_for(facts.parameters[i], facts.wide_indices)));
    parameters_[parameter.get()] = program.scalars.back();
  }
  for (const Nest::Axis& axis : nest.axes) extents_.push_back(cast(index_type_, size(axis.extent)));
  for (size_t i = 0; i < nest.tensors.size(); ++i) {
    const Nest::Tensor& tensor = nest.tensors[i];
    Exprs shape;
    Exprs strides;
    for (const Nest::Lookup& lookup : tensor.lookups) {
      shape.push_back(cast(Scalar::I64, size(lookup.extent)));
      strides.push_back(cast(Scalar::I64, size(lookup.stride)));
    }
    for (size_t axis = 0; axis < nest.axes.size(); ++axis) {
      if (is_constant(tensor.strides[axis], 0)) continue;
      shape.push_back(extents_[axis]);
      strides.push_back(cast(Scalar::I64, size(tensor.strides[axis])));
    }
    if (shape.empty()) {
      shape = {1};
      strides = {constant(Scalar::I64, 1)};
    }
    buffers_.push_back(global_buffer(format("tensor{}", i), tensor.scalar, shape, strides, facts.alignments[i]));
    program.tensors.push_back(buffers_.back());
  }
}

Expr NestBody::size(const Expr& size) const { return size->op == Op::Constant ? size : parameters_.at(size.get()); }

Expr NestBody::count(const std::vector<int>& axes) const {
  Expr product = constant(index_type_, 1);
  for (const int axis : axes) product = product * extent(axis);
  return product;
}

void NestBody::locate(Expr flat, const std::vector<int>& axes, Exprs& position) const {
  for (size_t i = axes.size(); i-- > 0;) {
    position[axes[i]] = i == 0 ? flat : flat % extent(axes[i]);
    if (i != 0) flat = flat / extent(axes[i]);
  }
}

NestBody::Point::Point(const NestBody& body, Builder& builder, Exprs position, Expr inside)
    : body_(body),
      b_(builder),
      position_(std::move(position)),
      inside_(std::move(inside)),
      values_(body.nest_.terms.size()) {}

Expr NestBody::Point::evaluate(const Expr& expr) {
  return transform(expr, [&](const Expr& node) {
    if (node->op != Op::Variable) return node;
    if (const int term = body_.analysis_.term_of(node); term >= 0) return (*this)[term];
    for (size_t axis = 0; axis < position_.size(); ++axis) {
      if (body_.nest_.axes[axis].index.get() == node.get()) return cast(Scalar::I64, position_[axis]);
    }
    // An operation on what has been replaced may simplify to one of the kernel's own variables.
    return body_.parameters_.contains(node.get()) ? cast(Scalar::I64, body_.size(node)) : node;
  });
}

Exprs NestBody::Point::indices(const Nest::Term& term) {
  Exprs result;
  for (const Expr& index : term.indices) result.push_back(evaluate(index));
  for (size_t axis = 0; axis < position_.size(); ++axis) {
    if (!is_constant(body_.nest_.tensors[term.tensor].strides[axis], 0)) result.push_back(position_[axis]);
  }
  return result.empty() ? Exprs{0} : result;
}

Expr NestBody::Point::operator[](int term) {
  if (values_[term].defined()) return values_[term];
  const Nest::Term& definition = body_.nest_.terms[term];
  ensure(definition.kind == Kind::Compute || definition.kind == Kind::Load,
         "a kernel gives its points all other terms");
  Expr value;
  if (definition.kind == Kind::Load) {
    const Exprs at = indices(definition);
    value = load(body_.buffer(definition.tensor), at, evaluate(definition.mask));
  } else {
    value = evaluate(definition.value);
  }
  // Index arithmetic stays in the open, where accesses can see through it.
  return values_[term] = value->is_data ? b_.let(definition.variable->name, value) : value;
}

void NestBody::Point::perform(int term) {
  const Nest::Term& action = body_.nest_.terms[term];
  const Expr mask = evaluate(action.mask);
  if (action.kind == Kind::Check) {
    Exprs values;
    for (const Expr& value : action.indices) values.push_back(evaluate(value));
    b_.when(inside_ && mask, [&] { b_.message(Opcode::Abort, action.text, values); });
    return;
  }
  const Buffer& buffer = body_.buffer(action.tensor);
  const Exprs at = indices(action);
  Store store = {buffer, at, evaluate(action.value), mask};
  // The tensor's shape drops any other store outside the nest.
  if (!action.indices.empty() || action.combine) store.mask = inside_ && mask;
  if (action.combine) {
    // One block does all of the host's scattering, so only the lanes of a vector could collide.
    if (body_.sequential_ && !is_constant(body_.nest_.tensors[action.tensor].strides.back(), 0) &&
        std::ranges::none_of(body_.analysis_[term].operands, [&](int operand) {
          return body_.analysis_[operand].locates && body_.analysis_.varies_along_last(operand);
        })) {
      store.value = apply(*action.combine, {load(buffer, at, store.mask), store.value});
    } else {
      store.atomic = Atomic{*action.combine};
    }
  }
  b_.append({std::move(store), Location::current()});
}

void NestBody::Point::store(const std::vector<int>& terms) {
  for (const int term : terms) evaluate(body_.nest_.terms[term].value);
  for (const int term : terms) perform(term);
}

void NestBody::Point::store_all() {
  std::vector<int> stores;
  for (int term = 0; term < std::ssize(values_); ++term) {
    if (body_.nest_.terms[term].kind == Kind::Store) stores.push_back(term);
  }
  store(stores);
}

Expr neutral_element(Op combine, Scalar scalar) {
  if (combine == Op::Add || combine == Op::Mul) return constant(scalar, combine == Op::Mul ? 1 : 0);
  constexpr double kInfinity = std::numeric_limits<double>::infinity();
  if (is_float(scalar)) return real_constant(scalar, combine == Op::Min ? kInfinity : -kInfinity);
  return constant(scalar, combine == Op::Min ? bounds_of(scalar).max : bounds_of(scalar).min);
}

}  // namespace tile
