// Loads, stores, and the registers behind local buffers.
#include <algorithm>

#include "codegen/emitter.h"
#include "ir/walk.h"
#include "support/arithmetic.h"

namespace tile::codegen {
namespace {

constexpr int kRegisterBytes = 4;
constexpr int kWidestGpuAccess = 16;
constexpr int kArrayAlignment = 64;

int lanes_per_register(Scalar scalar) {
  return scalar == Scalar::Bool ? 1 : std::max(1, kRegisterBytes / byte_size(scalar));
}

const Expr& flat_index(const Exprs& operands, size_t position) {
  ensure(operands.size() == position + 1, "thread IR indexes a buffer by one offset");
  return operands[position];
}

}  // namespace

void Emitter::find_local_arrays() {
  const auto note = [&](const Buffer& buffer, const Expr& index) {
    if (buffer->scope == Scope::Local && !as_integer(index)) local_arrays_.insert(buffer.get());
  };
  walk(kernel_.body, [&](const Stmt& stmt) {
    if (const auto* store = stmt.as<Store>()) note(store->buffer, flat_index(store->indices, 0));
    for_each_expr(stmt, [&](const Expr& root) {
      visit(root, [&](const Expr& expr) {
        if (expr->op == Op::Load) note(expr->buffer, flat_index(expr->args, 1));
      });
    });
  });
}

// The host's registers are whole vectors, which LLVM finds in an array by itself.
bool Emitter::lives_in_slots(const Buffer& buffer) const {
  return buffer->scope == Scope::Local && target_.vendor != Vendor::Host && !local_arrays_.contains(buffer.get());
}

// Whether the lanes that a mask leaves out may be read and written back. That keeps a local buffer in registers.
bool Emitter::may_ignore_mask(const Buffer& buffer, const Expr& index, int lanes) const {
  if (buffer->scope != Scope::Local) return false;
  const int64_t first = as_integer(index).value_or(-1);
  return lives_in_slots(buffer) || (first >= 0 && (first + lanes) * byte_size(buffer->scalar) <= buffer->bytes());
}

Value* Emitter::allocate(llvm::Type* type) {
  llvm::IRBuilder<> entry(function_->getEntryBlock().getTerminator());
  llvm::AllocaInst* memory = entry.CreateAlloca(type);
  if (type->isArrayTy()) {
    memory->setAlignment(llvm::Align(target_.vendor == Vendor::Host ? kArrayAlignment : kWidestGpuAccess));
  }
  return memory;
}

Value* Emitter::slot(const Buffer& buffer, int64_t number) {
  Value*& memory = slots_[{buffer.get(), number}];
  if (memory == nullptr) memory = allocate(register_type(buffer->scalar));
  return memory;
}

llvm::Type* Emitter::register_type(Scalar scalar) {
  return lanes_per_register(scalar) > 1 ? ir_.getInt32Ty() : value_type(scalar);
}

Value* Emitter::read_slots(const Buffer& buffer, int64_t first, int lanes) {
  const int width = lanes_per_register(buffer->scalar);
  Values parts;
  for (int done = 0; done < lanes; done += lane_count(parts.back())) {
    const auto offset = static_cast<int>(floor_mod(first + done, width));
    Value* held = ir_.CreateLoad(register_type(buffer->scalar), slot(buffer, floor_div(first + done, width)));
    held = ir_.CreateBitCast(held, value_type({buffer->scalar, width}));
    parts.push_back(slice_lanes(ir_, held, offset, std::min(width - offset, lanes - done)));
  }
  return join_lanes(ir_, parts);
}

void Emitter::write_slots(const Buffer& buffer, int64_t first, Value* value) {
  const int width = lanes_per_register(buffer->scalar);
  const int lanes = lane_count(value);
  for (int done = 0, count = 0; done < lanes; done += count) {
    const auto offset = static_cast<int>(floor_mod(first + done, width));
    count = std::min(width - offset, lanes - done);
    Value* held = nullptr;
    if (count == width) {
      held = slice_lanes(ir_, value, done, count);
    } else {
      held = read_slots(buffer, first + done - offset, width);
      for (int lane = 0; lane < count; ++lane) {
        held = ir_.CreateInsertElement(held, slice_lanes(ir_, value, done + lane, 1), offset + lane);
      }
    }
    ir_.CreateStore(ir_.CreateBitCast(held, register_type(buffer->scalar)),
                    slot(buffer, floor_div(first + done, width)));
  }
}

Value* Emitter::pointer_to(const Buffer& buffer, Value* index) {
  if (buffer->is_absolute()) {
    return ir_.CreateIntToPtr(ir_.CreateMul(index, ir_.getInt64(byte_size(buffer->scalar))),
                              ir_.getPtrTy(target_.vendor == Vendor::Host ? 0 : kGlobalSpace));
  }
  Value*& start = pointers_[buffer.get()];
  at_entry(start, [&] {
    if (buffer->scope == Scope::Local) return allocate(llvm::ArrayType::get(ir_.getInt8Ty(), buffer->bytes()));
    if (buffer->scope != Scope::Shared || buffer->address < 0) {
      fail_at(where_, "the buffer {} is neither a parameter of the kernel nor placed in shared memory", buffer->name);
    }
    return ir_.CreateConstGEP1_64(ir_.getInt8Ty(), shared_memory_, buffer->address);
  });
  return ir_.CreateGEP(memory_type(buffer->scalar), start, index);
}

llvm::Align Emitter::alignment_of(const Buffer& buffer, int lanes) const {
  if (target_.vendor == Vendor::Host || buffer->scope == Scope::Local)
    return llvm::Align(target_.element_alignment(buffer->scalar));
  return llvm::commonAlignment(llvm::Align(kWidestGpuAccess), Type(buffer->scalar, lanes).bytes());
}

Value* Emitter::to_memory(Value* value) {
  llvm::Type* type = value->getType();
  return type->isIntOrIntVectorTy(1) ? ir_.CreateZExt(value, type->getWithNewBitWidth(8)) : value;
}

Value* Emitter::from_memory(Value* stored, Scalar scalar) {
  return scalar == Scalar::Bool ? ir_.CreateIsNotNull(stored) : stored;
}

Values Emitter::parts_of(const Expr& expr) {
  const int width = lanes_per_register(expr->type.scalar);
  Values parts;
  for (int first = 0; first < expr->type.lanes; first += width) {
    parts.push_back(lanes_of(expr, first, std::min(width, expr->type.lanes - first)));
  }
  return parts;
}

Value* Emitter::read(const Buffer& buffer, const Expr& index, int lanes) {
  if (lives_in_slots(buffer)) return read_slots(buffer, immediate(index), lanes);
  const Type type(buffer->scalar, lanes);
  Value* stored =
      ir_.CreateAlignedLoad(memory_type(type), pointer_to(buffer, value(index)), alignment_of(buffer, lanes));
  return from_memory(stored, type.scalar);
}

void Emitter::write(const Buffer& buffer, const Expr& index, const Values& parts) {
  if (!lives_in_slots(buffer)) {
    Value* whole = to_memory(join_lanes(ir_, parts));
    ir_.CreateAlignedStore(whole, pointer_to(buffer, value(index)), alignment_of(buffer, lane_count(whole)));
    return;
  }
  int64_t first = immediate(index);
  for (Value* part : parts) {
    write_slots(buffer, first, part);
    first += lane_count(part);
  }
}

Value* Emitter::address_of_element(const Expr& address) {
  ensure(address->buffer->scope != Scope::Local, "a local buffer has no address");
  return ir_.CreatePtrToInt(pointer_to(address->buffer, value(flat_index(address->args, 0))),
                            value_type(address->type));
}

Value* Emitter::emit_load(const Expr& load) {
  const Expr& index = flat_index(load->args, 1);
  const Type type = load->type;
  if (is_constant(load->args[0], 1)) return read(load->buffer, index, type.lanes);

  if (Value* loaded = load_guarded(load)) return loaded;
  Value* mask = value(load->args[0]);
  if (may_ignore_mask(load->buffer, index, type.lanes)) {
    return ir_.CreateSelect(mask, read(load->buffer, index, type.lanes),
                            llvm::Constant::getNullValue(value_type(type)));
  }
  llvm::Type* stored = memory_type(type);
  Value* pointer = pointer_to(load->buffer, value(index));
  if (lane_count(mask) == 1)
    return from_memory(load_if(mask, stored, pointer, alignment_of(load->buffer, type.lanes)), type.scalar);
  Value* zeros = llvm::Constant::getNullValue(stored);
  return from_memory(ir_.CreateMaskedLoad(stored, pointer, alignment_of(load->buffer, type.lanes), mask, zeros),
                     type.scalar);
}

void Emitter::emit_store(const Store& store) {
  const Expr& index = flat_index(store.indices, 0);
  const Type type = store.value->type;
  ensure(type.scalar == store.buffer->scalar, "a stored value has its buffer's type");
  if (store.atomic) return emit_atomic(store, *store.atomic);
  if (is_constant(store.mask, 1)) {
    write(store.buffer, index, lives_in_slots(store.buffer) ? parts_of(store.value) : Values{value(store.value)});
    return;
  }

  if (store_guarded(store)) return;
  Value* mask = value(store.mask);
  Value* fresh = value(store.value);
  if (may_ignore_mask(store.buffer, index, type.lanes)) {
    write(store.buffer, index, {ir_.CreateSelect(mask, fresh, read(store.buffer, index, type.lanes))});
    return;
  }
  Value* pointer = pointer_to(store.buffer, value(index));
  if (lane_count(mask) == 1) {
    store_if(mask, to_memory(fresh), pointer, alignment_of(store.buffer, type.lanes));
  } else {
    ir_.CreateMaskedStore(to_memory(fresh), pointer, alignment_of(store.buffer, type.lanes), mask);
  }
}

Values Emitter::registers(const Expr& operand) {
  if (operand->type.bytes() % kRegisterBytes != 0) {
    fail_at(where_, "an operand of type {} does not fill whole registers", to_string(operand->type));
  }
  Values parts = parts_of(operand);
  for (Value*& part : parts) part = ir_.CreateBitCast(part, register_type(operand->type.scalar));
  return parts;
}

void Emitter::assign_registers(const Expr& output, const Values& registers) {
  llvm::Type* type = value_type({output->type.scalar, lanes_per_register(output->type.scalar)});
  Values parts;
  for (Value* held : registers) parts.push_back(ir_.CreateBitCast(held, type));
  write(output->buffer, flat_index(output->args, 1), parts);
}

void Emitter::assign(const Expr& output, Value* value) { write(output->buffer, flat_index(output->args, 1), {value}); }

}  // namespace tile::codegen
