"""Functions that run around every launch of a user's kernel."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch_tile._jit.kernel import JITKernel

Hook = Callable[["JITKernel", tuple[Any, ...]], object]


@dataclass(frozen=True, eq=False)
class LaunchHooks:
    """In force until `remove` is called or, in a `with` statement, until that ends."""

    enter: Hook | None
    exit: Hook | None

    def remove(self) -> None:
        if self in installed:
            installed.remove(self)

    def __enter__(self) -> LaunchHooks:
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()


installed: list[LaunchHooks] = []


def add_launch_hooks(enter: Hook | None = None, exit: Hook | None = None) -> LaunchHooks:
    """Each gets the kernel and its arguments. `exit` runs whenever `enter` has returned, even if the launch fails."""
    hooks = LaunchHooks(enter, exit)
    installed.append(hooks)
    return hooks


def run_inside(hooks: list[LaunchHooks], kernel: JITKernel, args: tuple[Any, ...], launch: Callable[[], Any]) -> Any:
    """The first hooks are the outermost."""
    if not hooks:
        return launch()
    if hooks[0].enter is not None:
        hooks[0].enter(kernel, args)
    try:
        return run_inside(hooks[1:], kernel, args, launch)
    finally:
        if hooks[0].exit is not None:
            hooks[0].exit(kernel, args)
