#include "ir/instruction.h"

#include <algorithm>
#include <array>

namespace tile {
namespace {

constexpr auto kNames = std::to_array<std::string_view>({"barrier",
                                                         "barrier_arrive",
                                                         "wave_barrier",
                                                         "cluster_barrier",
                                                         "grid_barrier",
                                                         "shuffle_xor",
                                                         "shuffle",
                                                         "ballot",
                                                         "active_lanes",
                                                         "load_peer",
                                                         "store_peer",
                                                         "peer_fence",
                                                         "mma",
                                                         "load_matrix",
                                                         "store_matrix",
                                                         "copy_async",
                                                         "copy_async_commit",
                                                         "copy_async_wait",
                                                         "mbarrier_init",
                                                         "mbarrier_init_fence",
                                                         "mbarrier_arrive",
                                                         "mbarrier_arrive_peer",
                                                         "mbarrier_expect",
                                                         "mbarrier_expect_only",
                                                         "mbarrier_wait",
                                                         "prefetch_tensor_map",
                                                         "bulk_prefetch",
                                                         "bulk_load",
                                                         "bulk_store",
                                                         "bulk_add",
                                                         "bulk_commit",
                                                         "bulk_wait",
                                                         "async_proxy_fence",
                                                         "warpgroup_fence",
                                                         "warpgroup_mma",
                                                         "warpgroup_commit",
                                                         "warpgroup_wait",
                                                         "set_registers",
                                                         "print",
                                                         "abort",
                                                         "await_predecessor",
                                                         "release_successor",
                                                         "signal",
                                                         "await_signal"});
static_assert(kNames.size() == static_cast<size_t>(Opcode::AwaitSignal) + 1);

}  // namespace

std::string_view name_of(Opcode opcode) { return kNames[static_cast<size_t>(opcode)]; }

std::optional<Opcode> opcode_named(std::string_view name) {
  const auto* const found = std::ranges::find(kNames, name);
  return found == kNames.end() ? std::nullopt : std::optional(static_cast<Opcode>(found - kNames.begin()));
}

}  // namespace tile
