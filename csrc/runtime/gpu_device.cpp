#include "runtime/gpu_device.h"

namespace tile {

std::array<uint32_t, 3> gpu::checked_grid(const Kernel& kernel, const BoundKernel& bound, int64_t most_along_x) {
  constexpr int64_t kMostAcross = 65535;
  std::array<uint32_t, 3> grid = {};
  for (size_t dim = 0; dim < grid.size(); ++dim) {
    const int64_t most = dim == 0 ? most_along_x : kMostAcross;
    if (bound.grid[dim] > most) {
      fail("kernel {} has {} blocks along dimension {} of its grid, but the GPU allows {}", kernel.name,
           bound.grid[dim], dim, most);
    }
    grid[dim] = bound.grid[dim];
  }
  return grid;
}

std::unique_ptr<Replay> make_replay(std::span<const Launch* const> launches) {
  const auto* first = launches.empty() ? nullptr : dynamic_cast<const gpu::ReplayableLaunch*>(launches.front());
  return first != nullptr ? first->make_replay(launches) : nullptr;
}

}  // namespace tile
