"""Drop-in replacements for functions of `torch.nn.functional`."""

from typing import Any

import torch
from torch import Tensor

__all__ = ["scaled_dot_product_attention"]


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    **variants: Any,
) -> Tensor:
    """As PyTorch's. `variants` are the keyword-only arguments of `torch.ops.tile.attention`."""
    # A tensor in name only. Importing its class would load all of Dynamo.
    if type(attn_mask).__name__ == "CausalBias":
        bias: Any = attn_mask
        attn_mask, is_causal = None, True
        variants["bottom_right"] = bias.variant.name == "LOWER_RIGHT"
    out: Tensor = torch.ops.tile.attention.default(
        query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa, **variants
    )
    return out
