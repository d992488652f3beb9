"""Atomic updates of global and shared memory."""

from collections.abc import Sequence
from typing import Any

from torch_tile.language.buffers import Address, Buffer, Element, Slice, as_slice, on_chip_buffer
from torch_tile.language.copies import each_point, paired, pairwise
from torch_tile.language.errors import fail, here, unsupported
from torch_tile.language.loops import each_lane, points
from torch_tile.language.trace import Kind, current, current_kernel, emit, snapshot
from torch_tile.language.values import Value, as_index, as_value, convert, follows_from, is_scalar
from torch_tile.language.vectors import Vector, extract_lane

_ORDERS = {
    None: "relaxed",
    "relaxed": "relaxed",
    "consume": "acquire",
    "acquire": "acquire",
    "release": "release",
    "acq_rel": "acquire_release",
    "seq_cst": "sequential",
}


def update(
    op: str, buffer: Buffer, indices: Sequence[Value], scalar: Any, order: str | None = None, *, fetch: bool = False
) -> Value | None:
    if order not in _ORDERS:
        fail(f"the memory orders are {', '.join(name for name in _ORDERS if name)}, not {order!r}")
    if buffer.dtype.is_encoded:
        unsupported(f"there are no atomics on {buffer.dtype}")
    arguments = here(), op, buffer.storage, buffer.locate(indices), convert(scalar, buffer.dtype), _ORDERS[order]
    if fetch:
        return Value(emit().fetch_atomic(*arguments))
    emit().atomic(*arguments)
    return None


def _is_the_same_for_all(region: Slice) -> bool:
    """Whether all threads plainly get here, and name one region."""
    if any(scope.kind in (Kind.BRANCH, Kind.PARALLEL) for scope in current().scope.outward()):
        return False
    uniform = (*current_kernel().blocks, *current().scalars)
    return all(follows_from(start, uniform) for start in region.origin)


def _shared_out(source: Slice) -> Slice:
    """A tile whose every element is from one thread's copy of a local buffer."""
    tile = on_chip_buffer(source.buffer.name, "fragment", source.spanned_extents or [1], source.dtype)
    with points(source.spanned_extents) as position:
        tile.store(position or [as_index(0)], source.buffer.load(source.at(position)))
    return as_slice(tile, "")


def _atomic(op: str, dst: Any, value: Any, order: str | None, return_prev: bool) -> Value | None:
    operation = f"T.atomic_{op}"
    destination = as_slice(dst, operation)
    if is_scalar(value) and not destination.spanned and (isinstance(dst, Element | Address) or return_prev):
        return update(op, destination.buffer, destination.origin, value, order, fetch=return_prev)
    is_vector = isinstance(value, Vector)
    if is_vector and not return_prev:
        lanes = value.frozen().lanes
        value = on_chip_buffer("terms", "local", len(lanes), lanes[0].dtype)
        for lane, term in enumerate(lanes):
            value[lane] = term
    if return_prev:
        fail(f"{operation}: return_prev needs one element and a scalar")

    def write(indices: list[Value], scalar: Value) -> None:
        update(op, destination.buffer, indices, scalar, order)

    if is_scalar(value) and not (isinstance(value, Element) and destination.spanned):
        scalar = snapshot(as_value(value))
        with each_point(destination.spanned_extents) as position:
            write(destination.at(position), scalar)
    else:
        source, destination = paired(value, dst, operation)
        if source.buffer.space == "local" and not is_vector and _is_the_same_for_all(destination):
            source = _shared_out(source)
        pairwise(source, destination, operation, write)
    return None


def atomic_add(
    dst: Any,
    value: Any,
    memory_order: str | None = None,
    return_prev: bool = False,
    use_tma: bool = False,
    annotations: Any = None,
) -> Value | None:
    return _atomic("add", dst, value, memory_order, return_prev)


def atomic_max(
    dst: Any, value: Any, memory_order: str | None = None, return_prev: bool = False, annotations: Any = None
) -> Value | None:
    return _atomic("max", dst, value, memory_order, return_prev)


def atomic_min(
    dst: Any, value: Any, memory_order: str | None = None, return_prev: bool = False, annotations: Any = None
) -> Value | None:
    return _atomic("min", dst, value, memory_order, return_prev)


def atomic_or(dst: Any, value: Any, memory_order: str | None = None) -> None:
    _atomic("or", dst, value, memory_order, False)


def _add_run(dst: Any, value: Any, count: int, return_prev: bool) -> Vector | None:
    operation = f"T.atomic_addx{count}"
    destination = as_slice(dst, operation)

    def along(side: Slice, lane: Any) -> list[Value]:
        return [*side.origin[:-1], side.origin[-1] + lane]

    terms = on_chip_buffer("terms", "local", count, destination.dtype)
    for lane in range(count):
        if isinstance(value, Vector):
            terms[lane] = extract_lane(value, lane)
        else:
            source = as_slice(value, operation)
            terms.store([as_index(lane)], source.buffer.load(along(source, lane)))
    if return_prev:
        olds = (update("add", destination.buffer, along(destination, i), terms[i], fetch=True) for i in range(count))
        return Vector(map(as_value, olds))
    with each_lane(count) as position:
        update("add", destination.buffer, along(destination, position[0]), terms.load(position))
    return None


def atomic_addx2(dst: Any, value: Any, return_prev: bool = False) -> Vector | None:
    return _add_run(dst, value, 2, return_prev)


def atomic_addx4(dst: Any, value: Any, return_prev: bool = False) -> Vector | None:
    return _add_run(dst, value, 4, return_prev)


def atomic_store(dst: Any, src: Any, memory_order: str = "seq_cst") -> None:
    if memory_order not in ("relaxed", "release", "seq_cst"):
        fail(f"the memory order of a store is relaxed, release or seq_cst, not {memory_order!r}", ValueError)
    place = as_slice(dst, "T.atomic_store")
    update("exchange", place.buffer, place.origin, src, memory_order)


def atomic_load(src: Any, memory_order: str = "seq_cst") -> Value | None:
    if memory_order in ("release", "acq_rel"):
        fail(f"the memory order of a load is relaxed, consume, acquire or seq_cst, not {memory_order!r}", ValueError)
    place = as_slice(src, "T.atomic_load")
    # Adding -0.0 changes no float, and 0 no integer.
    return update("add", place.buffer, place.origin, -0.0, memory_order, fetch=True)
