#include "codegen/emitter.h"
#include "support/arithmetic.h"

namespace tile::codegen {
namespace {

llvm::Type* narrow_float_type(IRBuilder& ir, Scalar scalar, int lanes) {
  return with_lanes(scalar == Scalar::F16 ? ir.getHalfTy() : ir.getBFloatTy(), lanes);
}

bool is_index_arithmetic(const Expr& expr) {
  return !expr->is_data && (expr->type.scalar == Scalar::I32 || expr->type.scalar == Scalar::I64);
}

struct Shuffle {
  Exprs sources;  // one or two
  std::vector<int> order;
};

// A Concat of slices of two vectors at most. Given piece by piece, LLVM makes several instructions of it.
std::optional<Shuffle> as_shuffle(const Expr& joined) {
  Shuffle shuffle;
  Exprs& sources = shuffle.sources;
  for (const Expr& part : joined->args) {
    if (part->op != Op::Slice || part->args[0]->type != joined->type) return std::nullopt;
    const auto source = std::ranges::find(sources, part->args[0].get(), &Expr::get) - sources.begin();
    if (source == 2) return std::nullopt;
    if (source == std::ssize(sources)) sources.push_back(part->args[0]);
    const auto first = static_cast<int>(source * joined->type.lanes + part->integer);
    for (int lane = 0; lane < part->type.lanes; ++lane) shuffle.order.push_back(first + lane);
  }
  return shuffle;
}

}  // namespace

std::string math_function_name(Op op, const llvm::Type* type) {
  return std::string(name_of(op)) + (type->getScalarType()->isFloatTy() ? "f" : "");
}

llvm::Type* Emitter::value_type(Type type) {
  return type.scalar == Scalar::Bool ? with_lanes(ir_.getInt1Ty(), type.lanes) : memory_type(type);
}

llvm::Type* Emitter::memory_type(Type type) {
  if (type.scalar == Scalar::F32) return with_lanes(ir_.getFloatTy(), type.lanes);
  if (type.scalar == Scalar::F64) return with_lanes(ir_.getDoubleTy(), type.lanes);
  return with_lanes(ir_.getIntNTy(8 * byte_size(type.scalar)), type.lanes);
}

Value* Emitter::value(const Expr& expr) {
  if (const auto known = statement_values_.find(expr.get()); known != statement_values_.end())
    return known->second.second;
  Value* result = compute(expr);
  statement_values_.try_emplace(expr.get(), expr, result);
  return result;
}

Value* Emitter::compute(const Expr& expr) {
  switch (expr->op) {
    case Op::Constant: return literal(expr);
    case Op::Variable: {
      const auto bound = variables_.find(expr.get());
      if (bound == variables_.end()) fail_at(where_, "the variable {} has no value here", expr->name);
      return bound->second;
    }
    case Op::ThreadIndex:
    case Op::WaveIndex:
    case Op::BlockIndex:
    case Op::ClusterIndex:
    case Op::ClusterRank: return hardware_index(expr);
    case Op::Elected: return elected();
    case Op::Load: return emit_load(expr);
    case Op::AddressOf: return address_of_element(expr);
    case Op::Slice:
    case Op::Splat: return lanes_of(expr, 0, expr->type.lanes);
    case Op::Concat:
      if (const auto shuffle = target_.vendor == Vendor::Host ? as_shuffle(expr) : std::nullopt) {
        return ir_.CreateShuffleVector(value(shuffle->sources.front()), value(shuffle->sources.back()), shuffle->order);
      }
      break;
    default: break;
  }

  Values operands;
  for (const Expr& arg : expr->args) operands.push_back(value(arg));
  const Scalar scalar = expr->args[0]->type.scalar;
  switch (expr->op) {
    case Op::Cast: return convert(operands[0], scalar, expr->type.scalar);
    case Op::Bitcast:
      return from_memory(ir_.CreateBitCast(to_memory(operands[0]), memory_type(expr->type)), expr->type.scalar);
    case Op::Select: return ir_.CreateSelect(operands[0], operands[1], operands[2]);
    case Op::Concat: return join_lanes(ir_, operands);
    default:
      ensure(!is_narrow_float(scalar), "arithmetic on narrow floats is done in f32");
      return is_float(scalar) ? float_operation(expr, operands) : integer_operation(expr, operands);
  }
}

// Goes straight to where the lanes come from, so that a wide operand never has to exist as one LLVM vector.
Value* Emitter::lanes_of(const Expr& expr, int first, int count) {
  if (expr->op == Op::Slice) return lanes_of(expr->args[0], first + static_cast<int>(expr->integer), count);
  if (expr->op == Op::Splat) return splat_lanes(ir_, value(expr->args[0]), count);
  if (expr->op == Op::Load && lives_in_slots(expr->buffer) && is_constant(expr->args[0], 1)) {
    return read_slots(expr->buffer, immediate(expr->args[1]) + first, count);
  }
  if (expr->op == Op::Concat) {
    int start = 0;
    for (const Expr& part : expr->args) {
      const int end = start + part->type.lanes;
      if (start <= first && first + count <= end) return lanes_of(part, first - start, count);
      start = end;
    }
  }
  return slice_lanes(ir_, value(expr), first, count);
}

Value* Emitter::literal(const Expr& expr) {
  const Scalar scalar = expr->type.scalar;
  llvm::Type* type = value_type(expr->type);
  if (is_float8(scalar)) return ir_.getInt8(float8_bits(scalar, expr->real));
  if (is_narrow_float(scalar)) {
    return ir_.CreateBitCast(llvm::ConstantFP::get(narrow_float_type(ir_, scalar, 1), expr->real), type);
  }
  if (is_float(scalar)) return llvm::ConstantFP::get(type, expr->real);
  return ir_.CreateTrunc(ir_.getInt64(expr->integer), type);
}

// Every conversion to or from a narrower float goes through f32, as PyTorch's do.
Value* Emitter::convert(Value* value, Scalar from, Scalar to) {
  if (from == to) return value;
  if (is_float8(from)) return convert(widen_float8(from, value), Scalar::F32, to);
  if (is_float8(to)) return narrow_to_float8(to, convert(value, from, Scalar::F32));
  if (is_narrow_float(from)) return convert(widen(from, value), Scalar::F32, to);
  if (is_narrow_float(to)) return narrow(to, convert(value, from, Scalar::F32));

  llvm::Type* type = value_type({to, lane_count(value)});
  if (!is_float(from)) {
    if (to == Scalar::Bool) return ir_.CreateIsNotNull(value);
    if (!is_float(to)) return ir_.CreateIntCast(value, type, is_signed(from));
    return is_signed(from) ? ir_.CreateSIToFP(value, type) : ir_.CreateUIToFP(value, type);
  }
  if (to == Scalar::Bool) return ir_.CreateFCmpUNE(value, llvm::Constant::getNullValue(value->getType()));
  if (is_float(to)) return ir_.CreateFPCast(value, type);
  // Out of range the result is poison, which would void a later bounds check on it.
  return ir_.CreateFreeze(is_signed(to) ? ir_.CreateFPToSI(value, type) : ir_.CreateFPToUI(value, type));
}

Value* Emitter::narrow(Scalar to, Value* value) {
  const int lanes = lane_count(value);
  return ir_.CreateBitCast(ir_.CreateFPTrunc(value, narrow_float_type(ir_, to, lanes)), value_type({to, lanes}));
}

Value* Emitter::widen(Scalar from, Value* bits) {
  const int lanes = lane_count(bits);
  return ir_.CreateFPExt(ir_.CreateBitCast(bits, narrow_float_type(ir_, from, lanes)),
                         value_type({Scalar::F32, lanes}));
}

Value* Emitter::divide(const Expr& expr, Value* dividend, Value* divisor) {
  const bool wants_quotient = expr->op == Op::Div || expr->op == Op::TruncDiv;
  const bool floors = expr->op == Op::Div || expr->op == Op::Mod;
  const Bounds& top = expr->args[0]->bounds;
  const Bounds& bottom = expr->args[1]->bounds;
  const bool has_sign = is_signed(expr->type.scalar) && (top.min < 0 || bottom.min < 0);
  llvm::Type* type = dividend->getType();
  Value* one = llvm::ConstantInt::get(type, 1);

  const int64_t known = as_integer(expr->args[1]).value_or(0);
  if (is_power_of_two(known) && (floors || !has_sign)) {
    if (!wants_quotient) return ir_.CreateAnd(dividend, known - 1);
    const unsigned shift = llvm::Log2_64(known);
    return has_sign ? ir_.CreateAShr(dividend, shift) : ir_.CreateLShr(dividend, shift);
  }

  // Dividing by zero traps, and so does the most negative number by -1. Dividing by one gives the latter's wrapped
  // result.
  if (bottom.min <= 0) {
    Value* traps = ir_.CreateIsNull(divisor);
    if (has_sign && bottom.min < 0) {
      Value* lowest = llvm::ConstantInt::get(type, llvm::APInt::getSignedMinValue(type->getScalarSizeInBits()));
      Value* is_lowest = ir_.CreateICmpEQ(dividend, lowest);
      Value* by_minus_one = ir_.CreateICmpEQ(divisor, llvm::Constant::getAllOnesValue(type));
      traps = ir_.CreateOr(traps, ir_.CreateAnd(is_lowest, by_minus_one));
    }
    divisor = ir_.CreateSelect(traps, one, divisor);
  }
  if (!has_sign) return wants_quotient ? ir_.CreateUDiv(dividend, divisor) : ir_.CreateURem(dividend, divisor);
  if (!floors) return wants_quotient ? ir_.CreateSDiv(dividend, divisor) : ir_.CreateSRem(dividend, divisor);

  Value* quotient = ir_.CreateSDiv(dividend, divisor);
  Value* remainder = ir_.CreateSub(dividend, ir_.CreateMul(quotient, divisor));
  Value* signs_differ = ir_.CreateIsNeg(ir_.CreateXor(remainder, divisor));
  Value* rounded_up = ir_.CreateAnd(ir_.CreateIsNotNull(remainder), signs_differ);
  return wants_quotient ? ir_.CreateSelect(rounded_up, ir_.CreateSub(quotient, one), quotient)
                        : ir_.CreateSelect(rounded_up, ir_.CreateAdd(remainder, divisor), remainder);
}

Value* Emitter::integer_operation(const Expr& expr, const Values& operands) {
  namespace Intrinsic = llvm::Intrinsic;
  Value* a = operands.front();
  Value* b = operands.back();
  const bool has_sign = is_signed(expr->args[0]->type.scalar);
  const bool never_wraps = is_index_arithmetic(expr);
  switch (expr->op) {
    case Op::Add: return ir_.CreateAdd(a, b, "", false, never_wraps);
    case Op::Sub: return ir_.CreateSub(a, b, "", false, never_wraps);
    case Op::Mul: return ir_.CreateMul(a, b, "", false, never_wraps);
    case Op::Div:
    case Op::Mod:
    case Op::TruncDiv:
    case Op::TruncMod: return divide(expr, a, b);
    case Op::Min: return ir_.CreateBinaryIntrinsic(has_sign ? Intrinsic::smin : Intrinsic::umin, a, b);
    case Op::Max: return ir_.CreateBinaryIntrinsic(has_sign ? Intrinsic::smax : Intrinsic::umax, a, b);
    case Op::And: return ir_.CreateAnd(a, b);
    case Op::Or: return ir_.CreateOr(a, b);
    case Op::Xor: return ir_.CreateXor(a, b);
    case Op::ShiftLeft: return ir_.CreateShl(a, b);
    case Op::ShiftRight: return has_sign ? ir_.CreateAShr(a, b) : ir_.CreateLShr(a, b);
    case Op::Equal: return ir_.CreateICmpEQ(a, b);
    case Op::NotEqual: return ir_.CreateICmpNE(a, b);
    case Op::Less: return has_sign ? ir_.CreateICmpSLT(a, b) : ir_.CreateICmpULT(a, b);
    case Op::LessEqual: return has_sign ? ir_.CreateICmpSLE(a, b) : ir_.CreateICmpULE(a, b);
    case Op::Not: return ir_.CreateNot(a);
    case Op::PopCount: return ir_.CreateUnaryIntrinsic(Intrinsic::ctpop, a);
    case Op::LeadingZeros: return ir_.CreateBinaryIntrinsic(Intrinsic::ctlz, a, ir_.getFalse());
    default: internal_error("not an operation on integers");
  }
}

Value* Emitter::float_operation(const Expr& expr, const Values& operands) {
  namespace Intrinsic = llvm::Intrinsic;
  Value* a = operands.front();
  Value* b = operands.back();
  const auto intrinsic = [&](Intrinsic::ID id) { return ir_.CreateIntrinsic(id, {a->getType()}, operands); };
  switch (expr->op) {
    case Op::Add: return ir_.CreateFAdd(a, b);
    case Op::Sub: return ir_.CreateFSub(a, b);
    case Op::Mul: return ir_.CreateFMul(a, b);
    case Op::Div: return ir_.CreateFDiv(a, b);
    case Op::Min: return intrinsic(Intrinsic::minnum);
    case Op::Max: return intrinsic(Intrinsic::maxnum);
    case Op::Equal: return ir_.CreateFCmpOEQ(a, b);
    case Op::NotEqual: return ir_.CreateFCmpUNE(a, b);
    case Op::Less: return ir_.CreateFCmpOLT(a, b);
    case Op::LessEqual: return ir_.CreateFCmpOLE(a, b);
    case Op::Neg: return ir_.CreateFNeg(a);
    case Op::Abs: return intrinsic(Intrinsic::fabs);
    case Op::Floor: return intrinsic(Intrinsic::floor);
    case Op::Ceil: return intrinsic(Intrinsic::ceil);
    case Op::Round: return intrinsic(Intrinsic::roundeven);
    case Op::Trunc: return intrinsic(Intrinsic::trunc);
    case Op::Sqrt: return intrinsic(Intrinsic::sqrt);
    case Op::CopySign: return intrinsic(Intrinsic::copysign);
    case Op::Fma: return intrinsic(Intrinsic::fma);
    default: return math(expr->op, operands);
  }
}

Value* Emitter::reciprocal_sqrt(Value* value) {
  return ir_.CreateFDiv(llvm::ConstantFP::get(value->getType(), 1.0),
                        ir_.CreateUnaryIntrinsic(llvm::Intrinsic::sqrt, value));
}

}  // namespace tile::codegen
