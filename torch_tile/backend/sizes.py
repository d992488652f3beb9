"""Translates PyTorch's symbolic integers into the graph's sizes."""

import functools

import sympy  # type: ignore[import-untyped]
import torch
from torch.utils._sympy import functions

from torch_tile._executor import GraphBuilder, Size, Value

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


class Sizes:
    def __init__(self, builder: GraphBuilder) -> None:
        self._builder = builder
        self._known: dict[sympy.Expr, Size] = {}

    def find(self, integer: int | torch.SymInt) -> Size | None:
        """The integer, if it follows from the values defined so far."""
        return Size(integer) if isinstance(integer, int) else self._translate(integer.node.expr)

    def find_or_read(self, integer: int | torch.SymInt, value: Value, dim: int | None) -> Size:
        """The same, or else a new symbol that is read from `value`, or from its size along `dim`."""
        size = self.find(integer)
        if size is None:
            assert isinstance(integer, torch.SymInt)
            size = self._known[integer.node.expr] = self._builder.add_symbol(value, dim)
        return size

    def _translate(self, expr: sympy.Expr) -> Size | None:
        if expr in self._known:
            return self._known[expr]
        if expr.is_Integer:
            return Size(int(expr))
        if expr.is_Pow and expr.exp.is_Integer and expr.exp > 0:
            operation, terms = "mul", [expr.base] * int(expr.exp)
        elif type(expr) in _OPERATIONS:
            operation, terms = _OPERATIONS[type(expr)], expr.args
        else:
            return None
        operands = [size for term in terms if (size := self._translate(term)) is not None]
        if len(operands) < len(terms):
            return None
        self._known[expr] = functools.reduce(functools.partial(Size.combine, operation), operands)
        return self._known[expr]
