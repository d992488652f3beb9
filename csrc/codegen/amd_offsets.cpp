#include "codegen/amd_offsets.h"

#include <algorithm>

#include "ir/linear.h"

namespace tile::codegen {

// Multiplies out as far as that parts what lanes share from what they do not.
void OffsetSplitter::expand(const Expr& sum, const Expr& factor, Terms& terms) const {
  const Linear linear(sum);
  terms.uniform.push_back(factor * linear.offset);
  for (const auto& [atom, coefficient] : linear.terms) {
    const Expr scale = factor * coefficient;
    if (!by_thread_.of(atom)) {
      terms.uniform.push_back(atom * scale);
    } else if (atom->op == Op::Mul && by_thread_.of(atom->args[0]) != by_thread_.of(atom->args[1])) {
      const bool first_varies = by_thread_.of(atom->args[0]);
      expand(atom->args[first_varies ? 0 : 1], atom->args[first_varies ? 1 : 0] * scale, terms);
    } else {
      terms.varying = terms.varying + atom * scale;
    }
  }
}

bool OffsetSplitter::is_fixed_at_launch(const Expr& expr) const {
  return !contains(expr, [&](const Expr& node) {
    if (node->op == Op::Variable) return !std::ranges::contains(kernel_.scalars, node.get(), &Expr::get);
    return node->op == Op::Load || (node->args.empty() && node->op != Op::Constant);
  });
}

std::optional<SplitOffset> OffsetSplitter::operator()(const Expr& offset, int64_t reach) const {
  if (offset->type != Scalar::I64 || !by_thread_.of(offset)) return std::nullopt;
  Terms terms;
  expand(offset, constant(Scalar::I64, 1), terms);
  const Bounds range = terms.varying->bounds;
  if (range.min < -reach || range.max > reach || range.max - range.min > reach) return std::nullopt;
  SplitOffset split = {constant(Scalar::I64, range.min), terms.varying - range.min, constant(Scalar::I64, 0)};
  // The accesses of one tile then share an address, and what tells them apart is worked out once.
  int64_t room = reach - (range.max - range.min);
  for (const Expr& term : terms.uniform) {
    if (term->bounds.min < 0 || term->bounds.max > room || !is_fixed_at_launch(term)) {
      split.common = split.common + term;
      continue;
    }
    room -= term->bounds.max;
    if (const std::optional<int64_t> known = as_integer(term)) {
      split.constant += *known;
    } else {
      split.fixed = split.fixed + term;
    }
  }
  return split;
}

}  // namespace tile::codegen
