// A kernel as a flat list of steps over registers. A register holds one scalar for each lane of a wave, so a vector is
// a list of registers, and so is a local buffer.
#pragma once

#include <optional>
#include <unordered_map>
#include <vector>

#include "ir/program.h"
#include "sim/lanes.h"
#include "targets/target.h"

namespace tile::sim {

// Counts from zero through a wave's own registers, and down from -1 through the constants that all waves share.
using Register = int32_t;
using Registers = std::vector<Register>;
using ScalarValues = std::unordered_map<const ExprNode*, int64_t>;

// The first registers of a wave. Those of local buffers follow.
enum HardwareRegister : Register {
  kThreadIndex,
  kWaveIndex,
  kBlockIndex,  // and two more
  kClusterIndex = kBlockIndex + 3,
  kClusterRank,
  kElected,
  kFirstLocal,
};

enum class Action : uint8_t {
  Compute,         // out = op(a, b, c)
  Convert,         // out = a, from `scalar` to `result`
  Move,            // out = a, in active lanes
  CheckOverflow,   // of op(a, b)
  CheckBounds,     // of a, against promises[index]
  CheckWholeWave,  // for Elected
  ReadRegisters,   // notes the use of b local registers from a, which a warpgroup product may hold
  WriteRegisters,
  Load,   // transfers[index]
  Store,  // transfers[index]
  Call,   // calls[index]

  // Lanes that leave a branch or loop rejoin the others at its Pop. `index` is where to go once no lane is active.
  Push,
  Narrow,     // to the lanes where a holds
  Otherwise,  // the lanes that Narrow left out
  Jump,
  Pop,
};

struct Step {
  Action action = Action::Pop;
  Op op = Op::Add;
  Scalar scalar = Scalar::I32;
  Scalar result = Scalar::I32;
  Register out = 0;
  Register a = 0;
  Register b = 0;
  Register c = 0;
  int index = 0;
  const Stmt* stmt = nullptr;
};

struct Transfer {
  const BufferNode* buffer = nullptr;
  int64_t bytes = 0;  // of an on-chip buffer
  Register first_local = 0;
  Register offset = 0;
  Register mask = 0;
  Registers values;
  const Atomic* atomic = nullptr;
  Register previous = 0;  // for an atomic that gives it
};

struct Operand {
  Registers registers;
  Scalar scalar = Scalar::I32;
  const BufferNode* buffer = nullptr;  // that an address or descriptor was computed from, if there is just one
  int64_t buffer_bytes = 0;            // if it is shared
};

struct Call {
  Opcode opcode = Opcode::Barrier;
  std::vector<Operand> inputs;
  std::vector<Operand> outputs;
};

struct Local {
  const BufferNode* buffer = nullptr;
  Register first = 0;
  int count = 0;
};

struct Bytecode {
  std::vector<Step> steps;
  std::vector<Transfer> transfers;
  std::vector<Call> calls;
  std::vector<Expr> promises;
  std::vector<Word> constants;  // each repeated for every lane
  std::vector<Local> locals;
  Register end_of_locals = kFirstLocal;
  int registers = 0;
  bool has_warpgroup_products = false;
};

// Where a block's shared memory starts. As on Hopper, the top byte of an address is the block's rank in its cluster.
constexpr int64_t kSharedBase = 1024;
constexpr int64_t kRankStride = int64_t{1} << 24;

// For one launch: the program's scalars and the addresses of global buffers become constants.
Bytecode assemble(const Kernel& kernel, const Target& target, const ScalarValues& scalars,
                  FunctionRef<int64_t(const BufferNode*)> global_address);

}  // namespace tile::sim
