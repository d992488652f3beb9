"""TileLang's names that torch_tile does not have, and why. Using one is an error that says so."""

import re
from typing import Any, NoReturn

from torch_tile.language.errors import unsupported

_REASONS = {
    "it embeds C source or PTX, which is out of scope": (
        r"call_(pure_)?extern|import_source|CUDASourceCodeKernel|ptx_\w+|mma_(fill|store\w*)|tma_load|create_barriers"
        r"|(?!\w*tcgen05)\w+_descriptor\w*|alloc_wgmma_desc|wgmma_mma|WGMMA\w+|TensorCoreIntrin\w+"
        r"|get_(ldmatrix_offset|mma_micro_size|swizzle_layout)|make_mma_swizzle_layout|validate_gemm_ab_dtypes"
    ),
    "it belongs to TVM, which is out of scope": (
        r"tvm_\w+|call_\w+|TVM\w+|anylist_\w+|\w+_profile_intrinsic|block|sblock_attr|axis|init|where|arg|target"
        r"|buffer(_decl|_var)?|decl_buffer|env_thread|func_(name|ret)|ret|let|bind|var|iter_var|undef|void"
        r"|(get|has)_let_value|get_tvm_dtype|vector(combine|high|low)|vscale|get_active_lane_mask|index_map"
        r"|q_multiply_shift\w*|lookup_param|llvm_\w+|type_annotation|handle_add_byte_offset|ignore_loop_partition"
        r"|block_name_suffix_context|\w+Frame|JITFunc|Any|AnyDType|Assert|Call|CallEffectKind|CommReducer|Div|If|Then"
        r"|Else|While|IterVar|Let|ProducerLoad|Ptr|Range|Reduce|StringImm"
    ),
    "2:4 sparsity is out of scope": r"(wgmma_|tcgen05_)?gemm_sp\w*|\w*SparseTensorCore\w+",
    "it is only for Blackwell, which is out of scope": (
        r"\w*(tcgen05|TCGEN05)\w*|\w*tmem|clc_\w+|\w*blockscaled\w*|tma_load_2sm|tma_(gather|scatter)4\w*"
        r"|float6_\w+|(is_)?float4_e2m1_unpacked|is_f8f6f4_family|is_float4(_e2m1fn)?"
    ),
    "neither PyTorch nor any target has this dtype": r"float8_(e3m4|e4m3b11fnuz)\w*",
}


def lookup(name: str) -> Any:
    """A stand-in that fails when it is called, so that a kernel may mention the name in code that is never traced."""
    reason = next((reason for reason, names in _REASONS.items() if re.fullmatch(names, name)), None)
    if reason is None:
        raise AttributeError(f"torch_tile.language has no name {name!r}")

    def refuse(*arguments: Any, **options: Any) -> NoReturn:
        unsupported(f"T.{name} is not supported: {reason}")

    return refuse
