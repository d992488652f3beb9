"""Points `F.cross_entropy` at our operator, which reads the logits once in each pass and stores nothing as large."""

from typing import Any

import torch
import torch.nn.functional as F
from torch._subclasses import FakeTensor
from torch.fx import GraphModule, Node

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
