// Taking LLVM values apart and putting them together. A value of one lane is a scalar, never a vector of one.
#pragma once

#include <llvm/Analysis/TargetFolder.h>
#include <llvm/IR/IRBuilder.h>

#include <vector>

#include "support/function_ref.h"

namespace tile::codegen {

// The default folder would leave constants that are cast between lane widths as nested expressions.
using IRBuilder = llvm::IRBuilder<llvm::TargetFolder>;
using Value = llvm::Value;
using Values = std::vector<Value*>;

int lane_count(const Value* value);
std::vector<llvm::Type*> types_of(const Values& values);
llvm::Type* with_lanes(llvm::Type* element, int lanes);

Value* slice_lanes(IRBuilder& ir, Value* value, int first, int count);
Value* join_lanes(IRBuilder& ir, const Values& parts);
Value* splat_lanes(IRBuilder& ir, Value* scalar, int lanes);
// Applies `function` to `width` lanes of the operands at a time; the last part may have fewer.
Value* map_lanes(IRBuilder& ir, const Values& operands, int width, FunctionRef<Value*(const Values&)> function);

// A value's bits as i32 words, low first, and back. The last word is padded with zeros.
Values to_words(IRBuilder& ir, Value* value);
Value* from_words(IRBuilder& ir, const Values& words, llvm::Type* type);

}  // namespace tile::codegen
