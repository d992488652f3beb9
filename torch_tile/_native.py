"""Loads the operators. No driver is opened until a kernel needs it."""

from pathlib import Path

import torch

from torch_tile import _C


def load_operators() -> None:
    release = ".".join(torch.__version__.split(".")[:2])
    if release != _C.torch_release:
        raise ImportError(
            f"torch_tile was built for PyTorch {_C.torch_release}, but this is PyTorch {torch.__version__}. "
            f"Install torch=={_C.torch_release}.*, or build torch_tile from source beside this PyTorch."
        )
    torch.ops.load_library(str(Path(__file__).with_name("libtile_ops.so")))
