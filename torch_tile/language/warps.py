"""Barriers, and exchanges among the lanes of a warp. A warp is 32 consecutive threads on every target."""

import functools
import math
import operator
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from torch_tile.language.buffers import new_variable, on_chip_buffer
from torch_tile.language.dtypes import INT32, UINT32, UINT64
from torch_tile.language.errors import fail, here
from torch_tile.language.kernels import flat_thread_index
from torch_tile.language.loops import counted
from torch_tile.language.scalars import reinterpret
from torch_tile.language.trace import current_kernel, emit, snapshot, when
from torch_tile.language.values import Value, as_condition, as_index, as_value, binary, convert, select, static

WARP = 32
_BARRIERS = 16
_ALL_LANES = 0xFFFFFFFF


def _threads() -> int:
    return math.prod(current_kernel().threads)


def _numbered_barrier(instruction: str, barrier_id: Any, threads: Any) -> None:
    given, count = as_index(barrier_id), static(threads, "a barrier's thread count")
    first, last = max(given.bounds[0], 0), min(given.bounds[1], _BARRIERS - 1)
    if first > last or not 0 < count <= _threads() or (count % WARP != 0 and count != _threads()):
        fail(f"a barrier has an id from 0 to 15 and whole warps out of {_threads()} threads, not {given} and {count}")
    # The compiler's own barriers count up, so the kernel's count down.
    numbers, number = current_kernel().barrier_numbers, None
    for known in range(first, last + 1):
        own = numbers.setdefault(known, _BARRIERS - 1 - len(numbers))
        number = as_index(own) if number is None else select(given == known, own, number)
    if len(numbers) > _BARRIERS - 3:
        fail(f"the compiler keeps 3 of the {_BARRIERS} barriers, and this kernel may use {len(numbers)}. Use fewer ids")
    emit().instruction(here(), instruction, [as_index(number), as_index(count)])


def sync_threads(barrier_id: Any = None, arrive_count: Any = None) -> None:
    """With no arguments, a barrier for the warps that get here."""
    count = _threads() if arrive_count is None else arrive_count
    if barrier_id is None and arrive_count is None:
        emit().instruction(here(), "barrier", [as_index(0), as_index(_threads())])
    else:
        _numbered_barrier("barrier", 0 if barrier_id is None else barrier_id, count)


def named_barrier_arrive(barrier_id: Any, thread_count: Any) -> None:
    """Counts toward `sync_threads(barrier_id, thread_count)`, without waiting."""
    _numbered_barrier("barrier_arrive", barrier_id, thread_count)


def sync_warp(mask: Any = None) -> None:
    emit().instruction(here(), "wave_barrier", [_members(_ALL_LANES if mask is None else mask)])


def sync_grid() -> None:
    emit().instruction(here(), "grid_barrier", [])


def get_lane_idx(warp_size: int | None = None) -> Value:
    return flat_thread_index() % (warp_size or WARP)


def get_warp_idx(warp_size: int | None = None) -> Value:
    return flat_thread_index() // (warp_size or WARP)


def get_warp_group_idx(warp_size: int | None = None, warps_per_group: int | None = None) -> Value:
    return get_warp_idx(warp_size) // (warps_per_group or 4)


def ws(*groups: int) -> AbstractContextManager[None]:
    """Limits its body to these groups of 128 threads."""
    if not groups or not all(0 <= static(group, "a group") * 128 < _threads() for group in groups):
        fail(f"T.ws takes groups of 128 threads, but {list(groups)} are not among this kernel's {_threads()} threads")
    return when(functools.reduce(operator.or_, (get_warp_group_idx() == group for group in groups)))


def shuffle_elect(thread_extent: int) -> Value:
    """True in one thread of every `thread_extent`, or with 0, of the block."""
    return flat_thread_index() % (thread_extent or _threads()) == 0


def _members(mask: Any) -> Value:
    return convert(mask, UINT32)


def _shuffle(kind: str, value: Any, operand: Any, width: Any, mask: Any) -> Value:
    lanes = static(width, "width")
    if lanes not in (1, 2, 4, 8, 16, 32):
        fail(f"the width of a shuffle is a power of two up to {WARP}, not {lanes}")
    return Value(
        emit().shuffle(here(), kind, as_value(value), as_index(operand), lanes, flat_thread_index(), _members(mask))
    )


def shfl_sync(value: Any, srcLane: Any, width: int = WARP, mask: Any = _ALL_LANES) -> Value:
    return _shuffle("index", value, srcLane, width, mask)


def shfl_xor(value: Any, delta: Any, width: int = WARP, mask: Any = _ALL_LANES) -> Value:
    return _shuffle("xor", value, delta, width, mask)


def shfl_up(value: Any, delta: Any, width: int = WARP, mask: Any = _ALL_LANES) -> Value:
    return _shuffle("up", value, delta, width, mask)


def shfl_down(value: Any, delta: Any, width: int = WARP, mask: Any = _ALL_LANES) -> Value:
    return _shuffle("down", value, delta, width, mask)


def _warp_reduction(op: str) -> Callable[[Any], Value]:
    def reduce(value: Any) -> Value:
        total = snapshot(as_value(value))
        for distance in (16, 8, 4, 2, 1):
            total = binary(op, total, shfl_xor(total, distance))
        return total

    return reduce


warp_reduce_sum, warp_reduce_max, warp_reduce_min = map(_warp_reduction, ("add", "max", "min"))
warp_reduce_bitand, warp_reduce_bitor = map(_warp_reduction, ("and", "or"))


def ballot_sync(predicate: Any, mask: Any = _ALL_LANES) -> Value:
    """A uint64 with a bit for each lane of the mask in which the predicate holds."""
    vote, members = snapshot(as_condition(predicate)), snapshot(_members(mask))
    # A wave of 64 lanes is two warps. Each votes in a ballot of its own, and its bits are in one half or the other.
    is_odd = get_warp_idx() % 2 == 1
    even, odd = (Value(emit().ballot(here(), vote & side, members)) for side in (~is_odd, is_odd))
    bits = select(is_odd, odd, even)
    return convert(convert(bits | bits >> 32, UINT32) & members, UINT64)


def activemask() -> Value:
    """A uint64 with a bit for each lane of the warp that runs this together with this one."""
    lanes = Value(emit().active_lanes(here()))
    # In a wave of 64 lanes, an odd warp has the upper half, where at least this lane's bit is set.
    is_upper = (get_warp_idx() % 2 == 1) & (lanes >> 32 != 0)
    return convert(convert(select(is_upper, lanes >> 32, lanes), UINT32), UINT64)


def ballot(predicate: Any) -> Value:
    return ballot_sync(predicate)


def any_sync(predicate: Any, mask: Any = _ALL_LANES) -> Value:
    return convert(ballot_sync(predicate, mask) != 0, INT32)


def all_sync(predicate: Any, mask: Any = _ALL_LANES) -> Value:
    return convert(ballot_sync(~as_condition(predicate), mask) == 0, INT32)


def match_any_sync(value: Any, mask: Any = _ALL_LANES) -> Value:
    """A uint32 with a bit for each lane of the warp whose value has the same bits as this lane's."""
    own = snapshot(reinterpret(value, f"uint{as_value(value).dtype.bits}"))
    matches = new_variable("matches", UINT32)
    with counted(0, WARP) as (lane,):
        matches[0] = matches | convert(shfl_sync(own, lane, mask=mask) == own, UINT32) << lane
    return snapshot(matches) & _members(mask)


def match_all_sync(value: Any, mask: Any = _ALL_LANES) -> Value:
    """The mask if every lane has the same value, and otherwise zero."""
    matches = match_any_sync(value, mask)
    return matches * convert(matches == _members(mask), UINT32)


def syncthreads_count(predicate: Any) -> Value:
    """A barrier that also counts the threads in which the predicate holds."""
    count, first = on_chip_buffer("count", "shared", 1, INT32), [as_index(0)]
    vote = snapshot(convert(as_condition(predicate), INT32))
    sync_threads()
    with when(flat_thread_index() == 0):
        count.store(first, 0)
    sync_threads()
    emit().atomic(here(), "add", count.storage, first, vote, "relaxed")
    sync_threads()
    return snapshot(count.load(first))


def syncthreads_and(predicate: Any) -> Value:
    return convert(syncthreads_count(predicate) == _threads(), INT32)


def syncthreads_or(predicate: Any) -> Value:
    return convert(syncthreads_count(predicate) != 0, INT32)
