"""Printing and assertions in a running kernel."""

from typing import Any

from torch_tile.language.buffers import Buffer, Slice, as_slice
from torch_tile.language.errors import here
from torch_tile.language.loops import points, serial_nest
from torch_tile.language.trace import emit, when
from torch_tile.language.values import Value, as_condition, as_value


def abort_unless(condition: Value, message: str) -> None:
    with when(~condition):
        emit().message(here(), "abort", [message], [])


def device_assert(condition: Any, msg: str = "", no_stack_info: bool = False) -> None:
    """Stops the kernel, and fails the call, where the condition is false."""
    abort_unless(as_condition(condition), msg or "an assertion failed")


def print(obj: Any = None, msg: str = "", warp_group_id: int = 0, warp_id: int = 0) -> None:
    """Prints a scalar from every thread, or each element of a buffer once. A thread's own buffer is its to print."""
    if isinstance(obj, str):
        obj, msg = None, obj
    label = f"{msg} " if msg else ""
    if obj is None:
        emit().message(here(), "print", [msg], [])
    elif not isinstance(obj, Buffer | Slice):
        emit().message(here(), "print", [label, ""], [as_value(obj)])
    else:
        region = as_slice(obj, "T.print")
        with (serial_nest if region.buffer.space == "local" else points)(region.spanned_extents) as position:
            indices = region.at(position)
            text = [f"{label}{region.buffer.name}[", *[", "] * (len(indices) - 1), "] = ", ""]
            emit().message(here(), "print", text if indices else [label, ""], [*indices, region.buffer.load(indices)])
