"""`torch_tile.explain`. Importing it does not import Dynamo."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch

if TYPE_CHECKING:
    from torch_tile._executor import Executor

# One list for each `explain` under way, to which compiled graphs add themselves when they run. Not thread-local, as
# autograd has threads of its own.
listeners: list[list[Executor]] = []


@dataclass(frozen=True)
class Kernel:
    name: str
    ops: tuple[str, ...]  # the operators that it stands for
    calls: int


@dataclass(frozen=True, repr=False)
class Report:
    result: Any  # what the function returned
    graphs: int  # how many compiled graphs were called
    kernels: list[Kernel]
    fallbacks: dict[str, str]  # from the name of an operator that ATen or Python ran to the reason
    views: list[str]  # operators that moved no data

    def __repr__(self) -> str:
        calls = sum(kernel.calls for kernel in self.kernels)
        kernels = [(f"{k.calls:>3} x {k.name}", ", ".join(k.ops)) for k in self.kernels]
        return "\n".join(
            [
                f"Compiled graphs: {self.graphs}",
                *_table(f"Tile kernel calls: {calls}", kernels),
                *_table(f"Operators left to ATen: {len(self.fallbacks)}", list(self.fallbacks.items())),
                f"Views: {', '.join(self.views) or 'none'}",
            ]
        )


def _table(heading: str, rows: list[tuple[str, str]]) -> list[str]:
    width = max((len(left) for left, _ in rows), default=0)
    return [heading, *(f"  {left:<{width}}  {right}" for left, right in rows)]


def explain(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Report:
    """Calls `fn` once under `torch.compile(backend="tile")`, and reports what ran as our kernels and what did not."""
    from torch_tile.backend import compile_graph

    return record(lambda: torch.compile(fn, backend=compile_graph)(*args, **kwargs))


def record(action: Callable[[], Any]) -> Report:
    """Reports the compiled graphs that run during `action`, which is itself left as it is."""
    runs: list[Executor] = []
    listeners.append(runs)
    try:
        result = action()
    finally:
        listeners[:] = [each for each in listeners if each is not runs]

    kernels: Counter[tuple[str, tuple[str, ...]]] = Counter()
    reasons: dict[str, set[str]] = {}
    views: set[str] = set()
    for executor in runs:
        for kernel, ops, reason, is_view in executor.describe():
            if kernel is not None:
                kernels[kernel, tuple(ops)] += 1
            elif is_view:
                views.update(ops)
            else:
                reasons.setdefault(ops[0], set()).add(reason)
    return Report(
        result=result,
        graphs=len(runs),
        kernels=[Kernel(name, ops, calls) for (name, ops), calls in kernels.items()],
        fallbacks={op: "; ".join(sorted(reasons[op])) for op in sorted(reasons)},
        views=sorted(views),
    )
