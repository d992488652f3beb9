"""A tile-kernel compiler for PyTorch. Importing it registers `torch.ops.tile`."""

from torch_tile._C import SimulationError
from torch_tile._explain import explain
from torch_tile._native import load_operators
from torch_tile._simulation import simulate

__all__ = ["SimulationError", "explain", "simulate"]

load_operators()
