"""Copies and fills."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from torch_tile import _C
from torch_tile.language import vectors
from torch_tile.language.buffers import Buffer, Element, Size, Slice, as_scalars, as_slice, on_chip_buffer, same_sizes
from torch_tile.language.dtypes import DType
from torch_tile.language.errors import fail, here
from torch_tile.language.loops import index_to_coordinates, points, serial_nest
from torch_tile.language.trace import emit, in_parallel, snapshot, when
from torch_tile.language.values import Value, as_condition, as_index, as_value, if_then_else, is_scalar, plain

_DISTANCE_FROM_REGISTERS = {"fragment": 0, "local": 0, "shared": 1, "global": 2}


def _spread(point: Element, other: Slice, operation: str) -> Slice:
    """A region from the point on, shaped like the other operand and laid on the point's last axes."""
    extents, rank = list(other.extents), len(point.indices)
    while len(extents) > rank and 1 in (constants := [plain(e) if isinstance(e, int) else None for e in extents]):
        del extents[constants.index(1)]
    if len(extents) > rank:
        fail(f"{operation}: {other} spans {len(extents)} axes, but {point.buffer.name} has {rank}")
    return Slice(point.buffer, point.indices, [1] * (rank - len(extents)) + extents)


def paired(source: Any, destination: Any, operation: str) -> tuple[Slice, Slice]:
    """Both operands as regions."""
    source, destination = as_scalars(source), as_scalars(destination)
    first, second = as_slice(source, operation), as_slice(destination, operation)
    if isinstance(source, Buffer) and isinstance(destination, Buffer):
        if not same_sizes(first.spanned_extents, second.spanned_extents):
            fail(f"{operation}: {source} and {destination} differ in shape")
    elif isinstance(source, Element):
        first = _spread(source, second, operation)
    elif isinstance(destination, Element):
        second = _spread(destination, first, operation)
    return first, second


def each_point(extents: list[Size], *buffers: Buffer) -> Any:
    """A loop over a tile. Where a thread's own array takes part, every thread runs all of it."""
    is_private = any(buffer.space == "local" for buffer in buffers) or in_parallel()
    return serial_nest(extents) if is_private else points(extents)


def pairwise(source: Slice, destination: Slice, operation: str, write: Callable[[list[Value], Value], None]) -> None:
    """Calls `write` with the indices of each element of the destination, and the source's element for it.

    The side nearer the registers sets the extents. Past the end of a shorter slice, nothing is read or written.
    """
    from_extents, to_extents = source.spanned_extents, destination.spanned_extents
    if len(from_extents) != len(to_extents):
        fail(f"{operation}: {source} and {destination} must span the same number of axes")
    distances = [_DISTANCE_FROM_REGISTERS[side.buffer.space] for side in (source, destination)]
    extents = from_extents if distances[0] <= distances[1] else to_extents
    for wanted, given in zip(to_extents, from_extents, strict=True):
        if extents is to_extents and (as_index(wanted) < given).constant:
            fail(f"{operation}: {destination} is smaller than {source}")
    with each_point(extents, source.buffer, destination.buffer) as position:

        def within(limits: list[Size]) -> Value:
            inside = as_condition(True)
            for offset, limit, extent in zip(position, limits, extents, strict=True):
                inside = inside if same_sizes([limit], [extent]) else inside & (offset < limit)
            return inside

        value = source.buffer.load(source.at(position))
        with when(within(to_extents)):
            write(destination.at(position), if_then_else(within(from_extents), value, value.dtype(0)))


def _as_bytes(side: Slice) -> _C.Region | None:
    """The bytes that hold a region of 4-bit elements, if it has them to itself."""
    start, extent = side.origin[-1], side.extents[-1]
    if not side.buffer.is_packed or (start % 2).constant != 0 or extent % 2 != 0:
        return None
    return _C.Region(
        side.buffer.storage, [*side.origin[:-1], start // 2], [*map(int, side.extents[:-1]), int(extent) // 2]
    )


def regions(source: Slice, destination: Slice) -> tuple[_C.Region, _C.Region] | None:
    """The operands of the IR's copy, where that means the same."""
    extents, buffers = source.spanned_extents, (source.buffer, destination.buffer)
    if not all(isinstance(extent, int) and extent > 0 for extent in (*extents, *destination.extents)):
        return None
    if not extents or extents != destination.spanned_extents or in_parallel():
        return None
    if all(buffer.is_plain for buffer in buffers):
        is_private = "local" in (spaces := {buffer.space for buffer in buffers}) and "fragment" not in spaces
        return None if is_private else (source.region("T.copy"), destination.region("T.copy"))
    if buffers[0].dtype == buffers[1].dtype and all(b.safe_value is None and b.placement is None for b in buffers):
        first, second = _as_bytes(source), _as_bytes(destination)
        return (first, second) if first is not None and second is not None else None
    return None


def _copy_at_address(source: Slice, destination: Slice) -> bool:
    """Moves whole vectors where a computed address turns out to allow it."""
    is_load = source.buffer.address is not None
    side, other = (source, destination) if is_load else (destination, source)
    address, lanes = side.buffer.address, 16 // side.dtype.bytes
    if address is None or other.buffer.space not in ("shared", "fragment"):
        return False
    plain_buffer = replace(side.buffer, address=None)
    aligned = Slice(plain_buffer, [address // lanes * lanes, *side.origin], [1, *side.extents])
    operands = regions(aligned, other) if is_load else regions(other, aligned)
    if operands is None:
        return False
    with when(address % lanes == 0):
        emit().copy(here(), *operands)
    with when(address % lanes != 0):
        pairwise(source, destination, "T.copy", destination.buffer.store)
    return True


def copy(
    src: Any,
    dst: Any,
    *,
    coalesced_width: int | None = None,
    disable_tma: bool = False,
    eviction_policy: str | None = None,
    prefer_instruction: str | None = None,
    annotations: Any = None,
    loop_layout: Any = None,
) -> None:
    """Copies between any two buffers, slices or origins, converting to the destination's dtype."""
    source, destination = paired(src, dst, "T.copy")
    if isinstance(src, Element) and isinstance(dst, Element):
        dst.buffer.store(dst.indices, src)
    elif (operands := regions(source, destination)) is not None:
        emit().copy(here(), *operands)
    elif not _copy_at_address(source, destination):
        pairwise(source, destination, "T.copy", destination.buffer.store)


def staged(operand: Slice, space: str, dtype: DType, shape: list[int]) -> Buffer:
    """A new buffer with the operand's elements."""
    buffer = on_chip_buffer(operand.buffer.name, space, shape, dtype)
    copy(operand, buffer)
    return buffer


def fill(buffer: Any, value: Any) -> None:
    region = as_slice(buffer, "T.fill")
    value = snapshot(value) if isinstance(value, Value) and not in_parallel() else value
    if not is_scalar(value):
        fail(f"T.fill takes a scalar, not {value!r}", TypeError)
    with each_point(region.spanned_extents, region.buffer) as position:
        region.buffer.store(region.at(position), value)


def clear(buffer: Any) -> None:
    fill(buffer, 0)


def assign_slice(destination: Slice, value: Any) -> None:
    """`a[i:j] = value`, which like any assignment is each thread's own unless a fragment takes part."""
    if isinstance(value, vectors.Vector):
        vectors.store(destination, value)
        return
    if is_scalar(value):
        source, value = None, snapshot(as_value(value))
    else:
        source = as_slice(value, "an assignment to a slice")
        if not same_sizes(source.spanned_extents, destination.spanned_extents):
            fail(f"{source} and {destination} differ in shape")
    if "fragment" in (destination.buffer.space, source and source.buffer.space):
        fill(destination, value) if source is None else copy(source, destination)
        return
    if source is not None and source.buffer is destination.buffer:
        source = as_slice(staged(source, "local", source.dtype, source.constant_extents("an assignment")), "")
    with serial_nest(destination.spanned_extents) as position:
        destination.buffer.store(
            destination.at(position), value if source is None else source.buffer.load(source.at(position))
        )


def transpose(src: Any, dst: Any) -> None:
    """Copies a matrix, or the last two axes of a tile, transposed."""
    source, destination = as_slice(src, "T.transpose"), as_slice(dst, "T.transpose")
    extents = source.spanned_extents
    if len(extents) < 2 or not same_sizes([*extents[:-2], *extents[:-3:-1]], destination.spanned_extents):
        fail(f"T.transpose: {destination} must have the shape of {source}, with the last two axes swapped")
    with each_point(extents, source.buffer, destination.buffer) as at:
        destination.buffer.store(destination.at([*at[:-2], at[-1], at[-2]]), source.buffer.load(source.at(at)))


def im2col(
    img: Buffer,
    col: Any,
    nhw_step: Any,
    c_step: Any,
    kernel: int,
    stride: int,
    dilation: int,
    pad: int,
    eviction_policy: str | None = None,
) -> None:
    """Gathers one tile of the matrix that turns a convolution of an NHWC image into a product."""
    tile = as_slice(col, "T.im2col")
    if len(img.shape) != 4 or img.space != "global" or len(tile.spanned) != 2:
        fail(f"T.im2col takes a global image of four axes and a matrix, not {img} and {tile}")
    _, height, width, channels = img.shape
    out_height, out_width = ((size + 2 * pad - dilation * (kernel - 1) - 1) // stride + 1 for size in (height, width))
    rows, columns = tile.spanned_extents
    with points([rows, columns]) as (i, j):
        m, k = nhw_step * rows + i, c_step * columns + j
        y, x = index_to_coordinates(m, (out_height, out_width))
        dx, channel = index_to_coordinates(k, (kernel, channels))
        dy = k // (kernel * channels)
        place = [m // (out_height * out_width), y * stride + dy * dilation - pad, x * stride + dx * dilation - pad]
        tile.buffer.store(tile.at([i, j]), if_then_else(dy < kernel, img.load([*place, channel]), img.dtype(0)))
