// LLVM ends the process on an intrinsic that a chip lacks. All used here but the matrix ones exist on every target.
#include <algorithm>
#include <numbers>

#include "codegen/compilation.h"
#include "codegen/emitter.h"
#include "codegen/lld.h"

namespace tile::codegen {
namespace {

// The attributor finds that no hidden argument is read, which leaves a kernel just the parameters we declare.
constexpr const char* kPasses =
    "function(sroa,early-cse,instcombine<no-verify-fixpoint>,simplifycfg,loop-mssa(licm),adce),amdgpu-attributor";

// Older runtimes read this version too.
constexpr int kCodeObjectVersion = 500;
constexpr int kSimdsPerUnit = 4;
constexpr int kMostWavesPerSimd = 8;

class AmdEmitter final : public Emitter {
 public:
  using Emitter::Emitter;

  void emit_kernel() {
    module_.addModuleFlag(llvm::Module::Error, "amdhsa_code_object_version", kCodeObjectVersion);
    llvm::Function* function = declare_function({});
    function->setCallingConv(llvm::CallingConv::AMDGPU_KERNEL);
    function->addFnAttr("amdgpu-flat-work-group-size", tile::format("{0},{0}", kernel_.threads));
    function->addFnAttr("uniform-work-group-size", "true");
    const int64_t waves = kernel_.blocks_per_unit * ceil_div(kernel_.threads, target_.wave_size);
    function->addFnAttr("amdgpu-waves-per-eu",
                        std::to_string(std::min<int64_t>(ceil_div(waves, kSimdsPerUnit), kMostWavesPerSimd)));
    emit_body();
  }

 private:
  Value* thread_index() override { return call("llvm.amdgcn.workitem.id.x", ir_.getInt32Ty()); }

  Value* block_index(int dim) override {
    return call(tile::format("llvm.amdgcn.workgroup.id.{}", "xyz"[dim]), ir_.getInt32Ty());
  }

  Value* make_uniform(Value* value) override {
    return call("llvm.amdgcn.readfirstlane.i32", ir_.getInt32Ty(), {value});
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
    unsupported(tile::format("{}: it needs ROCm's ocml library, which is not supported yet",
                             math_function_name(op, x->getType())));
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

  // A swizzle takes lane (own & 0x1F) ^ mask within each 32 lanes.
  Value* exchange(Value* word, int mask) {
    llvm::Type* type = word->getType();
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
      llvm::Type* type = form.operand.scalar == Scalar::F16 ? with_lanes(ir_.getHalfTy(), 4) : value_type(form.operand);
      if (byte_size(form.operand.scalar) == 1) type = ir_.getIntNTy(8 * form.operand.lanes);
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
};

}  // namespace

Binary generate_amd(const Kernel& kernel, const Target& target, CodegenOptions options) {
  Compilation compilation(target, "", options);
  AmdEmitter(kernel, target, compilation.module()).emit_kernel();
  Binary binary = compilation.finish(kPasses);
  binary.image = link_shared_object(binary.image);
  return binary;
}

}  // namespace tile::codegen
