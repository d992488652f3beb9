"""Tensors that get their shape in the body of a function: from a pointer parameter, or from a computed address."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from torch_tile import _C
from torch_tile.language.buffers import Buffer, Size, as_shape, dense_strides, global_buffer, same_sizes
from torch_tile.language.dtypes import INT64, DType
from torch_tile.language.encodings import storage_type
from torch_tile.language.errors import fail, here, unsupported
from torch_tile.language.trace import current, emit, take_name
from torch_tile.language.values import Value, as_index, as_value, convert, follows_from, is_scalar, select

_ADDRESSES = 2**57


@dataclass(eq=False)
class ptr:
    """The annotation of a tensor whose shape and dtype `make_tensor` gives later. As a dtype, an int64 address."""

    name: str = ""
    buffer: Buffer | None = None


def _all_memory(name: str, dtype: DType, shape: tuple[Size, ...], strides: tuple[Size, ...]) -> _C.Buffer:
    """A tensor at every address, which is the first index. Alike ones are one buffer, so their accesses are ordered."""
    scalar = storage_type(dtype, packed=False).scalar
    sizes, steps = [as_index(s) for s in (_ADDRESSES, *shape)], [as_index(s) for s in (1, *strides)]
    for known in current().memories:
        if known.scalar == scalar and same_sizes([*map(Value, known.shape + known.strides)], sizes + steps):
            return known
    current().memories.append(_C.absolute_buffer(name, scalar, sizes, steps))
    return current().memories[-1]


def make_tensor_from_addr(
    addr: Any, shape: Any, dtype: Any = "float32", strides: Any = None, storage_scope: str = "global"
) -> Buffer:
    """The tensor at an address that the kernel computes. Nothing checks that there is one."""
    if storage_scope != "global" or not is_scalar(addr) or as_value(addr).dtype not in ("int64", "uint64"):
        fail(f"a tensor is made from a T.ptr parameter or the 64-bit address of global memory, not from {addr!r}")
    name, dtype = take_name("tensor"), DType(dtype)
    if dtype.packing > 1 or dtype.lanes > 1:
        unsupported(f"a tensor at a computed address cannot hold {dtype}. Use a scalar type of whole bytes")

    def fixed(value: Any) -> Any:
        return Value(emit().let(here(), name, value)) if isinstance(value, Value) and value.reads_memory else value

    shape = tuple(map(fixed, as_shape(shape)))
    strides = dense_strides(shape) if strides is None else tuple(map(fixed, as_shape(strides)))
    if len(strides) != len(shape):
        fail(f"{name} needs a size and a stride for each axis, not {shape} and {strides}")
    first = fixed(convert(addr, INT64)) // dtype.bytes
    if all(follows_from(as_index(size), current().scalars) for size in (*shape, *strides)):
        return Buffer(name, "global", shape, strides, dtype, _all_memory(name, dtype, shape, strides), address=first)
    tensor = Buffer(name, "global", shape, strides, dtype, _all_memory(name, dtype, (), ()))

    def place(indices: list[Value]) -> list[Value]:
        offset = sum(convert(index, INT64) * stride for index, stride in zip(indices, strides, strict=True))
        return [select(tensor.contains(indices), first + offset, -1)]

    tensor.placement = place
    return tensor


def make_tensor(ptr_: Any, shape: Any, dtype: Any = "float32", strides: Any = None, **hints: Any) -> Buffer:
    if not isinstance(ptr_, ptr):
        return make_tensor_from_addr(ptr_, shape, dtype, strides)
    if ptr_.buffer is not None:
        unsupported(f"{ptr_.name} is made into a tensor twice. Use T.view or T.reshape on the first")
    ptr_.buffer = global_buffer(ptr_.name, shape, dtype, strides)
    return ptr_.buffer
