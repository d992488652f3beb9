"""Kernels inside torch.compile and torch.export, where each is an operator, `torch.ops.tile_kernels.<name>`.

Dynamo traces the two public functions, and runs those marked constant as it does so.
"""

import re
from functools import partial
from typing import Any

import torch
from torch.compiler import assume_constant_result
from torch.fx.experimental.symbolic_shapes import guard_scalar

from torch_tile._jit import registry
from torch_tile._jit.decorator import Args, JITFunction, Keywords
from torch_tile._jit.kernel import JITKernel, Stream

_operators: dict[str, Any] = {}


def _schema(kernel: JITKernel) -> str:
    arguments = []
    for i, param in enumerate(kernel.input_params):
        if param.buffer is None:
            kind = "float" if param.dtype.is_float else "SymInt" if param.dtype.is_integer else "bool"
        else:
            kind = f"Tensor(a{i}!)" if i in kernel.written_inputs else "Tensor?"
        arguments.append(f"{kind} arg{i}")
    return f"({', '.join(arguments)}) -> ({', '.join('Tensor' for _ in kernel.out_idx)})"


def _define(name: str, kernel: JITKernel) -> Any:
    outputs = [kernel.params[index] for index in kernel.out_idx]

    def run(*args: Any) -> Any:
        results = kernel.launch(args)
        return tuple(results) if len(outputs) > 1 else results

    def allocate(*args: Any) -> Any:
        device = kernel.get_profiler().device_of(args)
        results = tuple(
            torch.empty_strided(*layout, dtype=param.dtype.as_torch(), device=device)
            for param, layout in zip(outputs, kernel.layouts(outputs, args, {}), strict=True)
        )
        return results[0] if len(outputs) == 1 else results or None

    written = [f"arg{i}" for i in kernel.written_inputs]
    operator = torch.library.custom_op(f"tile_kernels::{name}", run, mutates_args=written, schema=_schema(kernel))
    operator.register_fake(allocate)
    return operator


@assume_constant_result  # type: ignore[untyped-decorator]
def _operator_name(token: str) -> str:
    # Inductor's caches know an operator only by its name.
    kernel: JITKernel = registry.find(token)
    name = f"{re.sub('[^A-Za-z_]', '_', kernel.name)}_{kernel.fingerprint}"
    if name not in _operators:
        _operators[name] = _define(name, kernel)
    return name


def call_kernel(token: str, *args: Any, stream: Stream = None, skip_check: bool = False) -> Any:
    if stream is not None:
        raise ValueError("inside torch.compile, a kernel runs on the current stream and takes no stream=")
    with torch.no_grad():
        results = getattr(torch.ops.tile_kernels, _operator_name(token))(*args)
    return list(results) if isinstance(results, tuple) else results


def _fixed(value: Any) -> Any:
    """Makes the graph specific to the present value of a symbolic number."""
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(_fixed(item) for item in value)
    if isinstance(value, dict):
        return {key: _fixed(item) for key, item in value.items()}
    return guard_scalar(value) if isinstance(value, int | float | torch.SymInt | torch.SymFloat) else value


@assume_constant_result  # type: ignore[untyped-decorator]
def _form(token: str, positional: int, keywords: tuple[str, ...]) -> tuple[Any, ...]:
    function: JITFunction = registry.find(token)
    form = function.form(positional, keywords)
    if form.missing:
        raise TypeError(f"{function.func.__name__} is missing the argument {form.missing[0]}")
    return function.is_eager, form.static, form.inputs, form.defaults, tuple(form.launch_options)


@assume_constant_result  # type: ignore[untyped-decorator]
def _readings(token: str, args: Args, kwargs: Keywords) -> tuple[Any, ...]:
    return tuple(tuple(reading) for reading in registry.find(token).readings(args, kwargs))


@assume_constant_result  # type: ignore[untyped-decorator]
def _kernel_token(token: str, args: Args, kwargs: Keywords) -> str:
    function: JITFunction = registry.find(token)
    return function.kernel_for(args, kwargs).token


def call_function(token: str, args: Args, kwargs: Keywords) -> Any:
    is_eager, static, positions, defaults, launch_options = _form(token, len(args), tuple(kwargs))
    values = (*args, *kwargs.values(), *defaults)
    fixed = [_fixed(value) if i in static else None for i, value in enumerate(values)]
    fixed_args = tuple(fixed[: len(args)])
    fixed_kwargs = {name: fixed[len(args) + i] for i, name in enumerate(kwargs) if name not in launch_options}
    if not is_eager:
        return partial(call_kernel, _kernel_token(token, fixed_args, fixed_kwargs))
    inputs = tuple(values[i] for i in positions)
    for name, i, is_stride, axis, factor in _readings(token, fixed_args, fixed_kwargs):
        fixed_kwargs[name] = _fixed(inputs[i].stride(axis) if is_stride else inputs[i].size(axis)) * factor
    stream = kwargs["stream"] if "stream" in launch_options else None
    return call_kernel(_kernel_token(token, fixed_args, fixed_kwargs), *inputs, stream=stream)
