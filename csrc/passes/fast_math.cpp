#include "passes/fast_math.h"

#include <numbers>

#include "ir/walk.h"

namespace tile {
namespace {

Expr approximated(const Expr& node) {
  if (node->type.scalar != Scalar::F32) return node;
  switch (node->op) {
    case Op::Exp2: return apply(Op::FastExp2, node->args);
    case Op::Exp: return apply(Op::FastExp2, {node->args[0] * std::numbers::log2e});
    case Op::Log2: return apply(Op::FastLog2, node->args);
    case Op::Log: return apply(Op::FastLog2, node->args) * std::numbers::ln2;
    case Op::Div: return apply(Op::FastDiv, node->args);
    default: return node;
  }
}

}  // namespace

void use_fast_math(Program& program) {
  for (Kernel& kernel : program.kernels) transform(kernel.body, [](const Expr& node) { return approximated(node); });
}

}  // namespace tile
