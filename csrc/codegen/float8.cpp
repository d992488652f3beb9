// Conversions between f32 and 8-bit floats, for chips that have no instructions for them.
#include <cmath>

#include "codegen/emitter.h"

namespace tile::codegen {
namespace {

constexpr int kFractionBits = 23;
constexpr int kBias = 127;
constexpr uint32_t kInfinity = 0x7F800000;
constexpr uint32_t kNan = 0x7FC00000;

}  // namespace

Value* Emitter::shift_rounding(Value* bits, int shift) {
  Value* is_odd = ir_.CreateAnd(ir_.CreateLShr(bits, shift), 1);
  Value* almost_half = llvm::ConstantInt::get(bits->getType(), (1U << (shift - 1)) - 1);
  return ir_.CreateLShr(ir_.CreateAdd(ir_.CreateAdd(bits, almost_half), is_odd), shift);
}

Value* Emitter::narrow_to_float8(Scalar to, Value* value) {
  const Float8Format format = float8_format(to);
  llvm::Type* words = value_type({Scalar::U32, lane_count(value)});
  const auto word = [&](uint32_t number) { return llvm::ConstantInt::get(words, number); };
  const uint32_t extra_bias = (kBias - format.bias) << kFractionBits;
  Value* bits = ir_.CreateBitCast(value, words);
  Value* size = ir_.CreateAnd(bits, 0x7FFFFFFF);

  Value* normal = shift_rounding(ir_.CreateSub(size, word(extra_bias)), kFractionBits - format.fraction_bits);
  normal = ir_.CreateBinaryIntrinsic(llvm::Intrinsic::umin, normal, word(format.largest));
  // Just above this number f32 is spaced as the denormals are, so the sum does the rounding.
  Value* offset = llvm::ConstantFP::get(value->getType(), std::ldexp(float8_value(to, 1), kFractionBits));
  Value* sum = ir_.CreateFAdd(ir_.CreateBitCast(size, value->getType()), offset);
  Value* denormal = ir_.CreateAnd(ir_.CreateBitCast(sum, words), 0x7F);
  Value* magnitude =
      ir_.CreateSelect(ir_.CreateICmpULT(size, word(extra_bias + (1U << kFractionBits))), denormal, normal);

  Value* result = ir_.CreateOr(magnitude, ir_.CreateAnd(ir_.CreateLShr(bits, 24), 0x80));
  if (!format.has_negative_zero()) result = ir_.CreateSelect(ir_.CreateIsNull(magnitude), magnitude, result);
  result = ir_.CreateSelect(ir_.CreateICmpUGT(size, word(kInfinity)), word(format.nan), result);
  return ir_.CreateTrunc(result, value_type({to, lane_count(value)}));
}

Value* Emitter::widen_float8(Scalar from, Value* bits) {
  const Float8Format format = float8_format(from);
  llvm::Type* words = value_type({Scalar::U32, lane_count(bits)});
  llvm::Type* reals = value_type({Scalar::F32, lane_count(bits)});
  const auto word = [&](uint32_t number) { return llvm::ConstantInt::get(words, number); };
  Value* byte = ir_.CreateZExt(bits, words);
  Value* magnitude = ir_.CreateAnd(byte, 0x7F);

  Value* normal = ir_.CreateAdd(ir_.CreateShl(magnitude, kFractionBits - format.fraction_bits),
                                word((kBias - format.bias) << kFractionBits));
  Value* denormal =
      ir_.CreateFMul(ir_.CreateSIToFP(magnitude, reals), llvm::ConstantFP::get(reals, float8_value(from, 1)));
  Value* size = ir_.CreateSelect(ir_.CreateICmpULT(magnitude, word(1U << format.fraction_bits)),
                                 ir_.CreateBitCast(denormal, words), normal);

  Value* is_special = format.has_negative_zero() ? ir_.CreateICmpUGT(magnitude, word(format.largest))
                                                 : ir_.CreateICmpEQ(byte, word(format.nan));
  size = ir_.CreateSelect(is_special, word(kNan), size);
  if (format.has_infinity())
    size = ir_.CreateSelect(ir_.CreateICmpEQ(magnitude, word(format.largest + 1)), word(kInfinity), size);
  return ir_.CreateBitCast(ir_.CreateOr(size, ir_.CreateShl(ir_.CreateAnd(byte, 0x80), 24)), reals);
}

}  // namespace tile::codegen
