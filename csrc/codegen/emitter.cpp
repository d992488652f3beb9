// The function, its control flow, and the instructions that targets emit alike.
#include "codegen/emitter.h"

#include "codegen/codegen.h"

namespace tile::codegen {
namespace {

void keep_rolled(llvm::Instruction* back_edge) {
  llvm::LLVMContext& context = back_edge->getContext();
  llvm::MDNode* option = llvm::MDNode::get(context, llvm::MDString::get(context, "llvm.loop.unroll.disable"));
  llvm::MDNode* loop = llvm::MDNode::getDistinct(context, {nullptr, option});
  loop->replaceOperandWith(0, loop);
  back_edge->setMetadata(llvm::LLVMContext::MD_loop, loop);
}

}  // namespace

Emitter::Emitter(const Kernel& kernel, const Target& target, llvm::Module& module)
    : kernel_(kernel),
      target_(target),
      module_(module),
      ir_(module.getContext(), llvm::TargetFolder(module.getDataLayout())) {}

llvm::Function* Emitter::declare_function(std::vector<llvm::Type*> leading) {
  const bool is_gpu = target_.vendor != Vendor::Host;
  auto next = static_cast<unsigned>(leading.size());
  std::vector<llvm::Type*> parameters = std::move(leading);
  if (is_gpu) {
    parameters.insert(parameters.end(), kernel_.pointers.size(), ir_.getPtrTy(kGlobalSpace));
    for (const Expr& scalar : kernel_.scalars) parameters.push_back(memory_type(scalar->type));
  }
  function_ = llvm::Function::Create(llvm::FunctionType::get(ir_.getVoidTy(), parameters, false),
                                     llvm::Function::ExternalLinkage, symbol_name(kernel_), module_);
  function_->setDoesNotThrow();
  ir_.SetInsertPoint(new_block("entry"));
  if (!is_gpu) return function_;

  function_->setConvergent();
  for (const Buffer& buffer : kernel_.pointers) bind_pointer(buffer, function_->getArg(next++));
  for (const Expr& scalar : kernel_.scalars) bind_scalar(scalar, function_->getArg(next++));
  auto* shared = new llvm::GlobalVariable(module_, llvm::ArrayType::get(ir_.getInt8Ty(), 0), false,
                                          llvm::GlobalValue::ExternalLinkage, nullptr, "shared_memory", nullptr,
                                          llvm::GlobalValue::NotThreadLocal, kSharedSpace);
  shared->setAlignment(llvm::Align(kSharedAlignment));
  bind_shared_memory(shared);
  return function_;
}

void Emitter::bind_scalar(const Expr& variable, Value* stored) {
  variables_[variable.get()] = from_memory(stored, variable->type.scalar);
}

void Emitter::emit_body() {
  find_local_arrays();
  llvm::BasicBlock* body = new_block("body");
  ir_.CreateBr(body);
  ir_.SetInsertPoint(body);
  emit_block(kernel_.body);
  ir_.CreateRetVoid();
}

void Emitter::emit_block(const Block& block) {
  for (const Stmt& stmt : block) {
    where_ = stmt.where;
    statement_values_.clear();
    if (const auto* let = stmt.as<Let>()) {
      emit_let(*let);
    } else if (const auto* store = stmt.as<Store>()) {
      emit_store(*store);
    } else if (const auto* branch = stmt.as<If>()) {
      emit_if(*branch);
    } else if (const auto* loop = stmt.as<For>()) {
      emit_loop(*loop);
    } else if (const auto* instruction = stmt.as<Instruction>()) {
      emit(*instruction);
    } else {
      fail_at(where_, "a tile operation reached code generation. Lower the program to thread IR first");
    }
  }
}

void Emitter::emit_let(const Let& let) {
  Value* result = value(let.value);
  if (llvm::isa<llvm::Instruction>(result) && !result->hasName()) result->setName(let.variable->name.c_str());
  variables_[let.variable.get()] = result;
}

void Emitter::emit_if(const If& branch) {
  Value* condition = value(branch.condition);
  llvm::BasicBlock* before = ir_.GetInsertBlock();
  llvm::BasicBlock* after = new_block("after_if");
  const auto emit_arm = [&](const Block& block, const char* name) {
    if (block.empty()) return after;
    llvm::BasicBlock* start = new_block(name);
    ir_.SetInsertPoint(start);
    emit_block(block);
    ir_.CreateBr(after);
    after->moveAfter(ir_.GetInsertBlock());
    return start;
  };
  llvm::BasicBlock* then = emit_arm(branch.then, "then");
  llvm::BasicBlock* otherwise = emit_arm(branch.otherwise, "otherwise");
  ir_.SetInsertPoint(before);
  ir_.CreateCondBr(condition, then, otherwise);
  ir_.SetInsertPoint(after);
}

// Emitted with the test at the bottom, which spares LLVM the pass that would put it there.
void Emitter::emit_loop(const For& loop) {
  const bool has_sign = is_signed(loop.variable->type.scalar);
  const auto below = has_sign ? llvm::CmpInst::ICMP_SLT : llvm::CmpInst::ICMP_ULT;
  const auto bound = [&](const Expr& expr) {
    return convert(value(expr), expr->type.scalar, loop.variable->type.scalar);
  };
  Value* begin = bound(loop.begin);
  Value* end = bound(loop.end);
  Value* step = bound(loop.step);
  const bool always_runs = has_sign && loop.begin->bounds.max < loop.end->bounds.min;

  const auto goes_on = [&](Value* in_range) {
    statement_values_.clear();
    return loop.condition.defined() ? ir_.CreateAnd(value(loop.condition), in_range) : in_range;
  };
  Value* starts = goes_on(always_runs ? ir_.getTrue() : ir_.CreateICmp(below, begin, end));

  llvm::BasicBlock* before = ir_.GetInsertBlock();
  llvm::BasicBlock* body = new_block("loop");
  llvm::BasicBlock* after = new_block("after_loop");
  ir_.CreateCondBr(starts, body, after);

  ir_.SetInsertPoint(body);
  llvm::PHINode* counter = ir_.CreatePHI(begin->getType(), 2, loop.variable->name.c_str());
  variables_[loop.variable.get()] = counter;
  emit_block(loop.body);
  Value* next = ir_.CreateAdd(counter, step, "", false, has_sign);
  Value* repeats = goes_on(ir_.CreateICmp(below, next, end));
  counter->addIncoming(begin, before);
  counter->addIncoming(next, ir_.GetInsertBlock());
  keep_rolled(ir_.CreateCondBr(repeats, body, after));
  after->moveAfter(ir_.GetInsertBlock());
  ir_.SetInsertPoint(after);
}

llvm::BasicBlock* Emitter::new_block(const char* name) {
  return llvm::BasicBlock::Create(ir_.getContext(), name, function_);
}

Value* Emitter::load_if(Value* condition, llvm::Type* type, Value* pointer, llvm::Align alignment) {
  llvm::BasicBlock* before = ir_.GetInsertBlock();
  llvm::BasicBlock* access = new_block("load");
  llvm::BasicBlock* after = new_block("after_load");
  ir_.CreateCondBr(condition, access, after);
  ir_.SetInsertPoint(access);
  Value* loaded = ir_.CreateAlignedLoad(type, pointer, alignment);
  ir_.CreateBr(after);
  ir_.SetInsertPoint(after);
  llvm::PHINode* result = ir_.CreatePHI(type, 2);
  result->addIncoming(llvm::Constant::getNullValue(type), before);
  result->addIncoming(loaded, access);
  return result;
}

void Emitter::store_if(Value* condition, Value* value, Value* pointer, llvm::Align alignment) {
  when(condition, [&] { ir_.CreateAlignedStore(value, pointer, alignment); });
}

void Emitter::when(Value* condition, FunctionRef<void()> body) {
  llvm::BasicBlock* then = new_block("when");
  llvm::BasicBlock* after = new_block("after_when");
  ir_.CreateCondBr(condition, then, after);
  ir_.SetInsertPoint(then);
  body();
  ir_.CreateBr(after);
  ir_.SetInsertPoint(after);
}

Value* Emitter::at_entry(Value*& cached, FunctionRef<Value*()> compute) {
  if (cached == nullptr) {
    const IRBuilder::InsertPointGuard guard(ir_);
    ir_.SetInsertPoint(function_->getEntryBlock().getTerminator());
    cached = compute();
  }
  return cached;
}

Value* Emitter::entry_thread_index() {
  return at_entry(thread_index_, [&] {
    Value* index = thread_index();
    if (auto* read = llvm::dyn_cast<llvm::CallInst>(index)) {
      read->addRangeRetAttr({llvm::APInt(32, 0), llvm::APInt(32, kernel_.threads)});
    }
    return index;
  });
}

Value* Emitter::hardware_index(const Expr& expr) {
  const auto block = [&](int dim) { return at_entry(block_indices_.at(dim), [&] { return block_index(dim); }); };
  switch (expr->op) {
    case Op::ThreadIndex: return entry_thread_index();
    case Op::WaveIndex:
      return at_entry(wave_index_, [&] {
        return make_uniform(ir_.CreateUDiv(entry_thread_index(), ir_.getInt32(target_.wave_size)));
      });
    case Op::BlockIndex: return block(static_cast<int>(expr->integer));
    case Op::ClusterIndex: return ir_.CreateUDiv(block(0), ir_.getInt32(kernel_.cluster));
    case Op::ClusterRank: return ir_.CreateURem(block(0), ir_.getInt32(kernel_.cluster));
    default: internal_error("not a hardware index");
  }
}

Value* Emitter::elected() {
  return ir_.CreateIsNull(ir_.CreateURem(entry_thread_index(), ir_.getInt32(target_.wave_size)));
}

llvm::CallInst* Emitter::call(const std::string& name, llvm::Type* result, const Values& arguments) {
  auto* signature = llvm::FunctionType::get(result, types_of(arguments), false);
  return ir_.CreateCall(module_.getOrInsertFunction(name, signature), arguments);
}

void Emitter::emit_shuffle(const Instruction& instruction, FunctionRef<Value*(Value*, int)> exchange) {
  const int64_t mask = immediate(instruction.inputs.at(1));
  if (mask < 0 || mask >= target_.wave_size) unsupported(tile::format("lane {} to shuffle with", mask));
  emit_shuffle_words(instruction, [&](Value* word) { return exchange(word, static_cast<int>(mask)); });
}

void Emitter::emit_shuffle_words(const Instruction& instruction, FunctionRef<Value*(Value*)> exchange) {
  Value* own = to_memory(value(instruction.inputs.at(0)));
  Values words = to_words(ir_, own);
  for (Value*& word : words) word = exchange(word);
  const Expr& output = instruction.outputs.at(0);
  assign(output, from_memory(from_words(ir_, words, own->getType()), output->type.scalar));
}

Value* Emitter::text_constant(const std::string& text) {
  const unsigned space = target_.vendor == Vendor::Host ? 0 : kGlobalSpace;
  return ir_.CreatePointerBitCastOrAddrSpaceCast(ir_.CreateGlobalString(text, "text", space), ir_.getPtrTy());
}

Values Emitter::printf_arguments(const Instruction& message, std::string_view ending) {
  std::string pattern;
  Values arguments = {nullptr};
  for (size_t i = 0; i < message.text.size(); ++i) {
    for (const char c : message.text[i]) {
      if (c != 0) pattern.append(c == '%' ? 2 : 1, c);
    }
    if (i == message.inputs.size()) break;
    const Scalar scalar = message.inputs[i]->type.scalar;
    pattern += is_float(scalar) ? "%g" : is_signed(scalar) ? "%lld" : "%llu";
    arguments.push_back(convert(value(message.inputs[i]), scalar, is_float(scalar) ? Scalar::F64 : Scalar::I64));
  }
  arguments[0] = text_constant(pattern.append(ending));
  return arguments;
}

Value* Emitter::signal_word(const Instruction& instruction) {
  return ir_.CreateIntToPtr(value(instruction.inputs.at(0)),
                            ir_.getPtrTy(target_.vendor == Vendor::Host ? 0 : kGlobalSpace));
}

void Emitter::emit_signal(const Instruction& instruction) {
  Value* word = signal_word(instruction);
  ir_.CreateAlignedStore(value(instruction.inputs.at(1)), word, llvm::Align(8))
      ->setAtomic(llvm::AtomicOrdering::Release, sync_scope(Scope::Global));
}

void Emitter::emit_await_signal(const Instruction& instruction) {
  const llvm::SyncScope::ID device = sync_scope(Scope::Global);
  Value* word = signal_word(instruction);
  Value* expected = value(instruction.inputs.at(1));
  llvm::BasicBlock* spin = new_block("spin");
  llvm::BasicBlock* after = new_block("after_spin");
  ir_.CreateBr(spin);
  ir_.SetInsertPoint(spin);
  llvm::LoadInst* seen = ir_.CreateAlignedLoad(ir_.getInt64Ty(), word, llvm::Align(8));
  seen->setAtomic(llvm::AtomicOrdering::Acquire, device);
  keep_rolled(ir_.CreateCondBr(ir_.CreateICmpEQ(seen, expected), after, spin));
  ir_.SetInsertPoint(after);
  ir_.CreateAlignedStore(ir_.getInt64(0), word, llvm::Align(8))->setAtomic(llvm::AtomicOrdering::Monotonic, device);
}

int64_t Emitter::immediate(const Expr& expr) const {
  const std::optional<int64_t> known = as_integer(expr);
  if (!known) fail_at(where_, "an operand that is part of the instruction itself must be a constant");
  return *known;
}

void Emitter::unsupported(std::string_view what) const { fail_at(where_, "{} has no {}", target_.name, what); }

void Emitter::unsupported(const Instruction& instruction) const {
  unsupported(tile::format("{} instruction", name_of(instruction.opcode)));
}

void Emitter::unsupported_mma(const Instruction& mma) const {
  const Exprs& in = mma.inputs;
  unsupported(tile::format("{}x{}x{} matrix instruction for {} += {} * {}", immediate(in[0]), immediate(in[1]),
                           immediate(in[2]), to_string(mma.outputs[0]->type), to_string(in[3]->type),
                           to_string(in[4]->type)));
}

}  // namespace tile::codegen
