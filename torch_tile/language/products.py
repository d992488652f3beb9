"""Matrix products."""

from enum import IntEnum
from typing import Any

from torch_tile.language.buffers import Element, Slice, as_slice, on_chip_buffer
from torch_tile.language.copies import copy, staged
from torch_tile.language.dtypes import INT32, DType
from torch_tile.language.errors import fail, here, unsupported
from torch_tile.language.trace import emit
from torch_tile.language.values import as_condition, convert


class GemmWarpPolicy(IntEnum):
    """A hint. The compiler splits each product among warps to suit the operations around it."""

    Square = 0
    FullRow = 1
    FullCol = 2


def _matrix_extents(operand: Slice) -> list[int]:
    extents = operand.constant_extents("T.gemm")
    if len(operand.spanned) > 2 or len(extents) < 2:
        fail(f"T.gemm takes matrices, not {operand}")
    return extents[-2:] if all(extent == 1 for extent in extents[:-2]) else [*map(int, operand.spanned_extents), 1][:2]


def _is_whole_fragment(operand: Slice) -> bool:
    return operand.buffer.space == "fragment" and operand.is_whole and len(operand.extents) == 2


def _factor(given: Any) -> Slice:
    """The operand where and how the IR's product wants it."""
    operand = as_slice(given, "T.gemm")
    if isinstance(given, Element) and len(given.indices) >= 2:
        fail(f"T.gemm needs the extents of {given.buffer.name}. Pass the buffer or a slice of it")
    extents, buffer = _matrix_extents(operand), operand.buffer
    if buffer.space == "local":
        fail(f"T.gemm: {buffer.name} is each thread's own. Use a fragment or shared memory")
    in_place = (buffer.space == "shared" and operand.extents[-2:] == extents) or _is_whole_fragment(operand)
    if in_place and buffer.is_plain:
        return operand
    dtype = DType("bfloat16" if buffer.dtype.is_float else "int8") if buffer.dtype.is_encoded else buffer.dtype
    return as_slice(staged(operand, "shared", dtype, extents), "T.gemm")


def gemm(
    A: Any,
    B: Any,
    C: Any,
    transpose_A: bool = False,
    transpose_B: bool = False,
    policy: GemmWarpPolicy = GemmWarpPolicy.Square,
    clear_accum: Any = False,
    k_pack: int = 1,
    mbar: Any = None,
    annotations: Any = None,
    *,
    wg_wait: int = 0,
) -> None:
    """C += op(A) @ op(B), or with `clear_accum`, C = op(A) @ op(B)."""
    if mbar is not None:
        unsupported("T.gemm's mbar is only for Blackwell, which is out of scope")
    a, b, result = _factor(A), _factor(B), as_slice(C, "T.gemm")
    accumulate = ~as_condition(clear_accum)
    if _is_whole_fragment(result):
        sums = result.buffer
    elif accumulate.constant is False:
        sums = on_chip_buffer(result.buffer.name, "fragment", _matrix_extents(result), result.dtype)
    else:
        sums = staged(result, "fragment", result.dtype, _matrix_extents(result))
    flags = bool(transpose_A), bool(transpose_B)
    tf32 = a.buffer.storage.scalar == "f32"
    emit().gemm(here(), a.region("T.gemm"), b.region("T.gemm"), sums.storage, *flags, accumulate, tf32)
    if sums is not result.buffer:
        copy(sums, result)


def wait_wgmma(id: int = 0) -> None:
    """Every product's result is ready for the next statement, so there is nothing to wait for."""


def dp4a(A: Any, B: Any, C: Any) -> None:
    """Adds to C the dot product of the four bytes from A on and the four from B on."""
    a, b, c = (as_slice(operand, "T.dp4a") for operand in (A, B, C))
    total = c.buffer.load(c.origin)
    for lane in range(4):
        x, y = (convert(side.buffer.load([*side.origin[:-1], side.origin[-1] + lane]), INT32) for side in (a, b))
        total = total + x * y
    c.buffer.store(c.origin, total)
