// Every update is relaxed, with fences around it for any stronger order.
#include "codegen/emitter.h"

namespace tile::codegen {
namespace {

using Ordering = llvm::AtomicOrdering;
using Update = llvm::AtomicRMWInst;

Update::BinOp integer_update(Op combine, Scalar scalar) {
  switch (combine) {
    case Op::Min: return is_signed(scalar) ? Update::Min : Update::UMin;
    case Op::Max: return is_signed(scalar) ? Update::Max : Update::UMax;
    case Op::And: return Update::And;
    case Op::Or: return Update::Or;
    case Op::Xor: return Update::Xor;
    default: return Update::Add;
  }
}

}  // namespace

llvm::SyncScope::ID Emitter::sync_scope(Scope scope) const {
  return ir_.getContext().getOrInsertSyncScopeID(threads_reaching(scope));
}

void Emitter::emit_atomic(const Store& store, const Atomic& atomic) {
  const Type type = store.value->type;
  if (store.mask->type.lanes != 1) unsupported("atomic with a mask for each lane");
  Value* operand = value(store.value);
  Value* first = pointer_to(store.buffer, value(store.indices.at(0)));
  Value* mask = value(store.mask);
  const auto fence = [&](MemoryOrder side) {
    if (atomic.order != side && atomic.order < MemoryOrder::AcquireRelease) return;
    const bool is_total = atomic.order == MemoryOrder::Sequential;
    ir_.CreateFence(is_total ? Ordering::SequentiallyConsistent : Ordering::AcquireRelease,
                    sync_scope(store.buffer->scope));
  };
  if (atomic.previous) write(atomic.previous, 0, {llvm::Constant::getNullValue(operand->getType())});
  when(mask, [&] {
    fence(MemoryOrder::Release);
    const bool is_plain_sum = is_float(type.scalar) && atomic.combine == Op::Add && !atomic.previous &&
                              (atomic.order == MemoryOrder::Relaxed || atomic.order == MemoryOrder::Release);
    if (is_plain_sum && add_to_memory(first, operand, type)) return;
    for (int lane = 0; lane < type.lanes; ++lane) {
      Value* element = ir_.CreateConstGEP1_32(memory_type(type.scalar), first, lane);
      Value* old = update_element(store, atomic.combine, element, slice_lanes(ir_, operand, lane, 1));
      if (atomic.previous) write(atomic.previous, 0, {old});
    }
    fence(MemoryOrder::Acquire);
  });
}

// Returns the old value.
Value* Emitter::update_element(const Store& store, Op combine, Value* pointer, Value* operand) {
  const Scalar scalar = store.buffer->scalar;
  const llvm::Align alignment(byte_size(scalar));
  const llvm::SyncScope::ID threads = sync_scope(store.buffer->scope);
  if (combine == Op::Exchange) {
    return ir_.CreateAtomicRMW(Update::Xchg, pointer, operand, alignment, Ordering::Monotonic, threads);
  }
  if (!is_float(scalar) || (combine == Op::Add && !is_narrow_float(scalar))) {
    const Update::BinOp update = is_float(scalar) ? Update::FAdd : integer_update(combine, scalar);
    return ir_.CreateAtomicRMW(update, pointer, operand, alignment, Ordering::Monotonic, threads);
  }

  llvm::Type* bits = ir_.getIntNTy(8 * byte_size(scalar));
  llvm::LoadInst* guess = ir_.CreateAlignedLoad(bits, pointer, alignment);
  guess->setAtomic(Ordering::Monotonic, threads);
  llvm::BasicBlock* retry = new_block("retry");
  llvm::BasicBlock* after = new_block("after_retry");
  ir_.CreateBr(retry);
  ir_.SetInsertPoint(retry);
  llvm::PHINode* expected = ir_.CreatePHI(bits, 2);
  Value* old = ir_.CreateBitCast(expected, operand->getType());
  const Scalar wide = std::max(scalar, Scalar::F32);
  Value* a = convert(old, scalar, wide);
  Value* b = convert(operand, scalar, wide);
  Value* result = combine == Op::Add   ? ir_.CreateFAdd(a, b)
                  : combine == Op::Min ? ir_.CreateMinNum(a, b)
                                       : ir_.CreateMaxNum(a, b);
  Value* outcome = ir_.CreateAtomicCmpXchg(pointer, expected, ir_.CreateBitCast(convert(result, wide, scalar), bits),
                                           alignment, Ordering::Monotonic, Ordering::Monotonic, threads);
  expected->addIncoming(guess, guess->getParent());
  expected->addIncoming(ir_.CreateExtractValue(outcome, 0), ir_.GetInsertBlock());
  ir_.CreateCondBr(ir_.CreateExtractValue(outcome, 1), after, retry);
  ir_.SetInsertPoint(after);
  return old;
}

}  // namespace tile::codegen
