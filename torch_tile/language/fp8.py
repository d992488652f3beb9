"""Which 8-bit floats the GPUs of this PyTorch build multiply."""

import torch

from torch_tile.language.dtypes import DType


def determine_fp8_type(fp8_format: str = "e4m3") -> DType:
    if fp8_format not in ("e4m3", "e5m2"):
        raise ValueError(f"fp8_format is e4m3 or e5m2, not {fp8_format!r}")
    if torch.version.hip and not torch.cuda.get_device_properties().gcnArchName.startswith("gfx950"):
        return DType(f"float8_{fp8_format}fnuz")
    return DType("float8_e4m3fn" if fp8_format == "e4m3" else "float8_e5m2")


def determine_torch_fp8_type(fp8_format: str = "e4m3") -> torch.dtype:
    return determine_fp8_type(fp8_format).as_torch()
