"""Translates an FX graph from AOTAutograd node for node. It passes on facts and decides nothing about code."""

import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._ops import HigherOrderOperator, OpOverload
from torch._prims_common import ELEMENTWISE_TYPE_PROMOTION_KIND, elementwise_dtypes
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import is_nested_int
from torch.fx.node import map_aggregate, map_arg

from torch_tile.backend import description
from torch_tile.backend.description import Callback, Description, Operator, Size, TensorType, Value, flatten
from torch_tile.backend.sizes import Sizes, expression

aten = torch.ops.aten

_NUMBER_TYPES = {
    bool: torch.bool,
    torch.SymBool: torch.bool,
    int: torch.int64,
    torch.SymInt: torch.int64,
    float: torch.float64,
    torch.SymFloat: torch.float64,
}
_PLAIN_CONSTANTS = (type(None), float, str, torch.dtype, torch.device, torch.layout, torch.memory_format, Size)
_SIZE_QUERIES = (aten.sym_size.int, aten.sym_numel.default)
_CONTROL_FLOW = (torch.ops.higher_order.cond, torch.ops.higher_order.while_loop, torch.ops.higher_order.invoke_subgraph)
_NO_EXAMPLE = object()


def translate(
    module: GraphModule, example_inputs: Sequence[Any], compile_branch: Callable[[GraphModule], Any]
) -> Description:
    translator = _Translator()
    graph = translator.graph
    placeholders = module.graph.find_nodes(op="placeholder")
    examples = {
        node: node.meta.get("val", given) for node, given in itertools.zip_longest(placeholders, example_inputs)
    }
    # A product of sizes comes after its factors, or it would be taken for a size of its own.
    in_order = sorted(placeholders, key=lambda node: _is_compound(examples[node]))
    values = {node: translator.add_input(node, examples[node]) for node in in_order}
    graph.inputs = [values[node] for node in placeholders]

    for node in module.graph.nodes:
        if node.op == "call_function":
            translator.add_call(node)
        elif node.op == "get_attr":
            attribute = translator.translated[node] = operator.attrgetter(node.target)(module)
            if isinstance(attribute, torch.Tensor):
                graph.constants.append(attribute)
                graph.inputs.append(translator.add_input(node, attribute))
            elif isinstance(attribute, GraphModule) and all(user.target in _CONTROL_FLOW for user in node.users):
                translator.translated[node] = compile_branch(attribute)
    outputs = map_arg(module.graph.output_node().args[0], translator.translated.__getitem__)
    graph.outputs = outputs if isinstance(outputs, list | tuple) else [outputs]
    return graph


class _Translator:
    def __init__(self) -> None:
        self.graph = Description()
        # For each node a Value, a Size, a Python constant, or a list of those.
        self.translated: dict[Node, Any] = {}
        self._sizes = Sizes(self.graph)
        self._objects: set[int] = set()  # the values that are neither tensors nor numbers
        self._guessed: set[int] = set()  # the tensors whose traced sizes may be wrong

    def add_input(self, node: Node, example: Any) -> Value:
        value = self._add_value(example)
        self.translated[node] = self._size_or(value, example)
        return value

    def _size_or(self, results: Any, example: Any) -> Any:
        """Readers get an integer as a size, which kernels can reason about."""
        return self._sizes.find(expression(example)) if _is_size(example) else results

    def add_call(self, node: Node) -> None:
        target: Any = node.target
        args: Any = map_arg(node.args, self.translated.__getitem__)
        kwargs: Any = map_arg(node.kwargs, self.translated.__getitem__)
        example = node.meta.get("val", _NO_EXAMPLE)
        if target is operator.getitem and isinstance(args[0], list):
            self.translated[node] = args[0][args[1]]
            return
        is_operator = isinstance(target, OpOverload)
        is_arithmetic = type(example) in _NUMBER_TYPES and (not is_operator or target in _SIZE_QUERIES)
        size = self._sizes.find(expression(example)) if is_arithmetic and isinstance(example, torch.SymInt) else None
        if size is not None:
            self.translated[node] = size
            return

        if is_operator and not target._schema.returns:
            example = []
        effect = _effect(target) if is_operator else "NONE" if is_arithmetic else "MUTATION"
        viewed = node.args[0].meta.get("val") if effect == "VIEW" and isinstance(node.args[0], Node) else None
        nested = self._add_results(example, viewed)
        results = flatten(nested, example)
        if (target is aten._unique.default and isinstance(example[0].shape[0], int)) or self._is_guessed(args):
            self._forget_types(results)
        self.translated[node] = self._size_or(nested, example)
        if is_operator and torch._C._dispatch_has_kernel(target.name()):
            arguments = _in_schema_order(target, args, kwargs)
            if self._is_plain(arguments) and self._is_plain(results):
                self.graph.nodes.append(description.Node(str(target), arguments, results, effect, _promoted(node)))
                if not target._schema.returns:
                    self.translated[node] = None
                return
        operands: list[Value | Size] = []
        map_aggregate((args, kwargs), lambda each: operands.append(each) if isinstance(each, Value | Size) else None)
        outline = map_aggregate(example, lambda _: None) if isinstance(example, list | tuple) else None
        name = str(target) if is_operator else torch.fx.node._get_qualified_name(target)
        callback = Callback(_by_name(target), map_aggregate(args, _by_name), map_aggregate(kwargs, _by_name), outline)
        self.graph.nodes.append(description.Node(name, operands, results, effect, None, callback))

    def _is_guessed(self, argument: Any) -> bool:
        if isinstance(argument, list | tuple):
            return any(self._is_guessed(each) for each in argument)
        return isinstance(argument, Value) and argument.index in self._guessed

    def _forget_types(self, results: list[Value]) -> None:
        """In a gradient such as index_fill's, tracing takes the count of distinct values from a tensor of zeros."""
        for value in results:
            if isinstance(self.graph.values[value.index], TensorType):
                self.graph.values[value.index] = None
                self._guessed.add(value.index)

    def _add_results(self, example: Any, viewed: Any) -> Any:
        if isinstance(example, list | tuple):
            return [self._add_results(each, viewed) for each in example]
        return self._add_value(example, viewed)

    def _add_value(self, example: Any, viewed: Any = None) -> Value:
        value = Value(len(self.graph.values))
        kind: TensorType | torch.dtype | None = None
        if isinstance(example, torch.Tensor):
            if example.layout == torch.strided and not example.is_nested:
                kind = self._tensor_type(value, example, viewed)
        elif type(example) in _NUMBER_TYPES and _is_size(example) == isinstance(example, torch.SymInt):
            kind = _NUMBER_TYPES[type(example)]
            if isinstance(example, torch.SymInt):
                self._sizes.find_or_read(example, value, None)
        elif example is not None:
            self._objects.add(value.index)
        self.graph.values.append(kind)
        return value

    def _tensor_type(self, value: Value, example: torch.Tensor, viewed: Any) -> TensorType:
        sizes = [self._sizes.find_or_read(size, value, dim) for dim, size in enumerate(example.shape)]
        strides = [size for stride in example.stride() if (size := self._sizes.find(expression(stride))) is not None]
        offset = None
        if isinstance(viewed, torch.Tensor) and viewed.layout == torch.strided:
            offset = self._sizes.find(expression(example.storage_offset()) - expression(viewed.storage_offset()))
        return TensorType(
            example.dtype, str(example.device), sizes, strides if len(strides) == len(sizes) else None, offset
        )

    def _is_plain(self, argument: Any) -> bool:
        """Whether the executor can put it on the dispatcher's stack."""
        if isinstance(argument, list | tuple):
            return all(self._is_plain(each) for each in argument)
        if isinstance(argument, Value):
            return argument.index not in self._objects
        if isinstance(argument, int):
            return -(2**63) <= argument < 2**63
        return isinstance(argument, _PLAIN_CONSTANTS)


def _by_name(each: Any) -> Any:
    if isinstance(each, HigherOrderOperator):
        return Operator(f"higher_order.{each.name()}")
    return Operator(str(each)) if isinstance(each, OpOverload) else each


def _is_size(example: Any) -> bool:
    """A nested tensor's ragged size is a SymInt too, but no number."""
    return isinstance(example, torch.SymInt) and not is_nested_int(example)


def _is_compound(example: Any) -> bool:
    return isinstance(example, torch.SymInt) and not example.node.expr.is_Symbol


def _in_schema_order(op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    return [*args, *(kwargs.get(each.name, each.default_value) for each in op._schema.arguments[len(args) :])]


def _effect(op: OpOverload) -> str:
    if op._schema.is_mutable:
        return "MUTATION"
    return "VIEW" if op.is_view or op is aten._unsafe_view.default else "NONE"


def _promoted(node: Node) -> torch.dtype | None:
    """The common type of a comparison's operands. Other operators show it in their result."""
    target: Any = node.target
    is_predicate = getattr(node.meta.get("val"), "dtype", None) == torch.bool
    if not is_predicate or torch.Tag.pointwise not in target.tags or len(target._schema.arguments) > 2:
        return None
    examples = map_arg(node.args, lambda operand: operand.meta.get("val"))
    return elementwise_dtypes(*examples, type_promotion_kind=ELEMENTWISE_TYPE_PROMOTION_KIND.DEFAULT)[1]
