import sys
import warnings
from typing import TypeVar

import torch

from torch_tile.nn._multihead import MultiheadAttention

Model = TypeVar("Model", bound=torch.nn.Module)


def patch(model: Model) -> Model:
    """Makes the model's attention torch_tile's, in place. Its parameters, hooks and `state_dict` stay as they are."""
    found = False
    if "transformers.modeling_utils" in sys.modules:
        from torch_tile.nn._transformers import select_in

        found = select_in(model)
    for module in model.modules():
        # A subclass may compute something else.
        if type(module) is torch.nn.MultiheadAttention:
            module.__class__ = MultiheadAttention
            assert isinstance(module, MultiheadAttention)
            module._insist_on_being_called()
        found |= isinstance(module, MultiheadAttention)
    if not found:
        warnings.warn(
            f"{type(model).__name__} holds no torch.nn.MultiheadAttention and no Hugging Face model, so nothing was "
            "patched. Have it call torch_tile.nn.functional.scaled_dot_product_attention instead.",
            stacklevel=2,
        )
    return model
