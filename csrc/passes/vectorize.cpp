#include <algorithm>
#include <utility>

#include "ir/bounds.h"
#include "ir/builder.h"
#include "ir/dependence.h"
#include "ir/linear.h"
#include "ir/walk.h"
#include "passes/memory_access.h"
#include "passes/passes.h"

namespace tile {
namespace {

// Whether all lanes take one path through the body, and each has its own place for what it stores.
bool runs_in_lockstep(const For& loop) {
  const Dependence varies(loop.body, [&](const Expr& node) { return node.get() == loop.variable.get(); });
  bool lockstep = true;
  walk(loop.body, [&](const Stmt& stmt) {
    if (const auto* store = stmt.as<Store>()) {
      lockstep &=
          varies.of(store->indices[0]) && store->value->type.lanes == 1 && !(store->atomic && store->atomic->previous);
    } else if (const auto* let = stmt.as<Let>()) {
      lockstep &= let->value->type.lanes == 1;
    } else {
      lockstep &= stmt.as<Instruction>() == nullptr && !varies.of(stmt);
    }
  });
  return lockstep;
}

bool compares_indices(const Expr& expr) {
  return (expr->op == Op::Less || expr->op == Op::LessEqual) && expr->args[0]->type == Scalar::I32 &&
         !expr->args[0]->is_data && !expr->args[1]->is_data;
}

// x + c < y as x - y < -c, so that a thread's elements share one difference and need no register each.
Expr against_constant(const Expr& comparison) {
  if (!compares_indices(comparison)) return comparison;
  const Expr& a = comparison->args[0];
  const Expr& b = comparison->args[1];
  Linear difference(a);
  difference.add(b, -1);
  const int64_t offset = std::exchange(difference.offset, 0);
  const Bounds limits = bounds_of(Scalar::I32);
  const bool fits = a->bounds.min - b->bounds.max - offset >= limits.min &&
                    a->bounds.max - b->bounds.min - offset <= limits.max && std::abs(offset) <= limits.max;
  return fits ? apply(comparison->op, {difference.to_expr(), -offset}) : comparison;
}

class Vectorizer {
 public:
  Vectorizer(const For& loop, const Target& target)
      : lane_(loop.variable), lanes_(static_cast<int>(*as_integer(loop.end))), target_(target) {}

  Block operator()(Block body) {
    Builder b;
    for (Stmt& stmt : body) {
      for_each_expr(stmt, [&](Expr& expr) { expr = substitute(expr, inlined_variables_, inlined_values_); });
      widened_.clear();
      if (const auto* store = stmt.as<Store>()) {
        b.append(widen_store(*store, stmt.where));
        continue;
      }
      if (auto* let = stmt.as<Let>(); let != nullptr && varies(let->value) && !widen_let(*let)) continue;
      for (Block* child : children(stmt)) *child = (*this)(std::move(*child));
      b.append(std::move(stmt));
    }
    return b.finish();
  }

 private:
  bool varies_by_data(const Expr& expr) const {
    return contains(expr, [&](const Expr& node) { return vectors_.contains(node.get()); });
  }

  bool varies(const Expr& expr) const { return uses(expr, lane_) || varies_by_data(expr); }

  // Index arithmetic is inlined instead, where the accesses can see through it. Returns whether the Let stays.
  bool widen_let(Let& let) {
    if (!let.value->is_data) {
      inlined_variables_.push_back(let.variable);
      inlined_values_.push_back(let.value);
      return false;
    }
    let.value = splat(widen(let.value), lanes_);
    const Expr vector = data_variable(let.variable->name, let.value->type);
    vectors_[let.variable.get()] = {let.variable, vector};
    let.variable = vector;
    return true;
  }

  Expr at_lane(const Expr& expr, int lane) const {
    return transform(expr, [&](const Expr& node) {
      const auto found = vectors_.find(node.get());
      if (found != vectors_.end()) return slice(found->second.vector, lane, 1);
      return node.get() == lane_.get() ? constant(node->type.scalar, lane) : node;
    });
  }

  // Calls `access` with the first lane, width, offset and mask of each piece of a vector access.
  void split_access(const Buffer& buffer, const Expr& offset, const Expr& mask,
                    FunctionRef<void(int, int, const Expr&, const Expr&)> access) {
    const bool scattered = varies_by_data(offset) || (varies_by_data(mask) && !target_.masked_vectors);
    const int width = scattered ? 1 : static_cast<int>(vector_width(buffer, offset, mask, lane_, lanes_, target_));
    for (int first = 0; first < lanes_; first += width) {
      access(first, width, at_lane(offset, first),
             target_.masked_vectors && width > 1 ? widen(mask) : at_lane(mask, first));
    }
  }

  Block widen_store(const Store& store, Location where) {
    Builder b(where);
    Expr value = splat(widen(store.value), lanes_);
    split_access(
        store.buffer, store.indices[0], store.mask, [&](int first, int width, const Expr& offset, const Expr& mask) {
          if (width < lanes_ && value->op != Op::Splat) value = b.let("lanes", value);
          b.append(
              {Store{store.buffer, {offset}, slice(value, first, width), mask, store.may_defer, store.atomic}, where});
        });
    return b.finish();
  }

  // A vector, or the expression itself if it is the same in every lane.
  Expr widen(const Expr& expr) {
    if (expr->newest_variable == 0) return expr;
    if (const auto found = vectors_.find(expr.get()); found != vectors_.end()) return found->second.vector;
    if (const auto found = widened_.find(expr.get()); found != widened_.end()) return found->second;
    return widened_[expr.get()] = widen_node(expr);
  }

  Expr widen_node(const Expr& expr) {
    Exprs parts;
    if (expr.get() == lane_.get()) {
      for (int lane = 0; lane < lanes_; ++lane) parts.push_back(at_lane(expr, lane));
      return concat(parts);
    }
    if (expr->op == Op::Load) {
      if (!varies(expr)) return expr;
      split_access(expr->buffer, expr->args[1], expr->args[0],
                   [&](int, int width, const Expr& offset, const Expr& mask) {
                     parts.push_back(load(expr->buffer, {offset}, mask, width));
                   });
      return concat(parts);
    }
    if (!target_.masked_vectors && compares_indices(expr) && uses(expr, lane_)) {
      for (int lane = 0; lane < lanes_; ++lane) parts.push_back(against_constant(at_lane(expr, lane)));
      return concat(parts);
    }
    bool changed = false;
    for (const Expr& arg : expr->args) {
      parts.push_back(widen(arg));
      changed |= parts.back().get() != arg.get();
    }
    if (!changed) return expr;
    return expr->op == Op::Bitcast ? bitcast({expr->type.scalar, lanes_}, parts[0]) : with_args(expr, std::move(parts));
  }

  struct Widened {
    Expr scalar;  // keeps the key alive
    Expr vector;
  };

  Expr lane_;
  int lanes_;
  const Target& target_;
  Exprs inlined_variables_;
  Exprs inlined_values_;
  std::unordered_map<const ExprNode*, Widened> vectors_;
  std::unordered_map<const ExprNode*, Expr> widened_;  // within one statement
};

}  // namespace

void vectorize(Kernel& kernel, const Target& target) {
  rewrite(kernel.body, [&](Stmt& stmt, Block& out) {
    const auto append = [&](Block block) { std::ranges::move(block, std::back_inserter(out)); };
    auto* loop = stmt.as<For>();
    if (loop == nullptr || loop->kind != LoopKind::Vectorized) {
      out.push_back(std::move(stmt));
    } else if (runs_in_lockstep(*loop)) {
      append(Vectorizer(*loop, target)(std::move(loop->body)));
    } else {
      for (int64_t lane = 0; lane < as_integer(loop->end); ++lane)
        append(instantiate(loop->body, {loop->variable}, {lane}));
    }
  });
}

}  // namespace tile
