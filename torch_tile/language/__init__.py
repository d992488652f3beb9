"""The kernel language, by convention imported as `T`. docs/language.md describes it."""

# Every name here is public.
# ruff: noqa: F401

from torch_tile.language import fp8, unavailable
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
from torch_tile.language.annotations import hint as _hint
from torch_tile.language.atomics import (
    atomic_add,
    atomic_addx2,
    atomic_addx4,
    atomic_load,
    atomic_max,
    atomic_min,
    atomic_or,
)
from torch_tile.language.copies import clear, copy, fill, im2col, transpose
from torch_tile.language.debugging import device_assert, print
from torch_tile.language.dtypes import NAMES as _DTYPE_NAMES
from torch_tile.language.dtypes import PAIR_TYPES as _PAIR_TYPES
from torch_tile.language.dtypes import DType
from torch_tile.language.errors import TraceError, UnsupportedError
from torch_tile.language.functions import macro, prim_func
from torch_tile.language.kernels import (
    Kernel,
    get_block_binding,
    get_block_bindings,
    get_block_extent,
    get_block_extents,
    get_thread_binding,
    get_thread_bindings,
    get_thread_extent,
    get_thread_extents,
    thread_binding,
)
from torch_tile.language.loops import (
    Parallel,
    Persistent,
    Pipelined,
    grid,
    index_to_coordinates,
    loop_break,
    parallel,
    serial,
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
from torch_tile.language.pairs import abs2, add2, fma2, max2, min2, mul2, sub2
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
    ieee_add,
    ieee_fdiv,
    ieee_fmaf,
    ieee_frcp,
    ieee_frsqrt,
    ieee_fsqrt,
    ieee_mul,
    ieee_sub,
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
from torch_tile.language.tensors import (
    FragmentBuffer,
    LocalBuffer,
    Ref,
    SharedBuffer,
    StridedTensor,
    Tensor,
    const,
    dynamic,
    empty,
    make_tensor,
    ptr,
)
from torch_tile.language.values import Value, if_then_else
from torch_tile.language.warps import (
    all_sync,
    any_sync,
    ballot,
    ballot_sync,
    get_lane_idx,
    get_warp_group_idx,
    get_warp_idx,
    match_all_sync,
    match_any_sync,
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
    tvm_warp_shuffle,
    warp_reduce_bitand,
    warp_reduce_bitor,
    warp_reduce_max,
    warp_reduce_min,
    warp_reduce_sum,
    ws,
)

globals().update({name: DType(name) for name in _DTYPE_NAMES})
float16x2, bfloat16x2, float32x2 = _PAIR_TYPES

# Other spellings.
dtype, Buffer, PrimExpr, symbolic, inline = DType, Tensor, Value, dynamic, macro
Serial, Unroll, Vectorized = serial, unroll, vectorized
cdiv, c2d_im2col, wgmma_gemm, sync_global, get_warp_idx_sync = ceildiv, im2col, gemm, sync_grid, get_warp_idx
__exp, __exp10, __log, __log2, __log10, __sin, __cos, __tan = exp, exp10, log, log2, log10, sin, cos, tan
__ffs, __ldg = ffs, likely
# A copy is complete by the next statement, so there is nothing to commit or wait for.
async_copy, ptx_commit_group, ptx_wait_group = copy, _hint, _hint

assume = annotate_l2_hit_ratio = annotate_min_blocks_per_sm = fence_proxy_async = pdl_sync = pdl_trigger = _hint
set_max_nreg = inc_max_nreg = dec_max_nreg = no_set_max_nreg = disable_warp_group_reg_alloc = _hint
annotate_producer_reg_dealloc = annotate_consumer_reg_alloc = _hint

__getattr__ = unavailable.lookup
