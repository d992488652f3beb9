// GPU code cannot run here, so these tests assemble it and read what the assembler made of it.
#include <elf.h>
#include <gmock/gmock.h>

#include <csignal>
#include <cstring>
#include <future>
#include <set>

#include "codegen/codegen.h"
#include "codegen/ptx_assembler.h"
#include "codegen/rocm_files.h"
#include "ir/builder.h"
#include "ir/operations.h"
#include "ir/text.h"

namespace tile {
namespace {

using testing::AllOf;
using testing::HasSubstr;
using testing::Not;
using testing::ThrowsMessage;

constexpr const char* kNvidiaChips[] = {"sm_80",  "sm_86",  "sm_87",  "sm_89", "sm_90a",
                                        "sm_100", "sm_103", "sm_120", "sm_121"};
constexpr const char* kAmdChips[] = {"gfx90a", "gfx942", "gfx950"};

// Registers start with values from memory and end there, so nothing that `body` does is dead.
Kernel kernel_around(const std::string& body, const std::string& header = "") {
  return parse_program(R"(
    scalar n: i32 in 0..65536
    nonce token: i64 data
    tensor x: f16[4096, 64]
    tensor y: f32[65536]
    tensor z: f64[65536]
    tensor flags: i64[8]
    kernel "test" threads 128 shared_bytes 32768 {
      shared tile: f16[8192] align 1024 address 0
      shared bars: u64[2] address 16384
      local h: f16[16]
      local c: f32[8]
      local votes: u64[1]
      local d: f64[4]
      pass pointers [x, y, z, flags]
      pass scalars [n, token]
      )" + header + R"(
      let t = i64(thread_index() * 16)
      h[0] = x[t lanes 16]
      c[0] = y[t lanes 8]
      d[0] = z[t lanes 4]
      )" + body + R"(
      x[t] = h[0 lanes 16]
      y[t] = c[0 lanes 8]
      z[t] = d[0 lanes 4]
    })")
      .kernels[0];
}

Binary compile(const Kernel& kernel, const char* chip) {
  return generate_code(kernel, gpu_target(chip), {.listings = true});
}

int count(const std::string& text, const std::string& part) {
  int found = 0;
  for (size_t at = text.find(part); at != std::string::npos; at = text.find(part, at + 1)) ++found;
  return found;
}

Elf64_Ehdr header_of(const std::string& image) {
  Elf64_Ehdr header{};
  std::memcpy(&header, image.data(), std::min(image.size(), sizeof header));
  return header;
}

enum Chips : uint8_t { kAmpere = 1, kHopper = 2, kAmd = 4, kNvidia = kAmpere | kHopper, kAll = kNvidia | kAmd };

struct Use {
  int chips;
  const char* text;
};

// In an order that makes sense as one kernel.
constexpr Use kUses[] = {
    {kHopper, "set_registers(64, false)"},
    {kHopper, "await_predecessor()"},
    {kHopper, "release_successor()"},
    {kAll, "barrier(0, 128)"},
    {kNvidia, "barrier(1, 64)"},
    {kNvidia, "barrier_arrive(2 + (n & 1), 128)"},
    {kAll, "wave_barrier()"},
    {kAll, "wave_barrier(u32(n))"},
    {kAll, "active_lanes() -> votes[0]"},
    {kAll, "shuffle(c[1], n, u32(n)) -> c[0]"},
    {kHopper, "store_peer(&tile[n], 1, h[3])"},
    {kHopper, "store_peer(&tile[n], n, d[3])"},
    {kHopper, "peer_fence()"},
    {kHopper, "cluster_barrier(true)"},
    {kHopper, "cluster_barrier(false)"},
    {kAll, "shuffle_xor(c[1], 1) -> c[0]"},
    {kAll, "shuffle_xor(h[2], 16) -> h[1]"},
    {kAll, "shuffle_xor(d[1], 4) -> d[0]"},
    {kNvidia, "grid_barrier()"},
    {kAll, "shuffle(d[1], n) -> d[0]"},
    {kAll, "ballot(thread_index() < n) -> votes[0]"},
    {kAmd, "shuffle_xor(c[2], 32) -> c[3]"},
    {kHopper, "load_peer(&tile[n], 1) -> h[3]"},
    {kHopper, "load_peer(&tile[n], n) -> d[3]"},
    {kNvidia, "mma(16, 8, 16, h[0 lanes 8], h[8 lanes 4]) -> c[0 lanes 4]"},
    {kNvidia, "mma(16, 8, 16, bitcast(h[0 lanes 8], bf16x8), bitcast(h[8 lanes 4], bf16x4)) -> c[4 lanes 4]"},
    {kNvidia, "mma(8, 8, 4, d[0], d[1]) -> d[2 lanes 2]"},
    {kAmd, "mma(16, 16, 16, h[0 lanes 4], h[8 lanes 4]) -> c[0 lanes 4]"},
    {kAmd, "mma(16, 16, 16, bitcast(h[0 lanes 4], bf16x4), bitcast(h[8 lanes 4], bf16x4)) -> c[4 lanes 4]"},
    {kAmd, "mma(16, 16, 4, c[4], c[5]) -> c[0 lanes 4]"},
    {kAmd, "mma(16, 16, 4, d[0], d[1]) -> d[0 lanes 4]"},
    {kNvidia, "load_matrix(&tile[n], false) -> h[0 lanes 2]"},
    {kNvidia, "load_matrix(&tile[n], true) -> h[8 lanes 8]"},
    {kHopper, "store_matrix(&tile[n], h[0 lanes 4], true)"},
    {kNvidia, "copy_async(&tile[n], &x[t], 16, thread_index() < n)"},
    {kNvidia, "copy_async(&tile[n], &x[t], 4, true)"},
    {kNvidia, "copy_async_commit()"},
    {kNvidia, "copy_async_wait(1)"},
    {kHopper, "mbarrier_init(&bars[0], 2)"},
    {kHopper, "mbarrier_init_fence()"},
    {kHopper, "mbarrier_arrive(&bars[0])"},
    {kHopper, "mbarrier_arrive_peer(&bars[0], 1)"},
    {kHopper, "mbarrier_expect_only(&bars[0], 16)"},
    {kHopper, "mbarrier_expect(&bars[0], 8192)"},
    {kHopper, "mbarrier_wait(&bars[0], n & 1)"},
    {kHopper, "mbarrier_wait(&bars[1], 0)"},
    {kHopper, "prefetch_tensor_map(0)"},
    {kHopper, "bulk_prefetch(0, 0, n)"},
    {kHopper, "bulk_load(0, &tile[0], &bars[0], 0, 0, n)"},
    {kHopper, "bulk_load(0, &tile[0], &bars[0], 3, 0, n)"},
    {kHopper, "async_proxy_fence()"},
    {kHopper, "bulk_store(0, &tile[0], 0, n)"},
    {kHopper, "bulk_add(0, &tile[0], 0, n)"},
    {kHopper, "bulk_commit()"},
    {kHopper, "bulk_wait(1, true)"},
    {kHopper, "bulk_wait(0, false)"},
    {kHopper, "warpgroup_fence() -> c[0 lanes 8]"},
    {kHopper, "warpgroup_mma(0'f16, u64(n), u64(n), 0 < n, true, false) -> c[0 lanes 8]"},
    {kHopper, "warpgroup_mma(0'f16, h[0 lanes 8], u64(n), true, false, true) -> c[0 lanes 8]"},
    {kHopper, "warpgroup_commit()"},
    {kHopper, "warpgroup_wait(0) -> c[0 lanes 8]"},
    {kAll, "signal(&flags[0'i64], token)"},
    {kAll, "await_signal(&flags[1'i64], token)"},
};

Kernel with_every_use(Chips chips) {
  std::string body = "if elected() { tile[wave_index()] = h[0] }\nh[4] = tile[block_index(2) + n]\n";
  for (const Use& use : kUses) {
    if ((use.chips & chips) != 0) body += std::string(use.text) + "\n";
  }
  return kernel_around(body, chips == kHopper ? "tensor_map x dims [1, 0] box [64, 64] swizzle 128" : "");
}

TEST(GpuCodegen, TheTableHasEveryOpcode) {
  std::set<std::optional<Opcode>> opcodes;
  for (const Use& use : kUses) {
    const std::string_view text = use.text;
    opcodes.insert(opcode_named(text.substr(0, text.find('('))));
  }
  // These call the driver, which takes a stack and serialises products. tests/test_ir_control.py assembles them.
  opcodes.insert({Opcode::Print, Opcode::Abort});
  EXPECT_FALSE(opcodes.contains(std::nullopt));
  EXPECT_EQ(opcodes.size(), static_cast<size_t>(Opcode::AwaitSignal) + 1);
}

TEST(GpuCodegen, EveryInstructionAssemblesForTheNvidiaChipsThatHaveIt) {
  for (const std::string chip : kNvidiaChips) {
    SCOPED_TRACE(chip);
    const Binary binary = compile(with_every_use(chip == "sm_90a" ? kHopper : kAmpere), chip.c_str());
    EXPECT_EQ(header_of(binary.image).e_machine, EM_CUDA);
    const AssemblerReport report = parse_assembler_report(binary.log);
    EXPECT_EQ(report.stack_bytes, 0);
    EXPECT_FALSE(report.has_performance_warning) << binary.log;
  }
}

TEST(GpuCodegen, EveryAmdInstructionLinksToACodeObject) {
  for (const char* chip : kAmdChips) {
    SCOPED_TRACE(chip);
    const Binary binary = compile(with_every_use(kAmd), chip);
    EXPECT_EQ(header_of(binary.image).e_machine, EM_AMDGPU);
    EXPECT_EQ(header_of(binary.image).e_type, ET_DYN);
    EXPECT_THAT(binary.image, HasSubstr("tile_test.kd"));
    EXPECT_EQ(count(binary.assembly, "v_mfma"), 4);
    // Four pointers, an i32 and an i64, with nothing hidden after them; and no scratch memory.
    EXPECT_THAT(binary.assembly,
                AllOf(HasSubstr(".amdhsa_kernarg_size 48\n"), HasSubstr(".amdhsa_private_segment_fixed_size 0\n")));
  }
}

TEST(GpuCodegen, InstructionsThatAChipLacksAreRefused) {
  for (const auto& [chips, chip] : {std::pair{kAmpere, "sm_80"}, {kHopper, "sm_90a"}, {kAmd, "gfx942"}}) {
    for (const Use& use : kUses) {
      if ((use.chips & chips) != 0) continue;
      const Kernel kernel = kernel_around(use.text);
      const char* name = chip;
      EXPECT_THAT([&] { compile(kernel, name); }, ThrowsMessage<Error>(HasSubstr(format(": {} has no ", chip))))
          << use.text;
    }
  }
  // One intrinsic serves both kinds of 8-bit floats, and would read these as the chip's own.
  for (const auto& [chip, operand] : {std::pair{"gfx90a", "e4m3"}, {"gfx942", "e4m3"}, {"gfx950", "e4m3fnuz"}}) {
    const std::string bytes = format("bitcast(h[0 lanes 4], {}x8)", operand);
    const Kernel kernel = kernel_around(format("mma(16, 16, 32, {0}, {0}) -> c[0 lanes 4]", bytes));
    EXPECT_THAT([&] { compile(kernel, chip); }, ThrowsMessage<Error>(HasSubstr("has no 16x16x32 matrix instruction")));
  }
  Kernel clustered = kernel_around("");
  clustered.cluster = 2;
  EXPECT_THAT([&] { compile(clustered, "sm_80"); },
              ThrowsMessage<Error>(HasSubstr("2 blocks in a cluster, and sm_80 allows 1 to 1")));
  EXPECT_THAT([] { compile(kernel_around("set_registers(7, true)"), "sm_90a"); },
              ThrowsMessage<Error>(AllOf(HasSubstr("cannot assemble the kernel for sm_90a"), HasSubstr("setmaxnreg"))));
}

// Stores each operation's result, and each conversion's, under a mask.
Kernel with_every_operation(Scalar scalar, int lanes, FunctionRef<bool(Op)> is_wanted) {
  const Buffer memory = dense_global_buffer("memory", scalar, {1 << 20});
  const Expr n = variable("n", Scalar::I32, {0, 1 << 20});
  const Expr mask = thread_index(32) < n;
  const auto at = [&](int row) { return cast(Scalar::I64, (thread_index(32) + 32 * row) * lanes); };
  Builder builder;
  const Exprs in = {builder.let("a", load(memory, {at(0)}, mask, lanes)),
                    builder.let("b", load(memory, {at(1)}, true, lanes)),
                    builder.let("c", load(memory, {at(2)}, true, lanes))};
  int row = 3;
  const auto keep = [&](const Expr& value) {
    builder.append(Stmt{Store{memory, {at(row++)}, cast(scalar, value), mask}});
  };
  for (auto op = Op::Add; op <= Op::FastDiv; op = static_cast<Op>(static_cast<int>(op) + 1)) {
    if (is_wanted(op)) keep(apply(op, Exprs(in.begin(), in.begin() + static_cast<int>(arity(op)))));
  }
  for (auto to = Scalar::Bool; to <= Scalar::F64; to = static_cast<Scalar>(static_cast<int>(to) + 1)) {
    keep(cast(to, in[1]));
  }
  return {.name = "operations", .threads = 32, .body = builder.finish(), .pointers = {memory}, .scalars = {n}};
}

TEST(GpuCodegen, EveryOperationAssemblesWithItsMathInlined) {
  for (auto scalar = Scalar::Bool; scalar <= Scalar::F64; scalar = static_cast<Scalar>(static_cast<int>(scalar) + 1)) {
    SCOPED_TRACE(name_of(scalar));
    const auto exists = [&](Op op) {
      if (scalar == Scalar::Bool) return op == Op::And || op == Op::Or || op == Op::Xor || op == Op::Not;
      if (is_integer(scalar)) return op <= Op::LessEqual || op == Op::PopCount || op == Op::LeadingZeros;
      if (op >= Op::FastExp2) return scalar == Scalar::F32;
      return op <= Op::Div || op == Op::Min || op == Op::Max || (op >= Op::Equal && op < Op::Not) || op >= Op::Neg;
    };
    const auto is_native_on_amd = [&](Op op) {
      const bool is_exp_or_log =
          op == Op::Exp || op == Op::Exp2 || op == Op::Log || op == Op::Log2 || op == Op::Exp10 || op == Op::Log10;
      return exists(op) && (op <= Op::Rsqrt || op >= Op::CopySign || (is_exp_or_log && scalar != Scalar::F64));
    };
    const auto is_on_amd = [&](Op op) { return codegen::ocml_bitcode().empty() ? is_native_on_amd(op) : exists(op); };
    const int lanes = byte_size(scalar) == 8 ? 1 : 2;
    const Binary binary = compile(with_every_operation(scalar, lanes, exists), "sm_80");
    EXPECT_EQ(header_of(binary.image).e_machine, EM_CUDA);
    EXPECT_THAT(binary.assembly, Not(HasSubstr(".func")));
    for (const char* chip : kAmdChips) {
      EXPECT_THAT(compile(with_every_operation(scalar, lanes, is_on_amd), chip).assembly,
                  AllOf(HasSubstr("s_endpgm"), Not(HasSubstr("s_swappc"))));
    }
  }
}

TEST(GpuCodegen, FloatingPointIsNeitherFusedNorApproximated) {
  const std::string ptx = compile(kernel_around("c[0] = sqrt(c[1] * c[2] + c[3]) / c[4]"), "sm_90a").assembly;
  EXPECT_THAT(ptx, AllOf(HasSubstr("mul.rn.f32"), HasSubstr("add.rn.f32"), HasSubstr("sqrt.rn.f32"),
                         HasSubstr("div.rn.f32"), Not(HasSubstr("fma")), Not(HasSubstr("ftz"))));
  EXPECT_THAT(compile(kernel_around("c[0] = c[1] * c[2] + c[3]"), "gfx942").assembly, Not(HasSubstr("v_fma")));
}

TEST(GpuCodegen, MaskedAccessesAreWideAndDoNotBranch) {
  const std::string ptx =
      compile(kernel_around("y[t + 4096'i64 if thread_index() < n] = y[t + 8192'i64 lanes 8 if 3 < n]"), "sm_80")
          .assembly;
  EXPECT_EQ(count(ptx, " ld.global.v4.u32"), 2);
  EXPECT_EQ(count(ptx, " st.global.v4.u32"), 2);
  EXPECT_EQ(count(ptx, "bra"), 0);
}

TEST(GpuCodegen, OnlyARunTimeIndexPutsALocalBufferInMemory) {
  const auto stack_bytes = [](const char* body) {
    return parse_assembler_report(compile(kernel_around(body), "sm_80").log).stack_bytes;
  };
  EXPECT_EQ(stack_bytes("for i = 0 to n { h[3 if i < 9] = h[4 lanes 3 if 2 < i] }"), 0);
  EXPECT_EQ(stack_bytes("for i = 0 to n { c[i & 7 if i < 9] = c[n & 7] }"), 32);
}

// Constants fold all the way through, which shows where each lane went.
TEST(GpuCodegen, RegistersKeepTheirLanesAcrossAccessesOfAnyWidth) {
  const auto stored = [](const std::string& body, const std::string& result) {
    const Kernel kernel = kernel_around(body + "\nflags[0'i64] = bitcast(" + result + ", i64)");
    const std::string ir = compile(kernel, "sm_80").llvm_ir;
    const size_t store = ir.find("store i64 ");
    return store == std::string::npos ? 0 : std::strtoull(&ir[store + std::strlen("store i64 ")], nullptr, 10);
  };
  const std::string shorts = "local s: u16[8]\ns[0] = concat(1'u16, 2'u16, 3'u16, 4'u16, splat(5'u16, 4))\n";
  EXPECT_EQ(stored(shorts, "s[1 lanes 4]"), 0x0005'0004'0003'0002);
  EXPECT_EQ(stored(shorts + "s[1] = s[0 lanes 3]", "s[0 lanes 4]"), 0x0003'0002'0001'0001);
  EXPECT_EQ(stored(shorts + "s[0] = concat(s[2 lanes 2], s[0 lanes 2])", "s[0 lanes 4]"), 0x0002'0001'0004'0003);
  EXPECT_EQ(stored(shorts + "s[2 if 1 < 0] = 9'u16\ns[3 if 0 < 1] = 8'u16", "slice(s[0 lanes 8], 2, 4)"),
            0x0005'0005'0008'0003);
  EXPECT_EQ(stored("local b: u8[12]\nb[0] = splat(1'u8, 12)\nb[3] = concat(2'u8, 3'u8, 4'u8)", "b[2 lanes 8]"),
            0x0101'0101'0403'0201);
  EXPECT_EQ(stored("local w: u32[1]\nw[0] = 1073758080'u32", "f32(bitcast(w[0], bf16x2))"), 0x4000'0000'3F80'0000);
}

// The shape of a large GEMM: a producer, two consumers with 128 accumulators each, and products in flight round a loop.
Kernel pipelined_products(const std::string& inside_loop) {
  std::string products;
  for (int k = 0; k < 4; ++k) {
    products += format(
        "warpgroup_mma(0'bf16, a + {0}'u64, b + {0}'u64, 0 < k + {0}, false, false) -> sum[0 lanes 128]\n", 2 * k);
  }
  std::string epilogue;
  for (int i = 0; i < 128; i += 8) {
    for (int j = i; j < i + 8; j += 2) epilogue += format("packed[{0}] = bf16(sum[{0} lanes 2])\n", j);
    epilogue += format("store_matrix(&ring[thread_index() * 8 + {}], packed[{} lanes 8], false)\n", i * 384, i);
  }
  return parse_program(R"(
    scalar steps: i32 in 0..65536
    scalar tiles: i32 in 0..65536
    tensor x: bf16[4096, 64]
    kernel "products" threads 384 cluster 2 shared_bytes 200704 {
      shared ring: bf16[98304] align 1024 address 0
      shared full: u64[4] address 196608
      shared empty: u64[4] address 196640
      local sum: f32[128]
      local packed: bf16[128]
      tensor_map x dims [1, 0] box [64, 128] swizzle 128
      pass scalars [steps, tiles]
      if wave_index() < 4 {
        set_registers(40, false)
        if elected() {
          for k = 0 to steps {
            mbarrier_wait(&empty[k % 4], k / 4 % 2 ^ 1)
            mbarrier_expect(&full[k % 4], 49152)
            bulk_load(0, &ring[k % 4 * 24576], &full[k % 4], 3, k * 64, cluster_rank() * 128)
          }
        }
      } else {
        set_registers(232, true)
        for tile = cluster_index() to tiles step 66 {
          for k = 0 to steps {
            let a = u64(&ring[k % 4 * 24576 + wave_index() / 8 * 4096] >> 4) | 4611686293305360384'u64
            let b = u64(&ring[k % 4 * 24576 + 8192] >> 4) | 4611686293305360384'u64
            mbarrier_wait(&full[k % 4], k / 4 % 2)
            warpgroup_fence() -> sum[0 lanes 128]
            )" + products +
                       R"(
            warpgroup_commit()
            warpgroup_wait(1)
            )" + inside_loop +
                       R"(
            if thread_index() % 128 < 2 { mbarrier_arrive_peer(&empty[(k + 3) % 4], thread_index() % 128) }
          }
          warpgroup_wait(0) -> sum[0 lanes 128]
          )" + epilogue +
                       R"(
        }
      }
    })")
      .kernels[0];
}

TEST(GpuCodegen, ProductsStayInFlightRoundARolledLoop) {
  const Binary binary = compile(pipelined_products(""), "sm_90a");
  const AssemblerReport report = parse_assembler_report(binary.log);
  EXPECT_EQ(report.registers, 168);
  EXPECT_EQ(report.spill_bytes, 0);
  EXPECT_FALSE(report.has_performance_warning) << binary.log;
  EXPECT_EQ(count(binary.assembly, "wgmma.mma_async"), 4);
  EXPECT_EQ(count(binary.assembly, "nounroll"), 3);
  EXPECT_EQ(count(binary.assembly, "cvt.rn.bf16x2.f32"), 64);
  EXPECT_EQ(count(binary.assembly, "prmt"), 0);
}

TEST(GpuCodegen, TheReportTellsOfSerialisedProductsAndSpills) {
  const Binary serialised = compile(pipelined_products("ring[k] = bf16(sum[5])"), "sm_90a");
  EXPECT_TRUE(parse_assembler_report(serialised.log).has_performance_warning) << serialised.log;

  Kernel crowded = kernel_around("let all = y[t lanes 64]\nbarrier(0, 128)\ny[t + 4096'i64] = all");
  crowded.blocks_per_unit = 16;
  EXPECT_GT(parse_assembler_report(compile(crowded, "sm_80").log).spill_bytes, 0);

  EXPECT_THAT([] { parse_assembler_report("nothing"); }, ThrowsMessage<Error>(HasSubstr("does not count registers")));
}

TEST(GpuCodegen, ThreadsCompilingAtOnceAllGetTheSameCode) {
  const Kernel kernel = kernel_around("tile[n] = f16(exp(c[0]))\nbarrier(0, 128)\nh[0] = tile[thread_index()]");
  const auto images = [&] {
    return std::vector{generate_code(kernel, gpu_target("sm_89")).image,
                       generate_code(kernel, gpu_target("gfx942")).image};
  };
  const std::vector<std::string> expected = images();
  std::vector<std::future<std::vector<std::string>>> results(4);
  for (auto& result : results) result = std::async(std::launch::async, images);
  for (auto& result : results) EXPECT_TRUE(result.get() == expected);
}

TEST(GpuCodegen, LinkingLeavesSignalHandlersAlone) {
  const auto before = std::signal(SIGUSR2, SIG_IGN);
  compile(kernel_around(""), "gfx942");
  EXPECT_EQ(std::signal(SIGUSR2, before), SIG_IGN);
}

TEST(GpuCodegen, AnyTextMayNameAKernel) {
  Kernel kernel = kernel_around("");
  kernel.name = std::string("a\0b; exit; \"$0\"\n\xff", 17);
  EXPECT_EQ(symbol_name(kernel), "tile_a_b__exit____0___");
  EXPECT_THAT(compile(kernel, "sm_80").log, HasSubstr(symbol_name(kernel)));
}

TEST(GpuCodegen, TheToolchainIdNamesTheChipAndTheAssembler) {
  EXPECT_THAT(toolchain_id(gpu_target("sm_90a")), AllOf(HasSubstr("sm_90a"), HasSubstr("NVRTC 1")));
  EXPECT_NE(toolchain_id(gpu_target("gfx942")), toolchain_id(gpu_target("gfx950")));
}

}  // namespace
}  // namespace tile
