#include "ir/walk.h"
#include "passes/passes.h"

namespace tile {

void settle_origins(Kernel& kernel, const Target& /*target*/) {
  rewrite(kernel.body, [](Stmt& stmt, Block& out) {
    if (stmt.as<Copy>() != nullptr || stmt.as<Gemm>() != nullptr) {
      for_each_expr(stmt, [&](Expr& operand) {
        if (!contains(operand, [](const Expr& node) { return node->op == Op::Load; })) return;
        const Expr settled = variable_for("origin", operand);
        out.push_back({Let{settled, operand}, stmt.where});
        operand = settled;
      });
    }
    out.push_back(std::move(stmt));
  });
}

}  // namespace tile
