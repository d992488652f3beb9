"""Traces whole functions: `T.prim_func`, `T.macro`, and the bodies of eager-style jit functions."""

from __future__ import annotations

import ast
import contextlib
import functools
import inspect
import weakref
from collections.abc import Callable, Mapping
from types import CodeType, MethodType
from typing import Any, NamedTuple

import torch

from torch_tile import _C
from torch_tile.language import rewrite, source
from torch_tile.language.activation import Activation, frozen
from torch_tile.language.buffers import Buffer, Element, Variable, as_scalars, global_buffer
from torch_tile.language.dtypes import INT32, INT64, DType
from torch_tile.language.errors import NestedKernelError, OutsideKernelError, TraceError, checking, fail
from torch_tile.language.kernels import Kernel
from torch_tile.language.pointers import ptr
from torch_tile.language.program import Param, PrimFunc
from torch_tile.language.tensors import Ref, Tensor, Var
from torch_tile.language.trace import Trace, current, emit, snapshot, tracing
from torch_tile.language.values import Value, as_index
from torch_tile.language.vectors import with_lanes

Function = Callable[..., Any]

_KERNELS = {"Kernel", "ClusterKernel"}

_rewritten: weakref.WeakKeyDictionary[CodeType, dict[str, CodeType]] = weakref.WeakKeyDictionary()


def _run(function: Function, arguments: dict[str, Any], declare: Callable[[str, Any, Any], Any] | None = None) -> Any:
    """`arguments` has every parameter, in order."""
    # Code objects compare equal across files.
    by_file = _rewritten.setdefault(function.__code__, {})
    file = function.__code__.co_filename
    if file not in by_file:
        by_file[file] = source.recompiled(function, rewrite.rewrite)
    return source.with_code(function, by_file[file])(Activation(arguments, declare), *arguments.values())


def _is_run_time(annotation: Any) -> bool:
    return isinstance(annotation, Tensor | DType | ptr) or annotation is ptr


def _note_scalars(*sizes: Any) -> None:
    scalars = current().scalars
    for variable in (variable for size in sizes if isinstance(size, Value) for variable in size.variables()):
        if not any(variable.same_as(known) for known in scalars):
            scalars.append(Value(variable))


def _parameter(name: str, annotation: Any) -> Any:
    if isinstance(annotation, Tensor):
        if annotation.strides is not None and annotation.dtype.lanes > 1:
            fail(f"{name} has strides, so its dtype must be a scalar one, not {annotation.dtype}")
        make = functools.partial(global_buffer, name, strides=annotation.strides)
        tensor = with_lanes(make, annotation.shape, annotation.dtype)
        _note_scalars(*as_scalars(tensor).shape, *as_scalars(tensor).strides)
        return tensor
    if isinstance(annotation, str | torch.dtype) or any(annotation is builtin for builtin in (bool, int, float)):
        annotation = DType(annotation)
        if annotation.is_encoded:
            fail(f"the scalar {name} cannot be {annotation}, which is only for tensors")
        scalar = Value(_C.data_variable(name, annotation.scalar))
        _note_scalars(scalar)
        return scalar
    if not _is_run_time(annotation):
        fail(f"annotate {name} as T.Tensor(shape, dtype), T.ptr or a dtype. Its annotation gives: {annotation!r}")
    return ptr(name)


def _param(trace: Trace, name: str, argument: Buffer | Value | ptr, *, is_output: bool = False) -> Param:
    if isinstance(argument, Value):
        return Param(name, argument.dtype, variable=argument)
    buffer = argument.buffer if isinstance(argument, ptr) else as_scalars(argument)
    if buffer is None:
        fail(f"the pointer {name} is never given a shape by T.make_tensor")
    return Param(
        name,
        buffer.dtype,
        buffer.shape,
        buffer.strides,
        buffer.storage,
        is_output=is_output,
        is_pointer=isinstance(argument, ptr),
        may_overlap=buffer.storage in trace.may_overlap,
    )


def _finish(
    trace: Trace,
    arguments: Mapping[str, Buffer | Value | ptr],
    out_idx: tuple[int, ...],
    retrace: Callable[[DType], PrimFunc] | None,
) -> PrimFunc:
    if trace.checked_assertions < len(trace.assertions):
        _, message = trace.assertions[-1]
        raise TraceError(f"{message}: no kernel follows this assert to check it. Move it before T.Kernel")
    params = [_param(trace, name, argument) for name, argument in arguments.items()]
    params += [_param(trace, output.name, output, is_output=True) for output in trace.outputs]
    scalars = [param.variable for param in params if param.variable is not None]
    for param in params:
        for size in (*param.shape, *param.strides):
            for variable in as_index(size).variables():
                if not any(variable.same_as(known) for known in scalars):
                    scalars.append(Value(variable))
    tensors = [param.buffer for param in params if param.buffer is not None]
    program = _C.Program(scalars, tensors, [workspace.storage for workspace in trace.workspaces], trace.kernels)
    with checking():
        program.verify()
    return PrimFunc(
        trace.name, program, tuple(params), retrace, out_idx, trace.pass_configs, tuple(trace.compile_flags)
    )


def prim_func(func: Function | None = None, *, private: bool = False) -> Any:
    """Traces a function whose parameters are all declared as tensors, pointers or scalars."""
    if func is None:
        return prim_func
    function = EagerFunction(func, is_prim_func=True)
    try:
        return function.trace({}, {})
    except OutsideKernelError as error:
        if _KERNELS & _mentions(source.definition(func)[0]):
            raise
        # A function that opens no kernel is one, of a single thread.
        try:
            return function.trace({}, {}, lambda: Kernel(1, threads=1))
        except NestedKernelError:
            raise error from None


class Macro:
    """A function that is traced wherever it is called."""

    def __init__(self, function: Function) -> None:
        functools.update_wrapper(self, function)
        self._function = function
        self._signature = inspect.signature(function)
        self._references = {
            name for name, annotation in source.annotations(function).items() if annotation is Ref or annotation is Var
        }

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if current().is_conditional:
            emit()
        bound = self._signature.bind(*args, **kwargs)
        bound.apply_defaults()
        return _run(self._function, {name: self._passed(name, value) for name, value in bound.arguments.items()})

    def _passed(self, name: str, value: Any) -> Any:
        if name not in self._references:
            return frozen(value, name)
        if not isinstance(value, Element):
            fail(f"{name} is a T.Ref, so it takes a variable or an element, not {value!r}")
        reference = Variable(value.buffer, [snapshot(index) for index in value.indices])
        reference.is_named = True
        return reference


def macro(func: Function | None = None) -> Any:
    return macro if func is None else Macro(func)


class ConstSource(NamedTuple):
    """A `T.const` is `factor` times this size or stride of the PyTorch tensor."""

    parameter: str
    is_stride: bool
    axis: int
    factor: int


class _SignatureKnown(BaseException):
    """Ends the first run of an eager function."""


def _mentions(tree: ast.AST) -> set[str]:
    """The attributes and names that a function uses, leaving out the functions inside it."""
    found = set()
    for node in ast.iter_child_nodes(tree):
        if isinstance(node, ast.Attribute | ast.Name):
            found.add(node.attr if isinstance(node, ast.Attribute) else node.id)
        if not isinstance(node, ast.FunctionDef):
            found |= _mentions(node)
    return found


def defines_prim_func(func: Function) -> bool:
    tree, _ = source.definition(func)
    inner = (node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef) and node is not tree)
    return any("prim_func" in ast.unparse(decorator) for node in inner for decorator in node.decorator_list)


_PYTHON_HINTS = {"int", "float", "bool", "str", "tuple", "list", "dict"}


class EagerFunction:
    """A function that declares its tensors and opens its kernels in its own body."""

    runtime_names: tuple[str, ...]
    _declared: set[str]

    def __init__(self, func: Function, *, is_prim_func: bool = False) -> None:
        self._function, self._is_prim_func = func, is_prim_func
        self._signature = inspect.signature(func)
        self._annotations = {name: hint for name, hint in source.annotations(func).items() if _is_run_time(hint)}
        if func.__name__ == "<lambda>" and not is_prim_func:
            # It has no statements, so it can only return a function that is traced already.
            self._declared, self.runtime_names, self.is_eager = set(), (), False
            return
        tree, _ = source.definition(func)
        self._declared = {
            name
            for name, node in rewrite.declarations(tree)
            if ast.unparse(node.annotation).partition("[")[0] not in _PYTHON_HINTS
        }
        if is_prim_func:
            hints = source.annotations(func)
            self._annotations = {n: hints.get(n) for n in self._signature.parameters if n not in self._declared}
        self.runtime_names = tuple(n for n in self._signature.parameters if n in {*self._declared, *self._annotations})
        opens_kernels = bool(self._declared or _mentions(tree) & {*_KERNELS, "empty"})
        has_tensors = any(not isinstance(hint, DType) for hint in self._annotations.values())
        self.is_eager = (opens_kernels or has_tensors) and not defines_prim_func(func)

    def constants(self, arguments: Mapping[str, Any]) -> dict[str, ConstSource]:
        """Runs the body, with symbols for `T.const`, until every tensor is declared."""
        trace = Trace(self._function.__name__, is_eager=True)
        parameters: dict[str, Any] = {}
        if self._declared:
            with contextlib.suppress(_SignatureKnown):
                self._run(trace, arguments, parameters)
        sources: dict[str, ConstSource] = {}
        for name, symbol in trace.symbols.items():
            for buffer in (parameter for parameter in parameters.values() if isinstance(parameter, Buffer)):
                for is_stride, sizes in ((False, buffer.shape), (True, buffer.strides)):
                    for axis in (axis for axis, size in enumerate(sizes) if symbol.same_as(as_index(size))):
                        is_packed = (axis == len(sizes) - 1) != is_stride
                        factor = buffer.dtype.packing if is_packed else 1
                        sources.setdefault(name, ConstSource(buffer.name, is_stride, axis, factor))
        return sources

    def trace(
        self,
        arguments: Mapping[str, Any],
        constants: Mapping[str, int],
        around_body: Callable[[], Any] = contextlib.nullcontext,
        index_type: DType = INT32,
    ) -> PrimFunc:
        trace = Trace(
            self._function.__name__, is_eager=not self._is_prim_func, constants=dict(constants), index_type=index_type
        )
        parameters: dict[str, Any] = {}
        result = self._run(trace, arguments, parameters, around_body)
        returned = [] if result is None else list(result) if isinstance(result, tuple | list) else [result]
        returned = [as_scalars(output) for output in returned]
        if sorted(map(id, returned)) != sorted(map(id, trace.outputs)):
            code = self._function.__code__
            raise TraceError(
                f"{_C.Location(code.co_filename, code.co_firstlineno).prefix}{trace.name} must return each of its "
                f"T.empty outputs once, and nothing else, but it declares {trace.outputs} and returns {returned}"
            )
        out_idx = tuple(len(parameters) + trace.outputs.index(output) for output in returned)
        retrace = (
            None if trace.index_type == INT64 else functools.partial(self.trace, arguments, constants, around_body)
        )
        return _finish(trace, {name: parameters[name] for name in self.runtime_names}, out_idx, retrace)

    def _run(
        self,
        trace: Trace,
        arguments: Mapping[str, Any],
        parameters: dict[str, Any],
        around_body: Callable[[], Any] = contextlib.nullcontext,
    ) -> Any:
        undeclared = set(self._declared)

        def declare(name: str, value: Any, annotation: Any) -> Any:
            if name not in self._declared:
                return value
            parameters[name] = _parameter(name, annotation)
            undeclared.discard(name)
            if trace.constants is None and not undeclared:
                raise _SignatureKnown
            return parameters[name]

        with tracing(trace):
            parameters.update({name: _parameter(name, hint) for name, hint in self._annotations.items()})
            given = {
                name: parameters.get(name) if name in self.runtime_names else arguments[name]
                for name in self._signature.parameters
            }
            with around_body():
                return _run(self._function, given, declare)
