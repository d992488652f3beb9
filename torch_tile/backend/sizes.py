"""Translates PyTorch's symbolic integers into the graph's sizes."""

import functools
from typing import Any

import sympy  # type: ignore[import-untyped]
import torch
from torch.utils._sympy import functions

from torch_tile.backend.description import Combination, Description, Size, Symbol, Value

_OPERATIONS = {
    sympy.Add: "add",
    sympy.Mul: "mul",
    sympy.Max: "max",
    sympy.Min: "min",
    functions.Max: "max",
    functions.Min: "min",
    functions.FloorDiv: "div",
    functions.CleanDiv: "div",
    functions.Mod: "mod",
    functions.PythonMod: "mod",
}

# Stands in for a size that depends on data.
_TYPICAL_SIZE = 1024


def expression(integer: int | torch.SymInt) -> Any:
    return integer if isinstance(integer, int) else integer.node.expr


def _is_one(size: int | torch.SymInt) -> bool:
    """A quotient or difference that happened to be 1 may have been broadcast. The comparison leaves a guard."""
    return isinstance(size, torch.SymInt) and size.node.hint == 1 and bool(size == 1)


class Sizes:
    def __init__(self, description: Description) -> None:
        self._description = description
        self._known: dict[sympy.Expr, int | Size] = {}

    def find(self, expr: Any) -> int | Size | None:
        """An int or a SymPy expression, if it follows from the values defined so far."""
        if isinstance(expr, int) or expr.is_Integer:
            return int(expr)
        if expr in self._known:
            return self._known[expr]
        if expr.is_Pow and expr.exp.is_Integer and expr.exp > 0:
            operation, terms = "mul", [expr.base] * int(expr.exp)
        elif type(expr) in _OPERATIONS:
            operation, terms = _OPERATIONS[type(expr)], expr.args
        else:
            return None
        operands = [size for term in terms if (size := self.find(term)) is not None]
        if len(operands) < len(terms):
            return None
        self._known[expr] = functools.reduce(lambda a, b: self._add(Combination(operation, a, b)), operands)
        return self._known[expr]

    def find_or_read(self, integer: int | torch.SymInt, value: Value, dim: int | None) -> int | Size:
        """The same, or else a new symbol that is read from `value`, or from its size along `dim`."""
        if dim is not None and _is_one(integer):
            self._known[expression(integer)] = 1
        size = self.find(expression(integer))
        if size is None:
            assert isinstance(integer, torch.SymInt)
            node = integer.node
            lower = node.shape_env.bound_sympy(node.expr).lower
            least = 1 if lower >= 1 else 0 if lower >= 0 or dim is not None else None
            hint = max(node.hint, 2) if node.hint is not None else _TYPICAL_SIZE
            size = self._known[node.expr] = self._add(Symbol(value, dim, int(hint), least))
        return size

    def _add(self, size: Symbol | Combination) -> Size:
        self._description.sizes.append(size)
        return Size(len(self._description.sizes) - 1)
