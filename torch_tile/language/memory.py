"""Allocations, and other names for their storage."""

import math
from functools import partial
from typing import Any

from torch_tile import _C
from torch_tile.language.buffers import (
    Buffer,
    as_scalars,
    as_shape,
    dense_strides,
    global_buffer,
    new_variable,
    on_chip_buffer,
    packed_sizes,
    same_sizes,
)
from torch_tile.language.dtypes import DType
from torch_tile.language.encodings import storage_type
from torch_tile.language.errors import fail, unsupported
from torch_tile.language.trace import current, take_name
from torch_tile.language.values import as_index
from torch_tile.language.vectors import VectorElement, store, with_lanes

_SPACES = {
    "shared": "shared",
    "shared.dyn": "shared",
    "local": "local",
    "local.var": "local",
    "local.fragment": "fragment",
}


def alloc_buffer(shape: Any, dtype: Any = "float32", scope: str = "global") -> Any:
    if scope == "global":
        return alloc_global(shape, dtype)
    if scope not in _SPACES:
        unsupported(f"the scope {scope!r} is not supported. The scopes are global, {', '.join(_SPACES)}")
    return with_lanes(partial(on_chip_buffer, take_name(_SPACES[scope]), _SPACES[scope]), shape, dtype)


def alloc_shared(shape: Any, dtype: Any, scope: str = "shared.dyn") -> Any:
    return alloc_buffer(shape, dtype, scope)


def alloc_fragment(shape: Any, dtype: Any, scope: str = "local.fragment") -> Any:
    return alloc_buffer(shape, dtype, scope)


def alloc_local(shape: Any, dtype: Any, scope: str = "local") -> Any:
    return alloc_buffer(shape, dtype, scope)


def alloc_var(dtype: Any, *args: Any, scope: str = "local.var", init: Any = None) -> Any:
    """A scalar for each thread, which assignment stores into. It starts at `init`, or at zero."""
    if others := {scope, *(value for value in args if isinstance(value, str))} - {"local.var", "local"}:
        unsupported(f"a variable is each thread's own, so its scope cannot be {others.pop()!r}. Allocate a buffer")
    initial = [value for value in (*args, init) if value is not None and not isinstance(value, str)]
    if len(initial) > 1:
        fail("T.alloc_var takes one initial value", TypeError)
    if DType(dtype).lanes > 1:
        vector: VectorElement = alloc_local(1, dtype)[0]
        vector.is_variable = True
        store(vector.place, *initial or [0])
        return vector
    return new_variable(take_name("variable"), dtype, *initial)


def alloc_global(shape: Any, dtype: Any, scope: str = "global") -> Buffer:
    """Device memory that lasts for one call."""
    trace = current()
    if trace.kernel is not None:
        fail("global scratch memory is allocated outside T.Kernel, as all blocks share it")
    trace.workspaces.append(global_buffer(take_name("workspace"), shape, dtype))
    return trace.workspaces[-1]


def view(src: Any, shape: Any = None, dtype: Any = None) -> Any:
    """The same bytes, in row-major order, as another shape or dtype."""
    if not isinstance(as_scalars(src), Buffer):
        fail(f"only a whole buffer has views, not {src!r}", TypeError)
    dtype = src.dtype if dtype is None else DType(dtype)
    return with_lanes(partial(_view, as_scalars(src)), src.shape if shape is None else shape, dtype)


def _view(src: Buffer, sizes_given: Any, dtype: DType) -> Buffer:
    shape = as_shape(sizes_given)
    if src.address is not None:
        unsupported(f"{src.name} is at a computed address, so it has no views. Give T.make_tensor the shape and dtype")
    bits = [
        math.prod(as_index(s).astype("int64") for s in (*sizes, n.bits))
        for sizes, n in ((shape, dtype), (src.shape, src.dtype))
    ]
    if as_index(bits[0] - bits[1]).constant not in (0, None):
        fail(f"{src} cannot be viewed as {dtype}{list(shape)}: the sizes in bits differ")
    if not same_sizes(src.strides, dense_strides(src.shape)) or src.placement is not None:
        fail(f"{src.name} is not dense and row-major, so it has no views")
    is_packed = dtype.packing > 1 and src.space in ("global", "shared")
    if dtype.packing != src.dtype.packing and src.space not in ("global", "shared"):
        unsupported(f"{src.name} is in registers, where 4-bit elements are not packed, so its dtype cannot change")
    name, sizes = take_name(src.name), list(shape)
    if is_packed:
        sizes[-1:] = packed_sizes(name, dtype, shape[-1:])
    scalar = storage_type(dtype, packed=is_packed).scalar
    storage = _C.view_of(src.storage, name, scalar, [as_index(size) for size in sizes])
    return Buffer(name, src.space, shape, dense_strides(shape), dtype, storage)


def reshape(src: Any, shape: Any) -> Any:
    return view(src, shape)
