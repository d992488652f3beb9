"""Annotations. Those that change what a kernel means take effect; hints are accepted and left to the compiler."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from torch_tile import _C
from torch_tile.language.buffers import Buffer, Size, as_shape, dense_strides, same_sizes
from torch_tile.language.errors import fail
from torch_tile.language.loops import index_to_coordinates
from torch_tile.language.trace import current, current_kernel
from torch_tile.language.values import Value, as_index, is_scalar, plain, select, static


class Layout:
    """A map from logical indices to physical ones."""

    def __init__(self, shape: Any, forward_fn: Callable[..., Any]) -> None:
        self.shape, self._function = as_shape(shape), forward_fn

    def __call__(self, *indices: Any) -> list[Value]:
        physical = self._function(*indices)
        return [as_index(index) for index in ([physical] if is_scalar(physical) else physical)]

    def get_input_shape(self) -> list[Size]:
        return list(self.shape)

    def get_output_shape(self) -> list[Size]:
        """A physical index that grows with a dynamic size is taken to be greatest at the last element."""
        anywhere = [Value(_C.variable("i", "i32", (0, as_index(size).bounds[1] - 1, 1))) for size in self.shape]
        at_end = self(*(as_index(size) - 1 for size in self.shape))
        is_static = all(isinstance(size, int) for size in self.shape)
        return [
            index.bounds[1] + 1 if is_static or index.bounds[1] < 2**16 else plain(last + 1)
            for index, last in zip(self(*anywhere), at_end, strict=True)
        ]


class Fragment:
    """Which thread holds each element of a fragment. It is a hint."""

    def __init__(self, shape: Any, *functions: Any, **options: Any) -> None:
        self.shape = as_shape(shape)

    def repeat(self, repeats: Sequence[int], *flags: Any, **options: Any) -> "Fragment":
        return Fragment([size * count for size, count in zip(self.shape, repeats, strict=True)])

    def replicate(self, replicate: int) -> "Fragment":
        return self


def _place(buffer: Buffer, layout: Layout) -> Callable[[list[Value]], list[Value]]:
    """The tensor's memory is a dense array of the physical indices."""
    if buffer.address is not None or len(buffer.storage.shape) != len(buffer.shape):
        fail(f"{buffer.name} is at a computed address, so it cannot be given a layout")
    if not same_sizes(buffer.strides, dense_strides(buffer.shape)) or not same_sizes(layout.shape, buffer.shape):
        fail(f"a layout of {buffer.name} must have its shape, {buffer.shape}, and the tensor must be dense")
    physical_shape = layout.get_output_shape()
    if (as_index(math.prod(physical_shape)) > as_index(math.prod(buffer.shape))).constant:
        fail(f"the layout of {buffer.name} needs {physical_shape} elements, but the tensor has {list(buffer.shape)}")
    steps = dense_strides(physical_shape)
    is_small = all(isinstance(size, int) for size in buffer.shape) and math.prod(buffer.shape) < 2**31

    def place(indices: list[Value]) -> list[Value]:
        offset = as_index(0)
        for index, step in zip(layout(*indices), steps, strict=True):
            offset = offset + (index if is_small else index.astype("int64")) * step
        first = select(buffer.contains(indices), offset // math.prod(buffer.shape[1:]), -1)
        return [first, *index_to_coordinates(offset, buffer.shape[1:])]

    return place


def annotate_layout(layout_map: Mapping[Buffer, Any]) -> None:
    """On a global tensor, changes where this kernel keeps its elements. On chip, it is a hint."""
    for buffer, layout in layout_map.items():
        if buffer.space == "global":
            if not callable(layout):
                fail(f"the layout of the tensor {buffer.name} must be a T.Layout or a function, not {layout!r}")
            buffer.placement = _place(buffer, layout if isinstance(layout, Layout) else Layout(buffer.shape, layout))
            current_kernel().annotated.append(buffer)


def annotate_safe_value(safe_value_map: Mapping[Buffer, Any]) -> None:
    """What this kernel's reads outside a tensor give."""
    for buffer, value in safe_value_map.items():
        if buffer.space == "global":
            buffer.safe_value = buffer.dtype(value)
            current_kernel().annotated.append(buffer)


def annotate_restrict_buffers(*buffers: Buffer) -> None:
    """Lets a call pass one and the same tensor for several of these."""
    current().may_overlap.extend(buffer.storage for buffer in buffers)


def use_swizzle(panel_size: int, order: str = "row", enable: bool = True) -> None:
    """Starts blocks a panel of rows or columns at a time, so that they share what is in the cache."""
    if order not in ("row", "col", "column") or static(panel_size, "panel_size") < 1:
        fail(f"T.use_swizzle takes a positive panel size and the order row or column, not {panel_size} and {order!r}")
    current_kernel().swizzle = (int(panel_size), order) if enable else None


def annotate_pass_configs(configs: Mapping[Any, Any]) -> None:
    current().pass_configs.update(configs)


def annotate_compile_flags(flags: str | Sequence[str]) -> None:
    current().compile_flags.extend([flags] if isinstance(flags, str) else flags)


def hint(*arguments: Any, **options: Any) -> None:
    """Advice on registers, caches or ranges that the compiler has no use for."""


class ScheduleHint:
    """Any part of a schedule for `annotate_ws_schedule`. The kernel means the same without one."""

    def __getattr__(self, name: str) -> "ScheduleHint":
        if name.startswith("_"):
            raise AttributeError(name)
        return self

    def __call__(self, *arguments: Any, **options: Any) -> "ScheduleHint":
        return self


@contextmanager
def labelled(*arguments: Any, **options: Any) -> Iterator[None]:
    """A block of statements. What is annotated inside holds only there."""
    kernel = current().kernel
    before = {buffer: (buffer.safe_value, buffer.placement) for buffer in kernel.annotated} if kernel else {}
    yield
    for buffer in kernel.annotated if kernel else ():
        buffer.safe_value, buffer.placement = before.get(buffer, (None, None))
