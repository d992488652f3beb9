"""Decides what the forward pass saves. PyTorch's partitioner takes our operators for opaque, and would save operands
that their kernels can compute on the spot."""

from collections.abc import Sequence
from typing import Any

import torch
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._ops import OpOverload
from torch.fx import GraphModule, Node
from torch.utils.checkpoint import CheckpointPolicy

aten = torch.ops.aten

_MASK_POSITION = 3
_MAKERS = (aten.arange, aten.full, aten.ones, aten.zeros, aten.scalar_tensor, aten.new_full, aten.new_ones)
_MOVERS = (aten._to_copy, aten._unsafe_view, aten.cat, aten.cumsum, aten.index, aten.tril, aten.triu)


def _widening(node: Any) -> list[Node]:
    """The cast to a wider dtype that `node` is a view of, and the views, if there is one."""
    views = []
    while getattr(node.target, "is_view", False):
        views.append(node)
        node = node.args[0]
    if node.target is not aten._to_copy.default:
        return []
    wide, narrow = node.meta["val"], node.args[0].meta["val"]
    return [node, *views] if wide.itemsize > narrow.itemsize and wide.device == narrow.device else []


def _is_cheap(node: Node) -> bool:
    op = node.target
    return (
        isinstance(op, OpOverload)
        and (op.is_view or torch.Tag.pointwise in op.tags or op.overloadpacket in (*_MAKERS, *_MOVERS))
        and not op._schema.is_mutable
        and torch.Tag.nondeterministic_seeded not in op.tags
    )


def _mask_recipes(masks: Sequence[Node], graph: torch.fx.Graph) -> set[Node]:
    """What the masks are made from, back to tensors that are smaller and follow from the graph's inputs."""
    from_indices: set[Node] = set()
    for node in graph.nodes:
        tensors = [each for each in node.all_input_nodes if isinstance(each.meta.get("val"), torch.Tensor)]
        if _is_cheap(node) and (node.target.overloadpacket in _MAKERS or from_indices.issuperset(tensors)):
            from_indices.add(node)

    def is_logic(node: Node) -> bool:
        value = node.meta.get("val")
        if not _is_cheap(node) or not isinstance(value, torch.Tensor) or value.dim() < 2:
            return False
        operands = [each.meta.get("val") for each in node.all_input_nodes]
        return not any(isinstance(x, torch.Tensor) and x.is_floating_point() for x in (value, *operands))

    found: set[Node] = set()
    waiting = list(masks)
    while waiting:
        node = waiting.pop()
        if node not in found and (node in from_indices or is_logic(node)):
            found.add(node)
            waiting += [] if node.target.overloadpacket in _MAKERS else node.all_input_nodes  # type: ignore[union-attr]
    return found


def partition(joint: GraphModule, inputs: Sequence[Any], **options: Any) -> tuple[GraphModule, GraphModule]:
    def operands(op: OpOverload, position: int) -> list[Any]:
        calls = joint.graph.find_nodes(op="call_function", target=op)
        return list(filter(None, (call.args[position] for call in calls)))

    masks = operands(torch.ops.tile._attention_backward.default, _MASK_POSITION)
    masks += operands(torch.ops.tile._filled_backward.default, _MASK_POSITION)
    repeated = _mask_recipes(masks, joint.graph) if masks else set()
    for logits in operands(torch.ops.tile._cross_entropy_backward.default, 0):
        repeated.update(_widening(logits))
    for node in repeated:
        node.meta.setdefault("recompute", CheckpointPolicy.MUST_RECOMPUTE)
        node.meta.setdefault("ac_graph_id", -1)
    return min_cut_rematerialization_partition(joint, inputs, **options)
