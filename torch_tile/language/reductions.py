"""Reductions and scans."""

import functools
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

from torch_tile import _C
from torch_tile.language import scalars
from torch_tile.language.atomics import update
from torch_tile.language.buffers import Buffer, Element, Slice, as_slice, on_chip_buffer, same_sizes
from torch_tile.language.copies import copy, fill
from torch_tile.language.dtypes import BOOL, DType
from torch_tile.language.errors import UNFINISHED, fail, here, unsupported
from torch_tile.language.loops import points, serial_nest
from torch_tile.language.trace import emit, in_parallel, take_name
from torch_tile.language.values import Value, as_condition, as_index, as_value, binary, convert, select

# Name: how elements combine, and whether their absolute values do.
_KINDS = {
    "sum": ("add", False),
    "abssum": ("add", True),
    "max": ("max", False),
    "absmax": ("max", True),
    "min": ("min", False),
    "bitand": ("and", False),
    "bitor": ("or", False),
    "bitxor": ("xor", False),
}


def _identity(op: str, dtype: DType) -> Any:
    if op in ("max", "min"):
        if dtype.is_float and dtype.bits >= 16:
            return convert(float("inf") if op == "min" else float("-inf"), dtype)
        return scalars.max_value(dtype) if op == "min" else scalars.min_value(dtype)
    return convert(-1 if op == "and" else 0, dtype)


def _axis(operand: Slice, dim: int, operation: str) -> int:
    rank = len(operand.extents)
    if not -rank <= dim < rank:
        fail(f"{operation}: {operand} has no axis {dim}")
    return dim % rank


def _offset(region: Slice, position: Sequence[Value]) -> list[Value]:
    return [start + offset for start, offset in zip(region.origin, position, strict=True)]


def _holds(operand: Slice, shape: list[int], dtype: DType) -> bool:
    """Whether the operand is a whole fragment of this shape and dtype."""
    buffer = operand.buffer
    return buffer.space == "fragment" and operand.is_whole and list(buffer.shape) == shape and buffer.dtype == dtype


def _reduce_in_thread(op: str, is_absolute: bool, source: Slice, axis: int, result: Slice, clear: bool) -> None:
    if clear:
        fill(result, _identity(op, result.dtype))
    with serial_nest(source.extents) as position:
        term = convert(source.buffer.load(_offset(source, position)), result.dtype)
        place = result.at([position[other] for other in source.spanned if other != axis])
        result.buffer.store(place, binary(op, result.buffer.load(place), abs(term) if is_absolute else term))


def _reduce_tile(op: str, source: Slice, axis: int, result: Slice, clear: bool, term: Any = None) -> None:
    """The IR reduces one whole fragment into another of its type. Other operands go through such fragments."""
    shape, dtype = source.constant_extents("a reduction"), result.dtype
    kept = [*shape[:axis], *shape[axis + 1 :]] or [1]
    terms = source.buffer
    if term is not None or not _holds(source, shape, dtype):
        terms = on_chip_buffer(source.buffer.name, "fragment", shape, dtype)
        with points(shape) as position:
            element = source.buffer.load(_offset(source, position))
            terms.store(position, element if term is None else term(element))
    if _holds(result, kept, dtype) and result.buffer is not terms:
        emit().reduce(here(), op, terms.storage, axis, result.buffer.storage, not clear)
        return
    totals = on_chip_buffer(result.buffer.name, "fragment", kept, dtype)
    if not clear:
        copy(result, totals)
    emit().reduce(here(), op, terms.storage, axis, totals.storage, not clear)
    copy(totals, result)


def reduce(
    buffer: Any,
    out: Any,
    reduce_type: str,
    dim: int,
    clear: bool,
    batch: int = 1,
    nan_propagate: bool = False,
    annotations: Any = None,
) -> None:
    """Reduces along `dim`, in the dtype of `out`. Unless `clear`, the old contents of `out` count once."""
    if reduce_type not in _KINDS:
        fail(f"the reductions are {', '.join(_KINDS)}, not {reduce_type!r}")
    operation, (op, is_absolute) = f"T.reduce_{reduce_type}", _KINDS[reduce_type]
    source, result = as_slice(buffer, operation), as_slice(out, operation)
    axis = _axis(source, dim, operation)
    if not same_sizes([source.extents[other] for other in source.spanned if other != axis], result.spanned_extents):
        fail(f"{operation}: {result} must have the shape of {source} without axis {axis}")
    is_private = "local" in (source.buffer.space, result.buffer.space)
    if is_private and source.buffer.space != result.buffer.space:
        fail(f"{operation}: a buffer from T.alloc_local can be reduced only into another")
    if nan_propagate and result.dtype.is_float:
        _reduce_keeping_nans(op, is_absolute, source, axis, result, clear)
    elif is_private:
        _reduce_in_thread(op, is_absolute, source, axis, result, clear)
    else:
        _reduce_tile(op, source, axis, result, clear, abs if is_absolute else None)


def _reduce_keeping_nans(op: str, is_absolute: bool, source: Slice, axis: int, result: Slice, clear: bool) -> None:
    if result.buffer.space == "local":
        unsupported("nan_propagate is for fragments and shared buffers, not those from T.alloc_local")
    extents = result.spanned_extents
    nans = as_slice(on_chip_buffer("nans", "fragment", extents or [1], "int32"), "")
    with points(extents) as position:
        nans.buffer.store(nans.at(position), not clear and scalars.isnan(result.buffer.load(result.at(position))))
    _reduce_tile("or", source, axis, nans, False, scalars.isnan)
    _reduce_tile(op, source, axis, result, clear, abs if is_absolute else None)
    with points(extents) as position:
        found = result.buffer.load(result.at(position))
        result.buffer.store(result.at(position), select(nans.buffer.load(nans.at(position)), float("nan"), found))


def _plain_reduction(kind: str) -> Any:
    def run(buffer: Any, out: Any, dim: int = -1, clear: bool = True, batch: int = 1, annotations: Any = None) -> None:
        reduce(buffer, out, kind, dim, clear)

    return run


def _extremum(kind: str) -> Any:
    def run(
        buffer: Any,
        out: Any,
        dim: int = -1,
        clear: bool = True,
        batch: int = 1,
        nan_propagate: bool = False,
        annotations: Any = None,
    ) -> None:
        reduce(buffer, out, kind, dim, clear, nan_propagate=nan_propagate)

    return run


reduce_sum, reduce_bitand, reduce_bitor, reduce_bitxor = map(_plain_reduction, ("sum", "bitand", "bitor", "bitxor"))
reduce_max, reduce_min, reduce_absmax = map(_extremum, ("max", "min", "absmax"))


def reduce_abssum(buffer: Any, out: Any, dim: int = -1, batch: int = 1, annotations: Any = None) -> None:
    reduce(buffer, out, "abssum", dim, True)


def _scan(op: str, operation: str, src: Any, dst: Any, dim: int, reverse: bool) -> None:
    source = as_slice(src, operation)
    result = source if dst is None else as_slice(dst, operation)
    if not (source.buffer.is_plain and result.buffer.is_plain) or "local" in (source.buffer.space, result.buffer.space):
        unsupported(f"{operation} takes fragments, shared buffers and tensors of whole-byte types, with no annotation")
    axis = _axis(source, dim, operation)
    emit().scan(here(), op, source.region(operation), axis, result.region(operation), bool(reverse))


def cumsum(src: Any, dst: Any = None, dim: int = 0, reverse: bool = False, annotations: Any = None) -> None:
    """An inclusive scan, in place unless there is a `dst`."""
    _scan("add", "T.cumsum", src, dst, dim, reverse)


def cummax(src: Any, dst: Any = None, dim: int = 0, reverse: bool = False, annotations: Any = None) -> None:
    _scan("max", "T.cummax", src, dst, dim, reverse)


def _quantify(op: str, operand: Any, operation: str) -> Value:
    region = as_slice(operand, operation)
    result = on_chip_buffer("found", "local", 1, BOOL)
    result[0] = op == "and"
    with serial_nest(region.spanned_extents) as position:
        result[0] = binary(op, result[0], as_condition(region.buffer.load(region.at(position))))
    return Value(emit().let(here(), "found", result.load([as_index(0)])))


def any_of(buffer: Any) -> Value:
    return _quantify("or", buffer, "T.any_of")


def all_of(buffer: Any) -> Value:
    return _quantify("and", buffer, "T.all_of")


@dataclass(eq=False, repr=False)
class Reducer(Buffer):
    """A tile that many points of a parallel loop may update. It is in shared memory, and each update is atomic."""

    op: str = "add"
    is_collecting: bool = False

    @functools.cached_property
    def partial(self) -> Value:
        """What an element reads as until it is final. Only an update can use this: no kernel binds it."""
        return Value(_C.data_variable(UNFINISHED + self.name, self.storage.scalar))

    def load(self, indices: Sequence[Value]) -> Value:
        return self.partial if self.is_collecting else super().load(indices)

    def store(self, indices: Sequence[Value], scalar: Any) -> None:
        """Fills and copies start a new reduction."""
        self.is_collecting = True
        super().store(indices, scalar)

    def __setitem__(self, key: Any, scalar: Any) -> None:
        """`r[i] += x` and `r[i] = T.max(r[i], x)` both contribute x alone."""
        term = as_value(scalar)
        if self.is_collecting and not any(self.partial.same_as(variable) for variable in term.variables()):
            fail(f"the reducer {self.name} cannot be overwritten. Combine with its element, or use T.reducer_update")
        self.contribute(self[key], Value(term.substitute([self.partial], [_identity(self.op, self.dtype)])))

    def contribute(self, place: Any, term: Any) -> None:
        if not self.is_collecting or not isinstance(place, Element):
            fail(f"the reducer {self.name} is updated one element at a time, between its fill and T.finalize_reducer")
        with nullcontext() if in_parallel() else points([1]):
            update(self.op, self, place.indices, term)


def alloc_reducer(shape: Any, dtype: Any, op: str = "sum", replication: str | None = None) -> Reducer:
    if op not in ("sum", "max", "min", "bitand", "bitor", "bitxor"):
        fail(f"a reducer's op is sum, max, min, bitand, bitor or bitxor, not {op!r}")
    tile = on_chip_buffer(take_name("reducer"), "shared", shape, dtype)
    return Reducer(**vars(tile), op=_KINDS[op][0], is_collecting=True)


def _as_reducer(buffer: Any) -> Reducer:
    if not isinstance(buffer, Reducer):
        fail(f"{buffer!r} is not from T.alloc_reducer", TypeError)
    return buffer


def reducer_init(reducer: Any, init: Any = None) -> None:
    _as_reducer(reducer).is_collecting = True
    fill(reducer, _identity(reducer.op, reducer.dtype) if init is None else init)


def reducer_update(target: Element, value: Any) -> None:
    _as_reducer(target.buffer).contribute(target, value)


def finalize_reducer(reducer: Any, dst: Any = None, batch: int = 1, annotations: Any = None) -> None:
    _as_reducer(reducer).is_collecting = False
    if dst is not None:
        copy(reducer, dst)
