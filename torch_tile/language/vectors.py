"""Short vectors that one thread holds: dtypes such as float32x4, packed pairs, and wide loads and stores."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from torch_tile import _C
from torch_tile.language import encodings
from torch_tile.language.buffers import Address, Buffer, Slice, as_slice, on_chip_buffer, same_sizes
from torch_tile.language.dtypes import BOOL, UINT8, UINT32, DType
from torch_tile.language.errors import fail
from torch_tile.language.loops import each_lane
from torch_tile.language.trace import current, snapshot, when
from torch_tile.language.values import (
    Value,
    apply,
    as_condition,
    as_index,
    as_value,
    convert,
    if_then_else,
    is_scalar,
    static,
)

_MOST_LANES = 64


class Vector:
    """Operators and scalar functions act on each lane. A scalar operand stands for all lanes."""

    def __init__(self, lanes: Iterable[Value], element: DType | None = None) -> None:
        self._lanes = tuple(lanes)
        self.element = element or self._lanes[0].dtype

    @property
    def lanes(self) -> Sequence[Value]:
        return self._lanes

    @property
    def dtype(self) -> DType:
        return DType(f"{self.element}x{len(self.lanes)}")

    def astype(self, dtype: Any) -> Any:
        return converted(DType(dtype), self)

    def frozen(self) -> Vector:
        return Vector(map(snapshot, self.lanes), self.element)

    def __bool__(self) -> bool:
        fail("a vector is no condition. Test one lane, from T.extract_lane")


class VectorElement(Vector):
    """An element of a `VectorBuffer`, or a variable."""

    is_variable = is_named = False

    def __init__(self, place: Slice) -> None:
        self.place, self.element = place, place.dtype

    @property
    def lanes(self) -> Sequence[Value]:
        return as_vector(self.place).lanes

    @property
    def scalars(self) -> Any:
        return self.place.buffer[self.place.origin]


@dataclass(eq=False)
class VectorBuffer:
    """A buffer of vectors is one of scalars, whose last axis is so many times longer."""

    scalars: Buffer
    shape: tuple[Any, ...]
    dtype: DType

    def __getitem__(self, key: Any) -> VectorElement | Slice:
        *leading, last = key if isinstance(key, tuple) else (key,)
        count = self.dtype.lanes
        if isinstance(last, slice):
            start, stop = (None if end is None else end * count for end in (last.start, last.stop))
            return as_slice(self.scalars[(*leading, slice(start, stop, last.step))], "indexing")
        first = as_index(last) + (self.shape[-1] if as_index(last).bounds[1] < 0 else 0)
        place = as_slice(self.scalars[(*leading, slice(first * count, first * count + count))], "indexing")
        place.extents[-1] = count
        return place if len(place.spanned) > 1 else VectorElement(place)

    def __setitem__(self, key: Any, value: Any) -> None:
        place = self[key]
        store(place.place if isinstance(place, VectorElement) else place, value)


def with_lanes(make: Callable[[Any, DType], Buffer], shape: Any, dtype: Any) -> Any:
    """A buffer of any dtype, from a function that makes those of scalars."""
    dtype = DType(dtype)
    if dtype.lanes == 1:
        return make(shape, dtype)
    *leading, last = sizes = (shape,) if is_scalar(shape) else tuple(shape)
    return VectorBuffer(make((*leading, last * dtype.lanes), dtype.element), sizes, dtype)


def _run(start: Slice, count: int) -> Slice:
    return Slice(start.buffer, start.origin, [*[1] * (len(start.origin) - 1), count])


def _lane_count(place: Slice) -> int:
    extents = place.spanned_extents or [1]
    if len(extents) != 1 or not isinstance(extents[0], int) or extents[0] > _MOST_LANES:
        fail(f"there is no arithmetic on whole tiles, and {place} is no short vector. Use a T.Parallel loop")
    return extents[0]


def _in_registers(place: Slice) -> bool:
    return place.buffer.space in ("local", "fragment")


def as_vector(operand: Any) -> Vector:
    if isinstance(operand, Vector):
        return operand
    if not isinstance(operand, Slice):
        fail(f"expected a vector or a short slice, not {operand!r}", TypeError)
    count, buffer = _lane_count(operand), operand.buffer
    if _in_registers(operand) or current().is_conditional or count == 1:
        places = (operand.at([as_index(lane)][: len(operand.spanned)]) for lane in range(count))
        return Vector(map(buffer.load, places), buffer.dtype)
    held = on_chip_buffer(buffer.name, "local", count, buffer.dtype)
    with each_lane(count) as lane:
        held.store(lane, buffer.load(operand.at(lane)))
    return as_vector(as_slice(held, "")).frozen()


def store(place: Slice, value: Any) -> None:
    count, buffer = _lane_count(place), place.buffer
    lanes = [snapshot(as_value(value))] * count if is_scalar(value) else as_vector(value).frozen().lanes
    if len(lanes) != count:
        fail(f"a vector of {len(lanes)} lanes cannot be stored in {place}")
    if _in_registers(place) or count == 1:
        for lane, scalar in enumerate(lanes):
            buffer.store(place.at([as_index(lane)][: len(place.spanned)]), scalar)
        return
    held = on_chip_buffer(buffer.name, "local", count, buffer.dtype)
    store(as_slice(held, ""), Vector(lanes))
    with each_lane(count) as position:
        buffer.store(place.at(position), held.load(position))


def lanewise(function: Callable[..., Any]) -> Callable[..., Any]:
    """Lets a function of scalars take vectors."""

    @functools.wraps(function)
    def each(*operands: Any, **options: Any) -> Any:
        vectors = {i: as_vector(x).lanes for i, x in enumerate(operands) if isinstance(x, Vector | Slice)}
        if not vectors:
            return function(*operands, **options)
        counts = sorted({len(lanes) for lanes in vectors.values()})
        if len(counts) != 1:
            fail(f"vectors of {counts[0]} and {counts[1]} lanes cannot be combined")
        rows = ([vectors[i][lane] if i in vectors else x for i, x in enumerate(operands)] for lane in range(counts[0]))
        return Vector(as_value(function(*row, **options)) for row in rows)

    return each


def _install_operators() -> None:
    for kind in (Vector, Slice):
        for name in ["add", "sub", "mul", "truediv", "floordiv", "mod", "and", "or", "xor", "lshift", "rshift"]:
            method = lanewise(getattr(operator, f"__{name}__"))
            setattr(kind, f"__{name}__", method)
            setattr(kind, f"__r{name}__", lambda self, other, method=method: method(other, self))
        for name in ["neg", "abs", "invert", "lt", "le", "gt", "ge"] + (["eq", "ne"] if kind is Vector else []):
            setattr(kind, f"__{name}__", lanewise(getattr(operator, f"__{name}__")))


_install_operators()


def converted(dtype: DType, *values: Any) -> Any:
    """`dtype(value)`, and `T.float16x2(low, high)`."""
    if len(values) == 1 and not is_scalar(values[0]):
        lanes = as_vector(values[0]).lanes
    else:
        lanes = values * dtype.lanes if len(values) == 1 else values
    if dtype.lanes not in (1, len(lanes)) or (dtype.lanes == 1 and len(values) != 1):
        fail(f"{len(lanes)} values cannot be converted to {dtype}", TypeError)
    return Vector(map(dtype.element, lanes), dtype.element)


def bits_as(bits: Value, target: DType) -> Value:
    if bits.dtype.bits != max(target.bits, 8) or BOOL in (bits.dtype, target):
        fail(f"{bits.dtype} cannot be reinterpreted as {target}: their widths differ")
    if target.is_encoded:
        return encodings.decode(bits_as(bits, UINT8), target)
    return Value(_C.bitcast(target.scalar, 1, bits))


def regrouped(vector: Vector, element: DType) -> Vector:
    """The same bits, the first lane's lowest, as lanes of another type."""
    source, width = vector.element, element.bits
    word = DType(f"uint{max(source.bits, width, 8)}")
    parts = [
        convert(encodings.encode(x, source) if source.is_encoded else bits_as(x, DType(f"uint{source.bits}")), word)
        for x in vector.lanes
    ]
    if width > source.bits:
        count = width // source.bits
        shifted = [part << word(index % count * source.bits) for index, part in enumerate(parts)]
        parts = [functools.reduce(operator.or_, shifted[i : i + count]) for i in range(0, len(parts), count)]
    else:
        parts = [part >> word(shift) for part in parts for shift in range(0, source.bits, width)]
    return Vector((bits_as(convert(part, DType(f"uint{max(width, 8)}")), element) for part in parts), element)


def extract_lane(vector: Any, lane: Any) -> Value:
    lanes = as_vector(vector).lanes
    if not 0 <= static(lane, "the lane") < len(lanes):
        fail(f"a vector of {len(lanes)} lanes has no lane {lane}", IndexError)
    return Value(lanes[lane])


def Broadcast(value: Any, lanes: int) -> Vector:
    return Vector([as_value(value)] * static(lanes, "the number of lanes"))


def Ramp(base: Any, stride: Any, lanes: int) -> Vector:
    return Vector(as_value(base + stride * lane) for lane in range(static(lanes, "the number of lanes")))


def Shuffle(vectors: Sequence[Any], indices: Sequence[Any]) -> Any:
    """Lanes of the vectors laid end to end."""
    joined = Vector(x for part in vectors for x in ([as_value(part)] if is_scalar(part) else as_vector(part).lanes))
    chosen = [extract_lane(joined, index) for index in indices]
    return chosen[0] if len(chosen) == 1 else Vector(chosen)


def _on_pairs(op: str) -> Callable[..., Any]:
    def function(*operands: Any) -> Any:
        pairs = [as_vector(operand) for operand in operands]
        dtypes = sorted({pair.dtype for pair in pairs})
        if len(dtypes) != 1 or dtypes[0].lanes != 2 or not dtypes[0].is_float:
            fail(f"T.{op}2 takes pairs of one floating-point type, not {' and '.join(dtypes)}")
        return lanewise(functools.partial(apply, op))(*pairs)

    return function


add2, sub2, mul2, fma2, max2, min2, abs2 = map(_on_pairs, ("add", "sub", "mul", "fma", "max", "min", "abs"))


# Accesses of so many bits, from an element on along the last axis.


def _bits_at(place: Any, bits: int, space: str, operation: str) -> Slice:
    start = as_slice(place, operation)
    if start.buffer.space != space or start.dtype.bits > bits:
        fail(f"{operation} takes {space} memory with elements of up to {bits} bits, not {start.buffer}")
    return _run(start, bits // start.dtype.bits)


def wide_load(space: str, bits: int) -> Callable[..., Any]:
    def load(src: Any, pred: Any = None) -> Any:
        place = _bits_at(src, bits, space, f"T.ld{space[0]}{bits}")
        words = as_slice(on_chip_buffer("words", "local", bits // 32, UINT32), "")
        if pred is not None:
            store(words, 0)
        with when(as_condition(pred is None or pred)):
            store(words, regrouped(as_vector(place), UINT32))
        result = as_vector(words).frozen()
        return result.lanes[0] if bits == 32 else result

    return load


def wide_store(space: str, bits: int) -> Callable[..., None]:
    def write(dst: Any, value: Any, pred: Any = None) -> None:
        operation = f"T.st{space[0]}{bits}"
        place = _bits_at(dst, bits, space, operation)
        vector = Vector([as_value(value)]) if is_scalar(value) else as_vector(value).frozen()
        if vector.element.bits * len(vector.lanes) != bits:
            fail(f"{operation} stores {bits} bits, not {len(vector.lanes)} of {vector.element}")
        with when(as_condition(pred is None or pred)):
            store(place, regrouped(vector, place.dtype))

    return write


def access_ptr(
    base: Any, access_type: Any = "r", *extents: Any, offset: Any = 0, extent: Any = None, ignore_last_ndim: int = 0
) -> Slice:
    """Names an element for the operations that take its address."""
    place = as_slice(base, "T.access_ptr")
    kept = place.origin[: len(place.origin) - ignore_last_ndim]
    *leading, last = *kept, *[as_index(0)] * ignore_last_ndim
    if leading and not same_sizes([offset], [0]):
        fail(f"T.access_ptr takes an offset only into a buffer of one axis. Index {place.buffer.name} instead")
    return Address(place.buffer, [*leading, last + offset], [1] * len(place.origin))


def ptx_cp_async(dst_access_ptr: Any, src_access_ptr: Any, num_elems: Any, predicate: Any = None) -> None:
    """This thread copies so many elements, or zeros unless the predicate holds, by the next statement."""
    count, taken = static(num_elems, "num_elems"), snapshot(as_condition(predicate is None or predicate))
    to, source = (_run(as_slice(end, "T.ptx_cp_async"), count) for end in (dst_access_ptr, src_access_ptr))
    if to.dtype != source.dtype:
        fail(f"T.ptx_cp_async cannot convert {source.dtype} to {to.dtype}")
    with each_lane(count) as lane:
        lane = lane[: len(to.spanned)]
        element = source.buffer.load(source.at(lane))
        to.buffer.store(to.at(lane), if_then_else(taken, element, element.dtype(0)))
