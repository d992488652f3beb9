// LLVM ends the process on an intrinsic that a chip lacks. All used here exist on every target, but for those of
// matrices and 8-bit floats, which are checked against the target's matrix instructions.
#include <llvm/IR/IntrinsicsAMDGPU.h>

#include <algorithm>
#include <numbers>

#include "codegen/amd_metadata.h"
#include "codegen/amd_offsets.h"
#include "codegen/compilation.h"
#include "codegen/emitter.h"
#include "codegen/lld.h"
#include "codegen/rocm_files.h"

namespace tile::codegen {
namespace {

// The attributor finds that no hidden argument is read, which leaves a kernel just the parameters we declare.
constexpr const char* kPasses =
    "function(sroa,early-cse,instcombine<no-verify-fixpoint>,simplifycfg,loop-mssa(licm),adce),amdgpu-attributor";
constexpr const char* kLibraryPasses = "globalopt,always-inline,globaldce,";

// Older runtimes read this version too.
constexpr int kCodeObjectVersion = 500;
constexpr int kSimdsPerUnit = 4;
constexpr int kMostWavesPerSimd = 8;

constexpr int kWidestAccess = 16;
// A buffer this long ends before any offset that has its highest bit set.
constexpr uint32_t kBufferBytes = 0x8000'0000;
constexpr uint32_t kPlainBufferFlags = 0x27000;

// By their newest variables.
void append_conjuncts(const Expr& condition, std::multimap<uint64_t, Expr>& parts) {
  if (condition->op == Op::And) {
    for (const Expr& side : condition->args) append_conjuncts(side, parts);
  } else {
    parts.emplace(condition->newest_variable, condition);
  }
}

class AmdEmitter final : public Emitter {
 public:
  using Emitter::Emitter;

  bool uses_ocml() const { return uses_ocml_; }

  void emit_kernel() {
    module_.addModuleFlag(llvm::Module::Error, "amdhsa_code_object_version", kCodeObjectVersion);
    llvm::Function* function = declare_function({});
    function->setCallingConv(llvm::CallingConv::AMDGPU_KERNEL);
    function->addFnAttr("amdgpu-flat-work-group-size", tile::format("{0},{0}", kernel_.threads));
    function->addFnAttr("uniform-work-group-size", "true");
    const int64_t waves = kernel_.blocks_per_unit * ceil_div(kernel_.threads, target_.wave_size);
    function->addFnAttr("amdgpu-waves-per-eu",
                        std::to_string(std::min<int64_t>(ceil_div(waves, kSimdsPerUnit), kMostWavesPerSimd)));
    declare_shared_memory();
    emit_body();
    if (uses_ocml_) configure_ocml();
  }

 private:
  // With its size in the code object, LLVM knows every address and how many waves can run together.
  void declare_shared_memory() {
    auto* bytes = llvm::ArrayType::get(ir_.getInt8Ty(), kernel_.shared_bytes);
    auto* memory = new llvm::GlobalVariable(module_, bytes, false, llvm::GlobalValue::InternalLinkage,
                                            llvm::PoisonValue::get(bytes), "lds", nullptr,
                                            llvm::GlobalValue::NotThreadLocal, kSharedSpace);
    memory->setAlignment(llvm::Align(kSharedAlignment));
    bind_shared_memory(memory);
  }

  // The library reads its options from constants. It has the chip as major * 1000 + minor * 100 + stepping.
  void configure_ocml() {
    constexpr unsigned kConstantSpace = 4;
    const std::string& chip = target_.name;
    const int version = (chip[3] - '0') * 1000 + (chip[4] - '0') * 100 + std::stoi(chip.substr(5), nullptr, 16);
    const std::pair<const char*, llvm::Constant*> options[] = {{"__oclc_ISA_version", ir_.getInt32(version)},
                                                               {"__oclc_ABI_version", ir_.getInt32(kCodeObjectVersion)},
                                                               {"__oclc_wavefrontsize64", ir_.getInt8(1)},
                                                               {"__oclc_correctly_rounded_sqrt32", ir_.getInt8(1)},
                                                               {"__oclc_unsafe_math_opt", ir_.getInt8(0)},
                                                               {"__oclc_finite_only_opt", ir_.getInt8(0)},
                                                               {"__oclc_daz_opt", ir_.getInt8(0)}};
    for (const auto& [name, setting] : options) {
      module_.insertGlobalVariable(new llvm::GlobalVariable(setting->getType(), true,
                                                            llvm::GlobalValue::LinkOnceODRLinkage, setting, name,
                                                            llvm::GlobalValue::NotThreadLocal, kConstantSpace));
    }
  }

  Value* thread_index() override { return call("llvm.amdgcn.workitem.id.x", ir_.getInt32Ty()); }

  Value* block_index(int dim) override {
    return call(tile::format("llvm.amdgcn.workgroup.id.{}", "xyz"[dim]), ir_.getInt32Ty());
  }

  Value* make_uniform(Value* value) override {
    return ir_.CreateIntrinsic(value->getType(), llvm::Intrinsic::amdgcn_readfirstlane, {value});
  }

  const char* threads_reaching(Scope scope) const override { return scope == Scope::Global ? "agent" : "workgroup"; }

  Value* math(Op op, const Values& operands) override {
    Value* x = operands[0];
    if (op == Op::Rsqrt) return reciprocal_sqrt(x);
    if (x->getType()->getScalarType()->isFloatTy()) {
      switch (op) {
        case Op::Exp: return ir_.CreateUnaryIntrinsic(llvm::Intrinsic::exp, x);
        case Op::Exp2: return ir_.CreateUnaryIntrinsic(llvm::Intrinsic::exp2, x);
        case Op::Log: return ir_.CreateUnaryIntrinsic(llvm::Intrinsic::log, x);
        case Op::Log2: return ir_.CreateUnaryIntrinsic(llvm::Intrinsic::log2, x);
        case Op::Exp10: return ir_.CreateUnaryIntrinsic(llvm::Intrinsic::exp10, x);
        case Op::Log10: return ir_.CreateUnaryIntrinsic(llvm::Intrinsic::log10, x);
        case Op::FastLog2: return in_each_lane("llvm.amdgcn.log.f32", x);
        case Op::FastDiv: return ir_.CreateFMul(x, in_each_lane("llvm.amdgcn.rcp.f32", operands[1]));
        case Op::FastExp2: return in_each_lane("llvm.amdgcn.exp2.f32", x);
        case Op::FastTanh: {
          const auto number = [&](double value) { return llvm::ConstantFP::get(x->getType(), value); };
          Value* power = math(Op::FastExp2, {ir_.CreateFMul(x, number(2 * std::numbers::log2e))});
          return ir_.CreateFSub(number(1), math(Op::FastDiv, {number(2), ir_.CreateFAdd(power, number(1))}));
        }
        default: break;
      }
    }
    llvm::Type* type = x->getType()->getScalarType();
    if (ocml_bitcode().empty()) {
      unsupported(tile::format("{} without ROCm's ocml.bc, which was not found. Set HIP_DEVICE_LIB_PATH to its folder",
                               math_function_name(op, type)));
    }
    uses_ocml_ = true;
    const std::string name = tile::format("__ocml_{}_f{}", name_of(op), type->getScalarSizeInBits());
    return map_lanes(ir_, operands, 1, [&](const Values& lane) { return call(name, type, lane); });
  }

  // One set of instructions serves whichever kind of 8-bit floats the chip multiplies.
  const char* float8_name(Scalar scalar) const {
    if (!std::ranges::contains(target_.matrix_instructions, scalar, &MatrixInstruction::operand)) return nullptr;
    return scalar == Scalar::E4M3 || scalar == Scalar::E4M3FNUZ ? "fp8" : "bf8";
  }

  Value* narrow_to_float8(Scalar to, Value* value) override {
    const char* kind = float8_name(to);
    if (kind == nullptr) return Emitter::narrow_to_float8(to, value);
    const double largest = float8_value(to, float8_format(to).largest);
    const auto saturated = [&](Value* x) {
      const auto number = [&](double limit) { return llvm::ConstantFP::get(x->getType(), limit); };
      Value* within = call("llvm.amdgcn.fmed3.f32", x->getType(), {x, number(-largest), number(largest)});
      return ir_.CreateSelect(ir_.CreateFCmpUNO(x, x), x, within);
    };
    return map_lanes(
        ir_, {map_lanes(ir_, {value}, 1, [&](const Values& lane) { return saturated(lane[0]); })}, 4,
        [&](const Values& part) {
          const int lanes = lane_count(part[0]);
          Value* word = ir_.getInt32(0);
          for (int first = 0; first < lanes; first += 2) {
            word = call(tile::format("llvm.amdgcn.cvt.pk.{}.f32", kind), word->getType(),
                        {slice_lanes(ir_, part[0], first, 1),
                         slice_lanes(ir_, part[0], std::min(first + 1, lanes - 1), 1), word, ir_.getInt1(first != 0)});
          }
          return from_words(ir_, {word}, value_type({to, lanes}));
        });
  }

  Value* widen_float8(Scalar from, Value* bits) override {
    const char* kind = float8_name(from);
    if (kind == nullptr) return Emitter::widen_float8(from, bits);
    const Values words = to_words(ir_, bits);
    Values pairs;
    for (int first = 0; first < lane_count(bits); first += 2) {
      Value* pair = call(tile::format("llvm.amdgcn.cvt.pk.f32.{}", kind), with_lanes(ir_.getFloatTy(), 2),
                         {words[first / 4], ir_.getInt1(first % 4 != 0)});
      pairs.push_back(slice_lanes(ir_, pair, 0, std::min(2, lane_count(bits) - first)));
    }
    return join_lanes(ir_, pairs);
  }

  // Pairs of 16-bit floats go together. gfx90a adds natively only on these two promises: that the memory is the
  // device's own, and that denormals may be flushed, as NVIDIA's atomics do too.
  bool add_to_memory(Value* pointer, Value* value, Type type) override {
    const bool is_half = is_narrow_float(type.scalar);
    if (is_float8(type.scalar) || (is_half && type.lanes % 2 != 0)) return false;
    const int lanes = is_half ? 2 : 1;
    const bool is_global = pointer->getType()->getPointerAddressSpace() == kGlobalSpace;
    llvm::MDNode* promise = llvm::MDNode::get(ir_.getContext(), {});
    for (int first = 0; first < type.lanes; first += lanes) {
      Value* part = slice_lanes(ir_, value, first, lanes);
      if (is_half) part = ir_.CreateBitCast(part, with_lanes(half_type(type.scalar), lanes));
      llvm::AtomicRMWInst* sum = ir_.CreateAtomicRMW(
          llvm::AtomicRMWInst::FAdd, ir_.CreateConstGEP1_32(memory_type(type.scalar), pointer, first), part,
          llvm::Align(Type(type.scalar, lanes).bytes()), llvm::AtomicOrdering::Monotonic,
          ir_.getContext().getOrInsertSyncScopeID(threads_reaching(is_global ? Scope::Global : Scope::Shared)));
      sum->setMetadata("amdgpu.no.fine.grained.memory", promise);
      sum->setMetadata("amdgpu.ignore.denormal.mode", promise);
    }
    return true;
  }

  llvm::Type* half_type(Scalar scalar) { return scalar == Scalar::F16 ? ir_.getHalfTy() : ir_.getBFloatTy(); }

  // The operands that buffer loads and stores share. A lane that is masked gets an offset past the buffer's end, and
  // the buffer is empty if all are.
  std::optional<Values> buffer_place(const Buffer& buffer, const Expr& offset, const Expr& mask, Type type) {
    const int element = byte_size(type.scalar);
    if (buffer->scope != Scope::Global || buffer->is_absolute() || mask->type.lanes != 1 ||
        type.bytes() > kWidestAccess || !is_power_of_two(type.bytes())) {
      return std::nullopt;
    }
    const std::optional<SplitOffset> split = split_(offset, (kBufferBytes - kWidestAccess) / element);
    if (!split) return std::nullopt;
    Value* start = make_uniform(pointer_to(buffer, value(split->common)));
    const auto in_bytes = [&](const Expr& part) {
      return ir_.CreateMul(ir_.CreateTrunc(value(part), ir_.getInt32Ty()), ir_.getInt32(element));
    };
    Value* own = in_bytes(split->own);
    Value* length = ir_.getInt64(kBufferBytes);
    // The oldest first, so that the conditions that a loop does not change can leave it together.
    std::multimap<uint64_t, Expr> conditions;
    append_conjuncts(mask, conditions);
    for (const auto& [age, condition] : conditions) {
      if (split_.is_uniform(condition)) {
        length = ir_.CreateSelect(value(condition), length, ir_.getInt64(0));
      } else {
        own = ir_.CreateOr(own, ir_.CreateSelect(value(condition), ir_.getInt32(0), ir_.getInt32(kBufferBytes)));
      }
    }
    constexpr unsigned kDescriptorSpace = 8;
    Value* descriptor = call("llvm.amdgcn.make.buffer.rsrc.p8.p1", ir_.getPtrTy(kDescriptorSpace),
                             {start, ir_.getInt16(0), make_uniform(length), ir_.getInt32(kPlainBufferFlags)});
    // The instruction itself has room for a small constant.
    constexpr int64_t kImmediateBytes = 4096;
    const int64_t immediate = split->constant % (kImmediateBytes / element);
    return Values{descriptor, ir_.CreateAdd(own, ir_.getInt32(immediate * element)),
                  in_bytes(split->fixed + (split->constant - immediate)), ir_.getInt32(0)};
  }

  llvm::Type* buffer_data(Type type) {
    return type.bytes() < 4 ? ir_.getIntNTy(8 * type.bytes()) : with_lanes(ir_.getInt32Ty(), type.bytes() / 4);
  }

  Value* load_guarded(const Expr& load) override {
    const Type type = load->type;
    const std::optional<Values> place = buffer_place(load->buffer, load->args[1], load->args[0], type);
    if (!place) return nullptr;
    Value* data = ir_.CreateIntrinsic(buffer_data(type), llvm::Intrinsic::amdgcn_raw_ptr_buffer_load, *place);
    return from_memory(ir_.CreateBitCast(data, memory_type(type)), type.scalar);
  }

  bool store_guarded(const Store& store) override {
    const Type type = store.value->type;
    std::optional<Values> operands = buffer_place(store.buffer, store.indices[0], store.mask, type);
    if (!operands) return false;
    operands->insert(operands->begin(), ir_.CreateBitCast(to_memory(value(store.value)), buffer_data(type)));
    ir_.CreateIntrinsic(ir_.getVoidTy(), llvm::Intrinsic::amdgcn_raw_ptr_buffer_store, *operands);
    return true;
  }

  Value* in_each_lane(const char* intrinsic, Value* x) {
    return map_lanes(ir_, {x}, 1, [&](const Values& lane) { return call(intrinsic, ir_.getFloatTy(), lane); });
  }

  void emit(const Instruction& instruction) override {
    switch (instruction.opcode) {
      case Opcode::Barrier:
        if (const int64_t threads = immediate(instruction.inputs.at(1)); threads != kernel_.threads) {
          unsupported(tile::format("barrier for {} of a block's {} threads", threads, kernel_.threads));
        }
        return emit_barrier("llvm.amdgcn.s.barrier", "workgroup");
      case Opcode::WaveBarrier: return emit_barrier("llvm.amdgcn.wave.barrier", "wavefront");
      case Opcode::ShuffleXor:
        return emit_shuffle(instruction, [&](Value* word, int mask) { return exchange(word, mask); });
      case Opcode::Shuffle:
        return emit_shuffle_words(instruction,
                                  [&](Value* word) { return fetch(word, value(instruction.inputs.at(1))); });
      case Opcode::Ballot:
        return assign(instruction.outputs.at(0),
                      call("llvm.amdgcn.ballot.i64", ir_.getInt64Ty(), {value(instruction.inputs.at(0))}));
      case Opcode::ActiveLanes:
        return assign(instruction.outputs.at(0), call("llvm.amdgcn.ballot.i64", ir_.getInt64Ty(), {ir_.getTrue()}));
      case Opcode::Abort: call("llvm.trap", ir_.getVoidTy()); return;
      case Opcode::Mma: return emit_mma(instruction);
      case Opcode::Signal: return emit_signal(instruction);
      case Opcode::AwaitSignal: return emit_await_signal(instruction);
      default: unsupported(instruction);
    }
  }

  // The intrinsics alone do not order memory.
  void emit_barrier(const char* intrinsic, const char* scope) {
    const llvm::SyncScope::ID threads = ir_.getContext().getOrInsertSyncScopeID(scope);
    ir_.CreateFence(llvm::AtomicOrdering::Release, threads);
    call(intrinsic, ir_.getVoidTy());
    ir_.CreateFence(llvm::AtomicOrdering::Acquire, threads);
  }

  // Arithmetic can read a lane within its four, or across its row of 16, for free. A swizzle takes lane
  // (own & 0x1F) ^ mask within each 32 lanes.
  Value* exchange(Value* word, int mask) {
    constexpr int kRotateRowBy8 = 0x128;
    llvm::Type* type = word->getType();
    if (mask < 4 || mask == 8) {
      const int control = mask == 8 ? kRotateRowBy8 : mask | (1 ^ mask) << 2 | (2 ^ mask) << 4 | (3 ^ mask) << 6;
      Value* everyone = ir_.getInt32(0xF);
      return call("llvm.amdgcn.update.dpp.i32", type,
                  {llvm::PoisonValue::get(type), word, ir_.getInt32(control), everyone, everyone, ir_.getTrue()});
    }
    if (mask < 32) return call("llvm.amdgcn.ds.swizzle", type, {word, ir_.getInt32(mask << 10 | 0x1F)});
    return fetch(word, ir_.CreateXor(entry_thread_index(), mask));
  }

  // The source is named by a byte address.
  Value* fetch(Value* word, Value* lane) {
    return call("llvm.amdgcn.ds.bpermute", word->getType(),
                {ir_.CreateShl(ir_.CreateAnd(lane, target_.wave_size - 1), 2), word});
  }

  void emit_mma(const Instruction& mma) {
    struct Form {
      int64_t k;
      Type operand;
      Scalar accumulator;
      const char* intrinsic;
    };
    constexpr Form kForms[] = {{16, {Scalar::F16, 4}, Scalar::F32, "llvm.amdgcn.mfma.f32.16x16x16f16"},
                               {16, {Scalar::BF16, 4}, Scalar::F32, "llvm.amdgcn.mfma.f32.16x16x16bf16.1k"},
                               {32, {Scalar::F16, 8}, Scalar::F32, "llvm.amdgcn.mfma.f32.16x16x32.f16"},
                               {32, {Scalar::BF16, 8}, Scalar::F32, "llvm.amdgcn.mfma.f32.16x16x32.bf16"},
                               {64, {Scalar::I8, 16}, Scalar::I32, "llvm.amdgcn.mfma.i32.16x16x64.i8"},
                               {4, Scalar::F32, Scalar::F32, "llvm.amdgcn.mfma.f32.16x16x4f32"},
                               {4, Scalar::F64, Scalar::F64, "llvm.amdgcn.mfma.f64.16x16x4f64"},
                               {16, {Scalar::I8, 4}, Scalar::I32, "llvm.amdgcn.mfma.i32.16x16x16i8"},
                               {32, {Scalar::I8, 8}, Scalar::I32, "llvm.amdgcn.mfma.i32.16x16x32.i8"},
                               {32, {Scalar::E4M3, 8}, Scalar::F32, "llvm.amdgcn.mfma.f32.16x16x32.fp8.fp8"},
                               {32, {Scalar::E5M2, 8}, Scalar::F32, "llvm.amdgcn.mfma.f32.16x16x32.bf8.bf8"},
                               {32, {Scalar::E4M3FNUZ, 8}, Scalar::F32, "llvm.amdgcn.mfma.f32.16x16x32.fp8.fp8"},
                               {32, {Scalar::E5M2FNUZ, 8}, Scalar::F32, "llvm.amdgcn.mfma.f32.16x16x32.bf8.bf8"}};
    const Exprs& in = mma.inputs;
    const Expr& output = mma.outputs.at(0);
    const Shape shape = {immediate(in.at(0)), immediate(in.at(1)), immediate(in.at(2))};
    const auto is_asked_for = [&](const MatrixInstruction& offered) {
      return offered.operand == in.at(3)->type.scalar && offered.k() == shape[2];
    };
    if (std::ranges::none_of(target_.matrix_instructions, is_asked_for)) unsupported_mma(mma);
    for (const Form& form : kForms) {
      if (shape != Shape{16, 16, form.k} || in.at(3)->type != form.operand || in.at(4)->type != form.operand ||
          output->type != Type(form.accumulator, 4)) {
        continue;
      }
      const llvm::Intrinsic::ID intrinsic = llvm::Intrinsic::lookupIntrinsicID(form.intrinsic);
      llvm::Type* type = llvm::Intrinsic::getType(ir_.getContext(), intrinsic)->getParamType(0);
      Value* plain = ir_.getInt32(0);  // no broadcast between blocks or lanes
      const Values operands = {ir_.CreateBitCast(value(in[3]), type),
                               ir_.CreateBitCast(value(in[4]), type),
                               value(output),
                               plain,
                               plain,
                               plain};
      return assign(output, call(form.intrinsic, value_type(output->type), operands));
    }
    unsupported_mma(mma);
  }

  OffsetSplitter split_{kernel_};
  bool uses_ocml_ = false;
};

Binary compile(const Kernel& kernel, const Target& target, CodegenOptions options, bool saves_registers) {
  Compilation compilation(target, "", options);
  AmdEmitter emitter(kernel, target, compilation.module());
  emitter.emit_kernel();
  if (saves_registers) compilation.hoist_only_from_inner_loops();
  std::string passes = kPasses;
  if (emitter.uses_ocml()) {
    compilation.link_library(ocml_bitcode());
    passes.insert(0, kLibraryPasses);
  }
  return compilation.finish(passes);
}

}  // namespace

Binary generate_amd(const Kernel& kernel, const Target& target, CodegenOptions options) {
  Binary binary = compile(kernel, target, options, false);
  if (scratch_bytes(binary.image) > 0) {
    Binary thrifty = compile(kernel, target, options, true);
    if (scratch_bytes(thrifty.image) < scratch_bytes(binary.image)) binary = std::move(thrifty);
  }
  binary.log = resource_report(binary.image);
  binary.image = link_shared_object(binary.image);
  return binary;
}

}  // namespace tile::codegen
