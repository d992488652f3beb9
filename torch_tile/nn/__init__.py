"""Drop-in replacements for PyTorch's attention and linear layers."""

from torch_tile.nn import functional
from torch_tile.nn._multihead import MultiheadAttention
from torch_tile.nn._patch import patch
from torch_tile.nn._quantized import QuantizedLinear, quantize

__all__ = ["MultiheadAttention", "QuantizedLinear", "functional", "patch", "quantize"]
