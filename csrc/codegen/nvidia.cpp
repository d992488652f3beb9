// Machine instructions are inline PTX, so one that the chip lacks is the assembler's error and never LLVM's abort.
#include <llvm/IR/InlineAsm.h>

#include <algorithm>
#include <numeric>

#include "codegen/compilation.h"
#include "codegen/cuda_files.h"
#include "codegen/emitter.h"
#include "codegen/ptx_assembler.h"
#include "ir/walk.h"
#include "targets/opcodes.h"

namespace tile::codegen {
namespace {

constexpr int kTensorMapBytes = 128;
constexpr int kTensorMapAlignment = 64;

// ptxas optimises again, so these only have to make the PTX short. InstCombine is left out: it would turn the
// accumulators that a loop carries into one phi of a structure.
constexpr const char* kPasses = "function(sroa,early-cse,simplifycfg,instsimplify,{}adce)";
constexpr const char* kHoisting = "loop-mssa(licm),";
constexpr const char* kLibraryPasses = "nvvm-reflect,function(sroa,early-cse,simplifycfg),always-inline,globaldce,";

// The first version of PTX that has the chip and all our instructions, so that the oldest assembler will do.
int ptx_version(std::string_view chip, const Kernel& kernel) {
  constexpr int kWithFloat8AndWideAtomics = 84;
  bool needs_newer = false;
  walk(kernel.body, [&](const Stmt& stmt) {
    if (const auto* store = stmt.as<Store>()) needs_newer |= store->atomic.has_value();
    for_each_expr(stmt, [&](const Expr& expr) {
      needs_newer |= contains(expr, [](const Expr& node) { return is_float8(node->type.scalar); });
    });
  });
  constexpr std::pair<std::string_view, int> kVersions[] = {
      {"sm_80", 80},  {"sm_86", 80},  {"sm_87", 80},  {"sm_89", 80},  {"sm_90a", 80},
      {"sm_100", 86}, {"sm_103", 88}, {"sm_110", 90}, {"sm_120", 87}, {"sm_121", 88}};
  for (const auto& [name, version] : kVersions) {
    if (name == chip) return needs_newer ? std::max(version, kWithFloat8AndWideAtomics) : version;
  }
  fail("LLVM cannot generate code for {}", chip);
}

// What is hoisted out of such a kernel's loops ends up spilled.
bool is_short_of_registers(const Kernel& kernel) {
  bool moves_registers = false;
  walk(kernel.body, [&](const Stmt& stmt) {
    const auto* instruction = stmt.as<Instruction>();
    moves_registers |= instruction != nullptr && instruction->opcode == Opcode::SetRegisters;
  });
  return moves_registers;
}

// "{$2, $3, $4}"
std::string operand_list(size_t first, size_t count) {
  std::string list;
  for (size_t i = 0; i < count; ++i) list += tile::format("{}${}", i == 0 ? "" : ", ", first + i);
  return "{" + list + "}";
}

// The type suffix of a load or store, and its data as operands from `first` on. All of it travels in 32-bit registers.
std::string access_type(size_t bytes) {
  return bytes <= 4 ? tile::format("u{}", 8 * bytes) : tile::format("v{}.u32", bytes / 4);
}
std::string access_data(size_t first, size_t words) {
  return words == 1 ? tile::format("${}", first) : operand_list(first, words);
}

// As a matrix instruction names the type of an operand or of its accumulator.
std::string_view matrix_type(Scalar scalar, bool is_operand) {
  if (scalar == Scalar::F32 && is_operand) return "tf32";
  return scalar == Scalar::I8 ? "s8" : scalar == Scalar::I32 ? "s32" : name_of(scalar);
}

void append(Values& values, const Values& more) { values.append_range(more); }

class NvidiaEmitter final : public Emitter {
 public:
  using Emitter::Emitter;

  void emit_kernel() {
    llvm::Function* function = declare_function(std::vector<llvm::Type*>(kernel_.tensor_maps.size(), ir_.getPtrTy()));
    function->setCallingConv(llvm::CallingConv::PTX_Kernel);
    function->addFnAttr("nvvm.reqntid", std::to_string(kernel_.threads));
    function->addFnAttr("nvvm.minctasm", std::to_string(kernel_.blocks_per_unit));
    if (kernel_.cluster > 1) function->addFnAttr("nvvm.cluster_dim", tile::format("{},1,1", kernel_.cluster));
    for (unsigned i = 0; i < kernel_.tensor_maps.size(); ++i) {
      llvm::AttrBuilder attributes(ir_.getContext());
      attributes.addByValAttr(llvm::ArrayType::get(ir_.getInt8Ty(), kTensorMapBytes));
      attributes.addAlignmentAttr(kTensorMapAlignment);
      attributes.addAttribute("nvvm.grid_constant");
      function->addParamAttrs(i, attributes);
      tensor_maps_.push_back(function->getArg(i));
    }
    emit_body();
  }

  bool uses_libdevice() const { return uses_libdevice_; }

 private:
  Value* thread_index() override { return call("llvm.nvvm.read.ptx.sreg.tid.x", ir_.getInt32Ty()); }

  Value* block_index(int dim) override {
    return call(tile::format("llvm.nvvm.read.ptx.sreg.ctaid.{}", "xyz"[dim]), ir_.getInt32Ty());
  }

  Value* make_uniform(Value* value) override { return shuffle("idx", value, ir_.getInt32(0)); }

  const char* threads_reaching(Scope scope) const override { return scope == Scope::Global ? "device" : "block"; }

  // ptxas issues a bulk copy directly only where it can see that one lane runs it.
  Value* elected() override {
    if (!target_.bulk_copy) return Emitter::elected();
    return ptx_results("elect.sync _|$0, 0xffffffff;", {ir_.getInt1Ty()}, {})[0];
  }

  Value* math(Op op, const Values& operands) override {
    llvm::Type* type = operands[0]->getType()->getScalarType();
    if (op == Op::FastTanh) {
      // The flag is what selects tanh.approx.
      const llvm::IRBuilderBase::FastMathFlagGuard restores(ir_);
      ir_.getFastMathFlags().setApproxFunc();
      return map_lanes(ir_, operands, 1, [&](const Values& lane) { return call("llvm.tanh.f32", type, lane); });
    }
    const bool is_native = op >= Op::FastExp2;
    const char* native = op == Op::FastExp2   ? "llvm.nvvm.ex2.approx.ftz.f32"
                         : op == Op::FastLog2 ? "llvm.nvvm.lg2.approx.ftz.f"
                                              : "llvm.nvvm.div.approx.ftz.f";
    const std::string name = is_native ? native : "__nv_" + math_function_name(op, type);
    uses_libdevice_ |= !is_native;
    return map_lanes(ir_, operands, 1, [&](const Values& lane) { return call(name, type, lane); });
  }

  Value* narrow(Scalar to, Value* value) override {
    const bool is_half = to == Scalar::F16;
    return map_lanes(ir_, {value}, 2, [&](const Values& part) {
      if (lane_count(part[0]) == 1) return Emitter::narrow(to, part[0]);
      Value* pair = call(is_half ? "llvm.nvvm.ff2f16x2.rn" : "llvm.nvvm.ff2bf16x2.rn",
                         with_lanes(is_half ? ir_.getHalfTy() : ir_.getBFloatTy(), 2),
                         {slice_lanes(ir_, part[0], 1, 1), slice_lanes(ir_, part[0], 0, 1)});
      return ir_.CreateBitCast(pair, value_type({to, 2}));
    });
  }

  // A shift and a mask unpack two bf16; the conversion instruction needs a third step to bring the high one down.
  Value* widen(Scalar from, Value* bits) override {
    return map_lanes(ir_, {bits}, 2, [&](const Values& part) {
      if (from == Scalar::F16 || lane_count(part[0]) == 1) return Emitter::widen(from, part[0]);
      Value* pair = ir_.CreateBitCast(part[0], ir_.getInt32Ty());
      const auto real = [&](Value* word) { return ir_.CreateBitCast(word, ir_.getFloatTy()); };
      return join_lanes(ir_, {real(ir_.CreateShl(pair, 16)), real(ir_.CreateAnd(pair, 0xFFFF0000))});
    });
  }

  bool converts(Scalar float8) const {
    return target_.float8_conversions && (float8 == Scalar::E4M3 || float8 == Scalar::E5M2);
  }

  Value* narrow_to_float8(Scalar to, Value* value) override {
    if (!converts(to)) return Emitter::narrow_to_float8(to, value);
    return map_lanes(ir_, {value}, 2, [&](const Values& part) {
      const int lanes = lane_count(part[0]);
      Value* pair = call(tile::format("llvm.nvvm.ff.to.{}x2.rn", name_of(to)), ir_.getInt16Ty(),
                         {slice_lanes(ir_, part[0], lanes - 1, 1), slice_lanes(ir_, part[0], 0, 1)});
      return ir_.CreateBitCast(ir_.CreateTrunc(pair, ir_.getIntNTy(8 * lanes)), value_type({to, lanes}));
    });
  }

  Value* widen_float8(Scalar from, Value* bits) override {
    if (!converts(from)) return Emitter::widen_float8(from, bits);
    return map_lanes(ir_, {bits}, 2, [&](const Values& part) {
      const int lanes = lane_count(part[0]);
      Value* pair = ir_.CreateZExt(ir_.CreateBitCast(part[0], ir_.getIntNTy(8 * lanes)), ir_.getInt16Ty());
      Value* halves =
          call(tile::format("llvm.nvvm.{}x2.to.f16x2.rn", name_of(from)), with_lanes(ir_.getHalfTy(), 2), {pair});
      return ir_.CreateFPExt(slice_lanes(ir_, halves, 0, lanes), value_type({Scalar::F32, lanes}));
    });
  }

  bool add_to_memory(Value* pointer, Value* value, Type type) override {
    if (type.scalar == Scalar::F64 || (type.scalar == Scalar::BF16 && !target_.wide_atomics)) return false;
    const bool is_wide = target_.wide_atomics && pointer->getType()->getPointerAddressSpace() == kGlobalSpace;
    const int bytes = std::gcd(type.bytes(), is_wide ? target_.vector_bytes : 4);
    const int lanes = bytes / byte_size(type.scalar);
    const bool is_half = type.scalar != Scalar::F32;
    for (int first = 0; first < type.lanes; first += lanes) {
      Value* part = slice_lanes(ir_, value, first, lanes);
      Values operands = {pointer};
      append(operands, bytes == 2 ? Values{part} : to_words(ir_, part));
      ptx(tile::format("red.{}.add{}{}.{}{} [$0+{}], {};", state_space(pointer), is_half ? ".noftz" : "",
                       bytes > 4 ? tile::format(".v{}", bytes / 4) : "", name_of(type.scalar),
                       is_half && bytes > 2 ? "x2" : "", first * byte_size(type.scalar),
                       access_data(1, operands.size() - 1)),
          operands);
    }
    return true;
  }

  // Predicated accesses keep the code in one basic block. Each moves as many bytes as the alignment allows.
  Value* load_if(Value* condition, llvm::Type* type, Value* pointer, llvm::Align alignment) override {
    const char* space = state_space(pointer);
    if (space == nullptr) return Emitter::load_if(condition, type, pointer, alignment);
    const size_t bytes = alignment.value();
    size_t offset = 0;
    return map_lanes(ir_, {llvm::Constant::getNullValue(type)}, lanes_in(bytes, type), [&](const Values& zeros) {
      const Values words = to_words(ir_, zeros[0]);
      const std::string text = tile::format("@${} ld.{}.{} {}, [${}+{}];", words.size(), space, access_type(bytes),
                                            access_data(0, words.size()), words.size() + 1, offset);
      offset += bytes;
      return from_words(ir_, ptx_results(text, types_of(words), {condition, pointer}, words, /*only_loads=*/true),
                        zeros[0]->getType());
    });
  }

  void store_if(Value* condition, Value* value, Value* pointer, llvm::Align alignment) override {
    const char* space = state_space(pointer);
    if (space == nullptr) return Emitter::store_if(condition, value, pointer, alignment);
    const size_t bytes = alignment.value();
    const int lanes = lanes_in(bytes, value->getType());
    for (int part = 0; part * lanes < lane_count(value); ++part) {
      Values operands = {condition, pointer};
      append(operands, to_words(ir_, slice_lanes(ir_, value, part * lanes, lanes)));
      ptx(tile::format("@$0 st.{}.{} [$1+{}], {};", space, access_type(bytes), part * bytes,
                       access_data(2, operands.size() - 2)),
          operands);
    }
  }

  static const char* state_space(const Value* pointer) {
    const unsigned space = pointer->getType()->getPointerAddressSpace();
    if (space == kGlobalSpace) return "global";
    return space == kSharedSpace ? "shared" : nullptr;
  }

  static int lanes_in(size_t bytes, const llvm::Type* type) {
    return static_cast<int>(8 * bytes / type->getScalarSizeInBits());
  }

  void emit(const Instruction& instruction) override {
    if (!offers(target_, instruction.opcode)) unsupported(instruction);
    const auto input = [&](size_t i) { return value(instruction.inputs.at(i)); };
    const auto number = [&](size_t i) { return immediate(instruction.inputs.at(i)); };
    const auto members = [&](size_t i) { return i < instruction.inputs.size() ? input(i) : ir_.getInt32(~0U); };
    switch (instruction.opcode) {
      case Opcode::Barrier: return emit_barrier(instruction.inputs.at(0), number(1));
      case Opcode::BarrierArrive:
        return ptx(tile::format("bar.arrive $0, {};", number(1)), {word(instruction.inputs.at(0))});
      case Opcode::WaveBarrier:
        return instruction.inputs.empty() ? ptx("bar.warp.sync 0xffffffff;") : ptx("bar.warp.sync $0;", {input(0)});
      case Opcode::ClusterBarrier:
        return ptx(tile::format("barrier.cluster.arrive{}; barrier.cluster.wait;", number(0) != 0 ? "" : ".relaxed"));
      case Opcode::ShuffleXor:
        return emit_shuffle(instruction,
                            [&](Value* word, int mask) { return shuffle("bfly", word, ir_.getInt32(mask)); });
      case Opcode::LoadPeer: return emit_load_peer(instruction);
      case Opcode::StorePeer: return emit_store_peer(instruction);
      case Opcode::PeerFence: return ptx("fence.proxy.async; fence.acq_rel.cluster;");
      case Opcode::GridBarrier: return emit_grid_barrier();
      case Opcode::Shuffle:
        return emit_shuffle_words(instruction, [&](Value* word) { return shuffle("idx", word, input(1), members(2)); });
      case Opcode::Ballot: {
        Value* lanes = call("llvm.nvvm.vote.ballot.sync", ir_.getInt32Ty(), {members(1), input(0)});
        return assign(instruction.outputs.at(0), ir_.CreateZExt(lanes, ir_.getInt64Ty()));
      }
      case Opcode::ActiveLanes: {
        Value* lanes = ptx_results("activemask.b32 $0;", {ir_.getInt32Ty()}, {})[0];
        return assign(instruction.outputs.at(0), ir_.CreateZExt(lanes, ir_.getInt64Ty()));
      }
      case Opcode::Print: return emit_print(instruction);
      case Opcode::Abort: return emit_abort(instruction);

      case Opcode::Mma: return emit_mma(instruction);
      case Opcode::LoadMatrix: return emit_load_matrix(instruction);
      case Opcode::StoreMatrix: return emit_store_matrix(instruction);

      case Opcode::CopyAsync: return emit_copy_async(instruction);
      case Opcode::CopyAsyncCommit: return ptx("cp.async.commit_group;");
      case Opcode::CopyAsyncWait: return ptx(tile::format("cp.async.wait_group {};", number(0)));

      case Opcode::MbarrierInit:
        return ptx(tile::format("mbarrier.init.shared::cta.b64 [$0], {};", number(1)), {input(0)});
      case Opcode::MbarrierInitFence: return ptx("fence.mbarrier_init.release.cluster;");
      case Opcode::MbarrierArrive: return ptx("mbarrier.arrive.shared::cta.b64 _, [$0];", {input(0)});
      case Opcode::MbarrierArrivePeer:
        // Asking for the cluster's scope here would cost a memory barrier.
        return ptx("mbarrier.arrive.shared::cluster.b64 _, [$0];", {peer_address(instruction)});
      case Opcode::MbarrierExpect:
        return ptx(tile::format("mbarrier.arrive.expect_tx.shared::cta.b64 _, [$0], {};", number(1)), {input(0)});
      case Opcode::MbarrierExpectOnly:
        return ptx(tile::format("mbarrier.expect_tx.shared::cta.b64 [$0], {};", number(1)), {input(0)});
      case Opcode::MbarrierWait:
        return ptx(
            "{ .reg .pred done; retry: mbarrier.try_wait.parity.shared::cta.b64 done, [$0], $1; @!done bra retry; }",
            {input(0), word(instruction.inputs.at(1))});

      case Opcode::PrefetchTensorMap: return ptx("prefetch.tensormap [$0];", {tensor_maps_.at(number(0))});
      case Opcode::BulkPrefetch: return emit_bulk_prefetch(instruction);
      case Opcode::BulkLoad: return emit_bulk_load(instruction);
      case Opcode::BulkAdd:
      case Opcode::BulkStore: return emit_bulk_store(instruction);
      case Opcode::BulkCommit: return ptx("cp.async.bulk.commit_group;");
      case Opcode::BulkWait:
        return ptx(tile::format("cp.async.bulk.wait_group{} {};", number(1) != 0 ? ".read" : "", number(0)));
      case Opcode::AsyncProxyFence: return ptx("fence.proxy.async.shared::cta;");

      case Opcode::WarpgroupFence: return ptx_pinning("wgmma.fence.sync.aligned;", instruction.outputs);
      case Opcode::WarpgroupMma: return emit_warpgroup_mma(instruction);
      case Opcode::WarpgroupCommit: return ptx("wgmma.commit_group.sync.aligned;");
      case Opcode::WarpgroupWait:
        if (has_arithmetic_since_ptx()) end_basic_block();
        return ptx_pinning(tile::format("wgmma.wait_group.sync.aligned {};", number(0)), instruction.outputs);
      case Opcode::SetRegisters:
        return ptx(tile::format("setmaxnreg.{}.sync.aligned.u32 {};", number(1) != 0 ? "inc" : "dec", number(0)));

      case Opcode::AwaitPredecessor: return ptx("griddepcontrol.wait;");
      case Opcode::ReleaseSuccessor: return ptx("griddepcontrol.launch_dependents;");
      case Opcode::Signal: return emit_signal(instruction);
      case Opcode::AwaitSignal: return emit_await_signal(instruction);
    }
  }

  bool has_arithmetic_since_ptx() {
    for (const llvm::Instruction& instruction : llvm::reverse(*ir_.GetInsertBlock())) {
      const auto* site = llvm::dyn_cast<llvm::CallInst>(&instruction);
      if (site != nullptr && site->isInlineAsm()) return false;
      if (instruction.getType()->isFPOrFPVectorTy() && (site != nullptr || instruction.isBinaryOp())) return true;
    }
    return false;
  }

  // ptxas moves a wait for products up to the top of its basic block, past the very work that should hide it. This is
  // a branch that is never taken, for all that ptxas knows.
  void end_basic_block() {
    ptx("{ .reg .b32 bytes; .reg .pred never; mov.u32 bytes, %dynamic_smem_size; "
        "setp.eq.u32 never, bytes, 1; @!never bra.uni after; again: nanosleep.u32 0; bra.uni again; after: }");
  }

  void emit_barrier(const Expr& id, int64_t threads) {
    // Where one warp gives a barrier a count, as an arrival must, it is a fault for another to leave it out.
    const std::string count = is_constant(id, 0) && threads == kernel_.threads ? "" : tile::format(", {}", threads);
    if (const std::optional<int64_t> known = as_integer(id)) return ptx(tile::format("bar.sync {}{};", *known, count));
    ptx(tile::format("bar.sync $0{};", count), {word(id)});
  }

  // A cooperative launch leaves the address of two words in environment registers 1 and 2. The second is a counter.
  // Between them the blocks add 2^31 to it, so its top bit changes with the last arrival.
  void emit_grid_barrier() {
    const auto special = [&](const std::string& name) {
      return call("llvm.nvvm.read.ptx.sreg." + name, ir_.getInt32Ty());
    };
    emit_barrier(0, kernel_.threads);
    when(ir_.CreateIsNull(entry_thread_index()), [&] {
      Value* blocks = ir_.CreateMul(ir_.CreateMul(special("nctaid.x"), special("nctaid.y")), special("nctaid.z"));
      Value* is_first = ir_.CreateIsNull(ir_.CreateOr({block_index(0), block_index(1), block_index(2)}));
      Value* share = ir_.CreateSelect(is_first, ir_.CreateSub(ir_.getInt32(0x80000001), blocks), ir_.getInt32(1));
      ptx("{ .reg .b32 before, now; .reg .pred waiting; atom.add.release.gpu.u32 before, [$0+4], $1; "
          "retry: ld.acquire.gpu.u32 now, [$0+4]; xor.b32 now, now, before; setp.ge.s32 waiting, now, 0; "
          "@waiting bra retry; }",
          {from_words(ir_, {special("envreg2"), special("envreg1")}, ir_.getInt64Ty()), share});
    });
    emit_barrier(0, kernel_.threads);
  }

  void emit_print(const Instruction& message) {
    constexpr size_t kMostValues = 32;
    if (message.inputs.size() > kMostValues) unsupported(tile::format("message of more than {} values", kMostValues));
    const Values arguments = printf_arguments(message, "\n");
    Value* values = allocate(llvm::ArrayType::get(ir_.getInt64Ty(), arguments.size()));
    for (size_t i = 1; i < arguments.size(); ++i) {
      ir_.CreateStore(arguments[i], ir_.CreateConstGEP1_64(ir_.getInt64Ty(), values, i - 1));
    }
    call("vprintf", ir_.getInt32Ty(), {arguments[0], values});
  }

  // A failed assertion has a text but no values.
  void emit_abort(const Instruction& message) {
    if (!message.inputs.empty()) emit_print(message);
    Value* name = text_constant(kernel_.name);
    call("__assertfail", ir_.getVoidTy(),
         {text_constant(message.text.at(0)), name, ir_.getInt32(0), name, ir_.getInt64(1)});
  }

  Value* shuffle(const char* mode, Value* word, Value* lane, Value* members = nullptr) {
    return call(tile::format("llvm.nvvm.shfl.sync.{}.i32", mode), ir_.getInt32Ty(),
                {members != nullptr ? members : ir_.getInt32(~0U), word, lane, ir_.getInt32(target_.wave_size - 1)});
  }

  Value* peer_address(const Instruction& instruction) {
    return ptx_results("mapa.shared::cluster.u32 $0, $1, $2;", {ir_.getInt32Ty()},
                       {value(instruction.inputs.at(0)), word(instruction.inputs.at(1))})[0];
  }

  void emit_load_peer(const Instruction& instruction) {
    const Expr& output = instruction.outputs.at(0);
    const size_t bytes = output->type.bytes();
    const size_t count = (bytes + 3) / 4;
    const Values words =
        ptx_results(tile::format("ld.shared::cluster.{} {}, [${}];", access_type(bytes), access_data(0, count), count),
                    std::vector<llvm::Type*>(count, ir_.getInt32Ty()), {peer_address(instruction)});
    assign(output, from_memory(from_words(ir_, words, memory_type(output->type)), output->type.scalar));
  }

  void emit_store_peer(const Instruction& instruction) {
    const Expr& stored = instruction.inputs.at(2);
    Values operands = {peer_address(instruction)};
    append(operands, to_words(ir_, value(stored->type == Scalar::Bool ? cast(Scalar::U8, stored) : stored)));
    ptx(tile::format("st.shared::cluster.{} [$0], {};", access_type(stored->type.bytes()),
                     access_data(1, operands.size() - 1)),
        operands);
  }

  void emit_mma(const Instruction& mma) {
    const Exprs& in = mma.inputs;
    const Expr& output = mma.outputs.at(0);
    const Scalar element = in.at(3)->type.scalar;
    const Shape shape = {immediate(in[0]), immediate(in[1]), immediate(in[2])};
    const auto is_asked_for = [&](const MatrixInstruction& offered) {
      const auto share = [](Scalar scalar, const Layout& layout) {
        return Type(scalar, static_cast<int>(layout.size(Axis::Register)));
      };
      return !offered.is_warpgroup() && shape == Shape{offered.m(), offered.n(), offered.k()} &&
             in[3]->type == share(offered.operand, offered.a) && in.at(4)->type == share(offered.operand, offered.b) &&
             output->type == share(offered.accumulator, offered.c);
    };
    if (std::ranges::none_of(target_.matrix_instructions, is_asked_for)) unsupported_mma(mma);

    const Values c = registers(output);
    Values operands = registers(in[3]);
    const size_t a_count = operands.size();
    append(operands, registers(in[4]));
    const std::string text = tile::format(
        "mma.sync.aligned.m{0}n{1}k{2}.row.col.{3}.{4}.{4}.{3} {5}, {6}, {7}, {5};", shape[0], shape[1], shape[2],
        matrix_type(output->type.scalar, false), matrix_type(element, true), operand_list(0, c.size()),
        operand_list(c.size(), a_count), operand_list(c.size() + a_count, operands.size() - a_count));
    assign_registers(output, ptx_update(text, c, operands));
  }

  std::string matrix_modifiers(const Expr& data, const Expr& transposed) const {
    return tile::format("sync.aligned.m8n8.x{}{}.shared.b16", data->type.bytes() / 4,
                        immediate(transposed) != 0 ? ".trans" : "");
  }

  void emit_load_matrix(const Instruction& instruction) {
    const Expr& output = instruction.outputs.at(0);
    const size_t count = output->type.bytes() / 4;
    const std::string text = tile::format("ldmatrix.{} {}, [${}];", matrix_modifiers(output, instruction.inputs.at(1)),
                                          operand_list(0, count), count);
    assign_registers(
        output, ptx_results(text, std::vector<llvm::Type*>(count, ir_.getInt32Ty()), {value(instruction.inputs[0])}));
  }

  void emit_store_matrix(const Instruction& instruction) {
    const Exprs& in = instruction.inputs;
    Values operands = {value(in.at(0))};
    append(operands, registers(in.at(1)));
    ptx(tile::format("stmatrix.{} [$0], {};", matrix_modifiers(in[1], in.at(2)), operand_list(1, operands.size() - 1)),
        operands);
  }

  void emit_copy_async(const Instruction& instruction) {
    const Exprs& in = instruction.inputs;
    const int64_t bytes = immediate(in.at(2));
    // Only a copy of 16 bytes may pass by the first-level cache.
    const std::string copy = tile::format("cp.async.{}.shared.global [$0], [$1], {}", bytes == 16 ? "cg" : "ca", bytes);
    Values operands = {value(in[0]), value(in[1])};
    if (is_constant(in.at(3), 1)) return ptx(copy + ";", operands);
    operands.push_back(ir_.CreateSelect(value(in[3]), ir_.getInt32(bytes), ir_.getInt32(0)));
    ptx(copy + ", $2;", operands);
  }

  Values coordinates(const Instruction& instruction, size_t first) {
    Values words;
    for (size_t i = first; i < instruction.inputs.size(); ++i) words.push_back(word(instruction.inputs[i]));
    return words;
  }

  void emit_bulk_load(const Instruction& instruction) {
    const Exprs& in = instruction.inputs;
    Values operands = {tensor_maps_.at(immediate(in.at(0))), value(in.at(1)), value(in.at(2))};
    const int64_t blocks = immediate(in.at(3));
    const Values origin = coordinates(instruction, 4);
    append(operands, origin);
    if (blocks != 0) operands.push_back(ir_.getInt16(blocks));
    ptx(tile::format(
            "cp.async.bulk.tensor.{}d.shared::cluster.global.mbarrier::complete_tx::bytes{} [$1], [$0, {}], [$2]{};",
            origin.size(), blocks != 0 ? ".multicast::cluster" : "", operand_list(3, origin.size()),
            blocks != 0 ? tile::format(", ${}", operands.size() - 1) : ""),
        operands);
  }

  void emit_bulk_prefetch(const Instruction& instruction) {
    Values operands = {tensor_maps_.at(immediate(instruction.inputs.at(0)))};
    const Values origin = coordinates(instruction, 1);
    append(operands, origin);
    ptx(tile::format("cp.async.bulk.prefetch.tensor.{}d.L2.global [$0, {}];", origin.size(),
                     operand_list(1, origin.size())),
        operands);
  }

  void emit_bulk_store(const Instruction& instruction) {
    Values operands = {tensor_maps_.at(immediate(instruction.inputs.at(0))), value(instruction.inputs.at(1))};
    const Values origin = coordinates(instruction, 2);
    append(operands, origin);
    const bool adds = instruction.opcode == Opcode::BulkAdd;
    ptx(tile::format("cp{}.async.bulk.tensor.{}d.global.shared::cta{}.bulk_group [$0, {}], [$1];",
                     adds ? ".reduce" : "", origin.size(), adds ? ".add" : "", operand_list(2, origin.size())),
        operands);
  }

  void emit_warpgroup_mma(const Instruction& instruction) {
    const Exprs& in = instruction.inputs;
    const Expr& output = instruction.outputs.at(0);
    const Scalar element = in.at(0)->type.scalar;
    const auto is_asked_for = [&](const MatrixInstruction& offered) {
      return offered.is_warpgroup() && offered.operand == element && offered.accumulator == output->type.scalar;
    };
    if (std::ranges::none_of(target_.matrix_instructions, is_asked_for)) {
      unsupported(tile::format("warpgroup product of {} into {}", name_of(element), name_of(output->type.scalar)));
    }
    const bool a_is_shared = in.at(1)->type.lanes == 1;
    const Values c = registers(output);
    Values operands = {value(in.at(2)), value(in.at(3))};
    append(operands, registers(in[1]));
    const size_t next = c.size();
    const std::string a = a_is_shared ? tile::format("${}", next + 2) : operand_list(next + 2, operands.size() - 2);
    // Floats are scaled by one, and only those of 16 bits can run along M or N.
    std::string options = is_float(element) ? ", 1, 1" : "";
    for (size_t major = a_is_shared ? 4 : 5; major <= 5; ++major) {
      if (byte_size(element) == 2) {
        options += tile::format(", {}", immediate(in.at(major)));
      } else if (immediate(in.at(major)) != 0) {
        unsupported(tile::format("warpgroup product of {} that runs along M or N", name_of(element)));
      }
    }
    const std::string text =
        tile::format("wgmma.mma_async.sync.aligned.m64n{0}k{1}.{2}.{3}.{3} {4}, {5}, ${6}, ${7}{8};",
                     2 * output->type.lanes, 32 / byte_size(element), matrix_type(output->type.scalar, false),
                     matrix_type(element, true), operand_list(0, c.size()), a, next, next + 1, options);
    assign_registers(output, ptx_update(text, c, operands));
  }

  Value* word(const Expr& expr) {
    return ir_.CreateIntCast(value(expr), ir_.getInt32Ty(), is_signed(expr->type.scalar));
  }

  // Inline PTX that stays in order with memory accesses and other inline PTX. Its operands are the results, then the
  // inputs. The results' registers start out holding `initial`, if that is given. If it `only_loads`, equal ones
  // with no store between them become one.
  Values ptx_results(const std::string& text, const std::vector<llvm::Type*>& results, Values inputs,
                     const Values& initial = {}, bool only_loads = false) {
    std::string constraints;
    for (llvm::Type* result : results) constraints += tile::format("={},", register_class(result));
    for (const Value* input : inputs) constraints += tile::format("{},", register_class(input->getType()));
    for (size_t i = 0; i < initial.size(); ++i) constraints += tile::format("{},", i);
    append(inputs, initial);

    llvm::Type* returned = ir_.getVoidTy();
    if (!results.empty())
      returned = results.size() == 1 ? results[0] : llvm::StructType::get(ir_.getContext(), results);
    auto* signature = llvm::FunctionType::get(returned, types_of(inputs), false);
    llvm::CallInst* site =
        ir_.CreateCall(llvm::InlineAsm::get(signature, text, constraints + "~{memory}", !only_loads), inputs);
    if (only_loads) {
      site->setOnlyReadsMemory();
    } else {
      site->setConvergent();
    }
    site->setDoesNotThrow();

    if (results.size() == 1) return {site};
    Values values;
    for (unsigned i = 0; i < results.size(); ++i) values.push_back(ir_.CreateExtractValue(site, i));
    return values;
  }

  void ptx(const std::string& text, const Values& inputs = {}) { ptx_results(text, {}, inputs); }

  Values ptx_update(const std::string& text, const Values& registers, const Values& inputs) {
    return ptx_results(text, types_of(registers), inputs, registers);
  }

  // LLVM takes a warpgroup product's results to be ready at once. Passing them through the fence and the wait keeps
  // their other uses outside.
  void ptx_pinning(const std::string& text, const Exprs& accumulators) {
    Values held;
    std::vector<ptrdiff_t> starts = {0};
    for (const Expr& accumulator : accumulators) {
      append(held, registers(accumulator));
      starts.push_back(std::ssize(held));
    }
    held = ptx_update(text, held, {});
    for (size_t i = 0; i < accumulators.size(); ++i) {
      assign_registers(accumulators[i], Values(held.begin() + starts[i], held.begin() + starts[i + 1]));
    }
  }

  char register_class(llvm::Type* type) const {
    if (type->isFloatingPointTy()) return type->isFloatTy() ? 'f' : 'd';
    switch (module_.getDataLayout().getTypeSizeInBits(type)) {
      case 1: return 'b';
      case 16: return 'h';
      case 32: return 'r';
      case 64: return 'l';
      default: internal_error("an operand of inline PTX fits no register");
    }
  }

  Values tensor_maps_;
  bool uses_libdevice_ = false;
};

}  // namespace

Binary generate_nvidia(const Kernel& kernel, const Target& target, CodegenOptions options) {
  Compilation compilation(target, tile::format("+ptx{}", ptx_version(target.name, kernel)), options);
  NvidiaEmitter emitter(kernel, target, compilation.module());
  emitter.emit_kernel();
  std::string passes = tile::format(kPasses, is_short_of_registers(kernel) ? "" : kHoisting);
  if (emitter.uses_libdevice()) {
    compilation.link_library(libdevice_bitcode());
    passes.insert(0, kLibraryPasses);
  }
  Binary binary = compilation.finish(passes);
  Cubin cubin = assemble_ptx(binary.assembly, target.name);
  binary.image = std::move(cubin.image);
  binary.log = std::move(cubin.log);
  return binary;
}

}  // namespace tile::codegen
