#pragma once

#include <unordered_map>
#include <unordered_set>

#include "ir/stmt.h"

namespace tile {

// What may differ between the threads of a block, followed through variables and through what they keep in registers.
class Divergence {
 public:
  explicit Divergence(const Block& body);

  bool of(const Expr& expr) const;
  // Of any expression that the statement itself evaluates.
  bool of(const Stmt& stmt) const { return varying_operand(stmt).defined(); }
  // Of the contents of a local buffer, or of a fragment that scalar statements write.
  bool of(const Buffer& buffer) const { return varying_.contains(storage(buffer)); }
  // A condition or loop bound that keeps some threads from this tile operation of the body, if there is one.
  Expr obstacle(const Stmt& operation) const;

 private:
  static const void* storage(const Buffer& buffer) { return buffer->base ? buffer->base.get() : buffer.get(); }
  Expr varying_operand(const Stmt& stmt) const;
  void scan(const Block& block, const Expr& cause, bool in_parallel);

  std::unordered_set<const void*> varying_;
  std::unordered_map<const Stmt*, Expr> obstacles_;
};

}  // namespace tile
