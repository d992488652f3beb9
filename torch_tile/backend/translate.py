"""Translates an FX graph from AOTAutograd into the C++ graph IR. It passes on facts and decides nothing about code."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._ops import OpOverload
from torch._prims_common import ELEMENTWISE_TYPE_PROMOTION_KIND, elementwise_dtypes
from torch.fx import GraphModule, Node
from torch.fx.node import map_aggregate, map_arg

from torch_tile._executor import Effect, Executor, GraphBuilder, Size, Value
from torch_tile.backend.sizes import Sizes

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
_NO_EXAMPLE = object()


def translate(module: GraphModule, example_inputs: Sequence[Any]) -> tuple[Executor, list[torch.Tensor]]:
    """The executor, and the constant tensors that it takes after the graph's own inputs."""
    translator = _Translator()
    examples = iter(example_inputs)
    for node in module.graph.find_nodes(op="placeholder"):
        translator.add_input(node, node.meta.get("val", next(examples)))

    constants = []
    for node in module.graph.nodes:
        if node.op == "call_function":
            translator.add_call(node)
        elif node.op == "get_attr":
            attribute = translator.translated[node] = operator.attrgetter(node.target)(module)
            if isinstance(attribute, torch.Tensor):
                constants.append(attribute)
                translator.add_input(node, attribute)
    outputs: Any = map_arg(module.graph.output_node().args[0], translator.translated.__getitem__)
    return translator.builder.finish(outputs), constants


class _Translator:
    def __init__(self) -> None:
        self.builder = GraphBuilder()
        # For each node a Value, a Size, a Python constant, or a list of those.
        self.translated: dict[Node, Any] = {}
        self._sizes = Sizes(self.builder)
        self._objects: set[int] = set()  # the values that are neither tensors nor numbers

    def add_input(self, node: Node, example: Any) -> None:
        self.translated[node] = self._describe(self.builder.add_input(), example)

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
        if is_arithmetic and isinstance(example, torch.SymInt) and (size := self._sizes.find(example)) is not None:
            self.translated[node] = size
            return

        if is_operator and not target._schema.returns:
            example = []
        self.translated[node] = self._add_results(example)
        results = _flatten(self.translated[node], example)
        if is_operator and torch._C._dispatch_has_kernel(target.name()):
            arguments = _in_schema_order(target, args, kwargs)
            if self._is_plain(arguments) and self._is_plain(results):
                self.builder.add_node(str(target), arguments, results, _effect(target), _promoted(node), None)
                if not target._schema.returns:
                    self.translated[node] = None
                return
        operands, callback = _make_callback(target, args, kwargs, example)
        name = str(target) if is_operator else torch.fx.node._get_qualified_name(target)
        effect = Effect.NONE if is_arithmetic else Effect.MUTATION
        self.builder.add_node(name, operands, results, effect, None, callback)

    def _add_results(self, example: Any) -> Any:
        if isinstance(example, list | tuple):
            return [self._add_results(each) for each in example]
        return self._describe(self.builder.add_value(), example)

    def _describe(self, value: Value, example: Any) -> Value:
        if isinstance(example, torch.Tensor):
            if example.layout == torch.strided and not example.is_nested:
                sizes = [self._sizes.find_or_read(size, value, dim) for dim, size in enumerate(example.shape)]
                strides = [size for stride in example.stride() if (size := self._sizes.find(stride)) is not None]
                known_strides = strides if len(strides) == len(sizes) else None
                self.builder.set_tensor(value, example.dtype, str(example.device), sizes, known_strides)
        elif type(example) in _NUMBER_TYPES:
            self.builder.set_number(value, _NUMBER_TYPES[type(example)])
            if isinstance(example, torch.SymInt):
                self._sizes.find_or_read(example, value, None)
        elif example is not None:
            self._objects.add(value.index)
        return value

    def _is_plain(self, argument: Any) -> bool:
        """Whether the executor can put it on the dispatcher's stack."""
        if isinstance(argument, list | tuple):
            return all(self._is_plain(each) for each in argument)
        if isinstance(argument, Value):
            return argument.index not in self._objects
        if isinstance(argument, int):
            return -(2**63) <= argument < 2**63
        return isinstance(argument, _PLAIN_CONSTANTS)


def _flatten(result: Any, example: Any) -> list[Any]:
    """The parts of `result` that stand where `example` has its leaves."""
    if not isinstance(example, list | tuple):
        return [result]
    return [leaf for i, each in enumerate(example) for leaf in _flatten(result[i], each)]


def _in_schema_order(op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    return [*args, *(kwargs.get(each.name, each.default_value) for each in op._schema.arguments[len(args) :])]


def _effect(op: OpOverload) -> Effect:
    if op._schema.is_mutable:
        return Effect.MUTATION
    return Effect.VIEW if op.is_view or op is aten._unsafe_view.default else Effect.NONE


def _promoted(node: Node) -> torch.dtype | None:
    """The common type of a comparison's operands. Other operators show it in their result."""
    target: Any = node.target
    is_predicate = getattr(node.meta.get("val"), "dtype", None) == torch.bool
    if not is_predicate or torch.Tag.pointwise not in target.tags or len(target._schema.arguments) > 2:
        return None
    examples = map_arg(node.args, lambda operand: operand.meta.get("val"))
    return elementwise_dtypes(*examples, type_promotion_kind=ELEMENTWISE_TYPE_PROMOTION_KIND.DEFAULT)[1]


def _make_callback(
    target: Callable[..., Any], args: Any, kwargs: Any, example: Any
) -> tuple[list[Value | Size], Callable[[list[Any]], list[Any]]]:
    """The arguments that change between calls, and a function from those to the flattened results."""
    operands: list[Value | Size] = []
    map_aggregate((args, kwargs), lambda each: operands.append(each) if isinstance(each, Value | Size) else None)
    outline = map_aggregate(example, lambda _: None) if isinstance(example, list | tuple) else None

    def call(values: list[Any]) -> list[Any]:
        given = iter(values)
        filled = map_aggregate((args, kwargs), lambda each: next(given) if isinstance(each, Value | Size) else each)
        return _flatten(target(*filled[0], **filled[1]), outline)

    return operands, call
