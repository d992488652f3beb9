"""Drop-in replacements for PyTorch's attention."""

from torch_tile.nn import functional
from torch_tile.nn._multihead import MultiheadAttention
from torch_tile.nn._patch import patch

__all__ = ["MultiheadAttention", "functional", "patch"]
