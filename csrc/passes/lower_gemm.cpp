#include <bit>
#include <numeric>

#include "passes/parallel_loops.h"
#include "passes/products.h"
#include "passes/tile_lowering.h"

namespace tile {
namespace {

// One step along K of an operand, in a thread's registers.
struct HeldOperand {
  Layout layout;  // outer x depth
  Buffer file;
  std::vector<int64_t> registers;  // of `file`, by register of `layout`

  // The `count` registers that start `skipped` after the one at these coordinates.
  Expr at(int64_t outer, int64_t k, int64_t count, int64_t skipped = 0) const {
    const int64_t first = layout.index(Axis::Register, Shape{outer, k}) + skipped;
    Exprs parts;
    bool consecutive = true;
    for (int64_t i = 0; i < count; ++i) {
      parts.push_back(load(file, {registers[first + i]}));
      consecutive &= registers[first + i] == registers[first] + i;
    }
    return consecutive ? load(file, {registers[first]}, true, static_cast<int>(count)) : concat(parts);
  }
};

HeldOperand already_held(const TileLowering& context, const Operand& operand, const Layout& wanted) {
  const Buffer& fragment = operand.region.buffer;
  const std::vector<int> dims = {operand.outer_dim, operand.k_dim};
  return {wanted, context.registers.of(fragment), local_registers(wanted, *fragment->layout, {dims, {0, 0}}).value()};
}

HeldOperand fetch(const TileLowering& context, const Operand& operand, const Layout& layout, const Expr& k) {
  const Buffer& shared = operand.region.buffer;
  const Buffer fragment = with_layout(fragment_buffer(shared->name, shared->scalar, layout.shape()), layout);
  const Exprs origin = operand.indices(0, k);
  const std::vector<int> dims = {operand.outer_dim, operand.k_dim};
  if (can_move_matrices(context, Direction::Load, layout, shared, origin, dims)) {
    move_matrices(context, Direction::Load, fragment, shared, origin, dims);
  } else {
    Builder b(context.where);
    b.parallel(layout.shape(),
               [&](const Exprs& at) { b.store(fragment, at, load(shared, operand.indices(at[0], k + at[1]))); });
    Parallel loop = *b.finish().front().as<Parallel>();
    loop.layout = layout;
    lower_parallel(context, std::move(loop));
  }
  std::vector<int64_t> registers(layout.size(Axis::Register));
  std::iota(registers.begin(), registers.end(), 0);
  return {layout, context.registers.of(fragment), registers};
}

void clear_unless_accumulating(const TileLowering& context, const Gemm& gemm) {
  context.b.when(!gemm.accumulate, [&] {
    for (int64_t i = 0; i < gemm.c->layout->size(Axis::Register); ++i)
      context.b.store(context.registers.of(gemm.c), {i}, 0);
  });
}

void lower_scalar_product(const TileLowering& context, const Gemm& gemm) {
  const Operand a = Operand::a(gemm);
  const Operand b = Operand::b(gemm);
  const Layout& layout = *gemm.c->layout;
  const Buffer& c = context.registers.of(gemm.c);
  const int64_t registers = layout.size(Axis::Register);
  const int64_t depth = std::gcd(a.k(), context.target.vector_bytes / std::max(byte_size(c->scalar), 4));
  const Layout element({1, 1}, {});
  const auto add_terms = [&](const Buffer& sums, const Expr& first, int64_t count) {
    context.b.loop(0, count, depth, [&](const Expr& k) {
      const HeldOperand rows = fetch(context, a, operand_layout(element, layout, 0, depth), first + k);
      const HeldOperand columns = fetch(context, b, operand_layout(element, layout, 1, depth), first + k);
      for (int64_t step = 0; step < depth; ++step) {
        for (int64_t i = 0; i < registers; ++i) {
          const Shape at = layout.coordinates(Axis::Register, i);
          const Expr x = cast(c->scalar, rows.at(at[0], step, 1));
          const Expr y = cast(c->scalar, columns.at(at[1], step, 1));
          const Expr sum = load(sums, {i});
          context.b.store(sums, {i}, is_float(c->scalar) ? apply(Op::Fma, {x, y, sum}) : x * y + sum);
        }
      }
    });
  };
  clear_unless_accumulating(context, gemm);

  // Rounding errors grow with the length of a sum, so it is taken in runs where registers are to spare.
  constexpr int64_t kRun = 32;
  constexpr int64_t kMostRegisters = 32;
  if (c->scalar != Scalar::F32 || a.k() % kRun != 0 || registers > kMostRegisters) return add_terms(c, 0, a.k());
  const Buffer partial = local_buffer("partial", c->scalar, {registers});
  context.b.loop(0, a.k(), kRun, [&](const Expr& first) {
    for (int64_t i = 0; i < registers; ++i) context.b.store(partial, {i}, 0);
    add_terms(partial, first, kRun);
    for (int64_t i = 0; i < registers; ++i) context.b.store(c, {i}, load(c, {i}) + load(partial, {i}));
  });
}

// Only 8-bit floats are ever of another type than the instruction's. As f32 their low halves are zero.
Expr widened_for(const MatrixInstruction& instruction, const Expr& operand) {
  if (operand->type.scalar == instruction.operand) return operand;
  const int lanes = operand->type.lanes;
  const Expr bits = bitcast({Scalar::U32, lanes}, cast(Scalar::F32, operand));
  return bitcast({Scalar::BF16, lanes}, cast(Scalar::U16, apply(Op::ShiftRight, {bits, 16})));
}

void lower_wave_product(const TileLowering& context, const Gemm& gemm, const MatrixInstruction& instruction) {
  const Operand a = Operand::a(gemm);
  const Layout& layout = *gemm.c->layout;
  const Layout grid = layout.grid_of(instruction.c).value();
  const OperandAtoms atoms = operand_atoms(gemm, layout, context.target);
  const int64_t depth = atoms.a.shape()[1];
  const int64_t of_a = instruction.a.size(Axis::Register);
  const int64_t of_b = instruction.b.size(Axis::Register);
  const int64_t of_c = instruction.c.size(Axis::Register);
  std::optional<HeldOperand> rows;
  if (a.in_registers()) rows = already_held(context, a, operand_layout(atoms.a, grid, 0, a.k()));
  clear_unless_accumulating(context, gemm);
  for (int64_t k = 0; k < a.k(); k += depth) {
    if (!a.in_registers()) rows = fetch(context, a, operand_layout(atoms.a, grid, 0, depth), k);
    const HeldOperand columns = fetch(context, Operand::b(gemm), operand_layout(atoms.b, grid, 1, depth), k);
    for (int64_t step = 0; step < depth / instruction.k(); ++step) {
      for (int64_t first = 0; first < layout.size(Axis::Register); first += of_c) {
        const Shape at = layout.coordinates(Axis::Register, first);
        Expr left = widened_for(instruction, rows->at(at[0], a.in_registers() ? k : 0, of_a, step * of_a));
        Expr right = widened_for(instruction, columns.at(at[1], 0, of_b, step * of_b));
        if (instruction.swapped) std::swap(left, right);
        context.b.instruction(Opcode::Mma, {instruction.m(), instruction.n(), instruction.k(), left, right},
                              {load(context.registers.of(gemm.c), {first}, true, static_cast<int>(of_c))});
      }
    }
  }
}

// Shared-memory matrix descriptors for the pieces of one operand. Addresses and strides count units of 16 bytes.
class Descriptors {
 public:
  Descriptors(Builder& b, Operand operand, const Expr& own_outer)
      : operand_(std::move(operand)), own_outer_(own_outer) {
    constexpr int kAddressMask = 0x3FFFF;
    constexpr int64_t kRowsPerGroup = 8;
    const Buffer& buffer = operand_.region.buffer;
    const Layout& layout = *buffer->layout;
    const auto units_to = [&](int dim, int64_t distance) {
      Shape point(layout.rank(), 0);
      point[dim] = distance;
      return layout.index(Axis::Offset, point) * byte_size(buffer->scalar) / kUnitBytes;
    };
    const std::vector<Digit> digits = layout.digits(Axis::Offset);
    const Digit& slab = digits[0];
    const bool has_next_slab = !operand_.is_k_major() && slab.extent < layout.shape()[slab.dim];
    const int64_t leading = has_next_slab ? units_to(slab.dim, slab.extent) : 1;
    // 128-, 64- and 32-byte swizzles are modes 1, 2 and 3.
    const int64_t mode = 4 - std::countr_zero(static_cast<uint64_t>(layout.swizzle().chunks));
    high_ = constant(Scalar::I32, kRowsPerGroup * layout.swizzle().chunks + (mode << 30));
    const Expr address = apply(Op::And, {address_of(buffer, operand_.indices(own_outer_, 0)), kAddressMask});
    low_ = b.let("descriptor", apply(Op::ShiftRight, {address, 4}) + (leading << 16));
  }

  Expr at(int64_t outer, int64_t k) const {
    const Buffer& buffer = operand_.region.buffer;
    const Expr distance = element_offset(buffer, operand_.indices(own_outer_ + outer, k)) -
                          element_offset(buffer, operand_.indices(own_outer_, 0));
    return bitcast(Scalar::U64, concat({low_ + distance * byte_size(buffer->scalar) / kUnitBytes, high_}));
  }

 private:
  static constexpr int64_t kUnitBytes = 16;

  Operand operand_;
  Expr own_outer_;
  Expr low_;
  Expr high_;
};

void lower_warpgroup_product(const TileLowering& context, const Gemm& gemm, const MatrixInstruction& instruction) {
  Builder& out = context.b;
  const Operand a = Operand::a(gemm);
  const Operand b = Operand::b(gemm);
  const Layout& layout = *gemm.c->layout;
  const Layout grid = layout.grid_of(instruction.c).value();
  const int registers = context.target.register_budget(context.kernel.threads, context.kernel.blocks_per_unit);
  const int64_t per_instruction =
      warpgroup_width(gemm, instruction, grid, registers) / instruction.n() * instruction.c.size(Axis::Register);
  // From the wave's index, so that descriptors stay in uniform registers.
  const Expr group = context.team.wave() / (instruction.threads() / context.team.wave_size);
  const Exprs own = layout.coordinates(Axis::Thread, group * instruction.threads());

  Exprs fenced = {context.registers.whole(gemm.c)};
  std::optional<HeldOperand> held;
  std::optional<Descriptors> rows;
  if (a.in_registers()) {
    held = already_held(context, a, operand_layout(instruction.a, grid, 0, a.k()));
    fenced.push_back(context.registers.whole(a.region.buffer));
  } else {
    rows.emplace(out, a, own[0]);
  }
  const Descriptors columns(out, b, own[1]);
  const Expr accumulate = out.let("accumulate", gemm.accumulate);

  out.instruction(Opcode::WarpgroupFence, {}, fenced);
  for (int64_t k = 0; k < a.k(); k += instruction.k()) {
    for (int64_t first = 0; first < layout.size(Axis::Register); first += per_instruction) {
      const Shape at = layout.coordinates(Axis::Register, first);
      out.instruction(
          Opcode::WarpgroupMma,
          {zero(instruction.operand),
           held ? held->at(at[0], k, instruction.a.size(Axis::Register)) : rows->at(at[0], k), columns.at(at[1], k),
           k == 0 ? accumulate : Expr(true), !held && !a.is_k_major(), !b.is_k_major()},
          {load(context.registers.of(gemm.c), {first}, true, static_cast<int>(per_instruction))});
    }
  }
  out.instruction(Opcode::WarpgroupCommit);
  if (!gemm.async) out.instruction(Opcode::WarpgroupWait, {0}, {fenced[0]});
}

}  // namespace

void lower_gemm(const TileLowering& context, const Gemm& gemm) {
  if (gemm.instruction < 0) {
    lower_scalar_product(context, gemm);
  } else if (const auto& instruction = context.target.matrix_instructions[gemm.instruction];
             instruction.is_warpgroup()) {
    lower_warpgroup_product(context, gemm, instruction);
  } else {
    lower_wave_product(context, gemm, instruction);
  }
}

}  // namespace tile
