// The parts of the verifier. Each throws an Error at the statement's line.
#pragma once

#include "ir/verifier.h"

namespace tile::checks {

// The types of one node and its operands.
void node(const Expr& expr, Location where, Stage stage);
// The indices and mask of a load, a store or an address.
void access(const Buffer& buffer, const Exprs& indices, const Expr& mask, int lanes, Location where, Stage stage);
void instruction(const Instruction& instruction, const Kernel& kernel, Location where, Stage stage);

// Scopes, shapes and types of the operands.
void tile_operation(const Copy& copy, Location where);
void tile_operation(const Gemm& gemm, Location where);
void tile_operation(const GemmWait& wait, Location where);
void tile_operation(const Reduce& reduce, Location where);

// These two need a body that is otherwise legal.
void collective_control_flow(const Block& body);
void asynchronous_products(const Block& body);

// "copy", "gemm" ... as the text form spells it. Empty for anything but a tile operation.
std::string_view tile_operation_name(const Stmt& stmt);

inline bool is_index(Type type) { return is_integer(type.scalar) && type.lanes == 1; }

}  // namespace tile::checks
