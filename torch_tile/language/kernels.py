"""`T.Kernel`, and the indices of blocks and threads."""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

from torch_tile import _C
from torch_tile.language.buffers import Buffer
from torch_tile.language.debugging import abort_unless
from torch_tile.language.dtypes import INT32
from torch_tile.language.errors import fail, here, unsupported
from torch_tile.language.trace import Kind, current, current_kernel, nested
from torch_tile.language.values import Value, as_index, binary, convert, is_scalar, static


class Kernel:
    """A launch: `with T.Kernel(blocks_x, blocks_y, threads=128) as (bx, by)`."""

    def __init__(self, *blocks: Any, threads: Any = None, prelude: str | None = None, is_cpu: bool = False) -> None:
        if prelude is not None:
            unsupported("T.Kernel's prelude is embedded C source, which is out of scope")
        sizes = [128] if threads is None else [threads] if is_scalar(threads) else list(threads)
        if len(blocks) > 3 or not 1 <= len(sizes) <= 3:
            fail("a kernel has up to three grid sizes and up to three thread counts")
        self.rank = max(len(blocks), 1)
        self.grid = [as_index(size) for size in (*blocks, 1, 1, 1)][:3]
        self.threads = [static(size, "a thread count") for size in (*sizes, 1, 1)][:3]
        if min(self.threads) < 1:
            fail(f"a kernel needs at least one thread, not {threads}")
        self.blocks = [_block_variable(f"b{axis}", size) for axis, size in zip("xyz", self.grid, strict=True)]
        self.swizzle: tuple[int, str] | None = None
        self.generator: Any = None  # from T.rng_init
        self.annotated: list[Buffer] = []
        self._exit = ExitStack()

    def __enter__(self) -> Any:
        trace = current()
        if trace.kernel is not None:
            fail("T.Kernel cannot be inside another")
        self._where = here()
        self._body = self._exit.enter_context(nested(Kind.KERNEL, always_runs=True))
        trace.kernel = self
        for condition, message in trace.assertions:
            abort_unless(condition, message)
        trace.checked_assertions = len(trace.assertions)
        indices = get_block_bindings()
        return indices[0] if self.rank == 1 else tuple(indices[: self.rank])

    def __exit__(self, *exception: object) -> None:
        trace = current()
        self._exit.close()
        trace.kernel = None
        for buffer in self.annotated:
            buffer.safe_value = buffer.placement = None
        body = _C.Builder()
        for variable, index in zip(self.blocks, self._block_indices(), strict=True):
            if variable.constant is None:
                body.bind(self._where, variable, convert(index, INT32))
        body.extend(self._body.builder)
        name = trace.name + (f"_{len(trace.kernels)}" if trace.kernels else "")
        trace.kernels.append(_C.Kernel(name, self.grid, math.prod(self.threads), body))

    def _block_indices(self) -> list[Value]:
        x, y, z = (
            Value(_C.block_index(axis)) if block.constant is None else block for axis, block in enumerate(self.blocks)
        )
        if self.swizzle is None or self.blocks[0].constant is not None or self.blocks[1].constant is not None:
            return [x, y, z]
        # Blocks start in the order of `turn`. They walk panels of `width` rows or columns, the short way first.
        width, order = self.swizzle
        turn = convert(y, self.grid[0].dtype) * self.grid[0] + x
        along, across = self.grid[:2] if order == "row" else self.grid[1::-1]
        panel, place = turn // (along * width), turn % (along * width)
        thickness = binary("min", across - panel * width, width)
        far, near = place // thickness, panel * width + place % thickness
        return [far, near, z] if order == "row" else [near, far, z]


def _block_variable(name: str, size: Value) -> Value:
    largest = min(size.bounds[1], 2**31 - 1) - 1
    return as_index(0) if largest == 0 else Value(_C.variable(name, "i32", (0, max(largest, 0), 1)))


def _axis(values: Sequence[Any], dim: int) -> Any:
    if dim not in (0, 1, 2):
        fail(f"dim must be 0, 1 or 2, not {dim}")
    return values[dim]


def flat_thread_index() -> Value:
    return Value(_C.thread_index(math.prod(current_kernel().threads)))


def get_thread_bindings() -> list[Value]:
    (x, y, _), index = current_kernel().threads, flat_thread_index()
    return [index % x, index // x % y, index // (x * y)]


def get_block_bindings() -> list[Value]:
    return [convert(block, current().index_type) for block in current_kernel().blocks]


def get_thread_extents() -> list[int]:
    return list(current_kernel().threads)


def get_block_extents() -> list[Value]:
    return list(current_kernel().grid)


def get_thread_binding(dim: int = 0) -> Any:
    return _axis(get_thread_bindings(), dim)


def get_block_binding(dim: int = 0) -> Any:
    return _axis(get_block_bindings(), dim)


def get_thread_extent(dim: int = 0) -> Any:
    return _axis(get_thread_extents(), dim)


def get_block_extent(dim: int = 0) -> Any:
    return _axis(get_block_extents(), dim)


class ThreadBinding(Value):
    """A thread's index, which a `for` statement may also take as a loop over the threads."""


def thread_binding(start: Any, stop: Any = None, thread: str | None = None, *, annotations: Any = None) -> Any:
    """An older way to say `get_thread_binding`."""
    names = ["threadIdx.x", "threadIdx.y", "threadIdx.z"]
    if thread not in names:
        unsupported(f"T.thread_binding takes one of {names}, not {thread!r}. T.Kernel gives the block's indices")
    dim = names.index(thread)
    start, stop = (0, start) if stop is None else (start, stop)
    if (static(start, "the start"), static(stop, "the stop")) != (0, get_thread_extent(dim)):
        fail(f"{thread} runs from 0 to {get_thread_extent(dim)} in this kernel, not from {start} to {stop}")
    return ThreadBinding(get_thread_binding(dim))
