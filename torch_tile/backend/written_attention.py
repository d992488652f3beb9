"""Finds attention that is written out as a product, a softmax and a second product.

This happens before AOTAutograd, which would otherwise save the weights for a backward pass of its own making.
"""

import math
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch._subclasses import FakeTensor
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from torch_tile.backend import filled_attention  # noqa: F401
from torch_tile.backend.attention import needs_no_padding

aten = torch.ops.aten

_CASTS = ("to", "type", "type_as", "float", "half", "bfloat16", "contiguous")
_SMALLEST_SCALE = 1e-30
_IN_PLACE = {"iadd": "add", "imul": "mul", "itruediv": "truediv"}


class _NoMatch(Exception):
    pass


def _require(condition: object) -> None:
    if not condition:
        raise _NoMatch


def _example(operand: Any) -> Any:
    example = operand.meta.get("example_value") if isinstance(operand, Node) else None
    _require(type(example) is FakeTensor)
    return example


def _name(node: Node) -> str:
    """Of a method, or of one of PyTorch's or Python's functions."""
    if node.op == "call_method":
        return str(node.target)
    name = getattr(node.target, "__name__", "")
    return name if any(getattr(each, name, None) is node.target for each in (torch, F, operator)) else ""


def _may_change_anything(node: Node) -> bool:
    """A tensor, or a mode such as autocast."""
    name = _name(node)
    is_assignment = getattr(operator, f"__{name}__", None) is node.target and name.startswith(("i", "set"))
    return node.op in ("call_function", "call_method", "call_module") and (
        not name
        or name.endswith("_") != (name in ("and_", "or_"))
        or (is_assignment and name != "invert")
        or bool(node.kwargs.get("inplace") or node.kwargs.get("out"))
        or (name != "to" and getattr(F, name, None) is node.target and any(each is True for each in node.args))
    )


def _factors(node: Node) -> tuple[Node, Node, bool]:
    """Of a batch of products, and whether the second is still to be transposed."""
    name, args = _name(node), node.args
    _require(not node.kwargs)
    is_transposed = False
    if name == "einsum":
        _require(len(args) == 3 and isinstance(args[0], str))
        terms = str(args[0]).replace(" ", "").replace("->", ",").split(",")
        _require(len(terms) == 3 and len({term[:-2] for term in terms}) == 1 and min(map(len, terms)) >= 2)
        i, j, second, row, k = terms[0][-2], terms[0][-1], terms[1][-2:], terms[2][-2], terms[2][-1]
        letters = terms[0].replace(".", "") + k
        _require(len(set(letters)) == len(letters) and row == i and second in (j + k, k + j))
        args, is_transposed = args[1:], second == k + j
    else:
        _require(name in ("matmul", "bmm", "mm"))
    a, b = args
    _require(min(_example(a).dim(), _example(b).dim()) >= 2)
    return a, b, is_transposed  # type: ignore[return-value]


def _steps(node: Node) -> Iterator[tuple[Node, Node]]:
    """Each operation and its operand, for as long as nothing else reads the values on the way."""
    while node.users:
        *statements, last = sorted(node.users)
        _require(all(_name(each).endswith("_") and each.args[0] is node and not each.users for each in statements))
        yield from ((each, node) for each in (*statements, last))
        node = last


@dataclass
class _Match:
    product: Node
    nodes: list[Node] = field(default_factory=list)  # from the first product to the second
    scale: float = 1.0
    cap: float | None = None  # what a tanh is multiplied by
    # What happens after that: ("add", tensor, 1), ("mul", None, number), ("fill" or "keep", condition, number).
    masks: list[tuple[str, Any, float]] = field(default_factory=list)
    has_softmax: bool = False
    dropout: float = 0.0

    def find(self) -> None:
        scores = _example(self.product)
        self.nodes = [self.product]
        for node, operand in _steps(self.product):
            self.nodes.append(node)
            name, result = _name(node), _example(node)
            _require(result.device == scores.device and result.dtype in (scores.dtype, torch.float32))
            if self.has_softmax and name not in (*_CASTS, "dropout"):
                return self._check_end(node, operand)
            _require(statically_known_true(sym_eq(result.shape, scores.shape)))
            self._take(_IN_PLACE.get(name, name.removesuffix("_")), node, operand)
        raise _NoMatch

    def _take(self, name: str, node: Node, operand: Node) -> None:
        others: list[Any] = [each for each in node.args if each is not operand]
        is_first = node.args[:1] == (operand,)
        _require(len(others) == len(node.args) - 1 and operand not in node.kwargs.values())
        if name in _CASTS:
            _require(is_first)
        elif name == "softmax":
            _require(is_first and (*others, node.kwargs.get("dim"))[0] in (-1, _example(node).dim() - 1))
            self.has_softmax = True
        elif name == "dropout":
            options = {"p": 0.5, **dict(zip(("p", "training"), others, strict=False)), **node.kwargs}
            _require(self.has_softmax and not self.dropout and isinstance(options["p"], int | float))
            self.dropout = float(options["p"]) if options.get("training", options.get("train", True)) else 0.0
        else:
            _require(not node.kwargs)
            self._take_score_step(name, others, node.args.index(operand))

    def _take_score_step(self, name: str, others: list[Any], position: int) -> None:
        number = others[-1] if others and isinstance(others[-1], int | float) else math.nan
        if name == "mul" or (name in ("div", "truediv") and position == 0):
            _require(0 < number < math.inf)
            factor = number if name == "mul" else 1 / number
            if self.masks:
                self.masks.append(("mul", None, factor))
            if self.cap is None:
                self.scale *= factor
            else:
                self.cap *= factor
        elif name == "tanh":
            _require(self.cap is None and not self.masks)
            self.cap = 1.0
        elif name == "add":
            _require(_example(others[0]).is_floating_point() and _example(others[0]).dim() > 0)
            self.masks.append(("add", others[0], 1))
        else:
            _require((name, position) in (("masked_fill", 0), ("where", 0), ("where", 1), ("where", 2)))
            _require(number < math.inf and _example(others[0]).dtype == torch.bool and _example(others[0]).dim())
            number = torch.tensor(number, dtype=torch.float64, device="cpu").to(_example(self.nodes[-1]).dtype).item()
            self.masks.append(("keep" if name == "where" and position < 2 else "fill", others[0], number))

    def _check_end(self, node: Node, weights: Node) -> None:
        q = _factors(self.product)[0]
        left, v, is_v_transposed = _factors(node)
        scores, out = _example(self.product), _example(node)
        _require(left is weights and v is not weights and not is_v_transposed and out.dtype == scores.dtype)
        _require(statically_known_true(sym_eq(out.shape[:-1], scores.shape[:-1])) and out.is_contiguous())
        _require(_SMALLEST_SCALE < self.scale < 1 / _SMALLEST_SCALE)
        _require(statically_known_true(scores.numel() > 0) and needs_no_padding(_example(q), out))
        _require(not self._has_finite_fill() or (len(self.masks) == 1 and self.cap is None and scores.dim() <= 4))
        between = self.product.next
        while between is not node:
            _require(between in self.nodes or not _may_change_anything(between))
            between = between.next

    def _has_finite_fill(self) -> bool:
        return any(kind in ("fill", "keep") and number != -math.inf for kind, _, number in self.masks)

    def _mask(self, call: Callable[..., Any], dtype: torch.dtype) -> Any:
        """All of the masks as one, which is boolean if the only one is."""
        if len(self.masks) == 1 and self.masks[0][0] != "add":
            kind, condition, _ = self.masks[0]
            return condition if kind == "keep" else call(torch.logical_not, condition)
        mask = None
        for kind, operand, number in self.masks:
            if kind == "add":
                mask = operand if mask is None else call(torch.add, mask, operand)
            elif kind == "mul":
                mask = call(torch.mul, call(aten.to.dtype, mask, torch.float32), number)
            else:
                choices = [0.0 if mask is None else mask, number]
                mask = call(torch.where, operand, *(choices if kind == "keep" else choices[::-1]))
        is_taken = all(kind == "add" and _example(operand).dtype == dtype for kind, operand, _ in self.masks)
        return mask if is_taken else call(aten.to.dtype, mask, torch.float32)

    def replace(self) -> None:
        last = self.nodes[-1]
        graph, dtype = last.graph, _example(last).dtype

        def call(function: Any, *args: Any, **kwargs: Any) -> Any:
            return graph.call_function(function, args, kwargs)

        q, k, is_transposed = _factors(self.product)
        with graph.inserting_before(last):
            k = k if is_transposed else call(torch.transpose, k, -1, -2)
            heads = [call(aten.to.dtype, each, dtype) for each in (q, k, _factors(last)[1])]
            arguments = *heads, self._mask(call, dtype), self.dropout
            if self._has_finite_fill():
                both = call(torch.ops.tile._filled_attention.default, *arguments, self.scale, self.masks[0][2])
            else:
                scale = self.scale * (self.cap or 1)
                both = call(torch.ops.tile.attention_with_lse.default, *arguments, False, scale, softcap=self.cap)
            out, lse = (call(operator.getitem, both, index) for index in range(2))
            # A softmax of nothing but minus infinity is NaN, where the kernel gives zeros.
            out = call(torch.masked_fill, out, call(torch.eq, call(torch.unsqueeze, lse, -1), -math.inf), math.nan)
            out = call(aten.contiguous.default, out)
        out.meta.update(last.meta)
        last.replace_all_uses_with(out)
        for node in reversed(self.nodes):
            graph.erase_node(node)


def find_written_attention(module: GraphModule) -> None:
    for each in module.modules():
        if not isinstance(each, GraphModule):
            continue
        has_changed = False
        for node in [node for node in each.graph.nodes if _name(node) in ("matmul", "bmm", "mm", "einsum")]:
            match = _Match(node)
            try:
                _factors(node)
                match.find()
            except _NoMatch:
                continue
            match.replace()
            has_changed = True
        if has_changed:
            each.recompile()
