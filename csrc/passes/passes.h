// The passes, in the order that pipeline.cpp runs them. Each says what it leaves behind.
#pragma once

#include "ir/program.h"
#include "targets/target.h"

namespace tile {

// What a copy or a product reads from memory to find its regions, it reads once and beforehand.
void settle_origins(Kernel& kernel, const Target& target);
// No buffer is a view.
void resolve_views(Kernel& kernel, const Target& target);
// No statement jumps. Flags skip the rest of an iteration, and end a loop through its condition.
void lower_jumps(Kernel& kernel, const Target& target);
// For targets whose block is one thread: tiles become memory, and tile operations become loops around vectors.
void serialize_tiles(Kernel& kernel, const Target& target);

// A kernel that cannot tell how many threads it has gets more, if its fragments would not fit their registers.
void add_threads(Kernel& kernel, const Target& target);
// A fragment that scalar statements write is whole in every thread, or has moved to shared memory.
void replicate_fragments(Kernel& kernel, const Target& target);
// What no layout could serve, such as a scalar statement or a product's b, reads a shared copy of the fragment.
void share_fragments(Kernel& kernel, const Target& target);
// A loop over a large part of a fragment, chosen at run time, runs over all of the fragment and skips the rest.
void align_loops(Kernel& kernel, const Target& target);
// Every shared buffer has a layout, swizzled and contiguous along the same dimension as the memory it is copied from,
// or along K where products could not read it quickly otherwise.
void lay_out_shared(Kernel& kernel, const Target& target);
// Every product has an instruction, and every fragment and parallel loop a layout. Copies of fragments are loops now.
void infer_layouts(Kernel& kernel, const Target& target);
// Each thread holds all that its part of a loop, product or reduction needs; the rest goes through shared memory.
void convert_layouts(Kernel& kernel, const Target& target);
// Only products that the hardware runs in the background are asynchronous, and their waits have counts.
void count_gemm_waits(Kernel& kernel, const Target& target);
// A producer role feeds pipelined loops by bulk copies into rings of stages, and products overlap the next step.
void specialize_warps(Kernel& kernel, const Target& target);
// The remaining copies of pipelined loops are issued ahead by the threads that use them. All loops are serial.
void pipeline_loops(Kernel& kernel, const Target& target);
// Fragments that would be scattered over global memory pass through spare shared memory, a piece at a time.
void stage_stores(Kernel& kernel, const Target& target);
// Copies from shared memory to a write-only tensor are bulk copies where the copy engine can do them.
void select_bulk_stores(Kernel& kernel, const Target& target);
// Shared buffers have addresses, and those that are never live together overlap.
void plan_shared_memory(Kernel& kernel, const Target& target);
// Barriers, proxy fences and waits for bulk stores order every conflicting pair of accesses within a role.
void insert_barriers(Kernel& kernel, const Target& target);
// Announced loads are bulk copies where the copy engine can do them, and ordinary ones elsewhere.
void select_bulk_loads(Kernel& kernel, const Target& target);
// Roles fence what they hand to each other's matrix units, and ask only for registers that they can have.
void reconcile_roles(Kernel& kernel, const Target& target);
// Warpgroups that overlap products with exponentials issue their products in turn, so that one's run during the
// others' arithmetic.
void take_turns(Kernel& kernel, const Target& target);
// Tile operations become each thread's own statements, and fragments its registers.
void lower_tiles(Kernel& kernel, const Target& target);
// The kernel starts while its predecessor drains, and waits for it just before touching global memory.
// One with a grid barrier is launched cooperatively instead.
void overlap_launch(Kernel& kernel, const Target& target);
// Roles become branches on the wave's index, each with its own register budget.
void lower_roles(Kernel& kernel, const Target& target);
// Shared buffers are swizzled for the accesses that they really get, where the target says how its banks serve those.
void avoid_bank_conflicts(Kernel& kernel, const Target& target);

// Global accesses that cannot be proved inside their buffer are masked.
void guard_bounds(Kernel& kernel, const Target& target);
// Accesses have one index, the element's offset.
void flatten_indices(Kernel& kernel, const Target& target);
// Vectorized loops become operations on vectors, with the widest accesses that are provably legal.
void vectorize(Kernel& kernel, const Target& target);
// Short loops whose counter picks elements of a local buffer are written out, so that those can be registers.
void unroll_loops(Kernel& kernel, const Target& target);
// Stores that may be deferred, and merely move a vector from global memory, are asynchronous copies.
void select_async_copies(Kernel& kernel, const Target& target);
// No unused variable, empty loop, or branch or mask that is known.
void remove_dead_code(Kernel& kernel, const Target& target);
// The kernel lists its pointers and scalars.
void collect_parameters(Kernel& kernel, const Target& target);

}  // namespace tile
