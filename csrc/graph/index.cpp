#include "graph/index.h"

#include <algorithm>

#include "support/arithmetic.h"

namespace tile::graph {
namespace {

Index index_of(int atom) {
  Index index;
  index.terms.push_back({atom, 1});
  return index;
}

}  // namespace

Size Index::coefficient(int atom) const {
  const auto found = std::ranges::find(terms, atom, &Term::atom);
  return found == terms.end() ? 0 : found->coefficient;
}

Index operator+(Index a, const Index& b) {
  a.offset = a.offset + b.offset;
  for (const Index::Term& term : b.terms) {
    const auto place = std::ranges::lower_bound(a.terms, term.atom, {}, &Index::Term::atom);
    if (place != a.terms.end() && place->atom == term.atom) {
      place->coefficient = place->coefficient + term.coefficient;
    } else {
      a.terms.insert(place, term);
    }
  }
  return a;
}

Index operator*(Index a, const Size& factor) {
  if (factor == 0) return {};
  a.offset = a.offset * factor;
  for (Index::Term& term : a.terms) term.coefficient = term.coefficient * factor;
  return a;
}

Index Atoms::add_axis(const Span& span) {
  if (span.extent == 1) return {};
  axes_.push_back(static_cast<int>(atoms_.size()));
  atoms_.push_back({span});
  return index_of(axes_.back());
}

Index Atoms::add_value(const Expr& value, const Size& extent) {
  if (extent == 1) return {};
  for (int atom = 0; atom < std::ssize(atoms_); ++atom) {
    const Atom& known = atoms_[atom];
    if (known.value.defined() && same(known.value, value) && known.span.extent == extent) return index_of(atom);
  }
  atoms_.push_back({{extent}, value});
  return index_of(static_cast<int>(atoms_.size()) - 1);
}

Index Atoms::current(const Index& index) const {
  if (std::ranges::all_of(index.terms, [&](const Index::Term& term) { return atoms_[term.atom].high < 0; }))
    return index;
  Index result = index.offset;
  for (const auto& [id, coefficient] : index.terms) {
    const Atom& atom = atoms_[id];
    const Index parts =
        atom.high < 0 ? index_of(id) : current(index_of(atom.high) * atoms_[atom.low].span.extent + index_of(atom.low));
    result = result + parts * coefficient;
  }
  return result;
}

bool Atoms::is_linear(const Index& index) const {
  return std::ranges::none_of(index.terms, [&](const Index::Term& term) { return atoms_[term.atom].value.defined(); });
}

Size Atoms::last(const Index& index) const {
  Size largest = index.offset;
  for (const auto& [atom, coefficient] : index.terms) largest = largest + coefficient * (atoms_[atom].span.extent - 1);
  return largest;
}

// Splits an axis whose steps reach the divisor exactly and then go on.
bool Atoms::split_across(const Index& index, const Size& divisor) {
  for (const auto& [atom, coefficient] : index.terms) {
    const Span span = atoms_[atom].span;
    const std::optional<Size> inner = divisor.over(coefficient);
    const std::optional<Size> outer = inner ? span.extent.over(*inner) : std::nullopt;
    if (atoms_[atom].value.defined() || !outer || *outer == 1 || *inner == 1) continue;
    const int high = atoms_[atom].high = static_cast<int>(atoms_.size());
    atoms_[atom].low = high + 1;
    atoms_.push_back({{*outer, span.reduced, span.part}});
    atoms_.push_back({{*inner, span.reduced, span.part}});
    const auto place = std::ranges::find(axes_, atom);
    *place = high + 1;
    axes_.insert(place, high);
    return true;
  }
  return false;
}

std::optional<std::pair<Index, Index>> Atoms::divide(const Index& dividend, const Size& divisor) {
  const Index index = current(dividend);
  Index quotient;
  Index remainder;
  for (const Index::Term& term : index.terms) {
    if (const std::optional<Size> whole = term.coefficient.over(divisor)) {
      quotient.terms.push_back({term.atom, *whole});
    } else {
      remainder.terms.push_back(term);
    }
  }
  const std::optional<int64_t> offset = index.offset.constant();
  const std::optional<int64_t> step = divisor.constant();
  quotient.offset = offset && step > 0 ? floor_div(*offset, *step) : index.offset.over(divisor).value_or(0);
  remainder.offset = index.offset - quotient.offset * divisor;
  if (remainder.offset.is_natural() && (divisor - 1 - last(remainder)).is_natural())
    return std::pair(quotient, remainder);
  return split_across(remainder, divisor) ? divide(index, divisor) : std::nullopt;
}

}  // namespace tile::graph
