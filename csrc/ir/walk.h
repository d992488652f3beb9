// Walking and rewriting statements.
#pragma once

#include <unordered_map>
#include <vector>

#include "ir/stmt.h"

namespace tile {

// Whether every thread must reach the statement: any tile operation but a bulk load.
bool is_collective(const Stmt& stmt);

// The blocks directly inside a statement.
std::vector<Block*> children(Stmt& stmt);
std::vector<const Block*> children(const Stmt& stmt);

// Every statement, each before those inside it.
void walk(Block& block, FunctionRef<void(Stmt&)> visitor);
void walk(const Block& block, FunctionRef<void(const Stmt&)> visitor);
void walk(const Stmt& stmt, FunctionRef<void(const Stmt&)> visitor);

// Replaces every statement, each after those inside it, with what `replace` appends to its second argument.
void rewrite(Block& block, FunctionRef<void(Stmt&, Block&)> replace);

// The expressions that a statement itself evaluates: not those in its blocks, nor the variables it binds.
void for_each_expr(Stmt& stmt, FunctionRef<void(Expr&)> visitor);
void for_each_expr(const Stmt& stmt, FunctionRef<void(const Expr&)> visitor);

// Applies `transform` to every expression of the block.
void transform(Block& block, FunctionRef<Expr(const Expr&)> rewrite);
// A copy with values for variables, and fresh variables for all that it binds.
Block instantiate(const Block& block, const Exprs& variables, const Exprs& values);

struct Access {
  Buffer buffer;
  bool writes = false;
  Exprs indices;                   // of one element, or
  const Region* region = nullptr;  // of a box; with neither, the whole buffer
};

// What a statement itself reads and writes. Taking an address counts as both.
std::vector<Access> own_accesses(const Stmt& stmt);
// The same, with the statements inside it.
std::vector<Access> accesses(const Stmt& stmt);
std::vector<Access> accesses(const Block& block);
bool touches(const Stmt& stmt, const Buffer& buffer);
bool writes(const Block& block, const Buffer& buffer);
// In order of first use.
std::vector<Buffer> buffers_in(const Block& block);

// Swaps buffers everywhere. A replacement of higher rank is indexed by `leading` first.
using BufferMap = std::unordered_map<Buffer, Buffer>;
void replace_buffers(Stmt& stmt, const BufferMap& replacements, const Exprs& leading = {});
void replace_buffers(Block& block, const BufferMap& replacements, const Exprs& leading = {});

}  // namespace tile
