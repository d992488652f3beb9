"""Finds the fastest of several configurations of a kernel."""

from torch_tile.autotuner.decorator import autotune
from torch_tile.autotuner.inputs import get_autotune_inputs, set_autotune_inputs
from torch_tile.autotuner.search import AutotuneResult
from torch_tile.autotuner.tuner import AutoTuner

__all__ = ["AutoTuner", "AutotuneResult", "autotune", "get_autotune_inputs", "set_autotune_inputs"]
