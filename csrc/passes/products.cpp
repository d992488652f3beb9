#include "passes/products.h"

#include <algorithm>
#include <numeric>
#include <tuple>

#include "passes/memory_access.h"

namespace tile {
namespace {

constexpr int64_t kRowsPerDescriptorGroup = 8;

Operand operand(const Region& region, bool k_first) {
  const int last = region.buffer->rank() - 1;
  return {region, k_first ? last : last - 1, k_first ? last - 1 : last};
}

// Each wave (or warpgroup) gets a block of instructions. Those left over repeat others' work.
Layout arrange(const Shape& instructions, int64_t groups, const MatrixInstruction& instruction, bool by_rows) {
  const auto merit = [&](int64_t down, int64_t across) {
    const int64_t loaded = instructions[0] / down * instruction.m() + instructions[1] / across * instruction.n();
    return std::tuple(down * across, by_rows ? down : 0, -loaded);
  };
  int64_t down = 1;
  int64_t across = 1;
  for (int64_t rows = 1; rows <= groups; ++rows) {
    if (groups % rows != 0 || instructions[0] % rows != 0) continue;
    const int64_t columns = std::gcd(groups / rows, instructions[1]);
    if (merit(rows, columns) > merit(down, across)) std::tie(down, across) = std::tie(rows, columns);
  }
  return Layout({1, 1}, {})
      .repeated(Axis::Register, instructions[1] / across, 1)
      .repeated(Axis::Register, instructions[0] / down, 0)
      .repeated(Axis::Thread, down, 0)
      .repeated(Axis::Thread, across, 1)
      .repeated(Axis::Thread, groups / (down * across), Digit::kReplica);
}

// Whether a shared-memory descriptor can describe every `width` x `depth` piece of the operand.
bool has_descriptor(const Operand& operand, int64_t width, int64_t depth) {
  const Layout& layout = *operand.region.buffer->layout;
  const std::vector<Digit> digits = layout.digits(Axis::Offset);
  const bool k_major = operand.is_k_major();
  const int along = k_major ? operand.k_dim : operand.outer_dim;
  const int down = k_major ? operand.outer_dim : operand.k_dim;
  if (layout.swizzle().chunks == 1 || digits.size() < 2 || digits[0].dim != along || digits[1].dim != down)
    return false;
  // A piece is whole slabs, or lies within one.
  const int64_t slab = digits[0].extent;
  const int64_t run = k_major ? depth : std::min(width, slab);
  return is_multiple(operand.region.origin[down], kRowsPerDescriptorGroup) &&
         is_multiple(operand.region.origin[along], run) && (k_major || (width % run == 0 && slab % run == 0));
}

// The most columns that one warpgroup instruction can cover, given how its smallest form is arranged.
int64_t widest_piece(const MatrixInstruction& instruction, const Layout& grid) {
  const Digit run = grid.run(Axis::Register);
  const int64_t available = run.dim == 1 ? run.extent : 1;
  int64_t count = std::min(available, instruction.widest_n / instruction.n());
  while (available % count != 0) --count;
  return count * instruction.n();
}

bool fits_warpgroup(const Gemm& gemm, const MatrixInstruction& instruction, const Layout& grid) {
  const Operand a = Operand::a(gemm);
  // Only 16-bit operands can be read along M or N.
  const bool is_k_major = (a.in_registers() || a.is_k_major()) && Operand::b(gemm).is_k_major();
  if (!is_k_major && byte_size(instruction.operand) != 2) return false;
  return !grid.is_replicated() && (a.in_registers() || has_descriptor(a, instruction.m(), instruction.k())) &&
         has_descriptor(Operand::b(gemm), widest_piece(instruction, grid), instruction.k());
}

// For scalar multiply-adds: each thread has as square a share as it can, in runs that load as vectors.
Layout scalar_accumulator(const Gemm& gemm, const Team& team, const Target& target) {
  const Shape shape = gemm.c->constant_shape();
  const auto merit = [&](int64_t across) {
    const int64_t rows = ceil_div(shape[0], team.threads / across);
    const int64_t columns = ceil_div(shape[1], across);
    return std::pair(-rows * columns, -rows - columns);
  };
  int64_t across = team.threads;
  for (int64_t candidate = team.threads; candidate >= 1; --candidate) {
    if (team.threads % candidate == 0 && merit(candidate) > merit(across)) across = candidate;
  }
  std::vector<Digit> digits;
  for (const int dim : {1, 0}) {
    const Operand side = dim == 0 ? Operand::a(gemm) : Operand::b(gemm);
    const int64_t threads = dim == 0 ? team.threads / across : across;
    const int64_t share = ceil_div(shape[dim], threads);
    const bool vectors = !side.in_registers() && !side.is_k_major();
    const int64_t run = vectors ? std::gcd(share, target.vector_bytes / byte_size(side.region.buffer->scalar)) : 1;
    digits.insert(digits.end(), {{Axis::Register, run, dim, 1},
                                 {Axis::Thread, threads, dim, run},
                                 {Axis::Register, share / run, dim, run * threads}});
  }
  return {shape, digits};
}

// Whether the instruction can take the operand, as it is or widened on its way into registers.
bool takes(const MatrixInstruction& instruction, const Gemm& gemm, const Target& target) {
  const Scalar a = gemm.a.buffer->scalar;
  const Scalar b = gemm.b.buffer->scalar;
  if (instruction.operand == a && instruction.operand == b) return true;
  const auto is_native = [&](const MatrixInstruction& other) {
    return other.operand == a && a == b && Operand::a(gemm).k() % other.k() == 0;
  };
  // Every 8-bit float is a normal bf16.
  return target.loads_operands_plainly() && is_float8(a) && is_float8(b) && instruction.operand == Scalar::BF16 &&
         std::ranges::none_of(target.matrix_instructions, is_native);
}

// An operand whose lanes each hold one run along K, dealt out again in runs of another length. Any order of K gives
// the product, if both operands have it.
Layout in_runs_of(const Layout& atom, int64_t run) {
  const int64_t own = atom.size(Axis::Register);
  const int64_t lanes = atom.shape()[1] / own;
  std::vector<Digit> digits = {{Axis::Register, run, 1, 1}, {Axis::Register, ceil_div(own, run), 1, run * lanes}};
  for (Digit digit : atom.digits(Axis::Thread)) {
    if (digit.dim == 1) digit.stride = digit.stride / own * run;
    digits.push_back(digit);
  }
  return {{atom.shape()[0], std::max(own, run) * lanes}, digits};
}

}  // namespace

Operand Operand::a(const Gemm& gemm) { return operand(gemm.a, gemm.transpose_a); }

Operand Operand::b(const Gemm& gemm) { return operand(gemm.b, !gemm.transpose_b); }

Exprs Operand::indices(const Expr& outer, const Expr& k) const {
  Exprs result = region.origin;
  result[outer_dim] = result[outer_dim] + outer;
  result[k_dim] = result[k_dim] + k;
  return result;
}

ProductChoice choose_product(const Gemm& gemm, const std::optional<Layout>& accumulator, const Team& team, bool by_rows,
                             const Target& target) {
  const Shape shape = gemm.c->constant_shape();
  for (size_t index = 0; index < target.matrix_instructions.size(); ++index) {
    const MatrixInstruction& instruction = target.matrix_instructions[index];
    const bool typed = takes(instruction, gemm, target) && instruction.accumulator == gemm.c->scalar &&
                       (gemm.tf32 || !instruction.tf32);
    const bool divides = shape[0] % instruction.m() == 0 && shape[1] % instruction.n() == 0 &&
                         Operand::a(gemm).k() % instruction.k() == 0;
    const bool staffed = team.threads % instruction.threads() == 0 && team.first % instruction.threads() == 0;
    if (!typed || !divides || !staffed) continue;
    const std::optional<Layout> grid =
        accumulator ? accumulator->grid_of(instruction.c)
                    : arrange({shape[0] / instruction.m(), shape[1] / instruction.n()},
                              team.threads / instruction.threads(), instruction, by_rows || instruction.is_warpgroup());
    if (!grid || grid->is_padded() || (instruction.is_warpgroup() && !fits_warpgroup(gemm, instruction, *grid)))
      continue;
    return {static_cast<int>(index), instruction.c.tiled(*grid)};
  }
  return {-1, accumulator ? *accumulator : scalar_accumulator(gemm, team, target)};
}

bool is_warpgroup_product(const Gemm& gemm, const Target& target) {
  return gemm.instruction >= 0 && target.matrix_instructions[gemm.instruction].is_warpgroup();
}

int64_t warpgroup_width(const Gemm& gemm, const MatrixInstruction& instruction, const Layout& grid, int registers) {
  // ptxas refuses an instruction that leaves fewer of the registers that the kernel starts with.
  constexpr int kOtherRegisters = 32;
  const int64_t widest = widest_piece(instruction, grid);
  const auto works = [&](int64_t width) {
    const int64_t held = instruction.m() * width / instruction.threads() * byte_size(instruction.accumulator) / 4;
    return widest % width == 0 && held + kOtherRegisters <= registers &&
           has_descriptor(Operand::b(gemm), width, instruction.k());
  };
  int64_t width = widest;
  while (width > instruction.n() && !works(width)) width -= instruction.n();
  return width;
}

Layout operand_layout(const Layout& atom, const Layout& grid, int side, int64_t depth) {
  return atom.repeated(Axis::Register, depth / atom.shape()[1], 1).tiled(grid.select({side, Digit::kReplica}));
}

OperandAtoms operand_atoms(const Gemm& gemm, const Layout& accumulator, const Target& target) {
  const MatrixInstruction& instruction = target.matrix_instructions[gemm.instruction];
  OperandAtoms natural = {instruction.a, instruction.b.select({1, 0})};
  if (!target.loads_operands_plainly()) return natural;
  // The longest runs that a load can fetch, or those that a already has in its registers.
  const Operand a = Operand::a(gemm);
  const Buffer& held = a.region.buffer;
  const Layout grid = accumulator.grid_of(instruction.c).value();
  for (int64_t run = target.vector_bytes / byte_size(held->scalar); run >= 1; run /= 2) {
    const Layout atom = in_runs_of(natural.a, run);
    if (a.k() % atom.shape()[1] != 0) continue;
    const bool is_free = !a.in_registers() || !held->layout || held->rank() != 2;
    const Indexing indexing = {a.k_dim == 1 ? std::vector{0, 1} : std::vector{1, 0}, {0, 0}};
    if (is_free || local_registers(operand_layout(atom, grid, 0, a.k()), *held->layout, indexing)) {
      return {atom, in_runs_of(natural.b, run)};
    }
  }
  return natural;
}

std::optional<Layout> register_operand_layout(const Gemm& gemm, const Layout& accumulator, const Target& target) {
  if (gemm.instruction < 0 || gemm.a.buffer->rank() != 2) return std::nullopt;
  const MatrixInstruction& instruction = target.matrix_instructions[gemm.instruction];
  const Layout layout = operand_layout(operand_atoms(gemm, accumulator, target).a, *accumulator.grid_of(instruction.c),
                                       0, Operand::a(gemm).k());
  return gemm.transpose_a ? layout.select({1, 0}) : layout;
}

}  // namespace tile
