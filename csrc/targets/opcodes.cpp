#include "targets/opcodes.h"

#include <algorithm>

namespace tile {

bool offers(const Target& target, Opcode opcode) {
  switch (opcode) {
    case Opcode::ClusterBarrier:
    case Opcode::LoadPeer:
    case Opcode::StorePeer:
    case Opcode::PeerFence:
    case Opcode::MbarrierArrivePeer: return target.max_cluster > 1;
    case Opcode::BarrierArrive:
    case Opcode::GridBarrier:
    case Opcode::Print: return target.vendor == Vendor::Nvidia;
    case Opcode::LoadMatrix: return target.load_matrix;
    case Opcode::StoreMatrix: return target.store_matrix;
    case Opcode::CopyAsync:
    case Opcode::CopyAsyncCommit:
    case Opcode::CopyAsyncWait: return target.async_copy;
    case Opcode::MbarrierInit:
    case Opcode::MbarrierInitFence:
    case Opcode::MbarrierArrive:
    case Opcode::MbarrierExpect:
    case Opcode::MbarrierExpectOnly:
    case Opcode::MbarrierWait:
    case Opcode::PrefetchTensorMap:
    case Opcode::BulkPrefetch:
    case Opcode::BulkLoad:
    case Opcode::BulkStore:
    case Opcode::BulkAdd:
    case Opcode::BulkCommit:
    case Opcode::BulkWait:
    case Opcode::AsyncProxyFence: return target.bulk_copy;
    case Opcode::WarpgroupFence:
    case Opcode::WarpgroupMma:
    case Opcode::WarpgroupCommit:
    case Opcode::WarpgroupWait:
      return std::ranges::any_of(target.matrix_instructions, &MatrixInstruction::is_warpgroup);
    case Opcode::SetRegisters: return target.movable_registers;
    case Opcode::AwaitPredecessor:
    case Opcode::ReleaseSuccessor: return target.dependent_launch;
    default: return true;
  }
}

}  // namespace tile
