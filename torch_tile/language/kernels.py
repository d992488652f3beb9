"""`T.Kernel`, and the indices of blocks and threads."""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

from torch_tile import _C
from torch_tile.language.buffers import Buffer, Variable, on_chip_buffer
from torch_tile.language.debugging import abort_unless
from torch_tile.language.dtypes import BOOL, INT32
from torch_tile.language.errors import NestedKernelError, checking, fail, here, unsupported
from torch_tile.language.loops import strip_coordinates
from torch_tile.language.trace import Kind, current, current_kernel, nested
from torch_tile.language.values import Value, as_condition, as_index, convert, is_scalar, select, static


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
        self.reducers: list[Any] = []  # from T.attr
        self.barrier_numbers: dict[int, int] = {}  # the IR's, by the kernel's own
        self.cluster = [1, 1, 1]
        self.setup = _C.Builder()  # what one thread does before all else
        self.has_barriers = self._needs_cluster = self._reaches_peers = False
        self._returned: Variable | None = None
        self._exit = ExitStack()

    def join_cluster(self) -> bool:
        """Asks that the blocks of a cluster really run together. Tells whether there is more than one."""
        self._needs_cluster = math.prod(self.cluster) > 1
        return self._needs_cluster

    def reach_peers(self) -> bool:
        """The same, and that none ends while another may touch its memory."""
        self._reaches_peers = self.join_cluster()
        return self._reaches_peers

    def return_flag(self) -> Variable:
        if self._returned is None:
            self._returned = Variable(on_chip_buffer("returned", "local", 1, BOOL), [as_index(0)])
        return self._returned

    def __enter__(self) -> Any:
        trace = current()
        if trace.kernel is not None:
            fail("T.Kernel cannot be inside another", NestedKernelError)
        self._where = here()
        self._body = self._exit.enter_context(nested(Kind.KERNEL, always_runs=True))
        trace.kernel = self
        for condition, message in trace.assertions:
            abort_unless(condition, message)
        for size, step in zip(self.grid, self.cluster, strict=True):
            if (size % step).constant not in (0, None):
                fail(f"clusters of {self.cluster} blocks do not divide a grid of {self.grid}")
            if (size % step).constant is None:
                abort_unless(size % step == 0, f"clusters of {self.cluster} blocks do not divide the grid")
        trace.checked_assertions = len(trace.assertions)
        indices = get_block_bindings()
        return indices[0] if self.rank == 1 else tuple(indices[: self.rank])

    def __exit__(self, *exception: object) -> None:
        trace = current()
        self._exit.close()
        trace.kernel = None
        for buffer in self.annotated:
            buffer.safe_value = buffer.placement = None
        (x, y, z), (_, height, depth) = self.grid, self.cluster if self._needs_cluster else (1, 1, 1)
        # A kernel that is not to run has no blocks.
        is_launched = math.prod((convert(c, INT32) for c in trace.launch_conditions if _is_arithmetic(c)), start=1)
        grid = [select(as_index(is_launched) != 0, x * (height * depth), 0), y // height, z // depth]
        name = trace.name + (f"_{len(trace.kernels)}" if trace.kernels else "")
        cluster = math.prod(self.cluster) if self._needs_cluster else 1
        if exception[0] is None:
            with checking():
                trace.kernels.append(_C.Kernel(name, grid, math.prod(self.threads), cluster, self._whole_body()))

    def _whole_body(self) -> _C.Builder:
        where, body, own = self._where, _C.Builder(), self._body.builder
        threads, zero, one = math.prod(self.threads), as_index(0), as_index(1)
        for variable, index in zip(self.blocks, self._block_indices(), strict=True):
            if variable.constant is None:
                body.bind(where, variable, convert(index, INT32))
        if self.has_barriers:
            self.setup.instruction(where, "mbarrier_init_fence", [])
            body.branch(where, Value(_C.thread_index(threads)) == 0, self.setup, _C.Builder())
        if self._needs_cluster:
            body.instruction(where, "cluster_barrier", [one])
        elif self.has_barriers:
            body.instruction(where, "barrier", [zero, as_index(threads)])
        if self._returned is not None:
            body.store(where, self._returned.buffer.storage, [zero], as_condition(False))
            own, inner = _C.Builder(), own
            own.loop(where, _C.variable("once", "i32", (0, 0, 1)), (zero, one, one), 0, inner)
        for condition in current().launch_conditions:
            if not _is_arithmetic(condition):
                own, inner = _C.Builder(), own
                own.branch(where, condition, inner, _C.Builder())
        body.extend(own)
        if self._reaches_peers:
            body.instruction(where, "cluster_barrier", [one])
        return body

    def _block_indices(self) -> list[Value]:
        if self._needs_cluster:
            # The blocks of a cluster are launched side by side along x.
            (x, y, z), (width, height, depth) = (Value(_C.block_index(axis)) for axis in range(3)), self.cluster
            cluster, rank = x // (width * height * depth), x % (width * height * depth)
            return [
                cluster * width + rank % width,
                y * height + rank // width % height,
                z * depth + rank // width // height,
            ]
        x, y, z = (
            Value(_C.block_index(axis)) if block.constant is None else block for axis, block in enumerate(self.blocks)
        )
        if self.swizzle is None or self.blocks[0].constant is not None or self.blocks[1].constant is not None:
            return [x, y, z]
        # Blocks start in the order of `turn`. They walk panels of `width` rows or columns, the short way first.
        width, order = self.swizzle
        turn = convert(y, self.grid[0].dtype) * self.grid[0] + x
        along, across = self.grid[:2] if order == "row" else self.grid[1::-1]
        far, near = strip_coordinates(turn, along, across, width)
        return [far, near, z] if order == "row" else [near, far, z]


class ClusterKernel(Kernel):
    """A launch whose blocks run in groups, which can reach each other's shared memory."""

    def __init__(self, *blocks: Any, cluster_dims: Any, threads: Any = None, prelude: str | None = None) -> None:
        super().__init__(*blocks, threads=threads, prelude=prelude)
        sizes = [1] if cluster_dims is None else [cluster_dims] if is_scalar(cluster_dims) else list(cluster_dims)
        self.cluster = [static(size, "a cluster's size") for size in (*sizes, 1, 1)][:3]
        if len(sizes) > 3 or min(self.cluster) < 1:
            fail(f"a cluster has up to three positive sizes, not {cluster_dims}")


def _is_arithmetic(node: _C.Expr) -> bool:
    """Whether a launch can work the value out: it is made of integers alone."""
    is_whole = node.scalar == "bool" or node.scalar[0] in "iu"
    return is_whole and node.op != "bitcast" and all(map(_is_arithmetic, node.operands))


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


def launch_thread(thread: str, extent: Any) -> Any:
    return thread_binding(extent, thread=thread)
