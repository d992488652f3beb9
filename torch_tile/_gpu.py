import torch

from torch_tile import _C


def gpu_device(ordinal: int) -> _C.Device:
    """PyTorch for ROCm calls AMD's GPUs cuda too."""
    return _C.hip_device(ordinal) if torch.version.hip else _C.cuda_device(ordinal)
