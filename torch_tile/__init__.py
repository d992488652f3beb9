"""A tile-kernel compiler for PyTorch. Importing it registers `torch.ops.tile`."""

from torch_tile._native import load_operators

load_operators()
