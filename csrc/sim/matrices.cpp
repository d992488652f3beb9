// Instructions that a wave or a warpgroup runs as one: shuffles, matrix moves and matrix products.
#include <algorithm>
#include <cmath>
#include <cstring>

#include "sim/cluster.h"
#include "sim/operand_formulas.h"

namespace tile::sim {
namespace {

constexpr int kWarpgroupWaves = 4;
constexpr int kWaveRows = 16;    // of a warpgroup product
constexpr int kDepthBytes = 32;  // its K
constexpr int kChunkBytes = 16;
constexpr int kMostRegisters = 256;

// Exact for every type that products take and give.
double number_in(Scalar scalar, Word word) {
  return is_float(scalar) ? to_real(scalar, word) : static_cast<double>(wrap_to(scalar, static_cast<int64_t>(word)));
}

// The fields of a wgmma matrix descriptor, in bytes.
struct Descriptor {
  static constexpr Word kFields = 0xC000'3FFF'3FFF'3FFF;

  explicit Descriptor(Word bits)
      : start(field(bits, 0)),
        leading(field(bits, 16)),
        stride(field(bits, 32)),
        swizzle(bits >> 62 == 0 ? 0 : 256 >> (bits >> 62)) {}

  static int64_t field(Word bits, int first) { return static_cast<int64_t>(bits >> first & 0x3FFF) << 4; }

  // Of the two bytes at an index along M or N and one along K.
  int64_t address(int64_t mn, int64_t k, bool mn_major) const {
    if (swizzle == 0) {
      const int64_t in_block = mn_major ? k % 8 * 16 + mn % 8 * 2 : mn % 8 * 16 + k % 8 * 2;
      return start + mn / 8 * stride + k / 8 * leading + in_block;
    }
    const int64_t offset = mn_major ? 2 * mn / swizzle * leading + 2 * mn % swizzle + k / 8 * stride + k % 8 * swizzle
                                    : mn / 8 * stride + mn % 8 * swizzle + 2 * k;
    return swizzled(start + offset, swizzle);
  }

  int64_t start;
  int64_t leading;
  int64_t stride;
  int swizzle;
};

}  // namespace

struct Cluster::Matrix {
  Matrix(int rows, int columns) : rows(rows), columns(columns), values(static_cast<size_t>(rows) * columns) {}

  double& operator[](Position at) { return values[at.row * columns + at.column]; }
  double operator[](Position at) const { return values[at.row * columns + at.column]; }

  Matrix transposed() const {
    Matrix result(columns, rows);
    for (int i = 0; i < rows; ++i) {
      for (int j = 0; j < columns; ++j) result[{j, i}] = (*this)[{i, j}];
    }
    return result;
  }

  void gather(const Cluster& cluster, const Wave& wave, const Operand& operand, OperandFormula formula) {
    for (int i = 0; i < std::ssize(operand.registers); ++i) {
      const Word* words = cluster.read(wave, operand.registers[i]);
      for (int lane = 0; lane < cluster.lanes_; ++lane)
        (*this)[formula(lane, i)] = number_in(operand.scalar, words[lane]);
    }
  }

  void scatter(const Cluster& cluster, Wave& wave, const Operand& operand, OperandFormula formula) const {
    for (int i = 0; i < std::ssize(operand.registers); ++i) {
      Word* words = cluster.write(wave, operand.registers[i]);
      for (int lane = 0; lane < cluster.lanes_; ++lane) {
        const double sum = (*this)[formula(lane, i)];
        words[lane] = is_float(operand.scalar) ? from_real(operand.scalar, sum)
                                               : wrap_to(operand.scalar, static_cast<int64_t>(sum));
      }
    }
  }

  // NVIDIA's products ignore the low 13 bits of an f32.
  void truncate_to_tf32() {
    for (double& value : values) value = to_real(Scalar::F32, from_real(Scalar::F32, value) & ~Word{0x1FFF});
  }

  // Products of narrower operands are exact in a double; those of doubles are fused.
  void add_product(const Matrix& a, const Matrix& b, Scalar operand) {
    for (int i = 0; i < rows; ++i) {
      double* sums = &(*this)[{i, 0}];
      for (int k = 0; k < a.columns; ++k) {
        const double factor = a[{i, k}];
        const double* row = &b.values[static_cast<size_t>(k) * columns];
        if (operand == Scalar::F64) {
          for (int j = 0; j < columns; ++j) sums[j] = std::fma(factor, row[j], sums[j]);
        } else {
          for (int j = 0; j < columns; ++j) sums[j] += factor * row[j];
        }
      }
    }
  }

  int rows;
  int columns;
  std::vector<double> values;
};

void Cluster::shuffle(Wave& wave, const Call& call) {
  require_members(wave, call, 2);
  const bool is_xor = call.opcode == Opcode::ShuffleXor;
  const int64_t distance = is_xor ? integer(wave, call.inputs[1]) : 0;
  if (distance < 0 || distance >= lanes_) fault(wave, "a shuffle by {} leaves a wave of {} lanes", distance, lanes_);
  std::array<Word, kMaxLanes> values = {};
  values.fill(poison(call.inputs[0].scalar));
  for (const int lane : LanesOf{wave.active}) values[lane] = read(wave, call.inputs[0].registers[0])[lane];
  Word* out = write(wave, call.outputs[0].registers[0]);
  for (const int lane : LanesOf{wave.active}) {
    out[lane] = values[is_xor ? lane ^ distance : integer(wave, call.inputs[1], lane) & (lanes_ - 1)];
  }
}

void Cluster::ballot(Wave& wave, const Call& call) {
  require_members(wave, call, 1);
  Mask votes = 0;
  for (const int lane : LanesOf{wave.active}) votes |= integer(wave, call.inputs[0], lane) != 0 ? lane_bit(lane) : 0;
  for (const int lane : LanesOf{wave.active}) write(wave, call.outputs[0].registers[0])[lane] = votes;
}

// Lane 8m + r gives the address of row r of the m-th 8x8 matrix. Lane l holds elements 2 * (l % 4) and the next of row
// l / 4 of each matrix, or of that column if transposed.
void Cluster::move_matrices(Wave& wave, const Call& call) {
  require_whole_wave(wave, name_of(call.opcode), true);
  const bool stores = call.opcode == Opcode::StoreMatrix;
  const Operand& address = call.inputs[0];
  const Operand& elements = stores ? call.inputs[1] : call.outputs[0];
  const bool transposed = integer(wave, call.inputs.back()) != 0;
  const auto count = static_cast<int>(elements.registers.size());
  if (byte_size(elements.scalar) != 2 || (count != 2 && count != 4 && count != 8)) {
    fault(wave, "{} moves 2, 4 or 8 16-bit elements, not {}", name_of(call.opcode),
          to_string({elements.scalar, count}));
  }
  const Event now = event(wave, wave.active, call, address.buffer, stores);
  std::array<uint8_t*, 32> rows = {};
  for (int lane = 0; lane < 4 * count; ++lane) {
    const SharedRange range = {wave.rank, shared_offset(wave, address, lane), kChunkBytes, address.buffer_bytes};
    rows[lane] = access(wave, now, range, kChunkBytes);
  }
  for (int i = 0; i < count; ++i) {
    for (int lane = 0; lane < lanes_; ++lane) {
      Position at = {lane / 4, 2 * (lane % 4) + i % 2};
      if (transposed) std::swap(at.row, at.column);
      uint8_t* memory = rows[i / 2 * 8 + at.row] + int64_t{2} * at.column;
      if (stores) {
        std::memcpy(memory, &read(wave, elements.registers[i])[lane], 2);
      } else {
        uint16_t bits = 0;
        std::memcpy(&bits, memory, 2);
        write(wave, elements.registers[i])[lane] = elements.scalar == Scalar::I16 ? wrap_to(Scalar::I16, bits) : bits;
      }
    }
  }
}

void Cluster::multiply(Wave& wave, const Call& call) {
  require_whole_wave(wave, name_of(call.opcode), true);
  const auto m = static_cast<int>(integer(wave, call.inputs[0]));
  const auto n = static_cast<int>(integer(wave, call.inputs[1]));
  const auto k = static_cast<int>(integer(wave, call.inputs[2]));
  const Operand& a = call.inputs[3];
  const Operand& b = call.inputs[4];
  const Operand& c = call.outputs[0];
  const std::optional<MmaFormulas> formulas = mma_formulas(launch_.target.vendor, a.scalar, c.scalar, m, n, k);
  const auto type = [](const Operand& operand) {
    return Type(operand.scalar, static_cast<int>(operand.registers.size()));
  };
  const bool offered = std::ranges::any_of(launch_.target.matrix_instructions, [&](const MatrixInstruction& own) {
    return own.operand == a.scalar && own.k() == k;
  });
  if (!formulas || !offered || type(a) != Type(a.scalar, m * k / lanes_) || type(b) != Type(a.scalar, k * n / lanes_) ||
      type(c) != Type(c.scalar, m * n / lanes_)) {
    fault(wave, "{} has no {}x{}x{} product of {} and {} into {}", launch_.target.name, m, n, k, to_string(type(a)),
          to_string(type(b)), to_string(type(c)));
  }
  Matrix left(m, k);
  Matrix right(k, n);
  Matrix sums(m, n);
  left.gather(*this, wave, a, formulas->a);
  right.gather(*this, wave, b, formulas->b);
  sums.gather(*this, wave, c, formulas->c);
  if (a.scalar == Scalar::F32 && launch_.target.vendor == Vendor::Nvidia) {
    left.truncate_to_tf32();
    right.truncate_to_tf32();
  }
  sums.add_product(left, right, a.scalar);
  sums.scatter(*this, wave, c, formulas->c);
}

// The waves of a warpgroup need not wait for each other, but must run the same instructions in the same order.
void Cluster::join_warpgroup(Wave& wave, const Call& call, std::array<Word, 3> operands) {
  require_whole_wave(wave, name_of(call.opcode), true);
  const int group = wave.index / kWarpgroupWaves;
  if ((group + 1) * kWarpgroupWaves * lanes_ > launch_.kernel.threads) {
    fault(wave, "divergent collective: {} needs a whole warpgroup, and the block's {} threads leave {} without one",
          name_of(call.opcode), launch_.kernel.threads, who(wave, wave.active));
  }
  std::vector<WarpgroupCall>& calls = blocks_[wave.rank].warpgroup_calls[group];
  if (wave.warpgroup_calls == calls.size()) calls.push_back({statement(wave), operands});
  const WarpgroupCall& first = calls[wave.warpgroup_calls++];
  if (first.stmt != statement(wave) || first.operands != operands) {
    fault(wave, "divergent collective: {} run {}, where another wave of their warpgroup ran {}", who(wave, wave.active),
          name_of(call.opcode),
          first.stmt == statement(wave) ? "it with other operands" : "the one at " + line_name(first.stmt->where));
  }
}

void Cluster::check_warpgroups() const {
  for (const Wave& wave : waves_) {
    const std::vector<WarpgroupCall>& calls = blocks_[wave.rank].warpgroup_calls[wave.index / kWarpgroupWaves];
    if (wave.warpgroup_calls == calls.size()) continue;
    const Stmt* missed = calls[wave.warpgroup_calls].stmt;
    launch_.fault(missed->where, "divergent collective: {} needs a whole warpgroup, and {} never reach it",
                  name_of(missed->as<Instruction>()->opcode), who(wave, wave.active));
  }
}

void Cluster::multiply_in_warpgroup(Wave& wave, const Call& call) {
  const Scalar element = call.inputs[0].scalar;
  const Operand& a = call.inputs[1];
  const Operand& b = call.inputs[2];
  const Operand& accumulate = call.inputs[3];
  const bool a_mn_major = integer(wave, call.inputs[4]) != 0;
  const Operand& c = call.outputs[0];
  const int n = 2 * static_cast<int>(c.registers.size());
  const bool a_in_registers = a.scalar != Scalar::U64;
  const int depth = kDepthBytes / byte_size(element);
  if (!nvidia_multiplies(element, c.scalar) || n % (is_integer(element) && n > 32 ? 16 : 8) != 0 || n > 256) {
    fault(wave, "there is no warpgroup product of {} into {} columns of {}", name_of(element), n, name_of(c.scalar));
  }
  if (a_in_registers && (a.scalar != element || std::ssize(a.registers) != depth / 2 || a_mn_major)) {
    fault(wave, "a warpgroup product takes a from registers as {} elements of {}, K-major", depth / 2,
          name_of(element));
  }
  const auto uniform = [&](const Operand& operand) {
    const Word* words = read(wave, operand.registers[0]);
    for (const int lane : LanesOf{wave.active}) {
      if (words[lane] == words[first_lane(wave.active)]) continue;
      fault(wave, "divergent collective: the descriptors and the accumulate flag of {} differ among {}",
            name_of(call.opcode), who(wave, wave.active));
    }
    return words[0];
  };
  join_warpgroup(wave, call, {a_in_registers ? 0 : uniform(a), uniform(b), uniform(accumulate)});

  for (const Register number : c.registers) claim_register(wave, number, true);
  Matrix left(kWaveRows, depth);
  if (a_in_registers) {
    for (const Register number : a.registers) {
      if (number >= kFirstLocal && number < code_.end_of_locals) claim_register(wave, number, false);
    }
    left.gather(*this, wave, a, warpgroup_a(element));
  } else {
    left = read_through_descriptor(wave, call, a, a_mn_major, wave.index % kWarpgroupWaves * kWaveRows, kWaveRows);
  }
  Matrix right = read_through_descriptor(wave, call, b, integer(wave, call.inputs[5]) != 0, 0, n).transposed();
  Matrix sums(kWaveRows, n);
  if (integer(wave, accumulate) != 0) sums.gather(*this, wave, c, warpgroup_c);
  if (element == Scalar::F32) {
    left.truncate_to_tf32();
    right.truncate_to_tf32();
  }
  sums.add_product(left, right, element);
  sums.scatter(*this, wave, c, warpgroup_c);
}

// `count` indices along M or N from `first`, by K.
Cluster::Matrix Cluster::read_through_descriptor(Wave& wave, const Call& call, const Operand& descriptor, bool mn_major,
                                                 int first, int count) {
  const Word bits = integer(wave, descriptor);
  if ((bits & ~Descriptor::kFields) != 0) {
    fault(wave, "wrong descriptor: {:#018x} from {} sets a base offset or reserved bits", bits, who(wave, wave.active));
  }
  const Descriptor fields(bits);
  Event now = event(wave, wave.active, call, descriptor.buffer, false);
  now.swizzle = fields.swizzle;
  enqueue(now, wave.products);
  oblige(wave.rank, now);

  const Scalar element = call.inputs[0].scalar;
  const int size = byte_size(element);
  if (mn_major && size != 2) fault(wave, "a warpgroup product takes {} only K-major", name_of(element));
  Matrix matrix(count, kDepthBytes / size);
  const int run = kChunkBytes / size;
  for (int mn = 0; mn < count; mn += mn_major ? run : 1) {
    for (int k = 0; k < matrix.columns; k += mn_major ? 1 : run) {
      const int64_t offset = fields.address(first + mn, k * size / 2, mn_major) - kSharedBase;
      const SharedRange range = {wave.rank, offset, kChunkBytes, descriptor.buffer_bytes};
      const uint8_t* bytes = access(wave, now, range, kChunkBytes);
      for (int i = 0; i < run; ++i) {
        Word word = 0;
        for (int byte = 0; byte < size; ++byte) word |= Word{*bytes++} << 8 * byte;
        matrix[mn_major ? Position{mn + i, k} : Position{mn, k + i}] = number_in(element, word);
      }
    }
  }
  return matrix;
}

void Cluster::await_products(Wave& wave, const Call& call) {
  join_warpgroup(wave, call);
  finish_groups(wave, wave.active, wave.products, integer(wave, call.inputs[0]));
  if (!code_.has_warpgroup_products) return;
  for (const Operand& output : call.outputs) {
    for (const Register number : output.registers) {
      RegisterState& state = wave.register_states[number];
      if (state.group <= wave.products.finished) state.awaits_result = false;
    }
  }
}

void Cluster::claim_register(Wave& wave, Register number, bool as_accumulator) {
  RegisterState& state = wave.register_states[number];
  if (std::max(state.written_at, as_accumulator ? state.read_at : 0) >= wave.warpgroup_fences) {
    fault(wave, "missing {}: a product by {} takes {}, with no fence {}", name_of(Opcode::WarpgroupFence),
          who(wave, wave.active), register_name(number),
          state.last_use != nullptr ? "since its use at " + line_name(state.last_use->where) : "before it");
  }
  state.product = statement(wave);
  state.group = wave.products.committed + 1;
  state.awaits_result = as_accumulator;
}

void Cluster::use_register(Wave& wave, Register number, bool writes) {
  RegisterState& state = wave.register_states[number];
  const bool in_flight = state.group > wave.products.finished;
  if (state.awaits_result || (writes && in_flight)) {
    fault(wave, "register in flight: {} is {} by {}, but no {} has {} since the product at {}", register_name(number),
          writes ? "written" : "read", who(wave, wave.active), name_of(Opcode::WarpgroupWait),
          in_flight ? "covered it" : "named it as an output", line_name(state.product->where));
  }
  (writes ? state.written_at : state.read_at) = wave.warpgroup_fences;
  if (writes || state.written_at < wave.warpgroup_fences) state.last_use = statement(wave);
}

std::string Cluster::register_name(Register number) const {
  const auto local =
      std::ranges::find_if(code_.locals, [&](const Local& each) { return number < each.first + each.count; });
  return format("element {} of {}", number - local->first, buffer_name(local->buffer));
}

int Cluster::entry_registers() const {
  return launch_.target.register_budget(launch_.kernel.threads, launch_.kernel.blocks_per_unit);
}

bool Cluster::set_registers(Wave& wave, const Call& call) {
  const int64_t count = integer(wave, call.inputs[0]);
  const bool increases = integer(wave, call.inputs[1]) != 0;
  if (count < 24 || count > kMostRegisters || count % 8 != 0) {
    fault(wave, "{} takes a multiple of 8 from 24 to {}, not {}", name_of(call.opcode), kMostRegisters, count);
  }
  if (increases ? count < wave.register_count : count > wave.register_count) {
    fault(wave, "{} cannot {} their registers from {} to {}", who(wave, wave.active),
          increases ? "increase" : "decrease", wave.register_count, count);
  }
  int& spare = blocks_[wave.rank].spare_registers;
  const int more = static_cast<int>(count) - wave.register_count;
  if (more > spare) return false;
  join_warpgroup(wave, call);
  spare -= more;
  wave.register_count += more;
  return true;
}

}  // namespace tile::sim
