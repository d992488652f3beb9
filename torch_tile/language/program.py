"""What tracing a function gives."""

from dataclasses import dataclass, field
from typing import Any

from torch_tile import _C
from torch_tile.language.dtypes import DType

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
    out_idx: tuple[int, ...] = ()  # the T.empty outputs, in the order they are returned
    pass_configs: dict[Any, Any] = field(default_factory=dict)
    compile_flags: tuple[str, ...] = ()

    @property
    def buffer_map(self) -> dict[Param, Param]:
        """Each tensor parameter's `shape`, `strides` and `dtype`."""
        return {param: param for param in self.params if param.buffer is not None}

    def script(self) -> str:
        return self.program.text()

    def __str__(self) -> str:
        return self.script()
