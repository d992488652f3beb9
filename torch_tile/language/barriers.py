"""Pipelines written by hand: barriers in shared memory, the copies that report to them, and clusters of blocks."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch_tile import _C
from torch_tile.language.buffers import Buffer, Element, Slice, as_slice, on_chip_buffer, same_sizes
from torch_tile.language.copies import copy, paired, regions
from torch_tile.language.dtypes import INT32, UINT64
from torch_tile.language.encodings import stored_form
from torch_tile.language.errors import fail, here, unsupported
from torch_tile.language.kernels import flat_thread_index
from torch_tile.language.loops import points
from torch_tile.language.trace import current_kernel, emit, snapshot, take_name, when
from torch_tile.language.values import Value, as_index, convert, is_scalar, static
from torch_tile.language.warps import sync_threads

_MOST_ARRIVALS = 2**20 - 1


@dataclass(eq=False, repr=False)
class Barriers(Buffer):
    """Indexing names one of them, and reads nothing."""

    def __getitem__(self, key: Any) -> Slice:
        return as_slice(super().__getitem__(key), "indexing")

    def __setitem__(self, key: Any, scalar: Any) -> None:
        fail(f"{self.name} holds barriers, which cannot be assigned to")


def alloc_barrier(arrive_count: int | Sequence[int]) -> Barriers:
    """A barrier for each count. A phase ends when so many threads have arrived, and the copies they began are done."""
    counts = [static(count, "arrive_count") for count in ([arrive_count] if is_scalar(arrive_count) else arrive_count)]  # type: ignore[union-attr]
    if not counts or not all(0 < count <= _MOST_ARRIVALS for count in counts):
        fail(f"a barrier awaits from 1 to {_MOST_ARRIVALS} arrivals, not {arrive_count}")
    barriers = Barriers(**vars(on_chip_buffer(take_name("barriers"), "shared", len(counts), UINT64)))
    kernel = current_kernel()
    kernel.has_barriers = True
    for index, count in enumerate(counts):
        kernel.setup.instruction(here(), "mbarrier_init", [_address(barriers[index]), as_index(count)])
    return barriers


def _address(mbarrier: Any) -> Value:
    if not isinstance(mbarrier.buffer if isinstance(mbarrier, Slice) else mbarrier, Barriers):
        fail(f"{mbarrier!r} is not from T.alloc_barrier", TypeError)
    place = as_slice(mbarrier, "a barrier")
    return Value(_C.address_of(place.buffer.storage, place.origin))


def mbarrier_arrive(mbarrier: Any, cta_id: Any = None) -> None:
    """Each thread that gets here arrives once: in its own block, or in block `cta_id` of the cluster."""
    if cta_id is None or not current_kernel().reach_peers():
        emit().instruction(here(), "mbarrier_arrive", [_address(mbarrier)])
    else:
        emit().instruction(here(), "mbarrier_arrive_peer", [_address(mbarrier), convert(cta_id, INT32)])


def mbarrier_arrive_expect_tx(mbarrier: Any, tx: Any) -> None:
    """Copies announce their own bytes."""
    mbarrier_arrive(mbarrier)


def mbarrier_wait_parity(mbarrier: Any, parity: Any) -> None:
    """Waits for the end of the phase of this parity. The first is even, and counts as following an odd one."""
    emit().instruction(here(), "mbarrier_wait", [_address(mbarrier), convert(parity, INT32) & 1])


def tma_copy(
    src: Any,
    dst: Any,
    *,
    barrier: Any = None,
    cluster_mask: int | None = None,
    leader_scope_threads: int | None = None,
    eviction_policy: str | None = None,
    annotations: Any = None,
) -> None:
    """A copy. With a `barrier`, what it loads is ready only when the barrier's phase has ended."""
    source, destination = paired(src, dst, "T.tma_copy")
    operands = regions(source, destination)
    is_load = (source.buffer.space, destination.buffer.space) == ("global", "shared")
    if barrier is not None and is_load and operands is not None:
        # With a scope, each group of so many threads makes a copy of its own.
        with when(flat_thread_index() % (leader_scope_threads or 1) == 0):
            emit().announced_copy(here(), *operands, _address(barrier), leader_scope_threads is not None)
    else:
        copy(src, dst)


def set_max_nreg(reg_count: int, is_inc: Any = None) -> None:
    """Asks for so many registers in each thread of the warps that get here."""
    count = static(reg_count, "reg_count")
    if not 24 <= count <= 256 or count % 8 != 0:
        fail(f"a thread can have from 24 to 256 registers, in steps of 8, not {count}")
    emit().instruction(here(), "set_registers", [as_index(count), as_index(0)])


def annotate_producer_reg_dealloc(reg_count: int = 24) -> None:
    set_max_nreg(reg_count)


def annotate_consumer_reg_alloc(reg_count: int = 240) -> None:
    set_max_nreg(reg_count)


def block_rank_in_cluster() -> Value:
    kernel = current_kernel()
    (x, y, z), (width, height, depth) = kernel.blocks, kernel.cluster
    return x % width + (y % height + z % depth * height) * width


def cluster_sync() -> None:
    if current_kernel().join_cluster():
        emit().instruction(here(), "cluster_barrier", [as_index(1)])
    else:
        sync_threads()


def copy_cluster(
    src: Any,
    dst: Any,
    *,
    dst_block: Any = None,
    cluster_mask: int | None = None,
    remote_barrier: Any = None,
    eviction_policy: str | None = None,
    coalesced_width: int | None = None,
    annotations: Any = None,
    loop_layout: Any = None,
) -> None:
    """Copies into the shared memory of block `dst_block`, and then arrives once at its `remote_barrier`."""
    if dst_block is None or not current_kernel().reach_peers():
        copy(src, dst)
    else:
        _copy_to_peer(*paired(src, dst, "T.copy_cluster"), snapshot(convert(dst_block, INT32)))
    if remote_barrier is not None and dst_block is not None:
        sync_threads()
        with when(flat_thread_index() == 0):
            if current_kernel().reach_peers():
                emit().instruction(here(), "peer_fence", [])
            mbarrier_arrive(remote_barrier, dst_block)


def _copy_to_peer(source: Slice, destination: Slice, rank: Value) -> None:
    tile = destination.buffer
    if tile.space != "shared" or not same_sizes(source.spanned_extents, destination.spanned_extents):
        fail(f"T.copy_cluster: {destination} must be in shared memory, and have the shape of {source}")
    if tile.is_packed:
        unsupported(f"T.copy_cluster cannot write the 4-bit elements of {tile.name}. Hold them as bytes")
    with points(source.spanned_extents) as position:
        element = stored_form(Element(source.buffer, source.at(position)), tile.dtype)
        emit().instruction(here(), "store_peer", [_C.address_of(tile.storage, destination.at(position)), rank, element])
    emit().instruction(here(), "peer_fence", [])
