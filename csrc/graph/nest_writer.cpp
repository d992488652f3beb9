// From what a tracer has collected to a nest.
#include <algorithm>

#include "graph/tracer.h"
#include "ir/text.h"

namespace tile::graph {

class NestWriter {
 public:
  explicit NestWriter(Tracer tracer) : t_(std::move(tracer)), live_(t_.live_terms({})) {}

  TracedNest write() {
    merge_axes();
    std::vector<int> renumbered(t_.terms_.size(), -1);
    for (size_t i = 0; i < t_.terms_.size(); ++i) {
      if (!live_[i]) continue;
      renumbered[i] = static_cast<int>(nest().terms.size());
      Nest::Term term = t_.terms_[i].term;
      if (term.partner >= 0) term.partner = renumbered[term.partner];
      if (const std::optional<Index>& index = t_.terms_[i].index) place(term, t_.terms_[i].storage, *index);
      nest().terms.push_back(std::move(term));
    }
    for (const auto& [source, variable] : t_.parameters_) {
      nest().parameters.push_back(variable);
      result_.parameters.push_back(source);
    }
    sign();
    return std::move(result_);
  }

 private:
  Nest& nest() { return result_.nest; }

  bool steps_as_one(int outer, int inner) const {
    const Span& span = t_.atoms_[inner].span;
    if (t_.atoms_[outer].span.reduced != span.reduced || t_.atoms_[outer].span.part != span.part) return false;
    for (size_t i = 0; i < t_.terms_.size(); ++i) {
      const std::optional<Index>& index = t_.terms_[i].index;
      if (live_[i] && index && index->coefficient(outer) != index->coefficient(inner) * span.extent) return false;
    }
    return true;
  }

  void merge_axes() {
    for (Tracer::Term& term : t_.terms_) {
      if (term.index) term.index = t_.atoms_.current(*term.index);
    }
    Spans spans;
    for (const int axis : t_.atoms_.axes()) {
      if (!axes_.empty() && steps_as_one(axes_.back(), axis)) {
        axes_.back() = axis;
        spans.back().extent = spans.back().extent * t_.atoms_[axis].span.extent;
      } else {
        axes_.push_back(axis);
        spans.push_back(t_.atoms_[axis].span);
      }
    }
    if (spans.empty()) {
      axes_ = {-1};
      spans = {{1}};
    }
    for (const Span& span : spans) {
      // A constant count of rows would gain nothing, and keep tensors that differ only in it from sharing a kernel.
      const bool counts_rows = nest().axes.empty() && span.extent != 1 && (!span.reduced || spans.size() != 1);
      const Expr extent = counts_rows ? own_parameter(span.extent) : t_.size(span.extent);
      const Expr index = variable(format("a{}", nest().axes.size()), Scalar::I64, {.min = 0});
      nest().axes.push_back({index, extent, span.reduced, span.part});
    }
  }

  Expr own_parameter(const Size& size) {
    // Marked, so that no other use of the same size finds it.
    const Expr rows = variable("rows", Scalar::I64, {.min = 0});
    t_.parameters_.emplace_back(Argument{make_node({.op = Op::Cast, .type = Scalar::I64, .args = {size.expr()}})},
                                rows);
    return rows;
  }

  void place(Nest::Term& term, ValueId storage, const Index& index) {
    if (term.kind == Nest::Kind::Compute) {
      term.value = constant(Scalar::I64, 0);
      for (size_t axis = 0; axis < axes_.size(); ++axis) {
        term.value = term.value + nest().axes[axis].index * t_.size(index.coefficient(axes_[axis]));
      }
      return;
    }
    Nest::Tensor tensor = {term.variable.defined() ? term.variable->type.scalar : term.value->type.scalar};
    // A nest of one point still has a whole tile. A stride makes the rest of it miss the tensor.
    for (const int axis : axes_) tensor.strides.push_back(t_.size(axis < 0 ? 1 : index.coefficient(axis)));
    for (const auto& [atom, coefficient] : index.terms) {
      if (!t_.atoms_[atom].value.defined()) continue;
      tensor.lookups.push_back({t_.size(t_.atoms_[atom].span.extent), t_.size(coefficient)});
      term.indices.push_back(t_.atoms_[atom].value);
    }
    const Address address = {storage, index.offset};
    for (term.tensor = 0; term.tensor < std::ssize(nest().tensors); ++term.tensor) {
      if (result_.addresses[term.tensor] == address && describe(nest().tensors[term.tensor]) == describe(tensor))
        return;
    }
    nest().tensors.push_back(std::move(tensor));
    result_.addresses.push_back(address);
  }

  static std::string describe(const Nest::Tensor& tensor) {
    std::string text(name_of(tensor.scalar));
    for (const Expr& stride : tensor.strides) text += " " + print(stride);
    for (const auto& [extent, stride] : tensor.lookups) text += format(" [{} {}]", print(extent), print(stride));
    return text + "\n";
  }

  // Every variable has a name of its own.
  void sign() {
    std::string& text = result_.signature;
    const auto add = [&](const Expr& expr) { text += (expr.defined() ? print(expr) : "") + ";"; };
    for (const Argument& parameter : result_.parameters)
      add(parameter.as<Expr>() != nullptr ? *parameter.as<Expr>() : Expr());
    for (const Nest::Axis& axis : nest().axes)
      text += format("{} {} {}\n", print(axis.extent), axis.reduced, axis.part);
    for (const Nest::Tensor& tensor : nest().tensors) text += describe(tensor);
    for (const Nest::Term& term : nest().terms) {
      text += format("\n{} {} {} {} {} {} {}", static_cast<int>(term.kind), term.tensor, term.given,
                     term.combine ? name_of(*term.combine) : "", static_cast<int>(term.pairing), term.partner,
                     term.variable.defined() ? to_string(term.variable->type) : "");
      for (const Expr& expr : {term.variable, term.value, term.mask}) add(expr);
      for (const Expr& index : term.indices) add(index);
      for (const std::string& piece : term.text) text += piece;
    }
  }

  Tracer t_;
  std::vector<bool> live_;
  std::vector<int> axes_;  // for each of the nest's, the innermost atom that it stands for
  TracedNest result_;
};

TracedNest Tracer::finish() const { return NestWriter(*this).write(); }

}  // namespace tile::graph
