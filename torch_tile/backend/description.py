"""A graph as plain data, which can be cached, saved as a reproducer, and handed to the C++ core."""

import operator
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch.fx.node import map_aggregate

from torch_tile import _executor


@dataclass(frozen=True)
class Value:
    index: int  # in Description.values


@dataclass(frozen=True)
class Size:
    index: int  # in Description.sizes


@dataclass(frozen=True)
class Symbol:
    """Read from an integer, or from a tensor's size along `dim`."""

    value: Value
    dim: int | None
    hint: int
    least: int | None


@dataclass(frozen=True)
class Combination:
    operation: str
    a: int | Size
    b: int | Size


@dataclass(frozen=True)
class TensorType:
    dtype: torch.dtype
    device: str
    sizes: list[int | Size]
    strides: list[int | Size] | None
    offset: int | Size | None  # of a view, from its operand


@dataclass(frozen=True)
class Operator:
    """One of `torch.ops`, which pickle cannot always find by itself."""

    name: str

    def find(self) -> Any:
        return operator.attrgetter(self.name)(torch.ops)


@dataclass(frozen=True)
class Callback:
    """A call that only Python can make. It is given the values and sizes among the arguments, in order."""

    target: Operator | Callable[..., Any]
    args: Any
    kwargs: Any
    outline: Any  # the nesting of the results

    def __call__(self, operands: list[Any]) -> list[Any]:
        given = iter(operands)

        def fill_in(each: Any) -> Any:
            return (
                next(given) if isinstance(each, Value | Size) else each.find() if isinstance(each, Operator) else each
            )

        parts: Any = (self.target, self.args, self.kwargs)
        target, args, kwargs = map_aggregate(parts, fill_in)
        return flatten(target(*args, **kwargs), self.outline)


@dataclass(frozen=True)
class Node:
    op: str
    arguments: list[Any]
    results: list[Value]
    effect: str  # the name of an _executor.Effect
    promoted: torch.dtype | None = None
    callback: Callback | None = None


@dataclass
class Description:
    values: list[TensorType | torch.dtype | None] = field(default_factory=list)  # a dtype is a number's
    sizes: list[Symbol | Combination] = field(default_factory=list)
    inputs: list[Value] = field(default_factory=list)
    constants: list[torch.Tensor] = field(default_factory=list)  # the last inputs
    nodes: list[Node] = field(default_factory=list)
    outputs: Any = ()
    deterministic: bool = field(default_factory=torch.are_deterministic_algorithms_enabled)

    def outline(self) -> "Description":
        """Enough to plan and compile it, without the user's tensors and functions."""
        unknown = Callback(Operator(""), (), {}, None)
        nodes = [node if node.callback is None else replace(node, callback=unknown) for node in self.nodes]
        return replace(self, nodes=nodes, constants=[])

    def build(self, *, replays: bool = True, is_tuned: bool = False) -> _executor.Executor:
        builder = _executor.GraphBuilder()
        values = [builder.add_value() for _ in self.values]
        sizes: list[_executor.Size] = []

        def native(each: Any) -> Any:
            if isinstance(each, list | tuple):
                return [native(part) for part in each]
            if isinstance(each, Value):
                return values[each.index]
            return sizes[each.index] if isinstance(each, Size) else each

        for size in self.sizes:
            if isinstance(size, Symbol):
                sizes.append(builder.add_symbol(native(size.value), size.dim, size.hint, size.least))
            else:
                sizes.append(_executor.Size.combine(size.operation, native(size.a), native(size.b)))
        for value, kind in zip(values, self.values, strict=True):
            if isinstance(kind, TensorType):
                builder.set_tensor(value, kind.dtype, kind.device, *native([kind.sizes, kind.strides, kind.offset]))
            elif kind is not None:
                builder.set_number(value, kind)
        for each in self.inputs:
            builder.add_input(native(each))
        for node in self.nodes:
            effect = getattr(_executor.Effect, node.effect)
            builder.add_node(
                node.op, native(node.arguments), native(node.results), effect, node.promoted, node.callback
            )
        return builder.finish(native(self.outputs), self.deterministic, replays, is_tuned)


def flatten(result: Any, outline: Any) -> list[Any]:
    """The parts of `result` that stand where `outline` has its leaves."""
    if not isinstance(outline, list | tuple):
        return [result]
    return [leaf for i, each in enumerate(outline) for leaf in flatten(result[i], each)]
