#include <gnu/libc-version.h>
#include <llvm/ADT/StringExtras.h>
#include <llvm/TargetParser/Host.h>
#include <llvm/TargetParser/X86TargetParser.h>
#include <unistd.h>

#include <cfloat>
#include <numeric>

#include "codegen/compilation.h"
#include "codegen/emitter.h"
#include "codegen/host_loader.h"

namespace tile::codegen {
namespace {

constexpr const char* kPasses =
    "function(sroa,early-cse<memssa>,instcombine<no-verify-fixpoint>,simplifycfg,loop-mssa(licm),adce)";

// Whether each of LLVM's features is on. This machine's processor has those it reports, which a hypervisor may have cut
// down; any other that LLVM knows has its usual ones.
using Features = std::map<std::string, bool>;

Features features_of(const Target& target) {
  static const std::string own_name = llvm::sys::getHostCPUName().str();
  static const Features own_features = [] {
    Features features;
    for (const auto& feature : llvm::sys::getHostCPUFeatures()) features[feature.getKey().str()] = feature.getValue();
    return features;
  }();
  if (target.name == own_name) return own_features;

  if (llvm::X86::parseArchX86(target.name, true) == llvm::X86::CK_None) {
    fail("LLVM knows no x86-64 processor named {}", target.name);
  }
  llvm::SmallVector<llvm::StringRef> names;
  llvm::X86::getFeaturesForCPU(target.name, names);
  Features features;
  for (const llvm::StringRef name : names) features[name.str()] = true;
  return features;
}

std::string feature_list(const Features& features) {
  std::vector<std::string> entries;
  for (const auto& [name, is_on] : features) entries.push_back((is_on ? "+" : "-") + name);
  return llvm::join(entries, ",");
}

class HostEmitter final : public Emitter {
 public:
  HostEmitter(const Kernel& kernel, const Target& target, llvm::Module& module, const Features& features)
      : Emitter(kernel, target, module), features_(features) {}

  // The function is a HostFunction.
  void emit_kernel() {
    llvm::Type* pointer = ir_.getPtrTy();
    llvm::Type* index = ir_.getInt32Ty();
    entry_ = declare_function({pointer, index, index, index, pointer});
    entry_->addFnAttr("prefer-vector-width", "512");

    llvm::Argument* shared = entry_->getArg(4);
    shared->addAttr(llvm::Attribute::NoAlias);
    shared->addAttr(llvm::Attribute::getWithAlignment(ir_.getContext(), llvm::Align(kSharedAlignment)));
    bind_shared_memory(shared);

    unsigned next = 0;
    const auto next_argument = [&](llvm::Type* type) {
      Value* where = ir_.CreateLoad(pointer, ir_.CreateConstGEP1_32(pointer, entry_->getArg(0), next++));
      return ir_.CreateAlignedLoad(type, where, llvm::Align(1));
    };
    for (const Buffer& buffer : kernel_.pointers) bind_pointer(buffer, next_argument(pointer));
    for (const Expr& scalar : kernel_.scalars) bind_scalar(scalar, next_argument(memory_type(scalar->type)));
    emit_body();
  }

 private:
  bool has(const char* feature) const {
    const auto entry = features_.find(feature);
    return entry != features_.end() && entry->second;
  }

  Value* thread_index() override { return ir_.getInt32(0); }
  Value* block_index(int dim) override { return entry_->getArg(1 + dim); }
  const char* threads_reaching(Scope /*scope*/) const override { return ""; }

  void emit(const Instruction& instruction) override {
    switch (instruction.opcode) {
      case Opcode::Barrier:
      case Opcode::WaveBarrier: return;  // a block is one thread
      case Opcode::Signal: return emit_signal(instruction);
      case Opcode::AwaitSignal: return emit_await_signal(instruction);
      case Opcode::Print: {
        Values arguments = printf_arguments(instruction, "\n");
        arguments.insert(arguments.begin(), ir_.getInt32(STDOUT_FILENO));
        return call_variadic("dprintf", 2, arguments);
      }
      case Opcode::Abort:
        call_variadic(kReportFailure, 1, printf_arguments(instruction, ""));
        ir_.CreateRetVoid();
        return ir_.SetInsertPoint(new_block("unreached"));
      default: unsupported(instruction);
    }
  }

  void call_variadic(const char* name, int fixed, const Values& arguments) {
    auto* signature =
        llvm::FunctionType::get(ir_.getInt32Ty(), types_of({arguments.begin(), arguments.begin() + fixed}), true);
    ir_.CreateCall(module_.getOrInsertFunction(name, signature), arguments);
  }

  Value* math(Op op, const Values& operands) override {
    llvm::Type* type = operands[0]->getType();
    if (op == Op::Rsqrt) return reciprocal_sqrt(operands[0]);
    if (op == Op::FastLog2) return math(Op::Log2, operands);
    if (op == Op::FastTanh) return math(Op::Tanh, operands);
    if (op == Op::FastDiv) return ir_.CreateFDiv(operands[0], operands[1]);
    if (op == Op::FastExp2) return fast_exp2(operands[0]);
    const std::string name = math_function_name(op, type);
    const int lane_bits = static_cast<int>(type->getScalarSizeInBits());
    const int widest = has("avx512f") ? 512 : has("avx2") ? 256 : 128;
    return map_lanes(ir_, operands, widest / lane_bits, [&](const Values& part) { return vector_math(name, part); });
  }

  // The library's takes a slow path, lane by lane, for results near zero, and a softmax is full of those.
  Value* fast_exp2(Value* x) {
    // A minimax fit from -1/2 to 1/2, highest power first, within 2e-9.
    constexpr std::array kPolynomial = {0.00015353362, 0.0013398875, 0.009618437, 0.055503324,
                                        0.24022648,    0.6931472,    1.0};
    // Adding this leaves the nearest integer in the low bits.
    constexpr double kRounder = 0x1.8p23;
    constexpr int kFractionBits = 23;
    llvm::Type* type = x->getType();
    llvm::Type* integers = type->getWithNewType(ir_.getInt32Ty());
    const auto real = [&](double value) { return llvm::ConstantFP::get(type, value); };
    Value* rounded = ir_.CreateFAdd(x, real(kRounder));
    Value* rest = ir_.CreateFSub(x, ir_.CreateFSub(rounded, real(kRounder)));
    Value* sum = real(kPolynomial[0]);
    for (size_t i = 1; i < kPolynomial.size(); ++i) {
      sum = ir_.CreateIntrinsic(llvm::Intrinsic::fmuladd, {type}, {sum, rest, real(kPolynomial[i])});
    }
    Value* exponent = ir_.CreateShl(ir_.CreateBitCast(rounded, integers), kFractionBits);
    Value* power = ir_.CreateBitCast(ir_.CreateAdd(ir_.CreateBitCast(sum, integers), exponent), type);
    Value* beyond = ir_.CreateFAdd(x, llvm::ConstantFP::getInfinity(type));  // keeps a NaN
    power = ir_.CreateSelect(ir_.CreateFCmpOLT(x, real(FLT_MAX_EXP)), power, beyond);
    return ir_.CreateSelect(ir_.CreateFCmpOLT(x, real(FLT_MIN_EXP - 1)), real(0), power);
  }

  // Calls the narrowest variant in libmvec that holds the operands. The x86-64 vector ABI gives it its name.
  Value* vector_math(const std::string& name, Values operands) {
    const int lanes = lane_count(operands[0]);
    const int lane_bits = static_cast<int>(operands[0]->getType()->getScalarSizeInBits());
    const int bits = std::max(128, static_cast<int>(llvm::PowerOf2Ceil(static_cast<uint64_t>(lanes) * lane_bits)));
    const char extension = bits == 512 ? 'e' : bits == 256 ? 'd' : 'b';
    const std::string variant =
        tile::format("_ZGV{}N{}{}_{}", extension, bits / lane_bits, std::string(operands.size(), 'v'), name);
    if (lanes == 1 || find_host_function(variant) == nullptr) {
      return map_lanes(ir_, operands, 1, [&](const Values& lane) { return call_library(name, lane); });
    }
    std::vector<int> padded(bits / lane_bits, 0);
    std::iota(padded.begin(), padded.begin() + lanes, 0);
    for (Value*& operand : operands) operand = ir_.CreateShuffleVector(operand, padded);
    return slice_lanes(ir_, call_library(variant, operands), 0, lanes);
  }

  Value* call_library(const std::string& name, const Values& operands) {
    llvm::CallInst* site = call(name, operands[0]->getType(), operands);
    site->setDoesNotAccessMemory();  // nobody reads errno
    site->setDoesNotThrow();
    site->addFnAttr(llvm::Attribute::WillReturn);
    site->addFnAttr(llvm::Attribute::NoBuiltin);
    return site;
  }

  // LLVM's own conversions would call its runtime library, or for bf16 use an instruction that flushes denormals.
  Value* narrow(Scalar to, Value* value) override {
    if (to == Scalar::F16 && has("f16c")) return Emitter::narrow(to, value);
    Value* bits = ir_.CreateBitCast(value, value_type({Scalar::U32, lane_count(value)}));
    Value* result = to == Scalar::F16 ? round_to_half(bits) : shift_rounding(bits, 16);
    Value* quiet_nan = llvm::ConstantInt::get(bits->getType(), to == Scalar::F16 ? 0x7E00 : 0x7FC0);
    result = ir_.CreateSelect(ir_.CreateFCmpUNO(value, value), quiet_nan, result);
    return ir_.CreateTrunc(result, value_type({to, lane_count(value)}));
  }

  Value* widen(Scalar from, Value* bits) override {
    if (from == Scalar::F16 && has("f16c")) return Emitter::widen(from, bits);
    const int lanes = lane_count(bits);
    Value* word = ir_.CreateZExt(bits, value_type({Scalar::U32, lanes}));
    return ir_.CreateBitCast(from == Scalar::F16 ? extend_half(word) : ir_.CreateShl(word, 16),
                             value_type({Scalar::F32, lanes}));
  }

  // f32 has 13 more bits of mantissa than f16, and its exponent's bias is greater by 112.
  static constexpr int kExtraMantissa = 13;
  static constexpr uint32_t kExtraBias = 112U << 23;
  static constexpr uint32_t kHalfInfinity = 0x7C00;
  static constexpr uint32_t kLeastNormalHalf = 0x0400;

  Value* round_to_half(Value* bits) {
    llvm::Type* real = value_type({Scalar::F32, lane_count(bits)});
    const auto word = [&](uint32_t number) { return llvm::ConstantInt::get(bits->getType(), number); };
    Value* magnitude = ir_.CreateAnd(bits, 0x7FFFFFFF);
    Value* normal = shift_rounding(ir_.CreateSub(magnitude, word(kExtraBias)), kExtraMantissa);
    normal = ir_.CreateBinaryIntrinsic(llvm::Intrinsic::umin, normal, word(kHalfInfinity));
    // The spacing of f32 just above one half is that of f16's denormals, so this sum does the rounding.
    Value* sum = ir_.CreateFAdd(ir_.CreateBitCast(magnitude, real), llvm::ConstantFP::get(real, 0.5));
    Value* denormal = ir_.CreateAnd(ir_.CreateBitCast(sum, bits->getType()), 0xFFFF);
    Value* is_denormal = ir_.CreateICmpULT(magnitude, word(kExtraBias + (kLeastNormalHalf << kExtraMantissa)));
    Value* sign = ir_.CreateAnd(ir_.CreateLShr(bits, 16), 0x8000);
    return ir_.CreateOr(ir_.CreateSelect(is_denormal, denormal, normal), sign);
  }

  Value* extend_half(Value* bits) {
    llvm::Type* real = value_type({Scalar::F32, lane_count(bits)});
    const auto word = [&](uint32_t number) { return llvm::ConstantInt::get(bits->getType(), number); };
    Value* magnitude = ir_.CreateAnd(bits, 0x7FFF);
    Value* is_finite = ir_.CreateICmpULT(magnitude, word(kHalfInfinity));
    Value* bias = ir_.CreateSelect(is_finite, word(kExtraBias), word(2 * kExtraBias));
    Value* normal = ir_.CreateAdd(ir_.CreateShl(magnitude, kExtraMantissa), bias);
    Value* scaled = ir_.CreateFMul(ir_.CreateSIToFP(magnitude, real), llvm::ConstantFP::get(real, 0x1p-24));
    Value* denormal = ir_.CreateBitCast(scaled, bits->getType());
    Value* is_denormal = ir_.CreateICmpULT(magnitude, word(kLeastNormalHalf));
    Value* sign = ir_.CreateShl(ir_.CreateAnd(bits, 0x8000), 16);
    return ir_.CreateOr(ir_.CreateSelect(is_denormal, denormal, normal), sign);
  }

  const Features& features_;
  llvm::Function* entry_ = nullptr;
};

}  // namespace

Binary generate_host(const Kernel& kernel, const Target& target, CodegenOptions options) {
  const Features features = features_of(target);
  Compilation compilation(target, feature_list(features), options);
  HostEmitter(kernel, target, compilation.module(), features).emit_kernel();
  return compilation.finish(kPasses);
}

// The C library's version decides which functions libmvec has.
std::string host_toolchain_id(const Target& target) {
  return tile::format("glibc {}, {}", gnu_get_libc_version(), feature_list(features_of(target)));
}

}  // namespace tile::codegen
