"""Run-time loops. Each body is traced once, with variables for its indices."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

from torch_tile import _C
from torch_tile.language.dtypes import INT32, promote
from torch_tile.language.errors import OutsideKernelError, fail, here
from torch_tile.language.trace import Kind, Scope, current, current_kernel, emit, in_parallel, nested, snapshot, when
from torch_tile.language.values import Value, as_condition, as_index, binary, common_type, convert, plain, static

# A parallel loop whose extent is known only at run time goes in pieces of at most this many points along that axis.
_PIECE = 1024


class Loop:
    """What a `for` statement of a kernel iterates over."""

    def __init__(self, body: Any, bounds: tuple[Any, Any, Any] | None = None) -> None:
        self._body, self._bounds = body, bounds

    @property
    def iterations(self) -> Iterator[Any]:
        if current().kernel is None:
            # Around kernels, the body is traced for each index in turn.
            bounds = [plain(bound) for bound in self._bounds or [None]]
            if not all(isinstance(bound, int) for bound in bounds):
                fail(
                    "outside T.Kernel, a loop must be serial and its bounds known while tracing. Make them T.const, "
                    "or call the kernel in a Python loop",
                    OutsideKernelError,
                )
            yield from map(as_index, range(*bounds))
            return
        with self._body as indices:
            yield indices[0] if len(indices) == 1 else tuple(indices)

    def __iter__(self) -> Any:
        fail("only a `for` statement in a T.prim_func, T.macro or jit function can run this loop", TypeError)


def _counter(extent: int) -> Value:
    return Value(_C.variable("i", "i32", (0, extent - 1, 1)))


@contextmanager
def counted(start: Any, stop: Any, step: Any = 1, stages: int = 0) -> Iterator[list[Value]]:
    where = here()
    bounds = [snapshot(as_index(bound), "bound") for bound in (start, stop, step)]
    start, stop, step = (convert(bound, promote(common_type(*bounds), current().index_type)) for bound in bounds)
    if step.constant == 0:
        fail("the step of a loop must not be zero")
    if step.bounds[0] <= 0 and not (step.bounds[1] > 0 and step.bounds[0] == 0):
        # The IR counts upward only.
        sign = Value(_C.apply("select", [step < 0, convert(-1, step.dtype), convert(1, step.dtype)]))
        with counted(0, ((stop - start) * sign + abs(step) - 1) // abs(step), 1, stages) as (turn,):
            yield [start + turn * step]
        return
    multiple = math.gcd(start.bounds[2], step.bounds[2])
    counter = Value(
        _C.variable("i", start.scalar, (start.bounds[0], max(stop.bounds[1] - 1, start.bounds[0]), multiple))
    )
    with nested(Kind.LOOP, always_runs=start.bounds[1] < stop.bounds[0]) as body:
        yield [counter]
    emit().loop(where, counter, (start, stop, step), stages, body.builder)
    pass_on_return(body)


def _range(start: Any, stop: Any, step: Any = None) -> tuple[Any, Any, Any]:
    return (0, start, 1 if step is None else step) if stop is None else (start, stop, 1 if step is None else step)


def serial(start: Any = 0, stop: Any = None, step: Any = None, *, annotations: Any = None) -> Loop:
    return Loop(counted(*_range(start, stop, step)), _range(start, stop, step))


def unroll(
    start: Any = 0,
    stop: Any = None,
    step: Any = None,
    *,
    explicit: bool = False,
    unroll_factor: int | None = None,
    annotations: Any = None,
) -> Loop:
    return serial(start, stop, step)


def Pipelined(
    start: Any = 0,
    stop: Any = None,
    num_stages: int = 0,
    order: Any = None,
    stage: Any = None,
    sync: Any = None,
    group: Any = None,
    annotations: Any = None,
) -> Loop:
    if in_parallel():
        fail("T.Pipelined cannot be inside T.Parallel")
    return Loop(counted(*_range(start, stop), stages=max(static(num_stages, "num_stages"), 0)))


@contextmanager
def _vectorized(start: Value, lanes: int) -> Iterator[list[Value]]:
    where, counter = here(), _counter(lanes)
    with nested(Kind.LOOP, always_runs=True) as body:
        yield [start + counter]
    emit().vectorized(where, counter, lanes, body.builder)
    pass_on_return(body)


def each_lane(lanes: Any, start: Any = 0) -> Any:
    """A loop whose iterations are independent, so that their accesses may be vectors."""
    if not isinstance(lanes, int) or lanes not in (2, 4, 8, 16) or in_parallel():
        return counted(start, as_index(start) + lanes)
    return _vectorized(snapshot(as_index(start)), lanes)


def vectorized(start: Any = 0, stop: Any = None, *, annotations: Any = None) -> Loop:
    start, stop, _ = _range(start, stop)
    return Loop(each_lane(plain(as_index(stop) - as_index(start)), start))


@contextmanager
def serial_nest(extents: Sequence[Any]) -> Iterator[list[Value]]:
    with ExitStack() as stack:
        yield [stack.enter_context(counted(0, extent))[0] for extent in extents]


def grid(*extents: Any) -> Loop:
    return Loop(serial_nest(extents))


@dataclass
class NestedParallel:
    """A parallel loop inside another. It merges with that one if it is the whole body, and is otherwise serial."""

    where: _C.Location
    counters: list[Value]
    extents: list[int]
    body: _C.Builder

    def append_as_serial(self, builder: _C.Builder) -> None:
        body = self.body
        for counter, extent in zip(reversed(self.counters), reversed(self.extents), strict=True):
            inner, body = body, _C.Builder()
            body.loop(self.where, counter, (as_index(0), as_index(extent), as_index(1)), 0, inner)
        builder.extend(body)


@contextmanager
def _constant_parallel(extents: list[int]) -> Iterator[list[Value]]:
    where, outer, is_nested = here(), current().scope, in_parallel()
    counters = [_counter(max(extent, 1)) for extent in extents]
    with nested(Kind.PARALLEL, always_runs=all(extent > 0 for extent in extents)) as body:
        body.counters = counters
        yield counters
    if any(extent <= 0 for extent in extents):
        return
    loop = NestedParallel(where, counters, extents, body.builder)
    if (child := body.only_child) is not None:
        loop = NestedParallel(where, counters + child.counters, extents + child.extents, child.body)
    if not is_nested:
        emit().parallel(where, loop.counters, loop.extents, loop.body)
    elif outer.kind is Kind.PARALLEL and outer.is_empty and outer.only_child is None:
        outer.only_child = loop
    else:
        loop.append_as_serial(emit())


@contextmanager
def points(extents: Sequence[Any]) -> Iterator[list[Value]]:
    """A parallel loop."""
    sizes = [snapshot(as_index(extent), "extent") for extent in extents]
    with ExitStack() as stack:
        origins, piece = [], []
        for size in sizes:
            if size.constant is not None or size.bounds[1] <= _PIECE:
                origins.append(as_index(0))
                piece.append(size.bounds[1])
            else:
                piece.append(_PIECE if size is sizes[-1] else 1)
                origins.append(stack.enter_context(counted(0, size, piece[-1]))[0])
        counters = stack.enter_context(_constant_parallel(piece))
        indices = [origin + counter for origin, counter in zip(origins, counters, strict=True)]
        inside = as_condition(True)
        for index, size in zip(indices, sizes, strict=True):
            inside = inside & (index < size)
        stack.enter_context(when(inside))
        yield indices


def Parallel(
    *extents: Any,
    coalesced_width: int | None = None,
    loop_layout: Any = None,
    prefer_async: bool | None = None,
    annotations: Any = None,
) -> Loop:
    return Loop(points(extents))


def parallel(start: Any = 0, stop: Any = None, *, annotations: Any = None) -> Loop:
    @contextmanager
    def shifted(first: Any, last: Any) -> Iterator[list[Value]]:
        with points([as_index(last) - first]) as (index,):
            yield [index + first]

    return Loop(shifted(*_range(start, stop)[:2]))


def strip_coordinates(tile: Value, rows: Value, columns: Value, width: Any) -> tuple[Value, Value]:
    """The row and column of a tile, if tiles are numbered row by row within strips of `width` columns."""
    strip, place = tile // (rows * width), tile % (rows * width)
    first = strip * width
    if (columns % width).constant != 0:
        width = binary("max", binary("min", columns - first, width), 1)
    return place // width, first + place % width


@contextmanager
def _persistent(domain: Sequence[Any], wave_size: Any, index: Any, group_size: Any) -> Iterator[list[Value]]:
    *leading, last = (as_index(size) for size in domain)
    rows = math.prod(leading, start=as_index(1))
    with counted(index, rows * last, wave_size) as (tile,):
        row, column = strip_coordinates(tile, rows, last, group_size)
        coordinates = [*index_to_coordinates(row, leading), column]
        yield [_promised(coordinate, size) for coordinate, size in zip(coordinates, [*leading, last], strict=True)]


def _promised(coordinate: Value, size: Value) -> Value:
    variable = Value(_C.variable("tile", "i32", (0, max(size.bounds[1] - 1, 0), 1)))
    emit().bind(here(), variable, convert(coordinate, INT32))
    return convert(variable, current().index_type)


def Persistent(domain: Sequence[Any], wave_size: Any, index: Any, group_size: Any = 8, num_stages: int = 0) -> Loop:
    return Loop(_persistent(domain, wave_size, index, group_size))


def index_to_coordinates(index: Any, shape: Sequence[Any]) -> list[Value]:
    """The row-major coordinates of a flat index."""
    rest, coordinates = as_index(index), []
    for size in reversed(shape):
        coordinates.append(rest % size)
        rest = rest // size
    return coordinates[::-1]


def jump(*, leaves_loop: bool) -> None:
    if current().kernel is None:
        fail("`break` and `continue` belong inside T.Kernel", OutsideKernelError)
    loop = next((scope for scope in current().scope.outward() if scope.kind in (Kind.LOOP, Kind.PARALLEL)), None)
    if loop is None:
        fail("there is no loop to leave")
    if leaves_loop and loop.kind is Kind.PARALLEL:
        fail("`break` has no meaning in T.Parallel, whose points run in no order. Use `continue`")
    loop.always_runs = False
    emit().jump(here(), leaves_loop)


def loop_break() -> None:
    jump(leaves_loop=True)


def continue_loop() -> None:
    jump(leaves_loop=False)


def thread_return() -> None:
    """Ends this thread's part in the kernel."""
    if in_parallel():
        fail("T.thread_return cannot be inside T.Parallel. Use `continue`")
    current_kernel().return_flag()[0] = True
    for scope in current().scope.outward():
        scope.returns = True
    emit().jump(here(), True)


def pass_on_return(loop: Scope) -> None:
    """Follows a loop. A thread that left it by returning leaves the next one out too, and a kernel is the last."""
    if loop.returns:
        with when(current_kernel().return_flag()):
            emit().jump(here(), True)
