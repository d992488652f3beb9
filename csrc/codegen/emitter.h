// What all targets share in turning a kernel's thread IR into an LLVM function. A target's emitter declares the
// function, binds the parameters, calls emit_body, and supplies the hooks below.
//
// Bool is i1 in values and i8 in memory. Narrower floats than f32 are integers throughout, as the IR does no arithmetic
// on them.
#pragma once

#include <llvm/IR/Module.h>

#include <array>
#include <map>
#include <unordered_map>
#include <unordered_set>

#include "codegen/lanes.h"
#include "ir/program.h"
#include "targets/target.h"

namespace tile::codegen {

// As NVPTX and AMDGPU both number them.
constexpr unsigned kGlobalSpace = 1;
constexpr unsigned kSharedSpace = 3;

constexpr int kSharedAlignment = 1024;

class Emitter {
 public:
  Emitter(const Kernel& kernel, const Target& target, llvm::Module& module);
  virtual ~Emitter() = default;

 protected:
  // The first three are called once, at the function's entry.
  virtual Value* thread_index() = 0;
  virtual Value* block_index(int dim) = 0;
  // An i32 that all lanes agree on, in a form that tells the hardware so.
  virtual Value* make_uniform(Value* value) { return value; }
  virtual Value* elected();
  // Rsqrt to Fmod, and the fast operations.
  virtual Value* math(Op op, const Values& operands) = 0;
  // Between f32 and the bits of a 16-bit float.
  virtual Value* narrow(Scalar to, Value* value);
  virtual Value* widen(Scalar from, Value* bits);
  // The same for 8-bit floats.
  virtual Value* narrow_to_float8(Scalar to, Value* value);
  virtual Value* widen_float8(Scalar from, Value* bits);
  // LLVM's name for the threads that can reach a scope.
  virtual const char* threads_reaching(Scope scope) const = 0;
  // An atomic sum of floats that nobody waits for, if the target has instructions for that.
  virtual bool add_to_memory(Value* /*pointer*/, Value* /*value*/, Type /*type*/) { return false; }
  // Accesses under a scalar condition.
  virtual Value* load_if(Value* condition, llvm::Type* type, Value* pointer, llvm::Align alignment);
  virtual void store_if(Value* condition, Value* value, Value* pointer, llvm::Align alignment);
  // The same in global memory, for a target that gains from seeing how the offset and the condition are made up. Null
  // and false leave the access to those above.
  virtual Value* load_guarded(const Expr& /*load*/) { return nullptr; }
  virtual bool store_guarded(const Store& /*store*/) { return false; }
  virtual void emit(const Instruction& instruction) = 0;

  // Starts the function. Its parameters are `leading`, then on a GPU the kernel's pointers and scalars.
  llvm::Function* declare_function(std::vector<llvm::Type*> leading);
  void bind_pointer(const Buffer& buffer, Value* pointer) { pointers_[buffer.get()] = pointer; }
  void bind_scalar(const Expr& variable, Value* stored);
  void bind_shared_memory(Value* pointer) { shared_memory_ = pointer; }
  void emit_body();

  llvm::Type* value_type(Type type);
  llvm::Type* memory_type(Type type);
  Value* value(const Expr& expr);
  Value* to_memory(Value* value);
  Value* from_memory(Value* stored, Scalar scalar);
  Value* pointer_to(const Buffer& buffer, Value* index);
  int64_t immediate(const Expr& expr) const;

  // An instruction's operand, register by register: a lane of 32 or 64 bits as it is, narrower ones packed in an i32.
  Values registers(const Expr& operand);
  void assign_registers(const Expr& output, const Values& registers);
  void assign(const Expr& output, Value* value);

  // Calls an intrinsic or a library function, declaring it on first use.
  llvm::CallInst* call(const std::string& name, llvm::Type* result, const Values& arguments = {});
  Value* reciprocal_sqrt(Value* value);
  // bits / 2^shift, to nearest even.
  Value* shift_rounding(Value* bits, int shift);
  // ShuffleXor and Shuffle, given how to exchange one i32.
  void emit_shuffle(const Instruction& instruction, FunctionRef<Value*(Value* word, int mask)> exchange);
  void emit_shuffle_words(const Instruction& instruction, FunctionRef<Value*(Value* word)> exchange);
  void emit_signal(const Instruction& instruction);
  void emit_await_signal(const Instruction& instruction);
  // What printf takes for a message: its format, then its values as 64 bits each.
  Values printf_arguments(const Instruction& message, std::string_view ending);
  Value* text_constant(const std::string& text);
  // Memory for the whole function.
  Value* allocate(llvm::Type* type);
  llvm::BasicBlock* new_block(const char* name);
  void when(Value* condition, FunctionRef<void()> body);
  Value* entry_thread_index();

  [[noreturn]] void unsupported(std::string_view what) const;
  [[noreturn]] void unsupported(const Instruction& instruction) const;
  [[noreturn]] void unsupported_mma(const Instruction& mma) const;

  const Kernel& kernel_;
  const Target& target_;
  llvm::Module& module_;
  IRBuilder ir_;

 private:
  // emitter.cpp
  void emit_block(const Block& block);
  void emit_let(const Let& let);
  void emit_if(const If& branch);
  void emit_loop(const For& loop);
  Value* at_entry(Value*& cached, FunctionRef<Value*()> compute);
  Value* hardware_index(const Expr& expr);
  Value* signal_word(const Instruction& instruction);

  // expressions.cpp
  Value* compute(const Expr& expr);
  Value* lanes_of(const Expr& expr, int first, int count);
  Value* literal(const Expr& expr);
  Value* convert(Value* value, Scalar from, Scalar to);
  Value* divide(const Expr& expr, Value* dividend, Value* divisor);
  Value* integer_operation(const Expr& expr, const Values& operands);
  Value* float_operation(const Expr& expr, const Values& operands);

  // memory.cpp
  void find_local_arrays();
  bool lives_in_slots(const Buffer& buffer) const;
  bool may_ignore_mask(const Buffer& buffer, const Expr& index, int lanes) const;
  llvm::Type* register_type(Scalar scalar);
  Value* slot(const Buffer& buffer, int64_t number);
  Value* read_slots(const Buffer& buffer, int64_t first, int lanes);
  void write_slots(const Buffer& buffer, int64_t first, Value* value);
  llvm::Align alignment_of(const Buffer& buffer, int lanes) const;
  Values parts_of(const Expr& expr);
  Value* read(const Buffer& buffer, const Expr& index, int lanes);
  void write(const Buffer& buffer, const Expr& index, const Values& parts);
  Value* address_of_element(const Expr& address);
  Value* emit_load(const Expr& load);
  void emit_store(const Store& store);

  // atomics.cpp
  llvm::SyncScope::ID sync_scope(Scope scope) const;
  void emit_atomic(const Store& store, const Atomic& atomic);
  Value* update_element(const Store& store, Op combine, Value* pointer, Value* operand);

  llvm::Function* function_ = nullptr;
  Location where_;
  std::unordered_map<const ExprNode*, Value*> variables_;
  // Kept no longer, as memory may change. Each holds on to its node, or a temporary's address could come round again.
  std::unordered_map<const ExprNode*, std::pair<Expr, Value*>> statement_values_;
  Value* thread_index_ = nullptr;
  Value* wave_index_ = nullptr;
  std::array<Value*, 3> block_indices_ = {};

  Value* shared_memory_ = nullptr;
  std::unordered_map<const BufferNode*, Value*> pointers_;
  // On a GPU, a local buffer with only constant indices is a set of separate registers, called slots. Others are
  // arrays.
  std::unordered_set<const BufferNode*> local_arrays_;
  std::map<std::pair<const BufferNode*, int64_t>, Value*> slots_;
};

// The C library's name for an operation on values of that type: "expf", "erf".
std::string math_function_name(Op op, const llvm::Type* type);

}  // namespace tile::codegen
