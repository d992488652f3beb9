// The statements that replace all of a shared tile from global memory, which a pipeline can run ahead of time.
#pragma once

#include <vector>

#include "ir/stmt.h"

namespace tile {

// Whether two regions of one buffer surely share no element.
bool are_apart(const Region& a, const Region& b);

// The positions, from `first` on, of blocking copies that each fill a part of one tile, and together all of it.
// Nothing between them touches the tile. Empty if there are none such.
std::vector<size_t> filling_copies(const Block& block, size_t first);

// The store of a parallel loop that only gathers global elements into all of a tile, or null.
const Store* gathering_store(const Stmt& stmt);

// Whether this is a copy or a gather that a pipeline has moved ahead, and waits for by itself.
bool is_prefetch(const Stmt& stmt);

}  // namespace tile
