"""The program being traced: its open blocks, and what it has declared so far."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from enum import Enum
from typing import TYPE_CHECKING, Any

from torch_tile import _C
from torch_tile.language.dtypes import INT32, DType
from torch_tile.language.errors import OutsideKernelError, fail, here
from torch_tile.language.values import Value

if TYPE_CHECKING:
    from torch_tile.language.buffers import Buffer
    from torch_tile.language.kernels import Kernel
    from torch_tile.language.loops import NestedParallel


class Kind(Enum):
    FUNCTION = "function"
    KERNEL = "kernel"
    BRANCH = "run-time if"
    LOOP = "loop"
    PARALLEL = "parallel loop"


@dataclass(eq=False)
class Scope:
    """A block of statements."""

    kind: Kind
    parent: Scope | None
    always_runs: bool = False
    is_open: bool = True
    is_empty: bool = True
    builder: _C.Builder = field(default_factory=_C.Builder)
    counters: list[Value] = field(default_factory=list)  # of a parallel loop
    # A parallel loop that is, so far, all of this parallel loop's body.
    only_child: NestedParallel | None = None
    returns: bool = False  # holds a T.thread_return
    # Of a loop: the bindings from outside it that its body has read.
    reads: set[object] = field(default_factory=set)

    def outward(self) -> Iterator[Scope]:
        scope: Scope | None = self
        while scope is not None:
            yield scope
            scope = scope.parent

    def statements(self) -> _C.Builder:
        if self.only_child is not None:
            self.only_child.append_as_serial(self.builder)
            self.only_child = None
        self.is_empty = False
        return self.builder


@dataclass(eq=False)
class Trace:
    name: str
    scope: Scope = field(default_factory=lambda: Scope(Kind.FUNCTION, None, always_runs=True))
    kernel: Kernel | None = None
    kernels: list[_C.Kernel] = field(default_factory=list)
    workspaces: list[Buffer] = field(default_factory=list)
    outputs: list[Buffer] = field(default_factory=list)
    scalars: list[Value] = field(default_factory=list)  # the parameters, and the sizes of their tensors
    memories: list[_C.Buffer] = field(default_factory=list)  # behind the tensors at computed addresses
    # Of the run-time `if`s around the next kernel.
    launch_conditions: list[Value] = field(default_factory=list)
    may_overlap: list[_C.Buffer] = field(default_factory=list)
    pass_configs: dict[Any, Any] = field(default_factory=dict)
    compile_flags: list[str] = field(default_factory=list)
    # Eager style only. Without `constants`, this is the run that looks for them, and makes `symbols` in their place.
    is_eager: bool = False
    constants: dict[str, int] | None = None
    symbols: dict[str, Value] = field(default_factory=dict)
    # Of blocks, serial loops and indices into tensors. It is int64 once an int32 could not count a tensor's elements.
    index_type: DType = INT32
    # Conditions on sizes and scalars, from outside any kernel. Later kernels check them.
    assertions: list[tuple[Value, str]] = field(default_factory=list)
    checked_assertions: int = 0
    # The name that the value being computed will be assigned to.
    next_name: str | None = None
    # Whether the expression being traced is evaluated only under a run-time condition.
    is_conditional: bool = False


_current: ContextVar[Trace | None] = ContextVar("trace", default=None)


@contextmanager
def tracing(trace: Trace) -> Iterator[None]:
    token = _current.set(trace)
    try:
        yield
    finally:
        _current.reset(token)


def current() -> Trace:
    trace = _current.get()
    if trace is None:
        fail("this belongs in a function decorated with T.prim_func or jit")
    return trace


def current_kernel() -> Kernel:
    kernel = current().kernel
    if kernel is None:
        fail("this belongs inside `with T.Kernel(...)`", OutsideKernelError)
    return kernel


def emit() -> _C.Builder:
    """Where the next statement goes."""
    current_kernel()
    trace = current()
    if trace.is_conditional:
        fail(
            "a macro or an operation with an effect cannot be part of a run-time `and`, `or` or conditional expression"
        )
    return trace.scope.statements()


@contextmanager
def nested(kind: Kind, *, always_runs: bool = False) -> Iterator[Scope]:
    trace = current()
    outer = trace.scope
    trace.scope = scope = Scope(kind, outer, always_runs)
    try:
        yield scope
    finally:
        scope.is_open = False
        trace.scope = outer


@contextmanager
def when(condition: Value) -> Iterator[None]:
    if condition.constant:
        yield
        return
    with nested(Kind.BRANCH) as body:
        yield
    emit().branch(here(), condition, body.builder, _C.Builder())


def in_parallel() -> bool:
    return any(scope.kind is Kind.PARALLEL for scope in current().scope.outward())


def is_parallel_index(index: Value) -> bool:
    counters = [counter for scope in current().scope.outward() for counter in scope.counters]
    return any(variable.same_as(counter) for variable in index.variables() for counter in counters)


def take_name(default: str) -> str:
    trace = current()
    name, trace.next_name = trace.next_name, None
    return name or default


def snapshot(value: Value, name: str = "value") -> Value:
    """The value as it is here, whatever is stored later."""
    return Value(emit().let(here(), name, value) if value.reads_memory else value)
