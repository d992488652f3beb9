// What a chip offers. Passes read these facts and never ask whose chip it is.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "ir/type.h"
#include "layout/layout.h"

namespace tile {

// Picks the emitter and the driver.
enum class Vendor : uint8_t { Nvidia, Amd, Host };

// c += a * b, with a as M x K, b as K x N and c as M x N.
struct MatrixInstruction {
  Scalar operand = Scalar::F16;
  Scalar accumulator = Scalar::F32;
  Layout a;
  Layout b;  // only the shape counts where the instruction reads shared memory
  Layout c;
  // Warpgroup instructions run asynchronously, read b (and a, unless it is in registers) from shared memory, and grow
  // along N by repeating `c` up to this width. Zero for the others.
  int64_t widest_n = 0;
  bool tf32 = false;  // reads only 10 bits of the fraction of an f32
  // The hardware is given b as its first operand and a as its second, so its c is the transpose of ours.
  bool swapped = false;
  int cycles = 0;  // for which it holds one of a multiprocessor's four matrix units, where a cost model needs that

  bool is_warpgroup() const { return widest_n != 0; }
  int64_t m() const { return c.shape()[0]; }
  int64_t n() const { return c.shape()[1]; }
  int64_t k() const { return a.shape()[1]; }
  int64_t threads() const { return c.size(Axis::Thread); }
};

// How shared memory serves the accesses of one kind, in which each lane moves `bytes` or fewer.
struct BankRule {
  bool writes = false;
  int bytes = 4;
  int banks = 32;      // of 4 bytes
  uint64_t lanes = 0;  // a bit for each that is served with lane 0. XOR with a lane's number gives that one's company
};

struct Target {
  static constexpr int kRegisterGranule = 8;

  std::string name;  // "sm_90a", "gfx942", or LLVM's name for the host's processor
  Vendor vendor = Vendor::Host;
  int units = 1;  // multiprocessors, or the host's threads. Steers cost models and never changes code
  int dies = 1;   // each has a cache of its own, and they are dealt the blocks in turn

  int wave_size = 1;
  int max_threads = 1;
  int max_cluster = 1;
  int64_t shared_bytes_per_block = 0;
  int64_t shared_bytes_per_unit = 0;
  int64_t shared_bytes_reserved = 0;  // taken from the unit's memory for each block
  int registers_per_unit = 0;         // of 32 bits, or whole vector registers on the host
  int max_registers_per_thread = 0;

  int vector_bytes = 16;        // the widest access
  bool masked_vectors = false;  // vector accesses take a mask per lane and need no more alignment than an element

  // Accesses that give an offset of 31 bits from an address that the wave shares are masked for free.
  bool buffer_accesses = false;
  // Narrowest first. Empty where swizzled_slabs suits all that the chip's instructions do.
  std::vector<BankRule> bank_rules;

  bool async_copy = false;          // CopyAsync
  bool bulk_copy = false;           // tensor maps and mbarriers
  bool load_matrix = false;         // LoadMatrix
  bool store_matrix = false;        // StoreMatrix
  bool movable_registers = false;   // SetRegisters
  bool dependent_launch = false;    // AwaitPredecessor
  bool float8_conversions = false;  // between pairs of E4M3 or E5M2 and wider floats
  bool wide_atomics = false;        // adds of bf16, and of up to 16 bytes of floats in global memory

  std::vector<MatrixInstruction> matrix_instructions;  // best first

  // A block is one thread, and tiles live in memory.
  bool is_sequential() const { return max_threads == 1; }
  // Matrix instructions get their operands by ordinary loads, which are quick only along K.
  bool loads_operands_plainly() const { return !load_matrix && !matrix_instructions.empty(); }
  // What any element's address must be a multiple of. A mapped file of weights may put them at any byte of the host's.
  int64_t element_alignment(Scalar scalar) const { return vendor == Vendor::Host ? 1 : byte_size(scalar); }
  // Shared memory for each of `blocks` blocks on one unit.
  int64_t shared_budget(int blocks) const;
  // Registers for each thread of `blocks` such blocks on one unit.
  int register_budget(int threads, int blocks) const;
};

// "sm_80" and later, "sm_90a" for Hopper, "gfx90a", "gfx942" or "gfx950", with the unit count of a typical card.
// Throws an Error that names any other chip.
Target gpu_target(std::string_view name);
Target host_target(int threads);

}  // namespace tile
