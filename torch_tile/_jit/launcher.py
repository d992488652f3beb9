"""Describes a traced function to the C++ code that checks and launches its calls."""

from collections.abc import Sequence

import torch

from torch_tile import _C
from torch_tile._executor import Kind, Launcher, Parameter
from torch_tile._jit.options import Options
from torch_tile.language.program import Param, PrimFunc, Size


def output_indices(func: PrimFunc, out_idx: tuple[int, ...] | None) -> list[int]:
    if func.out_idx and out_idx:
        raise ValueError(f"{func.name} declares its outputs with T.empty, so it takes no out_idx")
    count, outputs = len(func.params), []
    for index in func.out_idx or out_idx or ():
        if not -count <= index < count:
            raise ValueError(f"out_idx has {index}, but {func.name} has {count} parameters")
        if func.params[index].buffer is None or index % count in outputs:
            raise ValueError(f"out_idx must name tensors, each once, but {index} is {func.params[index].name}")
        outputs.append(index % count)
    return outputs


def _parameter(param: Param) -> Parameter:
    dtypes = [param.dtype.as_torch()]
    if param.dtype.packing > 1:
        dtypes = list(dict.fromkeys([*dtypes, torch.int8, torch.uint8]))
    kind = Kind.NUMBER if param.buffer is None else Kind.POINTER if param.is_pointer else Kind.TENSOR
    return Parameter(param.name, kind, dtypes, param.dtype.packing, param.may_overlap)


def _exprs(sizes: Sequence[Size]) -> list[_C.Expr]:
    return [size if isinstance(size, _C.Expr) else _C.constant("i64", size) for size in sizes]


def declarations(func: PrimFunc) -> str:
    """A program without kernels, whose tensors have the shapes that the user wrote, packed or not."""
    tensors = [_C.global_buffer(p.name, "u8", _exprs(p.shape), _exprs(p.strides), 1) for p in func.buffer_map]
    return _C.Program(func.program.scalars, tensors, [], []).text()


def make_launcher(func: PrimFunc, outputs: list[int], options: Options) -> Launcher:
    return Launcher(
        func.name,
        [_parameter(param) for param in func.params],
        declarations(func),
        func.program.text(locations=True),
        outputs,
        None if options.kind is None else torch.device("cpu" if options.kind == "cpu" else "cuda"),
        options.fast_math,
    )
