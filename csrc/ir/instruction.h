// Machine instructions. Each line below gives "outputs <- inputs". An output is a Load of a local buffer at a constant
// index, naming the registers written. Inputs in CAPITALS are constants. Addresses come from AddressOf.
//
// An instruction of a wave needs all its lanes, unless it is given `members`: a u32 with a bit for each of the 32 lanes
// around the one that runs it. Just those must then run it together.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

namespace tile {

enum class Opcode : uint8_t {
  // <- id, THREADS. Orders memory among the THREADS threads that name id. Barrier 0 is the whole block's.
  Barrier,
  // <- id, THREADS. Counts among the THREADS threads of that barrier, but goes on without them.
  BarrierArrive,
  // <- [members]. Orders memory among the lanes of a wave.
  WaveBarrier,
  // <- ORDERS_MEMORY. All threads of the cluster. Without ORDERS_MEMORY it publishes only what MbarrierInitFence
  // covers.
  ClusterBarrier,
  // Orders memory among all threads of the grid, which must fit on the device at once.
  GridBarrier,

  // value <- value, MASK. Each lane gets the scalar of lane (its own ^ MASK).
  ShuffleXor,
  // value <- value, i32 lane, [members]. Each lane gets the scalar of the lane that it names, modulo the size of a
  // wave.
  Shuffle,
  // u64 <- bool, [members]. A bit for each lane of the wave, the first lowest.
  Ballot,
  // u64 <- . A bit for each lane that runs this together with this one.
  ActiveLanes,
  // value <- shared address, rank. Reads a scalar in another block of the cluster.
  LoadPeer,
  // <- shared address, rank, value. Writes a scalar there.
  StorePeer,
  // Makes this thread's StorePeers precede whatever follows an arrival that it makes, or is ordered before.
  PeerFence,

  // c <- M, N, K, a, b. c += a * b over one wave: mma.sync (row.col) or MFMA, chosen by shape and operand type.
  // Operands are vectors of elements in the vendor's register order.
  Mma,
  // 2, 4 or 8 16-bit elements <- shared address, TRANSPOSED. ldmatrix.
  LoadMatrix,
  // <- shared address, 2, 4 or 8 16-bit elements, TRANSPOSED. stmatrix.
  StoreMatrix,

  // <- shared address, global address, BYTES, valid. cp.async; writes zeros and reads nothing unless valid.
  CopyAsync,
  CopyAsyncCommit,
  // <- PENDING. Waits for all but this thread's newest PENDING groups.
  CopyAsyncWait,

  MbarrierInit,  // <- address, COUNT
  MbarrierInitFence,
  MbarrierArrive,      // <- address
  MbarrierArrivePeer,  // <- address, rank. At the same address in that block of the cluster
  MbarrierExpect,      // <- address, BYTES. Arrives, and expects BYTES more
  MbarrierExpectOnly,  // <- address, BYTES. The same without arriving
  MbarrierWait,        // <- address, parity. Until the phase of that parity has ended

  // MAP indexes Kernel::tensor_maps. Coordinates are i32, innermost first.
  PrefetchTensorMap,  // <- MAP
  BulkPrefetch,       // <- MAP, coordinates... Into the cache, so it reads nothing that the kernel could see
  BulkLoad,           // <- MAP, shared address, mbarrier address, MULTICAST_MASK (0 for none), coordinates...
  BulkStore,          // <- MAP, shared address, coordinates...
  BulkAdd,            // likewise, but adds f32 elements atomically
  BulkCommit,
  // <- PENDING, READS_ONLY. All but the newest PENDING groups are done, or with READS_ONLY have read their source.
  BulkWait,
  // Makes this thread's ordinary shared-memory accesses precede later bulk copies and warpgroup products.
  AsyncProxyFence,

  // accumulators... <- . The outputs keep their values; naming them pins their other uses to the right side.
  WarpgroupFence,
  // c <- ELEMENT, a, b, accumulate, A_MN_MAJOR, B_MN_MAJOR. wgmma of 64 x (2 * c's lanes) x 32 bytes. ELEMENT is a zero
  // of the operand type; b is a u64 descriptor; a is one too, or a vector of elements.
  WarpgroupMma,
  WarpgroupCommit,
  // accumulators... <- PENDING. The outputs are those whose results become readable.
  WarpgroupWait,
  // <- COUNT, INCREASE. setmaxnreg.
  SetRegisters,

  // <- scalars... Writes Instruction::text and the values as a line of standard output.
  Print,
  // <- scalars... Stops the kernel and fails the call, with such a line as the reason.
  Abort,

  // Programmatic dependent launch. Global memory is off limits until AwaitPredecessor.
  AwaitPredecessor,
  ReleaseSuccessor,

  // <- global address, i64 value. A release store at device scope.
  Signal,
  // <- global address, i64 value. Spins with acquire loads until the word holds the value, then zeroes it. The word may
  // start undefined: the value is Program::nonce. The signalling block must not have a higher index than this one.
  AwaitSignal,
};

std::string_view name_of(Opcode opcode);
std::optional<Opcode> opcode_named(std::string_view name);

}  // namespace tile
