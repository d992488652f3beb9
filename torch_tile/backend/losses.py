"""Cross-entropy that reads its logits once in each pass, and saves nothing else of their size."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._subclasses import FakeTensor
from torch.fx import GraphModule, Node
from torch.utils.checkpoint import CheckpointPolicy

_PARAMETERS = ("input", "target", "weight", "size_average", "ignore_index", "reduce", "reduction", "label_smoothing")


def _retarget(node: Node) -> bool:
    options: dict[str, Any] = {**dict(zip(_PARAMETERS, node.args, strict=False)), **node.kwargs}
    operands = [options.pop(name, None) for name in _PARAMETERS[:3]]
    x, *others = examples = [each.meta.get("example_value") for each in operands if each is not None]
    if any(type(each) is not FakeTensor or each.device != x.device for each in examples):
        return False
    if any(options.pop(name, None) is not None for name in ("size_average", "reduce")):
        return False
    if any(isinstance(each, Node) for each in options.values()) or any(each.requires_grad for each in others):
        return False
    # Eager refuses other dtypes, or promotes them.
    is_plain = others[0].dtype in (torch.int64, x.dtype) and all(each.dtype == x.dtype for each in others[1:])
    if not is_plain or x.device.type not in ("cpu", "cuda") or not x.is_floating_point() or x.itemsize == 1:
        return False
    if any(isinstance(size, int) and size == 0 for size in x.shape):
        return False
    node.target, node.args, node.kwargs = torch.ops.tile.cross_entropy.default, tuple(operands), options
    return True


def retarget_losses(module: GraphModule) -> None:
    changes = [_retarget(loss) for loss in module.graph.find_nodes(op="call_function", target=F.cross_entropy)]
    if any(changes):
        module.recompile()


def _widening(node: Any) -> list[Node]:
    """The cast to a wider dtype that `node` is a view of, and the views, if there is one."""
    views = []
    while getattr(node.target, "is_view", False):
        views.append(node)
        node = node.args[0]
    if node.target is not torch.ops.aten._to_copy.default:
        return []
    wide, narrow = node.meta["val"], node.args[0].meta["val"]
    return [node, *views] if wide.itemsize > narrow.itemsize and wide.device == narrow.device else []


def partition(joint: GraphModule, inputs: Sequence[Any], **options: Any) -> tuple[GraphModule, GraphModule]:
    """PyTorch's own takes our operators for opaque, and would save the float32 copy of 16-bit logits."""
    for loss in joint.graph.find_nodes(op="call_function", target=torch.ops.tile._cross_entropy_backward.default):
        for node in _widening(loss.args[0]):
            node.meta.setdefault("recompute", CheckpointPolicy.MUST_RECOMPUTE)
            node.meta.setdefault("ac_graph_id", -1)
    return min_cut_rematerialization_partition(joint, inputs, **options)
