"""TileLang's home for the compute capability. Nothing here runs nvcc."""

import re

import torch

from torch_tile import _C
from torch_tile._gpu import gpu_device


def get_target_compute_version() -> str:
    """Such as "9.0": that of the simulated chip, or else of the current GPU."""
    chip = (_C.current_simulation() or gpu_device(torch.cuda.current_device())).chip
    digits = re.match(r"sm_(\d+)(\d)", chip)
    if digits is None:
        raise ValueError(f"{chip} is not an NVIDIA chip, so it has no compute capability")
    return ".".join(digits.groups())


def parse_compute_version(compute_version: str) -> tuple[int, int]:
    major, minor = compute_version.split(".")[:2]
    return int(major), int(minor)
