"""Arithmetic on packed pairs. An operand is a pair or a slice of two elements."""

from collections.abc import Callable
from typing import Any

from torch_tile.language.buffers import Slice, same_sizes
from torch_tile.language.errors import fail
from torch_tile.language.trace import snapshot
from torch_tile.language.values import Pair, apply, as_index


def _as_pair(operand: Any) -> Pair:
    if isinstance(operand, Slice) and same_sizes(operand.spanned_extents, [2]):
        return Pair(*(snapshot(operand.buffer.load(operand.at([as_index(lane)]))) for lane in (0, 1)))
    if not isinstance(operand, Pair):
        fail(f"expected a packed pair or a slice of two elements, not {operand!r}", TypeError)
    return operand


def _lanewise(op: str) -> Callable[..., Pair]:
    def function(*operands: Any) -> Pair:
        pairs = [_as_pair(operand) for operand in operands]
        dtypes = {pair.low.dtype for pair in pairs}
        if len(dtypes) != 1 or not pairs[0].low.dtype.is_float:
            fail(f"T.{op}2 takes pairs of one floating-point type, not of {sorted(dtypes)}")
        return Pair(*(apply(op, *halves) for halves in zip(*pairs, strict=True)))

    return function


add2, sub2, mul2, fma2, max2, min2, abs2 = map(_lanewise, ("add", "sub", "mul", "fma", "max", "min", "abs"))
