#include "codegen/lanes.h"

#include <algorithm>
#include <numeric>

namespace tile::codegen {
namespace {

constexpr int kWordBits = 32;

int bit_count(const llvm::Type* type) { return static_cast<int>(type->getPrimitiveSizeInBits()); }

// Narrow lanes that fill a word move as one i32, so that taking them out again folds to the same register.
bool is_packed_word(const llvm::Type* type) {
  return type->isVectorTy() && type->getScalarSizeInBits() > 1 && bit_count(type) == kWordBits;
}

Value* insert_lanes(IRBuilder& ir, Value* vector, Value* part, int first) {
  const int count = lane_count(part);
  if (count == 1) return ir.CreateInsertElement(vector, part, first);
  const int lanes = lane_count(vector);
  std::vector<int> order(lanes, llvm::PoisonMaskElem);
  std::iota(order.begin(), order.begin() + count, 0);
  Value* widened = ir.CreateShuffleVector(part, order);
  std::iota(order.begin(), order.end(), 0);
  std::iota(order.begin() + first, order.begin() + first + count, lanes);
  return ir.CreateShuffleVector(vector, widened, order);
}

}  // namespace

int lane_count(const Value* value) {
  const auto* vector = llvm::dyn_cast<llvm::FixedVectorType>(value->getType());
  return vector != nullptr ? static_cast<int>(vector->getNumElements()) : 1;
}

std::vector<llvm::Type*> types_of(const Values& values) {
  std::vector<llvm::Type*> types;
  types.reserve(values.size());
  for (const Value* value : values) types.push_back(value->getType());
  return types;
}

llvm::Type* with_lanes(llvm::Type* element, int lanes) {
  return lanes == 1 ? element : llvm::FixedVectorType::get(element, lanes);
}

Value* slice_lanes(IRBuilder& ir, Value* value, int first, int count) {
  const int lanes = lane_count(value);
  if (count == lanes) return value;
  if (count == 1) return ir.CreateExtractElement(value, first);
  llvm::Type* type = with_lanes(value->getType()->getScalarType(), count);
  if (is_packed_word(type) && first % count == 0 && lanes % count == 0) {
    Value* words = ir.CreateBitCast(value, with_lanes(ir.getInt32Ty(), lanes / count));
    return ir.CreateBitCast(ir.CreateExtractElement(words, first / count), type);
  }
  std::vector<int> order(count);
  std::iota(order.begin(), order.end(), first);
  return ir.CreateShuffleVector(value, order);
}

Value* join_lanes(IRBuilder& ir, const Values& parts) {
  if (parts.size() == 1) return parts[0];
  int lanes = 0;
  for (const Value* part : parts) lanes += lane_count(part);
  llvm::Type* type = with_lanes(parts[0]->getType()->getScalarType(), lanes);

  if (std::ranges::all_of(parts, [](const Value* part) { return is_packed_word(part->getType()); })) {
    Values words;
    for (Value* part : parts) words.push_back(ir.CreateBitCast(part, ir.getInt32Ty()));
    return ir.CreateBitCast(join_lanes(ir, words), type);
  }
  Value* result = llvm::PoisonValue::get(type);
  int first = 0;
  for (Value* part : parts) {
    result = insert_lanes(ir, result, part, first);
    first += lane_count(part);
  }
  return result;
}

Value* splat_lanes(IRBuilder& ir, Value* scalar, int lanes) {
  return lanes == 1 ? scalar : ir.CreateVectorSplat(lanes, scalar);
}

Value* map_lanes(IRBuilder& ir, const Values& operands, int width, FunctionRef<Value*(const Values&)> function) {
  const int lanes = lane_count(operands[0]);
  Values results;
  for (int first = 0; first < lanes; first += width) {
    Values parts;
    for (Value* operand : operands) parts.push_back(slice_lanes(ir, operand, first, std::min(width, lanes - first)));
    results.push_back(function(parts));
  }
  return join_lanes(ir, results);
}

Values to_words(IRBuilder& ir, Value* value) {
  const int bits = bit_count(value->getType());
  const int count = (bits + kWordBits - 1) / kWordBits;
  if (bits % kWordBits != 0) {
    value = ir.CreateZExt(ir.CreateBitCast(value, ir.getIntNTy(bits)), ir.getIntNTy(count * kWordBits));
  }
  value = ir.CreateBitCast(value, with_lanes(ir.getInt32Ty(), count));
  Values words;
  for (int word = 0; word < count; ++word) words.push_back(slice_lanes(ir, value, word, 1));
  return words;
}

Value* from_words(IRBuilder& ir, const Values& words, llvm::Type* type) {
  Value* value = join_lanes(ir, words);
  const int bits = bit_count(type);
  if (bits % kWordBits != 0) {
    value = ir.CreateTrunc(ir.CreateBitCast(value, ir.getIntNTy(bit_count(value->getType()))), ir.getIntNTy(bits));
  }
  return ir.CreateBitCast(value, type);
}

}  // namespace tile::codegen
