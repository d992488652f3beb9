"""What a function declares: its tensors, their sizes, and its outputs."""

from __future__ import annotations

import functools
import re
from typing import Any

from torch_tile import _C
from torch_tile.language.buffers import LARGEST_INT32_SIZE, as_scalars, global_buffer
from torch_tile.language.dtypes import DType
from torch_tile.language.errors import fail, unsupported
from torch_tile.language.memory import view
from torch_tile.language.pointers import ptr
from torch_tile.language.trace import current, take_name
from torch_tile.language.values import Value, is_scalar
from torch_tile.language.vectors import with_lanes

_LARGEST_SIZES = {"i32": LARGEST_INT32_SIZE, "i64": 2**48}


class Tensor:
    """The annotation of a dense, row-major tensor."""

    shape: Any
    dtype: DType
    strides: Any

    def __new__(
        cls, shape: Any, dtype: Any = "float32", data: Any = None, strides: Any = None, scope: Any = None
    ) -> Any:
        dtype = "int64" if dtype is ptr else dtype
        if data is not None and strides is not None:
            unsupported("a view of another buffer's data is dense, and takes no strides")
        if data is not None:
            return view(data, shape, dtype)
        self = super().__new__(cls)
        self.shape, self.dtype, self.strides = shape, DType(dtype), strides
        return self

    def __class_getitem__(cls, key: Any) -> Any:
        if not isinstance(key, tuple) or all(is_scalar(part) for part in key):
            return cls(key)
        return cls(*key)


class StridedTensor(Tensor):
    """The annotation of a tensor with strides, in elements."""

    def __new__(cls, shape: Any, strides: Any, dtype: Any = "float32") -> Any:
        return super().__new__(cls, shape, dtype, strides=strides)


class SharedBuffer(Tensor):
    """Documents a macro's parameter."""


class FragmentBuffer(Tensor):
    """Documents a macro's parameter."""


class LocalBuffer(Tensor):
    """Documents a macro's parameter."""


class Ref:
    """The annotation of a macro's parameter that stands for the caller's variable or element."""

    def __class_getitem__(cls, key: Any) -> type[Ref]:
        return cls


class _AnyVariable(type):
    def __instancecheck__(cls, thing: Any) -> bool:
        return isinstance(thing, Value) and thing.op == "variable"


class Var(Ref, metaclass=_AnyVariable):
    """As an annotation, an older name of `Ref`. Called, of `dynamic`."""

    def __new__(cls, name: str, dtype: Any = "int32") -> Any:
        return dynamic(name, dtype)


def _size_variable(name: str, dtype: DType) -> Value:
    scalar = dtype.scalar
    if scalar not in _LARGEST_SIZES:
        fail(f"the size {name} must be int32 or int64, not {dtype}")
    return Value(_C.variable(name, scalar, (0, _LARGEST_SIZES[scalar], 1)))


_named_size = functools.cache(_size_variable)


def _one_or_tuple(values: list[Any]) -> Any:
    return values[0] if len(values) == 1 else tuple(values)


def _split(names: str) -> list[str]:
    return re.findall(r"[^,\s]+", names)


def dynamic(name: str, dtype: Any = "int32") -> Any:
    """Sizes that each call reads from its arguments. One name is one size."""
    return _one_or_tuple([_named_size(part, DType(dtype)) for part in _split(name)])


def const(name: str, dtype: Any = "int32") -> Any:
    """Sizes that are read from the arguments and compiled in."""
    trace = current()
    if not trace.is_eager:
        fail("T.const belongs in the body of a jit function. In a T.prim_func, use T.dynamic or a Python number")
    if trace.constants is None:
        return _one_or_tuple(
            [trace.symbols.setdefault(part, _size_variable(part, DType(dtype))) for part in _split(name)]
        )
    if missing := [part for part in _split(name) if part not in trace.constants]:
        fail(f"{missing[0]} must appear on its own as a size or stride of a tensor parameter")
    return _one_or_tuple([trace.constants[part] for part in _split(name)])


def empty(*shape: Any, dtype: Any = "float32") -> Any:
    """An output, which the function must return."""
    trace = current()
    if trace.kernel is not None:
        fail("T.empty belongs outside T.Kernel")
    if shape and not is_scalar(shape[-1]) and not isinstance(shape[-1], tuple | list):
        shape, dtype = shape[:-1], shape[-1]
    output = with_lanes(
        functools.partial(global_buffer, take_name("out")), shape[0] if len(shape) == 1 else shape, dtype
    )
    trace.outputs.append(as_scalars(output))
    return output
