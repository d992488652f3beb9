"""Rewrites `flex_attention` so that the core can lower it.

Its subgraphs are written for one score. Given all scores and indices that broadcast, they become ordinary operators on
whole tensors, which the core then evaluates inside the attention kernel instead of storing.
"""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._guards import detect_fake_mode
from torch.fx import GraphModule, Interpreter, Node
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq
from torch.fx.node import map_arg

from torch_tile.backend.attention import needs_no_padding, rows_like

_CALL = "Tensor q, Tensor k, Tensor v, float scale, Tensor scores, Tensor? modified, Tensor? mask"
torch.library.define("tile::_flex_forward", f"({_CALL}) -> (Tensor, Tensor)")
torch.library.define(
    "tile::_flex_backward",
    f"({_CALL}, Tensor? slope, Tensor out, Tensor grad_out, Tensor lse, Tensor? grad_lse) -> (Tensor, Tensor, Tensor)",
)


def _fake_forward(q: Tensor, k: Tensor, v: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return rows_like(q, v.shape[3]), q.new_empty(q.shape[:3], dtype=torch.float32)


def _fake_backward(q: Tensor, k: Tensor, v: Tensor, *_: Any) -> tuple[Tensor, ...]:
    return tuple(rows_like(x, x.shape[3]) for x in (q, k, v))


torch.library.register_fake("tile::_flex_forward", _fake_forward)
torch.library.register_fake("tile::_flex_backward", _fake_backward)


class _ForAllScores(Interpreter):
    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        if str(target) != "flex_lib.zeros_and_scatter.default":
            return target(*args, **kwargs)
        shape, indices, values = args
        *indices, values = torch.broadcast_tensors(*indices, values)
        return torch.ops.aten.index_put(values.new_zeros(shape), indices, values, True)


class _GradientsForAllScores(_ForAllScores):
    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        # It was traced with a score of the queries' dtype, to which it rounds gradients.
        if target is torch.ops.aten._to_copy.default and kwargs.get("dtype") in (torch.float16, torch.bfloat16):
            kwargs = {**kwargs, "dtype": torch.float32}
        return super().call_function(target, args, kwargs)


def _products(a: Tensor, b: Tensor) -> Any:
    """Of each row of `a` with each row of `b`, whose heads may serve several of a's."""
    return torch.ops.tile.gemm(a, b.repeat_interleave(a.shape[1] // b.shape[1], 1).mT, out_dtype=torch.float32)


class _Scores:
    def __init__(self, q: Tensor, k: Tensor, v: Tensor, scale: float) -> None:
        self.heads = q, *(x.expand(q.shape[0], -1, -1, -1) for x in (k, v))
        self.scale = scale
        self.values = _products(q, self.heads[1]) * scale
        self.indices = [
            torch.arange(size, device=q.device).view(size, *[1] * (3 - dim))
            for dim, size in enumerate(self.values.shape)
        ]

    def call(self, score_mod: GraphModule, buffers: Any, mask_mod: GraphModule, mask_buffers: Any) -> tuple[Any, ...]:
        """The arguments that both passes start with."""
        modified = _ForAllScores(score_mod).run(self.values, *self.indices, *buffers)
        mask = _ForAllScores(mask_mod).run(*self.indices, *mask_buffers).expand(self.values.shape)
        return *self.heads, self.scale, self.values, None if modified is self.values else modified, mask


def _forward(q: Tensor, k: Tensor, v: Tensor, score_mod: GraphModule, blocks: Any, scale: float, *rest: Any) -> Any:
    _, buffers, mask_buffers = rest
    out, lse = torch.ops.tile._flex_forward(*_Scores(q, k, v, scale).call(score_mod, buffers, blocks[-1], mask_buffers))
    return out, lse / math.log(2), torch.empty_like(lse)


def _backward(q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, grad_out: Tensor | None, *rest: Any) -> Any:
    grad_lse, score_mod, joint, blocks, scale, _, buffers, mask_buffers = rest
    lse, grad_lse = lse * math.log(2), None if grad_lse is None else grad_lse / math.log(2)
    grad_out = torch.zeros_like(out) if grad_out is None else grad_out
    scores = _Scores(q, k, v, scale)
    call = scores.call(score_mod, buffers, blocks[-1], mask_buffers)
    modified, mask = call[-2:]

    def differentiate(gradient: Tensor) -> Any:
        return _GradientsForAllScores(joint).run(scores.values, *scores.indices, gradient, *buffers)

    ones = torch.ones_like(scores.values)
    slope = differentiate(ones)[0]
    slope = None if slope is ones else torch.zeros_like(ones) if slope is None else slope
    grads = torch.ops.tile._flex_backward(*call, slope, out, grad_out, lse, grad_lse)

    # Only the gradients of captured tensors read this, and it is computed only if one is wanted.
    is_seen = mask & (lse != -math.inf)[..., None]
    weights = torch.where(is_seen, ((scores.values if modified is None else modified) - lse[..., None]).exp(), 0)
    changes = _products(grad_out, scores.heads[2])
    delta = (weights * changes).sum(3) - (0 if grad_lse is None else grad_lse)
    gradient = weights * (changes - delta[..., None])
    captured = differentiate(gradient)[-len(buffers) :] if buffers else []
    return *grads, captured


def _shaped(result: Tensor | None, expected: Any) -> Any:
    """With the sizes, dtype and strides that tracing promised."""
    if not isinstance(expected, Tensor):
        return None
    if result is None:  # the gradient of a tensor that was captured only for its sizes
        result = torch.zeros(expected.shape, dtype=expected.dtype, device=expected.device)
    result = result.sum_to_size(expected.shape).to(expected.dtype)
    if statically_known_true(sym_eq(result.stride(), expected.stride())):
        return result
    return torch.ops.aten.copy.default(result.new_empty_strided(expected.shape, expected.stride()), result)


def _is_supported(q: Tensor, k: Tensor, v: Tensor, scale: Any, options: dict[str, Any]) -> bool:
    return (
        needs_no_padding(q, v)
        and q.dtype == k.dtype == v.dtype
        and isinstance(scale, float)
        and scale >= torch.finfo(torch.float32).tiny
        and not options.get("OUTPUT_MAX")
    )


def _replace_items(node: Node, items: Sequence[Any]) -> None:
    for user in list(node.users):
        item = items[user.args[1]]  # type: ignore[index]
        if isinstance(item, list | tuple):
            _replace_items(user, item)
        else:
            for reader in list(user.users):
                reader.replace_input_with(user, item)
            node.graph.erase_node(user)
    node.graph.erase_node(node)


def _rewrite(module: GraphModule, node: Node, compute: Callable[..., Any], scale_position: int) -> None:
    operands = [each for each in node.all_input_nodes if each.op != "get_attr" or "val" in each.meta]
    examples = [each.meta["val"] for each in operands]
    subgraphs: dict[Node, Any] = {
        each: module.get_submodule(str(each.target)) for each in node.all_input_nodes if each not in operands
    }

    def arguments(values: Sequence[Any]) -> Any:
        return map_arg(node.args, {**subgraphs, **dict(zip(operands, values, strict=True))}.__getitem__)

    def traced(*values: Any) -> Any:
        def shaped(results: Any, expected: Any) -> Any:
            if not isinstance(expected, list | tuple):
                return _shaped(results, expected)
            return [shaped(*pair) for pair in zip(results, expected, strict=True)]

        return shaped(compute(*arguments(values)), node.meta["val"])

    call = arguments(examples)
    if not _is_supported(*call[:3], *call[scale_position : scale_position + 2]):
        return
    with detect_fake_mode(examples), torch.no_grad():  # type: ignore[union-attr]
        replacement = make_fx(traced)(*examples)
    replacement.graph.eliminate_dead_code()
    for constant in replacement.graph.find_nodes(op="get_attr"):
        value, constant.target = operator.attrgetter(str(constant.target))(replacement), f"{node.name}_{constant.name}"
        setattr(module, constant.target, value)
    copies = dict(zip(replacement.graph.find_nodes(op="placeholder"), operands, strict=True))
    with module.graph.inserting_before(node):
        results: Any = module.graph.graph_copy(replacement.graph, copies)
    _replace_items(node, results)


def lower_flex_attention(module: GraphModule) -> None:
    for node in list(module.graph.nodes):
        if node.target is torch.ops.higher_order.flex_attention:
            _rewrite(module, node, _forward, 5)
        elif node.target is torch.ops.higher_order.flex_attention_backward:
            _rewrite(module, node, _backward, 10)
