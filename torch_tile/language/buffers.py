"""Tensors and tiles, their elements and their slices."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch_tile import _C
from torch_tile.language import encodings
from torch_tile.language.dtypes import INT64, DType
from torch_tile.language.errors import fail, here
from torch_tile.language.trace import current, emit, is_parallel_index
from torch_tile.language.values import (
    Value,
    as_condition,
    as_index,
    as_value,
    binary,
    if_then_else,
    is_scalar,
    plain,
    widened,
)

Size = int | Value

LARGEST_INT32_SIZE = 2**31 - 2**20  # leaves room to round a size up to a tile


def dense_strides(shape: Sequence[Size]) -> tuple[Size, ...]:
    wide = [size if isinstance(size, int) else size.astype("int64") for size in shape]
    return tuple(plain(math.prod(wide[axis + 1 :])) for axis in range(len(shape)))


def as_shape(shape: Any) -> tuple[Size, ...]:
    sizes = (shape,) if is_scalar(shape) else shape
    return tuple(plain(as_index(int(s) if isinstance(s, float) and s.is_integer() else s)) for s in sizes)


@dataclass(eq=False, repr=False)
class Buffer:
    """Shape and strides count logical elements. `storage` counts bytes where two elements share one."""

    name: str
    space: str  # "global", "shared", "fragment" or "local"
    shape: tuple[Size, ...]
    strides: tuple[Size, ...]
    dtype: DType
    storage: _C.Buffer
    # Set by annotations, for the rest of the kernel.
    safe_value: Value | None = None
    placement: Callable[[list[Value]], list[Value]] | None = None

    # Of a tensor at a computed address: that, in elements. It is the first index of `storage`.
    address: Value | None = None

    @property
    def is_packed(self) -> bool:
        return self.dtype.packing > 1 and self.space in ("global", "shared")

    @property
    def is_plain(self) -> bool:
        """Whether the IR's tile operations mean the same on `storage`."""
        return not self.dtype.is_encoded and all(x is None for x in (self.safe_value, self.placement, self.address))

    @property
    def data(self) -> Buffer:
        """For `T.Tensor(shape, dtype, buffer.data)`, which is a view."""
        return self

    def scope(self) -> str:
        return {"shared": "shared.dyn", "fragment": "local.fragment"}.get(self.space, self.space)

    def contains(self, indices: Sequence[Value]) -> Value:
        inside = as_condition(True)
        for index, size in zip(indices, self.shape, strict=True):
            inside = inside & (index >= 0) & (index < size)
        return inside

    def locate(self, indices: Sequence[Value]) -> list[Value]:
        placed = list(indices) if self.placement is None else self.placement(list(indices))
        return placed if self.address is None else [self.address, *placed]

    def load(self, indices: Sequence[Value]) -> Value:
        value = encodings.load(self.storage, self.dtype, self.locate(indices), packed=self.is_packed)
        return value if self.safe_value is None else if_then_else(self.contains(indices), value, self.safe_value)

    def store(self, indices: Sequence[Value], scalar: Any) -> None:
        if not is_scalar(scalar):
            fail(f"an element of {self.name} takes a scalar, not {scalar!r}. Use T.copy for tiles")
        if self.is_packed:
            emit().store_nibble(here(), self.dtype.scalar, self.storage, self.locate(indices), as_value(scalar))
        else:
            emit().store(here(), self.storage, self.locate(indices), encodings.stored_form(scalar, self.dtype))

    def assign(self, indices: Sequence[Value], scalar: Any) -> None:
        """A store that the kernel's source spells as an assignment."""
        if self.dtype.is_integer and isinstance(scalar, Value) and scalar.dtype.is_float and scalar.constant is None:
            warnings.warn(
                f"{here().prefix}{self.name} holds {self.dtype}, so this {scalar.dtype} is truncated. If that is "
                "meant, say so with T.cast",
                stacklevel=1,
            )
        self.store(indices, scalar)

    def access_ptr(self, access_mask: Any = "r", ptr_type: Any = None, offset: Any = 0, extent: Any = None) -> Slice:
        from torch_tile.language.loops import index_to_coordinates

        return Address(self, index_to_coordinates(offset, self.shape), [1] * len(self.shape))

    def __getitem__(self, key: Any) -> Element | Slice:
        keys = key if isinstance(key, tuple) else tuple(key) if isinstance(key, list) else (key,)
        if len(keys) != len(self.shape):
            fail(f"{self.name} has {len(self.shape)} axes, but is indexed with {len(keys)}")
        keys = tuple(_consecutive(part.lanes) if hasattr(part, "frozen") else part for part in keys)
        if not any(isinstance(part, slice) for part in keys):
            return Element(self, [self._index(part, axis) for axis, part in enumerate(keys)])
        spans = [self._span(part, axis) for axis, part in enumerate(keys)]
        return Slice(self, [start for start, _ in spans], [extent for _, extent in spans])

    def __setitem__(self, key: Any, scalar: Any) -> None:
        place = self[key]
        if isinstance(place, Slice):
            from torch_tile.language.copies import assign_slice

            assign_slice(place, scalar)
        else:
            self.assign(place.indices, scalar)

    def __iter__(self) -> Any:
        fail(f"{self.name} cannot be iterated over. Loop over its indices", TypeError)

    def __repr__(self) -> str:
        return f"{self.name}: {self.space} {self.dtype}{list(self.shape)}"

    def _as_index(self, part: Any) -> Value:
        index = as_index(part)
        return widened(index) if self.space == "global" and current().index_type == INT64 else index

    def _index(self, part: Any, axis: int) -> Value:
        index = self._as_index(part)
        if index.bounds[1] < 0:
            index = index + self.shape[axis]
        if self.space == "local" and is_parallel_index(index):
            fail(
                f"{self.name} is each thread's own, so a parallel loop cannot share it out. Use T.serial or a fragment"
            )
        known, size = plain(index), self.shape[axis]
        if self.space != "global" and isinstance(known, int) and not 0 <= known < size:
            fail(f"index {part} is outside axis {axis} of {self.name}, which has size {size}")
        return index

    def _span(self, part: Any, axis: int) -> tuple[Value, Size]:
        if not isinstance(part, slice):
            return self._index(part, axis), 1
        if part.step is not None and not as_index(part.step).same_as(as_index(1)):
            fail(f"a slice of {self.name} has the step {part.step}, but slices are contiguous. Use a parallel loop")
        size = self.shape[axis]
        start = self._as_index(0 if part.start is None else part.start)
        stop = self._as_index(size if part.stop is None else part.stop)
        start, stop = (end + size if end.bounds[1] < 0 else end for end in (start, stop))
        return start, plain(stop - start)


def _coordinate(start: Value, size: _C.Expr) -> Value:
    """The origin of a tile as an int32, which the copy engine needs. One that is far outside the axis stays outside."""
    if start.dtype != INT64 or size.bounds[1] > LARGEST_INT32_SIZE:
        return start
    return binary("min", binary("max", start, -LARGEST_INT32_SIZE), LARGEST_INT32_SIZE).astype("int32")


def _consecutive(lanes: Sequence[Value]) -> slice:
    """A vector as an index."""
    if not same_sizes(lanes, [lanes[0] + lane for lane in range(len(lanes))]):
        fail("a vector can be an index only if its lanes are consecutive. Use a loop")
    return slice(lanes[0], lanes[0] + len(lanes))


class Element(Value):
    """`buffer[i, j]`: a value, or to a tile operation the origin of a region."""

    def __init__(self, buffer: Buffer, indices: Sequence[Value]) -> None:
        super().__init__(buffer.load(indices))
        self.buffer = buffer
        self.indices = list(indices)


class Variable(Element):
    """A scalar that assignment stores into: from `T.alloc_var`, or a `T.Ref` parameter."""

    is_named = False

    def __getitem__(self, key: Any) -> Element | Slice:
        return self.buffer[key]

    def __setitem__(self, key: Any, scalar: Any) -> None:
        self.buffer[key] = scalar


@dataclass(eq=False)
class Slice:
    """A box of a buffer. It is not clipped to the buffer."""

    buffer: Buffer
    origin: list[Value]
    extents: list[Size]

    @property
    def dtype(self) -> DType:
        return self.buffer.dtype

    @property
    def shape(self) -> tuple[Size, ...]:
        return tuple(self.extents)

    @property
    def spanned(self) -> list[int]:
        """The axes whose extent is not 1."""
        return [axis for axis, extent in enumerate(self.extents) if not (isinstance(extent, int) and extent == 1)]

    @property
    def spanned_extents(self) -> list[Size]:
        return [self.extents[axis] for axis in self.spanned]

    @property
    def is_whole(self) -> bool:
        return all(start.constant == 0 for start in self.origin) and same_sizes(self.extents, self.buffer.shape)

    def at(self, position: Sequence[Value]) -> list[Value]:
        """The buffer's indices of a position along the spanned axes."""
        indices = list(self.origin)
        for axis, offset in zip(self.spanned, position, strict=True):
            indices[axis] = indices[axis] + offset
        return indices

    def astype(self, dtype: Any) -> Any:
        return DType(dtype)(self)

    def constant_extents(self, operation: str) -> list[int]:
        if not all(isinstance(extent, int) for extent in self.extents):
            fail(f"{operation}: the extents {self.extents} of {self.buffer.name} must be known while tracing")
        return [int(extent) for extent in self.extents]

    def region(self, operation: str) -> _C.Region:
        is_tensor = self.buffer.space == "global"
        origin = list(map(_coordinate, self.origin, self.buffer.storage.shape)) if is_tensor else self.origin
        return _C.Region(self.buffer.storage, origin, self.constant_extents(operation))

    def __repr__(self) -> str:
        return f"{self.buffer.name}[{', '.join(f'{s} +: {n}' for s, n in zip(self.origin, self.extents, strict=True))}]"


class Address(Slice):
    """One element, named without reading it."""


def same_sizes(a: Sequence[Size], b: Sequence[Size]) -> bool:
    return len(a) == len(b) and all((as_index(x) - y).constant == 0 for x, y in zip(a, b, strict=True))


def as_scalars(operand: Any) -> Any:
    """A buffer of vectors, or an element of one, as what tile operations see."""
    return getattr(operand, "scalars", operand)


def as_slice(operand: Any, operation: str) -> Slice:
    """A whole buffer, a slice, or an element as a box of one."""
    operand = as_scalars(operand)
    if isinstance(operand, Buffer):
        return Slice(operand, [as_index(0)] * len(operand.shape), list(operand.shape))
    if isinstance(operand, Element):
        return Slice(operand.buffer, operand.indices, [1] * len(operand.indices))
    if not isinstance(operand, Slice):
        fail(f"{operation} takes a buffer, a slice or an element, not {operand!r}", TypeError)
    return operand


def packed_sizes(name: str, dtype: DType, sizes: Sequence[Size]) -> list[Size]:
    """The sizes in bytes, for elements that come two to a byte."""
    if any((as_index(size) % dtype.packing).constant not in (0, None) for size in sizes):
        fail(f"{name} holds {dtype} in pairs, so its last size and its other strides must be even, not {list(sizes)}")
    return [plain(as_index(size) // dtype.packing) for size in sizes]


def global_buffer(name: str, shape: Any, dtype: Any, strides: Any = None) -> Buffer:
    dtype, shape = DType(dtype), as_shape(shape)
    strides = dense_strides(shape) if strides is None else as_shape(strides)
    if len(strides) != len(shape) or any(isinstance(size, int) and size < 0 for size in (*shape, *strides)):
        fail(f"{name} needs a size and a stride for each axis, none negative, not {shape} and {strides}")
    known_count = math.prod(size for size in shape if isinstance(size, int))
    if known_count >= 2**31 or any(as_index(size).bounds[1] >= 2**31 for size in shape):
        current().index_type = INT64
    sizes, steps = list(shape), list(strides)
    if dtype.packing > 1:
        if not strides or (isinstance(strides[-1], int) and strides[-1] != 1):
            fail(f"{name} holds {dtype} in pairs, so its last stride must be 1")
        sizes[-1:], steps[:-1] = packed_sizes(name, dtype, shape[-1:]), packed_sizes(name, dtype, strides[:-1])
    scalar = encodings.storage_type(dtype, packed=True).scalar
    storage = _C.global_buffer(name, scalar, [as_index(s) for s in sizes], [as_index(s) for s in steps], 16)
    return Buffer(name, "global", shape, strides, dtype, storage)


def on_chip_buffer(name: str, space: str, shape: Any, dtype: Any) -> Buffer:
    dtype, shape = DType(dtype), as_shape(shape)
    if not all(isinstance(size, int) and size > 0 for size in shape):
        fail(f"{name} is on chip, so its sizes must be positive and known while tracing, not {shape}")
    sizes = list(shape)
    if space == "shared" and dtype.packing > 1:
        sizes[-1:] = packed_sizes(name, dtype, shape[-1:])
    make = {"shared": _C.shared_buffer, "fragment": _C.fragment_buffer, "local": _C.local_buffer}[space]
    storage = make(name, encodings.storage_type(dtype, packed=space == "shared").scalar, [int(s) for s in sizes])
    return Buffer(name, space, shape, dense_strides(shape), dtype, storage)


def new_variable(name: str, dtype: Any, initial: Any = 0) -> Variable:
    variable = Variable(on_chip_buffer(name, "local", 1, dtype), [as_index(0)])
    variable[0] = initial
    return variable
