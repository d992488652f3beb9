"""TileLang's names that torch_tile does not have, and why. Using one is an error that says so."""

import re
from typing import Any, NoReturn

from torch_tile.language.errors import unsupported

_REASONS = {
    "it embeds C source or PTX, which is out of scope": (
        r"call_(pure_)?extern|import_source|CUDASourceCodeKernel|ptx_\w+|access_ptr|address_of|mma_(fill|store)"
    ),
    "it belongs to TVM, which is out of scope": (
        r"tvm_\w+|call_\w+|attr|comm_reducer|s?block(_attr)?|axis|reads|writes|match_buffer|decl_buffer|handle"
    ),
    "2:4 sparsity is out of scope": r"(wgmma_|tcgen05_)?gemm_sp\w*",
    "it is only for Blackwell, which is out of scope": (
        r"\w*tcgen05\w*|\w*tmem|clc_\w+|\w*blockscaled\w*|tma_load_2sm|tma_(gather|scatter)4\w*|(ld|st)g256"
    ),
    "warps cannot signal each other by hand. T.Pipelined with T.copy specialises them where it helps": (
        r"ws_op|WS\w+|WarpSpecialize|annotate_ws_schedule|alloc_(cluster_)?barrier|m?barrier_\w+|tma_\w+"
        r"|named_barrier_arrive|cp_async_barrier_noinc|warpgroup_\w+|\w+_descriptor\w*|alloc_wgmma_desc"
    ),
    "clusters of blocks are not part of the language": r"ClusterKernel|cluster_\w+|copy_cluster|block_rank_in_cluster",
    "it is not implemented": (
        r"atomic_store|activemask|(ld|st)[gs](32|64|128)|make_tensor_from_addr"
        r"|\w+TileScheduler|meta_class|(u?int|b?float)\w+x\d+|__fns"
    ),
}


def lookup(name: str) -> Any:
    """A stand-in that fails when it is called, so that a kernel may mention the name in code that is never traced."""
    reason = next((reason for reason, names in _REASONS.items() if re.fullmatch(names, name)), None)
    if reason is None:
        raise AttributeError(f"torch_tile.language has no name {name!r}")

    def refuse(*arguments: Any, **options: Any) -> NoReturn:
        unsupported(f"T.{name} is not supported: {reason}")

    return refuse
