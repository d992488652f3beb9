// LoadMatrix and StoreMatrix move up to four 8x8 matrices of 16-bit elements. Each lane gives the address of one row,
// and holds two neighbouring elements of each matrix.
#include <numeric>

#include "passes/memory_access.h"
#include "passes/tile_lowering.h"

namespace tile {
namespace {

constexpr int64_t kSide = 8;
constexpr int64_t kRegistersPerMatrix = 2;
constexpr int64_t kMostMatrices = 4;

// The dimension along which a lane's two elements lie, if the layout is made of such matrices.
std::optional<int> paired_dim(const Layout& fragment) {
  for (const int dim : {1, 0}) {
    const Layout matrix({kSide, kSide},
                        {{Axis::Register, 2, dim, 1}, {Axis::Thread, 4, dim, 2}, {Axis::Thread, kSide, 1 - dim, 1}});
    if (fragment.grid_of(matrix)) return dim;
  }
  return std::nullopt;
}

}  // namespace

bool can_move_matrices(const TileLowering& context, Direction direction, const Layout& fragment, const Buffer& shared,
                       const Exprs& origin, const std::vector<int>& dims) {
  const bool offered = direction == Direction::Load ? context.target.load_matrix : context.target.store_matrix;
  if (!offered || byte_size(shared->scalar) != 2 || !paired_dim(fragment) || fragment.is_padded()) return false;
  if (dims[0] == Digit::kReplica || dims[1] == Digit::kReplica) return false;
  if (direction == Direction::Store && fragment.is_replicated()) return false;
  const std::optional<int> along = contiguous_dim(shared, dims);
  return along && shared->layout->run(Axis::Offset).extent % kSide == 0 && is_multiple(origin[*along], kSide);
}

void move_matrices(const TileLowering& context, Direction direction, const Buffer& fragment, const Buffer& shared,
                   const Exprs& origin, const std::vector<int>& dims) {
  const Layout& layout = *fragment->layout;
  const int along = contiguous_dim(shared, dims) == dims[0] ? 0 : 1;
  const bool transposed = paired_dim(layout) != along;
  const int64_t count = layout.size(Axis::Register);
  const int64_t matrices = std::gcd(count / kRegistersPerMatrix, kMostMatrices);
  const int64_t step = matrices * kRegistersPerMatrix;

  const Expr lane = context.team.lane();
  const int wave_size = context.team.wave_size;
  Exprs row = context.thread_coordinates(layout, context.team.thread() / wave_size * wave_size);
  row[1 - along] = row[1 - along] + lane % kSide;
  for (int64_t first = 0; first < count; first += step) {
    const Expr own_matrix = lane / kSide % matrices * kRegistersPerMatrix + first;
    const Exprs point = plus(row, layout.coordinates(Axis::Register, own_matrix));
    Exprs indices = origin;
    for (const int dim : {0, 1}) indices[dims[dim]] = indices[dims[dim]] + point[dim];
    const Expr registers = load(context.registers.of(fragment), {first}, true, static_cast<int>(step));
    if (direction == Direction::Load) {
      context.b.instruction(Opcode::LoadMatrix, {address_of(shared, indices), transposed}, {registers});
    } else {
      context.b.instruction(Opcode::StoreMatrix, {address_of(shared, indices), registers, transposed});
    }
  }
}

}  // namespace tile
