"""Points SDPA at `torch.ops.tile.attention` before AOTAutograd turns it into one device's own operator."""

import types
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._subclasses import FakeTensor
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.fx.node import map_arg

_WIDEST_HEAD = 512
_VECTOR_BYTES = 16


def has_kernel(query: Tensor, key: Tensor, value: Tensor, attn_mask: Any = None, *_: Any, **__: Any) -> bool:
    return (
        query.dtype in (torch.float16, torch.bfloat16, torch.float32)
        and query.device.type in ("cpu", "cuda")
        and not any(each.is_nested for each in (query, key, value))
        and all(isinstance(each.shape[-1], int) and 0 < each.shape[-1] <= _WIDEST_HEAD for each in (query, value))
        and type(attn_mask).__name__ != "CausalBias"
    )


def needs_no_padding(q: Tensor, v: Tensor) -> bool:
    """Whether the kernel takes such heads as they are."""
    return has_kernel(q, v, v) and all(
        x.shape[-1] * v.itemsize % _VECTOR_BYTES == 0 and statically_known_true(x.numel() > 0) for x in (q, v)
    )


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> tuple[Any, ...]:
    return query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa


def _sdpa(*args: Any, **kwargs: Any) -> Any:
    if has_kernel(*args, **kwargs):
        return torch.ops.tile.attention.default(*_attention(*args, **kwargs))
    return F.scaled_dot_product_attention(*args, **kwargs)


# One node stands for all of nn.MultiheadAttention. This is the same function, which finds our SDPA under that name.
_multi_head_attention = types.FunctionType(
    F.multi_head_attention_forward.__code__,
    {**vars(F), "scaled_dot_product_attention": _sdpa},
    argdefs=F.multi_head_attention_forward.__defaults__,
)


def memory_order(tensor: Tensor) -> list[int]:
    """The dimensions from the outermost in memory to the innermost."""
    steps = [step if isinstance(step, int) else step.node.hint or 1 << 40 for step in tensor.stride()]
    return sorted(range(tensor.dim()), key=lambda dim: -steps[dim])


def rows_like(x: Tensor, width: int) -> Tensor:
    """An empty tensor of heads that lies as `x` does, with adjacent columns."""
    order = [dim for dim in memory_order(x) if dim != 3]
    return torch.empty_permuted((*x.shape[:3], width), (*order, 3), dtype=x.dtype, device=x.device)


def _forgets_layout(reader: Node, query: Tensor) -> bool:
    """Whether the heads are only put side by side in dense memory, as most models do next."""
    if reader.op != "call_method" or reader.target != "transpose" or reader.args[1:] != (1, 2) or query.dim() != 4:
        return False
    is_dense = memory_order(query) == [0, 2, 1, 3]
    return all(user.target == "contiguous" or (user.target == "reshape" and is_dense) for user in reader.users)


def _retarget(node: Node) -> None:
    expected = node.meta["example_value"]
    arguments = _attention(*node.args, **node.kwargs)  # type: ignore[arg-type]
    examples: Any = map_arg(arguments, lambda each: each.meta["example_value"])
    tensors = [each for each in examples if isinstance(each, Tensor)]
    if any(type(each) is not FakeTensor for each in tensors) or not has_kernel(*examples):
        return
    if any(isinstance(each, Node) for each in arguments[4:]):
        return
    node.target, node.args, node.kwargs = torch.ops.tile.attention.default, arguments, {}
    if all(_forgets_layout(reader, examples[0]) for reader in node.users):
        return
    # Later views were traced with eager's strides. Ours follow the query's, and then these nodes do nothing.
    order = memory_order(expected)
    readers = list(node.users)
    last = node
    steps: list[tuple[Any, Any]] = [
        (torch.permute, (order,)),
        (torch.ops.aten.contiguous.default, ()),
        (torch.permute, ([order.index(dim) for dim in range(len(order))],)),
    ]
    for target, args in steps:
        with node.graph.inserting_after(last):
            last = node.graph.call_function(target, (last, *args))
    last.meta.update(node.meta)
    for reader in readers:
        reader.replace_input_with(node, last)


def retarget_attention(module: GraphModule) -> None:
    for each in module.modules():
        if not isinstance(each, GraphModule):
            continue
        attentions = each.graph.find_nodes(op="call_function", target=F.scaled_dot_product_attention)
        layers = each.graph.find_nodes(op="call_function", target=F.multi_head_attention_forward)
        for node in attentions:
            _retarget(node)
        for node in layers:
            if type(node.meta["example_value"][0]) is FakeTensor:
                node.target = _multi_head_attention
        if attentions:
            each.recompile()
