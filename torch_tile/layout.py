"""Layouts for `T.annotate_layout`. The compiler swizzles shared memory itself, so those for it are only hints."""

from typing import Any

from torch_tile.language.annotations import Fragment, Layout
from torch_tile.language.buffers import Buffer
from torch_tile.language.errors import unsupported


def make_linear_layout(buffer: Any) -> Layout:
    return Layout(buffer.shape, lambda *indices: indices)


def make_swizzled_layout(buffer: Any, *options: Any, **named_options: Any) -> Layout:
    if isinstance(buffer, Buffer) and buffer.space == "global":
        unsupported(f"{buffer.name} is a global tensor, and only shared buffers are swizzled")
    return make_linear_layout(buffer)


def make_gemm_fragment_8x8() -> Fragment:
    return Fragment((8, 8))


def make_fully_replicated_layout_fragment(buffer: Any, threads: int) -> Fragment:
    return Fragment(buffer.shape)


make_gemm_fragment_8x8_transposed = make_gemm_fragment_8x8
make_volta_swizzled_layout = make_wgmma_swizzled_layout = make_full_bank_swizzled_layout = make_swizzled_layout
make_half_bank_swizzled_layout = make_quarter_bank_swizzled_layout = make_swizzled_layout

__all__ = [
    "Fragment",
    "Layout",
    "make_full_bank_swizzled_layout",
    "make_fully_replicated_layout_fragment",
    "make_gemm_fragment_8x8",
    "make_gemm_fragment_8x8_transposed",
    "make_half_bank_swizzled_layout",
    "make_linear_layout",
    "make_quarter_bank_swizzled_layout",
    "make_swizzled_layout",
    "make_volta_swizzled_layout",
    "make_wgmma_swizzled_layout",
]
