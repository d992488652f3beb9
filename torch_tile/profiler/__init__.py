"""Timing kernels, and checking them against a reference."""

from torch_tile.profiler.bench import do_bench
from torch_tile.profiler.profiler import Profiler
from torch_tile.utils.tensor import TensorSupplyType

__all__ = ["Profiler", "TensorSupplyType", "do_bench"]
