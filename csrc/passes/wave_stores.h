// Bulk stores that each wave makes of its own part of a shared tile.
#pragma once

#include "passes/team.h"

namespace tile {

// Whether the store is an atomic update that the copy engine can make.
bool is_bulk_sum(const Store& store);

// `copy` takes a shared tile to global memory, and a loop with `layout` has filled the tile.
bool can_store_by_wave(const Copy& copy, const Layout& layout, const Team& team, bool adds);

// Issues the copies as one group.
void store_by_wave(Builder& b, Kernel& kernel, const std::vector<Copy>& copies, const Layout& layout, const Team& team,
                   bool adds);

// BulkWait, by the lane of each wave that issues its stores.
Stmt await_wave_stores(int64_t pending, bool reads_only, Location where);

}  // namespace tile
