"""Rare operators that become ones that the core lowers, most of them by PyTorch's own definitions."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._decomp import get_decompositions

from torch_tile.backend.attention import has_kernel

aten = torch.ops.aten

_KEY_PADDING = 1  # a mask_type

_NAMES = """
    addr binary_cross_entropy binary_cross_entropy_backward binary_cross_entropy_with_logits celu channel_shuffle
    count_nonzero cudnn_batch_norm cudnn_batch_norm_backward deg2rad diag_embed
    elu_backward glu glu_backward hardshrink hardsigmoid hardsigmoid_backward hardswish hardswish_backward
    hardtanh_backward heaviside huber_loss huber_loss_backward isneginf isposinf linalg_cross log_sigmoid_backward
    log_sigmoid_forward logaddexp logaddexp2 logit logit_backward mish mish_backward mse_loss mse_loss_backward
    nan_to_num nansum pixel_shuffle pixel_unshuffle _prelu_kernel _prelu_kernel_backward rad2deg renorm rot90 sinc
    smooth_l1_loss smooth_l1_loss_backward soft_margin_loss soft_margin_loss_backward softplus_backward softshrink
    special_entr special_xlog1py threshold trace unfold_backward unsafe_split unsafe_split_with_sizes xlogy
    alias_copy diagonal_copy expand_copy permute_copy squeeze_copy t_copy transpose_copy unsqueeze_copy view_copy
    narrow_copy split_with_sizes_copy unbind_copy unfold_copy take mvlgamma
    _batch_norm_no_update _batch_norm_with_update_functional batch_norm_backward
"""


def _summed_products(x: Tensor, a: Tensor, b: Tensor, **factors: Any) -> Tensor:
    return torch.addmm(x, a.transpose(0, 1).flatten(1), b.flatten(0, 1), **factors)


def _encoder_layer(x: Tensor, width: int, heads: int, *rest: Any) -> Any:
    """In inference, all of nn.TransformerEncoderLayer is this one operator."""
    uses_gelu, norm_first, epsilon = rest[4:7]
    into, out_of, first_norm, second_norm, up, down = (rest[start : start + 2] for start in (0, 2, 7, 9, 11, 13))
    mask, mask_type = (*rest[15:], None, None)[:2]
    if not has_kernel(*[x[..., : width // heads]] * 3):
        return NotImplemented

    def attend(x: Tensor) -> Tensor:
        q, k, v = (each.unflatten(-1, (heads, -1)).transpose(1, 2) for each in F.linear(x, *into).split(width, -1))
        # It hides a key wherever the mask is not zero, even one of floats, and gives NaN for a query that sees none.
        is_seen = None if mask is None else (mask[:, None, None] if mask_type == _KEY_PADDING else mask) == 0
        mixed = torch.ops.tile.attention.default(q, k, v, is_seen)
        mixed = mixed if is_seen is None else mixed.where(is_seen.any(-1, keepdim=True), torch.nan)
        return F.linear(mixed.transpose(1, 2).flatten(2), *out_of)

    def feed(x: Tensor) -> Tensor:
        hidden = F.linear(x, *up)
        return F.linear(F.gelu(hidden) if uses_gelu else hidden.relu(), *down)

    for block, (weight, bias) in ((attend, first_norm), (feed, second_norm)):
        if norm_first:
            x = x + block(F.layer_norm(x, [width], weight, bias, epsilon))
        else:
            x = F.layer_norm(x + block(x), [width], weight, bias, epsilon)
    return x.contiguous()


@functools.cache
def decompositions() -> dict[Any, Callable[..., Any]]:
    table: dict[Any, Callable[..., Any]] = get_decompositions([getattr(aten, name) for name in _NAMES.split()])
    table[aten.addbmm.default] = _summed_products
    table[aten._transformer_encoder_layer_fwd.default] = _encoder_layer
    # The partitioner recomputes an activation through an alias, but would save one that autograd has detached.
    return {**table, aten.detach.default: aten.alias.default}
