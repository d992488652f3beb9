#pragma once

#include <functional>
#include <unordered_set>

#include "ir/stmt.h"

namespace tile {

// Which expressions of a block derive from some kind of source, directly or through the variables that the block binds.
class Dependence {
 public:
  using IsSource = std::function<bool(const Expr&)>;

  Dependence(const Block& block, IsSource is_source);

  bool of(const Expr& expr) const;
  // Of any expression that the statement itself evaluates.
  bool of(const Stmt& stmt) const;

 private:
  IsSource is_source_;
  std::unordered_set<const ExprNode*> variables_;
};

// A thread's index or a read of its private memory.
bool varies_by_thread(const Expr& node);

}  // namespace tile
