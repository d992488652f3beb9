// Tracing gives a view's sizes, strides and offset, and they are all that tells one view operator from another.
#include "graph/lowering.h"

namespace tile::graph {
namespace {

void lower_view(Lowering& l) {
  if (l.node().results.empty()) return;
  const ValueId base = l.tensor(0);
  for (int index = 0; index < std::ssize(l.node().results); ++index) {
    const std::optional<Expr>& offset = l.graph().type(l.node().results[index]).offset;
    if (!offset) decline("its offset is only known once it has run");
    if (l.result(index).scalar != l[base].scalar) decline("it changes the dtype");
    l.define_view(index, base, Size::of(*offset));
  }
}

void lower_as_strided(Lowering& l) {
  if (l.definition(l[l.tensor(0)].storage).kind == Definition::Kind::Given) {
    decline("it depends on where its operand lies in its storage");
  }
  lower_view(l);
}

void lower_copy_in_place(Lowering& l) {
  const ValueId target = l.tensor(0);
  const ValueId source = l.tensor(1);
  if (is_float(l[source].scalar) && is_integer(l[target].scalar)) decline("it converts floats to integers in place");
  l.overwrite(target, source);
}

constexpr Rule kRules[] = {
    {"aten.view", "default", lower_view},
    {"aten._unsafe_view", "default", lower_view},
    {"aten._reshape_alias", "default", lower_view},
    {"aten.alias", "default", lower_view},
    {"aten.detach", "default", lower_view},
    {"aten.t", "default", lower_view},
    {"aten.transpose", "int", lower_view},
    {"aten.permute", "default", lower_view},
    {"aten.expand", "default", lower_view},
    {"aten.squeeze", "default dim dims", lower_view},
    {"aten.unsqueeze", "default", lower_view},
    {"aten.slice", "Tensor", lower_view},
    {"aten.select", "int", lower_view},
    {"aten.diagonal", "default", lower_view},
    {"aten.unfold", "default", lower_view},
    {"aten.split", "Tensor", lower_view},
    {"aten.split_with_sizes", "default", lower_view},
    {"aten.unbind", "int", lower_view},
    {"aten.as_strided", "default", lower_as_strided},
    {"aten.copy_", "default", lower_copy_in_place},
};

}  // namespace

std::span<const Rule> view_rules() { return kRules; }

}  // namespace tile::graph
