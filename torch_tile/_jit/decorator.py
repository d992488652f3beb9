"""`jit`: a function that is traced and compiled once for each set of compile-time arguments."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Hashable, Iterable, Mapping
from types import MethodType
from typing import Any, NamedTuple

import torch
from torch.compiler import is_compiling

from torch_tile import _executor
from torch_tile._executor import key_of
from torch_tile._jit import registry
from torch_tile._jit.compiling import attempt, kernels_of, prepare_all
from torch_tile._jit.kernel import JITKernel
from torch_tile._jit.options import Flags, Options, OutIdx, PassConfigs, Target
from torch_tile.language.buffers import as_shape, dense_strides
from torch_tile.language.functions import ConstSource, EagerFunction
from torch_tile.language.program import PrimFunc
from torch_tile.language.tensors import Tensor
from torch_tile.language.values import static

Args = tuple[Any, ...]
Keywords = dict[str, Any]

_LAUNCH_OPTIONS = ("stream", "skip_check")


class Request(NamedTuple):
    """All that a kernel is traced from."""

    arguments: Keywords  # the compile-time ones, with defaults filled in
    constants: dict[str, int]  # of T.const

    def key(self, without: Iterable[str] = ()) -> Hashable:
        return key_of({name: value for name, value in (self.arguments | self.constants).items() if name not in without})


class Reading(NamedTuple):
    """Where a call has the value of a T.const."""

    name: str
    input: int
    is_stride: bool
    axis: int
    factor: int


class Form:
    """Where the arguments are, in calls with so many positional ones and these keywords.

    Binding a signature takes longer than a launch, so it is done once for each form. Positions count through the
    positional arguments, the keywords, and then `defaults`. csrc/ops/python/function_calls.cpp reads these fields.
    """

    def __init__(self, function: JITFunction, positional: int, keywords: tuple[str, ...]) -> None:
        parameters = function.signature.parameters
        names = [*list(parameters)[:positional], *keywords]
        absent = [name for name in function.runtime_names if name not in names]
        self.missing = [name for name in absent if parameters[name].default is inspect.Parameter.empty]
        self.defaults = tuple(parameters[name].default for name in absent)
        self.inputs = tuple([*names, *absent].index(name) for name in function.runtime_names)
        launching = [name for name in keywords if name in _LAUNCH_OPTIONS and name not in parameters]
        self.launch_options = {name: positional + keywords.index(name) for name in launching if function.is_eager}
        taken = {*self.inputs, *self.launch_options.values()}
        self.static = tuple(i for i in range(positional + len(keywords)) if i not in taken)
        # By the keys of the compile-time arguments: what to read of the tensors, and the kernel for what is read.
        self.known: dict[Hashable, tuple[tuple[Reading, ...], dict[Hashable, JITKernel]]] = {}


class JITFunction:
    """Calling a lazy function gives its kernel. Calling an eager one runs that."""

    def __init__(self, func: Callable[..., Any], options: Options) -> None:
        functools.update_wrapper(self, func)
        self.func = func
        self.options = options
        self.signature = inspect.signature(func)
        self._eager = EagerFunction(func)
        self.is_eager = self._eager.is_eager
        self.runtime_names = self._eager.runtime_names if self.is_eager else ()
        self._kernels: dict[Hashable, JITKernel] = {}
        self._forms: dict[Hashable, Form] = {}
        self._token = registry.register(self)

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __deepcopy__(self, memo: dict[int, Any]) -> JITFunction:
        return self

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if is_compiling():
            from torch_tile._jit.graph import call_function

            return call_function(self._token, args, kwargs)
        return _executor.call_function(self, args, kwargs)

    def _learn(self, form: Form, static: Hashable, args: Args, kwargs: Keywords) -> JITKernel:
        """For a call whose kernel is not in `form.known`. The caller enters it there."""
        if form.missing:
            raise TypeError(f"{self.func.__name__} is missing the argument {form.missing[0]}")
        kwargs = {name: value for name, value in kwargs.items() if name not in form.launch_options}
        kernel = self.kernel_for(args, kwargs) if self.is_eager else self.compile(*args, **kwargs)
        if static not in form.known:
            form.known[static] = (self.readings(args, kwargs), {})
        return kernel

    def form(self, positional: int, keywords: tuple[str, ...]) -> Form:
        form = self._forms.get((positional, keywords))
        if form is None:
            form = self._forms[positional, keywords] = Form(self, positional, keywords)
        return form

    def compile(self, /, *args: Any, **kwargs: Any) -> JITKernel:
        """The kernel for these arguments. A tensor may be left out if keywords give its `T.const` sizes."""
        kernel = self.kernel_for(args, kwargs)
        kernel.prepare_if_target_is_known()
        return kernel

    def get_tir(self, /, *args: Any, **kwargs: Any) -> PrimFunc:
        return self.trace(self.request(args, kwargs))

    def get_kernel_source(self, /, *args: Any, **kwargs: Any) -> str:
        return self.kernel_for(args, kwargs).get_kernel_source()

    def par_compile(
        self, configs: Iterable[Mapping[str, Any] | Args], num_workers: int | None = None, ignore_error: bool = False
    ) -> list[JITKernel | None]:
        """`compile` for each dict of keywords or tuple of arguments, in parallel."""
        calls = [((), dict(config)) if isinstance(config, Mapping) else (tuple(config), {}) for config in configs]
        return kernels_of(prepare_all([attempt(self.kernel_for, *call) for call in calls], num_workers), ignore_error)

    def kernel_for(self, args: Args, kwargs: Keywords) -> JITKernel:
        request = self.request(args, kwargs)
        key = request.key()
        if key not in self._kernels:
            self._kernels.setdefault(key, JITKernel(self.trace(request), options=self.options))
        return self._kernels[key]

    def trace(self, request: Request) -> PrimFunc:
        if self.is_eager:
            return self._eager.trace(request.arguments, request.constants)
        bound = inspect.BoundArguments(self.signature, request.arguments)
        func = self.func(*bound.args, **bound.kwargs)
        if not isinstance(func, PrimFunc):
            raise TypeError(
                f"{self.func.__name__} must open a T.Kernel or return a T.prim_func, but it returns {func!r}"
            )
        return func

    def request(self, args: Args, kwargs: Keywords) -> Request:
        arguments, inputs, overrides = self._bind(args, kwargs)
        sources = self._sources(arguments, overrides)
        constants = {
            name: overrides[name] if name in overrides else self._constant(name, source, inputs.get(source.parameter))
            for name, source in sources.items()
        }
        return Request(arguments, constants)

    def readings(self, args: Args, kwargs: Keywords) -> tuple[Reading, ...]:
        arguments, _, overrides = self._bind(args, kwargs)
        return tuple(
            Reading(name, self.runtime_names.index(source.parameter), source.is_stride, source.axis, source.factor)
            for name, source in self._sources(arguments, overrides).items()
            if name not in overrides
        )

    def _bind(self, args: Args, kwargs: Keywords) -> tuple[Keywords, Keywords, Keywords]:
        """The compile-time arguments, the run-time ones that are given, and keywords that name no parameter."""
        parameters = self.signature.parameters
        overrides = {name: value for name, value in kwargs.items() if self.is_eager and name not in parameters}
        try:
            bound = self.signature.bind_partial(*args, **{k: v for k, v in kwargs.items() if k not in overrides})
        except TypeError as error:
            raise TypeError(f"{self.func.__name__}: {error}") from None
        bound.apply_defaults()
        if missing := [name for name in parameters if name not in bound.arguments and name not in self.runtime_names]:
            raise TypeError(f"{self.func.__name__} is missing the argument {missing[0]}")
        inputs = {name: bound.arguments.pop(name) for name in self.runtime_names if name in bound.arguments}
        return dict(bound.arguments), inputs, overrides

    def _sources(self, arguments: Keywords, overrides: Keywords) -> dict[str, ConstSource]:
        sources = self._eager.constants(arguments) if self.is_eager else {}
        if unknown := [name for name in overrides if name not in sources]:
            raise TypeError(f"{self.func.__name__} has no parameter or T.const named {unknown[0]}")
        return sources

    def _constant(self, name: str, source: ConstSource, tensor: Any) -> int:
        what = f"{'stride' if source.is_stride else 'size'} {source.axis} of {source.parameter}"
        if isinstance(tensor, Tensor):
            shape = as_shape(tensor.shape)
            sizes = as_shape(tensor.strides or dense_strides(shape)) if source.is_stride else shape
            return static(sizes[source.axis], what)
        if not isinstance(tensor, torch.Tensor):
            raise TypeError(f"{self.func.__name__}: {name} is {what}. Pass a tensor there, or {name} as a keyword.")
        if source.axis >= tensor.dim():
            raise RuntimeError(f"{self.func.__name__}: {name} is {what}, but that has shape {list(tensor.shape)}")
        return (tensor.stride(source.axis) if source.is_stride else tensor.size(source.axis)) * source.factor


def jit(
    func: Callable[..., Any] | None = None,
    *,
    out_idx: OutIdx = None,
    target: Target = None,
    target_host: Target = None,
    execution_backend: str | None = None,
    verbose: bool | None = None,
    pass_configs: PassConfigs = None,
    debug_root_path: str | None = None,
    compile_flags: Flags = None,
) -> Any:
    """Decorates a function that returns a `T.prim_func` (lazy style) or that opens kernels itself (eager style)."""
    options = Options.of(out_idx, execution_backend, target, verbose, pass_configs, compile_flags, debug_root_path)

    def decorate(function: Callable[..., Any] | PrimFunc) -> JITFunction | JITKernel:
        return (
            JITKernel(function, options=options) if isinstance(function, PrimFunc) else JITFunction(function, options)
        )

    return decorate if func is None else decorate(func)
