#include "targets/target.h"

#include <llvm/ADT/StringMap.h>
#include <llvm/TargetParser/Host.h>

#include <algorithm>
#include <array>

#include "support/error.h"

namespace tile {
namespace {

constexpr Axis R = Axis::Register;
constexpr Axis T = Axis::Thread;
constexpr int64_t KiB = 1024;

// K is 32 bytes, and each register holds a run along it.
MatrixInstruction mma_sync(Scalar operand, Scalar accumulator = Scalar::F32) {
  const int64_t run = 4 / byte_size(operand);
  return {operand,
          accumulator,
          Layout({16, 8 * run}, {{R, run, 1, 1}, {R, 2, 0, 8}, {R, 2, 1, 4 * run}, {T, 4, 1, run}, {T, 8, 0, 1}}),
          Layout({8 * run, 8}, {{R, run, 0, 1}, {R, 2, 0, 4 * run}, {T, 4, 0, run}, {T, 8, 1, 1}}),
          Layout({16, 8}, {{R, 2, 1, 1}, {R, 2, 0, 8}, {T, 4, 1, 2}, {T, 8, 0, 1}}),
          0,
          operand == Scalar::F32};
}

MatrixInstruction mma_sync_f64() {
  return {Scalar::F64, Scalar::F64, Layout({8, 4}, {{T, 4, 1, 1}, {T, 8, 0, 1}}),
          Layout({4, 8}, {{T, 4, 0, 1}, {T, 8, 1, 1}}), Layout({8, 8}, {{R, 2, 1, 1}, {T, 4, 1, 2}, {T, 8, 0, 1}})};
}

// Four waves of mma.sync's layouts, one under another.
MatrixInstruction wgmma(MatrixInstruction instruction) {
  // Integer products grow along N by 16.
  if (is_integer(instruction.operand)) {
    instruction.b = instruction.b.repeated(R, 2, 1);
    instruction.c = instruction.c.repeated(R, 2, 1);
  }
  instruction.a = instruction.a.repeated(T, 4, 0);
  instruction.c = instruction.c.repeated(T, 4, 0);
  instruction.widest_n = 256;
  return instruction;
}

// Swapped, a lane's sums lie along a row: they are stored as vectors, and are an operand a as they stand.
MatrixInstruction mfma_16x16(Scalar operand, Scalar accumulator, int64_t k, int cycles) {
  const int64_t run = k / 4;
  const Layout a({16, k}, {{R, run, 1, 1}, {T, 16, 0, 1}, {T, 4, 1, run}});
  const bool interleaved = accumulator == Scalar::F64;
  const Layout c({16, 16}, {{R, 4, 1, interleaved ? 4 : 1}, {T, 16, 0, 1}, {T, 4, 1, interleaved ? 1 : 4}});
  return {operand, accumulator, a, a.select({1, 0}), c, 0, false, true, cycles};
}

struct Chip {
  std::string_view name;
  int units;
  int64_t shared_kib_per_unit;
};

constexpr auto kNvidiaChips = std::to_array<Chip>({{"sm_80", 108, 164},
                                                   {"sm_86", 84, 100},
                                                   {"sm_87", 16, 164},
                                                   {"sm_89", 128, 100},
                                                   {"sm_90a", 132, 228},
                                                   {"sm_100", 148, 228},
                                                   {"sm_103", 148, 228},
                                                   {"sm_110", 20, 228},
                                                   {"sm_120", 170, 100},
                                                   {"sm_121", 48, 100}});
constexpr auto kAmdChips = std::to_array<Chip>({{"gfx90a", 110, 64}, {"gfx942", 304, 64}, {"gfx950", 256, 160}});

Target nvidia(const Chip& chip) {
  Target target{.name = std::string(chip.name),
                .vendor = Vendor::Nvidia,
                .units = chip.units,
                .wave_size = 32,
                .max_threads = 1024,
                .shared_bytes_per_block = (chip.shared_kib_per_unit - 1) * KiB,
                .shared_bytes_per_unit = chip.shared_kib_per_unit * KiB,
                .shared_bytes_reserved = KiB,
                .registers_per_unit = 65536,
                .max_registers_per_thread = 255,
                .async_copy = true,
                .load_matrix = true};
  const int generation = std::stoi(target.name.substr(3));
  target.float8_conversions = generation >= 89;
  target.wide_atomics = generation >= 90;
  std::vector<MatrixInstruction> by_wave = {mma_sync(Scalar::F16),
                                            mma_sync(Scalar::BF16),
                                            mma_sync(Scalar::F16, Scalar::F16),
                                            mma_sync(Scalar::F32),
                                            mma_sync(Scalar::I8, Scalar::I32),
                                            mma_sync(Scalar::U8, Scalar::I32)};
  if (generation >= 89) by_wave.insert(by_wave.end(), {mma_sync(Scalar::E4M3), mma_sync(Scalar::E5M2)});
  if (chip.name == "sm_90a") {
    target.max_cluster = 8;
    target.bulk_copy = target.store_matrix = target.movable_registers = target.dependent_launch = true;
    std::ranges::transform(by_wave, std::back_inserter(target.matrix_instructions), wgmma);
  }
  by_wave.push_back(mma_sync_f64());
  std::ranges::move(by_wave, std::back_inserter(target.matrix_instructions));
  return target;
}

std::vector<MatrixInstruction> mfma_instructions(std::string_view chip) {
  using enum Scalar;
  if (chip == "gfx90a") {
    return {mfma_16x16(F16, F32, 16, 32), mfma_16x16(BF16, F32, 16, 32), mfma_16x16(F32, F32, 4, 32),
            mfma_16x16(F64, F64, 4, 32), mfma_16x16(I8, I32, 16, 32)};
  }
  const bool is_cdna4 = chip == "gfx950";
  std::vector<MatrixInstruction> all;
  if (is_cdna4) all = {mfma_16x16(F16, F32, 32, 16), mfma_16x16(BF16, F32, 32, 16), mfma_16x16(I8, I32, 64, 16)};
  all.insert(all.end(), {mfma_16x16(F16, F32, 16, 16), mfma_16x16(BF16, F32, 16, 16), mfma_16x16(F32, F32, 4, 32),
                         mfma_16x16(F64, F64, 4, is_cdna4 ? 64 : 32), mfma_16x16(I8, I32, 32, 16),
                         mfma_16x16(is_cdna4 ? E4M3 : E4M3FNUZ, F32, 32, 16),
                         mfma_16x16(is_cdna4 ? E5M2 : E5M2FNUZ, F32, 32, 16)});
  return all;
}

std::vector<BankRule> lds_bank_rules(std::string_view chip) {
  std::vector<BankRule> rules = {{true, 4, 32, 0xFFFF'FFFF}, {true, 8, 32, 0xFFFF}, {true, 16, 32, 0xFF}};
  if (chip == "gfx950") {
    rules.insert(rules.end(),
                 {{false, 4, 64, ~uint64_t{0}}, {false, 8, 64, 0xFFFF'FFFF}, {false, 16, 64, 0x0FF0'F00F}});
  } else {
    rules.insert(rules.end(), {{false, 4, 32, 0xFFFF'FFFF}, {false, 8, 32, 0xFFFF}, {false, 16, 32, 0x00F0'000F}});
  }
  return rules;
}

Target amd(const Chip& chip) {
  return {.name = std::string(chip.name),
          .vendor = Vendor::Amd,
          .units = chip.units,
          .dies = chip.name == "gfx90a" ? 1 : 8,
          .wave_size = 64,
          .max_threads = 1024,
          .shared_bytes_per_block = chip.shared_kib_per_unit * KiB,
          .shared_bytes_per_unit = chip.shared_kib_per_unit * KiB,
          .registers_per_unit = 131072,
          .max_registers_per_thread = 512,
          .buffer_accesses = true,
          .bank_rules = lds_bank_rules(chip.name),
          .matrix_instructions = mfma_instructions(chip.name)};
}

}  // namespace

int64_t Target::shared_budget(int blocks) const {
  return std::min(shared_bytes_per_block, shared_bytes_per_unit / blocks - shared_bytes_reserved);
}

int Target::register_budget(int threads, int blocks) const {
  return std::min(max_registers_per_thread, registers_per_unit / (threads * blocks)) / kRegisterGranule *
         kRegisterGranule;
}

Target gpu_target(std::string_view name) {
  std::string known;
  for (const Chip& chip : kNvidiaChips) {
    if (chip.name == name) return nvidia(chip);
    known += format(" {}", chip.name);
  }
  for (const Chip& chip : kAmdChips) {
    if (chip.name == name) return amd(chip);
    known += format(" {}", chip.name);
  }
  fail("torch_tile does not support the GPU '{}'. It supports:{}", name, known);
}

Target host_target(int threads) {
  constexpr int64_t kScratchBytes = 64 * KiB * KiB;
  const llvm::StringMap<bool> features = llvm::sys::getHostCPUFeatures();
  const bool avx512 = features.lookup("avx512f");
  const int narrower_bytes = features.lookup("avx") ? 32 : 16;
  return {.name = llvm::sys::getHostCPUName().str(),
          .vendor = Vendor::Host,
          .units = threads,
          .shared_bytes_per_block = kScratchBytes,
          .shared_bytes_per_unit = kScratchBytes,
          .registers_per_unit = avx512 ? 32 : 16,
          .max_registers_per_thread = avx512 ? 32 : 16,
          .vector_bytes = avx512 ? 64 : narrower_bytes,
          .masked_vectors = true};
}

}  // namespace tile
