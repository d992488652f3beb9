"""Pads an odd vocabulary between a linear layer and its cross-entropy, so that no row of logits is misaligned."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import GraphModule, Node

aten = torch.ops.aten

_VECTOR = 8
_PADDED_TO = 64
_FEWEST_CLASSES = 1000
# Padding copies the weight, which few rows do not repay.
_FEWEST_ROWS = 256
_RESHAPES_AND_CASTS = ("view", "reshape", "flatten", "contiguous", "float", "to")


def _example(node: Node) -> Any:
    return node.meta["example_value"]


def _find_layer(loss: Node, scores: Node) -> Node | None:
    """The linear layer whose rows `scores` are, if nothing else in the graph reads them on the way."""
    reader, node = loss, scores
    while all(user is reader or user.op == "output" for user in node.users):
        if node.target is F.linear:
            return None if node.kwargs else node
        if node.op != "call_method" or node.target not in _RESHAPES_AND_CASTS:
            return None
        reader, node = node, node.all_input_nodes[0]
        before, after = _example(node), _example(reader)
        is_exact = after.dtype in (before.dtype, torch.float32) and after.device == before.device
        if not is_exact or not isinstance(before.shape[-1], int) or before.shape[-1] != after.shape[-1]:
            return None
    return None


def _pad(loss: Node) -> bool:
    options = {**dict(zip(("input", "target", "weight"), loss.args, strict=False)), **loss.kwargs}
    scores: Any = options["input"]
    target: Any = options["target"]
    if len(loss.args) > 3 or options.get("weight") is not None or options.get("label_smoothing"):
        return False
    if type(_example(scores)) is not torch._subclasses.FakeTensor or _example(scores).dim() != 2:
        return False
    rows, classes = _example(scores).shape
    ignored = options.get("ignore_index", -100)
    if not isinstance(classes, int) or classes < _FEWEST_CLASSES or classes % _VECTOR == 0:
        return False
    if not isinstance(ignored, int) or ignored >= classes or _example(target).dtype != torch.int64:
        return False
    layer = _find_layer(loss, scores)
    if layer is None or _example(layer).itemsize != 2 or (isinstance(rows, int) and rows < _FEWEST_ROWS):
        return False

    def call(function: Any, *args: Any) -> Node:
        return loss.graph.call_function(function, args)

    padding = -classes % _PADDED_TO
    x, weight, bias = (*layer.args, None)[:3]
    with loss.graph.inserting_before(layer):
        bias = call(aten.new_zeros.default, weight, [classes]) if bias is None else bias
        weight = call(torch.constant_pad_nd, weight, [0, 0, 0, padding])
        logits = call(F.linear, x, weight, call(torch.constant_pad_nd, bias, [0, padding], -math.inf))
        layer.replace_all_uses_with(call(aten.contiguous.default, call(torch.narrow, logits, -1, 0, classes)))
    loss.graph.erase_node(layer)
    with loss.graph.inserting_before(loss):
        padded = call(torch.reshape, call(aten.to.dtype, logits, _example(scores).dtype), [-1, classes + padding])
        # A target in the padding is still out of range.
        moved = call(torch.where, call(torch.ge, target, classes), call(torch.add, target, padding), target)
    padded.meta["example_value"] = _example(scores).new_empty(rows, classes + padding)
    moved.meta["example_value"] = _example(target)
    loss.replace_input_with(scores, padded)
    loss.replace_input_with(target, moved)
    return True


def pad_vocabularies(module: GraphModule) -> None:
    padded = [_pad(loss) for loss in module.graph.find_nodes(op="call_function", target=F.cross_entropy)]
    if any(padded):
        module.recompile()
