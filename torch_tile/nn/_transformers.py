"""attn_implementation="tile" for Hugging Face transformers. Importing this module registers it."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from transformers.masking_utils import AttentionMaskInterface, eager_mask, sdpa_mask
from transformers.modeling_utils import AttentionInterface, PreTrainedModel

from torch_tile.nn.functional import scaled_dot_product_attention

NAME = "tile"
# Sparse selections of keys, which models fold into the mask only for the implementations that they know.
_UNSUPPORTED = ("indices", "block_indices")


def attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    position_bias: Tensor | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    for name in _UNSUPPORTED:
        if others.get(name) is not None:
            raise NotImplementedError(f'attn_implementation="{NAME}" does not take {name}. Use "sdpa" for this model')
    if others.get("output_attentions"):
        raise NotImplementedError(
            f'attn_implementation="{NAME}" never forms what output_attentions asks for. Use "eager"'
        )

    # A mask says everything, windows included. Without one, a lone query is the newest token and sees every key.
    is_causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
    if attention_mask is not None or query.size(2) == 1:
        is_causal = False
    if position_bias is None or attention_mask is None:
        mask = position_bias if attention_mask is None else attention_mask
    elif attention_mask.dtype == torch.bool:
        mask = position_bias.where(attention_mask, -torch.inf)
    else:
        mask = position_bias + attention_mask
    out = scaled_dot_product_attention(
        query, key, value, mask, dropout, bool(is_causal), scaling, True, softcap=softcap or None, sinks=s_aux
    )
    return out.transpose(1, 2).contiguous(), None


def _check_can_select(model_class: type[PreTrainedModel]) -> None:
    if not model_class._can_set_attn_implementation():
        raise NotImplementedError(
            f'{model_class.__name__} computes its attention itself, so it cannot take attn_implementation="{NAME}"'
        )


def _descendants(base: type[PreTrainedModel]) -> Iterator[type[PreTrainedModel]]:
    for child in base.__subclasses__():
        yield child
        yield from _descendants(child)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _takes_boolean_masks(config_class: type) -> bool:
    """Models that only know eager attention may add to their masks, or rely on always having one."""
    models = [model for model in _descendants(PreTrainedModel) if model.config_class is config_class]
    # Nothing tells us when a model is loaded, so this is the first chance to refuse it.
    if models and not any(model._can_set_attn_implementation() for model in models):
        _check_can_select(models[-1])
    return all(model._supports_sdpa or model._supports_flash_attn for model in models)


def mask(*args: Any, **kwargs: Any) -> Tensor | None:
    make = sdpa_mask if _takes_boolean_masks(type(kwargs.get("config"))) else eager_mask
    made: Tensor | None = make(*args, **kwargs)
    return made


def select_in(model: torch.nn.Module) -> bool:
    """Says whether it found a Hugging Face model."""
    # Each is told, as a model does not tell those inside it that hold a copy of its configuration.
    parts = [module for module in model.modules() if isinstance(module, PreTrainedModel)]
    for part in parts:
        _check_can_select(type(part))
    for part in parts:
        part.set_attn_implementation(NAME)
    return bool(parts)


AttentionInterface.register(NAME, attention)
AttentionMaskInterface.register(NAME, mask)
