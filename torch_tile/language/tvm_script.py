"""Spellings that TileLang inherits from TVM's script, in terms of the rest of the language."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from torch_tile.language import warps
from torch_tile.language.buffers import Element, new_variable, on_chip_buffer
from torch_tile.language.dtypes import DType
from torch_tile.language.errors import fail, unsupported
from torch_tile.language.kernels import get_thread_bindings, get_thread_extents
from torch_tile.language.loops import serial_nest
from torch_tile.language.trace import current_kernel, snapshot
from torch_tile.language.values import Value, as_value, if_then_else, is_scalar


@dataclass
class comm_reducer:
    """`combiner` takes the parts of one operand, then those of the other. `identity` has one value for each part."""

    combiner: Callable[..., Any]
    identity: Sequence[Any]

    def combine(self, first: Sequence[Value], second: Sequence[Value]) -> list[Value]:
        result = self.combiner(*first, *second)
        return [old.dtype(new) for old, new in zip(first, [result] if is_scalar(result) else result, strict=True)]


@contextmanager
def attr(node: Any, attr_key: str, value: Any) -> Iterator[None]:
    """Names the reducer of a `tvm_thread_allreduce`."""
    if attr_key != "reduce_scope" or not isinstance(node, comm_reducer):
        unsupported(f"the attribute {attr_key!r} belongs to TVM, which is out of scope")
    reducers = current_kernel().reducers
    reducers.append(node)
    yield
    reducers.pop()


def tvm_thread_allreduce(count: Any, *arguments: Any, dtype: Any = None) -> None:
    """Takes `count` values, a condition, `count` elements for the results, and the thread indices to reduce over."""
    if not current_kernel().reducers:
        fail('T.tvm_thread_allreduce belongs inside `with T.attr(T.comm_reducer(...), "reduce_scope", ...)`')
    reducer, parts = current_kernel().reducers[-1], int(count)
    condition, results, over = arguments[parts], arguments[parts + 1 : 2 * parts + 1], arguments[2 * parts + 1 :]
    indices, extents = get_thread_bindings(), get_thread_extents()
    if not all(isinstance(result, Element) for result in results) or not all(
        as_value(given).constant == 0 or any(as_value(given).same_as(index) for index in indices) for given in over
    ):
        fail("T.tvm_thread_allreduce stores into elements, and reduces over indices from T.get_thread_binding")
    dims = [dim for dim in range(3) if extents[dim] > 1 and any(indices[dim].same_as(as_value(i)) for i in over)]
    totals = [
        snapshot(if_then_else(condition, value, as_value(value).dtype(identity)))
        for value, identity in zip(arguments[:parts], reducer.identity, strict=True)
    ]
    if dims == [0] and warps.WARP % extents[0] == 0 and math.prod(extents) % warps.WARP == 0:
        for bit in range(extents[0].bit_length() - 1):
            totals = reducer.combine(totals, [warps.shfl_xor(total, 1 << bit) for total in totals])
    else:
        totals = _reduce_through_memory(reducer, totals, dims)
    for result, total in zip(results, totals, strict=True):
        result.buffer.store(result.indices, total)


def _reduce_through_memory(reducer: comm_reducer, values: list[Value], dims: list[int]) -> list[Value]:
    indices, extents = get_thread_bindings(), get_thread_extents()
    tiles = [on_chip_buffer("terms", "shared", extents[::-1], value.dtype) for value in values]
    for tile, value in zip(tiles, values, strict=True):
        tile.store(indices[::-1], value)
    totals = [new_variable("total", v.dtype, start) for v, start in zip(values, reducer.identity, strict=True)]
    with serial_nest([extents[dim] for dim in dims]) as position:
        other = [position[dims.index(dim)] if dim in dims else indices[dim] for dim in (2, 1, 0)]
        combined = [*map(snapshot, reducer.combine(totals, [tile.load(other) for tile in tiles]))]
        for total, value in zip(totals, combined, strict=True):
            total[0] = value
    return [*map(snapshot, totals)]


def tvm_storage_sync(storage_scope: str) -> None:
    {"warp": warps.sync_warp, "global": warps.sync_grid}.get(storage_scope, warps.sync_threads)()


def _shuffle(function: Callable[..., Value]) -> Callable[..., Value]:
    return lambda mask, value, lane, width, warp_size: function(value, lane, width, mask)


tvm_warp_shuffle, tvm_warp_shuffle_up, tvm_warp_shuffle_down = map(
    _shuffle, (warps.shfl_sync, warps.shfl_up, warps.shfl_down)
)


def IntImm(dtype: Any, value: Any) -> Value:
    result: Value = DType(dtype)(value)
    return result


def BufferLoad(buffer: Any, indices: Sequence[Any]) -> Any:
    return buffer[tuple(indices)]


def buffer_store(buffer: Any, value: Any, indices: Sequence[Any]) -> None:
    buffer[tuple(indices)] = value


def isnullptr(address: Any) -> Value:
    return as_value(address) == 0
