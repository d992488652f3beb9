"""What tracing a function gives."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch_tile import _C
from torch_tile.language.dtypes import INT32, INT64, DType
from torch_tile.language.errors import TraceError

Size = int | _C.Expr


@dataclass(frozen=True, eq=False)
class Param:
    """A tensor, which has a `buffer`, or a scalar, which has a `variable`.

    Sizes and strides count logical elements, `dtype.packing` of which share one element of the PyTorch tensor.
    """

    name: str
    dtype: DType
    shape: tuple[Size, ...] = ()
    strides: tuple[Size, ...] = ()
    buffer: _C.Buffer | None = None
    variable: _C.Expr | None = None
    is_output: bool = False  # declared by T.empty
    is_pointer: bool = False  # declared as T.ptr, so any tensor may stand for it
    may_overlap: bool = False  # named by T.annotate_restrict_buffers


@dataclass(frozen=True, eq=False)
class PrimFunc:
    """A traced function.

    The program's tensors are those of `params`, in order. Its scalars are those of `params`, then the dynamic sizes.
    """

    name: str
    program: _C.Program
    params: tuple[Param, ...]
    retrace: Callable[[DType], PrimFunc] | None = field(repr=False)  # with another index type, unless that is int64
    out_idx: tuple[int, ...] = ()  # the T.empty outputs, in the order they are returned
    pass_configs: dict[Any, Any] = field(default_factory=dict)
    compile_flags: tuple[str, ...] = ()

    @property
    def buffer_map(self) -> dict[Param, Param]:
        """Each tensor parameter's `shape`, `strides` and `dtype`."""
        return {param: param for param in self.params if param.buffer is not None}

    def with_wide_indices(self) -> PrimFunc:
        """A `T.prim_func` is traced before its options are known, so this runs the function again."""
        if self.retrace is None:
            return self
        if self.retrace(INT32).script() != self.script():
            raise TraceError(
                f"{self.name} must be traced again for 64-bit indices, but a value that it reads has changed. "
                "Compile it before the change, or define it in a function that takes the value as an argument"
            )
        return self.retrace(INT64)

    def script(self) -> str:
        return self.program.text()

    def __str__(self) -> str:
        return self.script()
