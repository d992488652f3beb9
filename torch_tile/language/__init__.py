"""The kernel language, by convention imported as `T`. docs/language.md describes it."""

# Every name here is public.
# ruff: noqa: F401

import operator as _operator

from torch_tile.language import fp8, unavailable
from torch_tile.language import scalars as _scalars
from torch_tile.language import values as _values
from torch_tile.language import vectors as _vectors
from torch_tile.language.annotations import (
    Fragment,
    Layout,
    annotate_compile_flags,
    annotate_layout,
    annotate_pass_configs,
    annotate_restrict_buffers,
    annotate_safe_value,
    use_swizzle,
)
from torch_tile.language.annotations import ScheduleHint as _ScheduleHint
from torch_tile.language.annotations import hint as _hint
from torch_tile.language.annotations import labelled as _labelled
from torch_tile.language.atomics import (
    atomic_add,
    atomic_addx2,
    atomic_addx4,
    atomic_load,
    atomic_max,
    atomic_min,
    atomic_or,
    atomic_store,
)
from torch_tile.language.barriers import (
    alloc_barrier,
    annotate_consumer_reg_alloc,
    annotate_producer_reg_dealloc,
    block_rank_in_cluster,
    cluster_sync,
    copy_cluster,
    mbarrier_arrive,
    mbarrier_arrive_expect_tx,
    mbarrier_wait_parity,
    set_max_nreg,
    tma_copy,
)
from torch_tile.language.copies import clear, copy, fill, im2col, transpose
from torch_tile.language.debugging import device_assert, print
from torch_tile.language.dtypes import NAMES as _DTYPE_NAMES
from torch_tile.language.dtypes import DType
from torch_tile.language.errors import TraceError, UnsupportedError
from torch_tile.language.functions import macro, prim_func
from torch_tile.language.kernels import (
    ClusterKernel,
    Kernel,
    get_block_binding,
    get_block_bindings,
    get_block_extent,
    get_block_extents,
    get_thread_binding,
    get_thread_bindings,
    get_thread_extent,
    get_thread_extents,
    launch_thread,
    thread_binding,
)
from torch_tile.language.loops import (
    Parallel,
    Persistent,
    Pipelined,
    continue_loop,
    grid,
    index_to_coordinates,
    loop_break,
    parallel,
    serial,
    thread_return,
    unroll,
    vectorized,
)
from torch_tile.language.memory import (
    alloc_buffer,
    alloc_fragment,
    alloc_global,
    alloc_local,
    alloc_shared,
    alloc_var,
    reshape,
    view,
)
from torch_tile.language.pointers import make_tensor, make_tensor_from_addr, ptr
from torch_tile.language.products import GemmWarpPolicy, dp4a, gemm, wait_wgmma
from torch_tile.language.program import PrimFunc
from torch_tile.language.random import rng_init, rng_rand, rng_rand_float
from torch_tile.language.reductions import (
    all_of,
    alloc_reducer,
    any_of,
    cummax,
    cumsum,
    finalize_reducer,
    reduce,
    reduce_absmax,
    reduce_abssum,
    reduce_bitand,
    reduce_bitor,
    reduce_bitxor,
    reduce_max,
    reduce_min,
    reduce_sum,
    reducer_init,
    reducer_update,
)
from torch_tile.language.rounding import (
    ieee_add,
    ieee_fdiv,
    ieee_fmaf,
    ieee_frcp,
    ieee_frsqrt,
    ieee_fsqrt,
    ieee_mul,
    ieee_sub,
)
from torch_tile.language.scalars import (
    And,
    Cast,
    Not,
    Or,
    Select,
    abs,
    acos,
    acosh,
    align_up,
    asin,
    asinh,
    atan,
    atan2,
    atanh,
    bitwise_and,
    bitwise_not,
    bitwise_or,
    bitwise_xor,
    cast,
    ceil,
    ceildiv,
    clamp,
    clz,
    copysign,
    cos,
    cosh,
    erf,
    erfc,
    evaluate,
    exp,
    exp2,
    exp10,
    expm1,
    fast_rcp,
    ffs,
    floor,
    floordiv,
    floormod,
    fma,
    fmod,
    hypot,
    infinity,
    isfinite,
    isinf,
    isnan,
    ldexp,
    likely,
    log,
    log1p,
    log2,
    log10,
    max,
    max_value,
    min,
    min_value,
    nearbyint,
    nextafter,
    popcount,
    pow,
    reinterpret,
    round,
    rsqrt,
    shift_left,
    shift_right,
    sigmoid,
    sin,
    sinh,
    sqrt,
    tan,
    tanh,
    trunc,
    truncdiv,
    truncmod,
)
from torch_tile.language.schedulers import BaseTileScheduler, PersistentTileScheduler, meta_class
from torch_tile.language.tensors import (
    FragmentBuffer,
    LocalBuffer,
    Ref,
    SharedBuffer,
    StridedTensor,
    Tensor,
    Var,
    const,
    dynamic,
    empty,
)
from torch_tile.language.tvm_script import (
    BufferLoad,
    IntImm,
    attr,
    buffer_store,
    comm_reducer,
    isnullptr,
    tvm_storage_sync,
    tvm_thread_allreduce,
    tvm_warp_shuffle,
    tvm_warp_shuffle_down,
    tvm_warp_shuffle_up,
)
from torch_tile.language.values import Value
from torch_tile.language.vectors import (
    Broadcast,
    Ramp,
    Shuffle,
    abs2,
    access_ptr,
    add2,
    extract_lane,
    fma2,
    max2,
    min2,
    mul2,
    ptx_cp_async,
    sub2,
)
from torch_tile.language.warps import (
    activemask,
    all_sync,
    any_sync,
    ballot,
    ballot_sync,
    get_lane_idx,
    get_warp_group_idx,
    get_warp_idx,
    match_all_sync,
    match_any_sync,
    named_barrier_arrive,
    shfl_down,
    shfl_sync,
    shfl_up,
    shfl_xor,
    shuffle_elect,
    sync_grid,
    sync_threads,
    sync_warp,
    syncthreads_and,
    syncthreads_count,
    syncthreads_or,
    warp_reduce_bitand,
    warp_reduce_bitor,
    warp_reduce_max,
    warp_reduce_min,
    warp_reduce_sum,
    ws,
)

globals().update({name: DType(name) for name in _DTYPE_NAMES})
if_then_else = _vectors.lanewise(_values.if_then_else)
ldg32, ldg64, ldg128, ldg256 = (_vectors.wide_load("global", bits) for bits in (32, 64, 128, 256))
stg32, stg64, stg128, stg256 = (_vectors.wide_store("global", bits) for bits in (32, 64, 128, 256))
lds32, lds64, lds128 = (_vectors.wide_load("shared", bits) for bits in (32, 64, 128))
sts32, sts64, sts128 = (_vectors.wide_store("shared", bits) for bits in (32, 64, 128))

# Other spellings.
dtype, Buffer, PrimExpr, symbolic, inline = DType, Tensor, Value, dynamic, macro
Serial, Unroll, Vectorized, WarpSpecialize, break_loop = serial, unroll, vectorized, ws, loop_break
cdiv, c2d_im2col, wgmma_gemm, sync_global, get_warp_idx_sync = ceildiv, im2col, gemm, sync_grid, get_warp_idx
__exp, __exp10, __log, __log2, __log10, __sin, __cos, __tan = exp, exp10, log, log2, log10, sin, cos, tan
__ffs, __fns, __ldg, fabs, address_of = ffs, _scalars.fns, _scalars.ldg, abs, access_ptr
alloc_cluster_barrier, barrier_wait, cluster_wait = alloc_barrier, mbarrier_wait_parity, cluster_sync
barrier_arrive = ptx_arrive_barrier = ptx_arrive_cluster_barrier = cp_async_barrier_noinc = mbarrier_arrive
ptx_arrive_barrier_expect_tx = mbarrier_arrive_expect_tx
inc_max_nreg = dec_max_nreg = set_max_nreg

# TVM's.
handle, match_buffer, allocate, sblock_alloc_buffer = ptr, make_tensor, alloc_buffer, alloc_buffer
SizeVar = Var
FloatImm, broadcast, ramp, meta_var, tvm_warp_activemask = IntImm, Broadcast, Ramp, likely, activemask
Add, Sub, Mul, Mod, FloorDiv, FloorMod = _operator.add, _operator.sub, _operator.mul, truncmod, floordiv, floormod
EQ, NE, LT, LE, GT, GE = _operator.eq, _operator.ne, _operator.lt, _operator.le, _operator.gt, _operator.ge
Min, Max = min, max

# Copies and products are complete by the next statement, so there is nothing to commit, count, fence or wait for.
async_copy = copy
ptx_commit_group = ptx_wait_group = tma_store_arrive = tma_store_wait = mbarrier_expect_tx = _hint
warpgroup_arrive = warpgroup_commit_batch = warpgroup_wait = warpgroup_fence_operand = _hint
fence_proxy_async = ptx_fence_barrier_init = _hint
# A block arrives when it waits.
cluster_arrive = cluster_arrive_relaxed = _hint

assume = annotate_l2_hit_ratio = annotate_min_blocks_per_sm = pdl_sync = pdl_trigger = _hint
no_set_max_nreg = disable_warp_group_reg_alloc = annotate_ws_schedule = reads = writes = func_attr = _hint
WSID = WSInstr = WSOpRef = WSPipeline = WSRole = WSSchedule = WSScope = WSSync = WSSyncKind = _ScheduleHint()
ws_op = sblock = _labelled

__getattr__ = unavailable.lookup
