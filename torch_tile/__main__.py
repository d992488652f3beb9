"""`python -m torch_tile` reports what torch_tile finds on this machine, and what is wrong with it."""

import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch

from torch_tile import _C
from torch_tile._gpu import gpu_device


def try_product(device: str) -> str:
    ones = torch.ones(64, 64, dtype=torch.float16, device=device)
    if not torch.ops.tile.gemm(ones, ones).eq(64).all():
        raise RuntimeError("a test product came out wrong")
    return "a test product ran"


def describe_cpu() -> str:
    device = _C.host_device(torch.get_num_threads())
    return f"{device.chip}, {device.units} threads; {try_product('cpu')}"


def describe_gpu(ordinal: int) -> str:
    outcome = try_product(f"cuda:{ordinal}")
    device = gpu_device(ordinal)
    return f"{torch.cuda.get_device_name(ordinal)}, {device.chip}, {device.units} multiprocessors; {outcome}"


def describe_driver() -> str:
    try:
        if torch.version.hip:
            return f"AMD, HIP {_C.hip_runtime_version()}"
        return f"NVIDIA, for CUDA {_C.cuda_driver_version()}"
    except RuntimeError as error:
        return f"none: {error}"


def describe_cache() -> str:
    remedy = "Kernels are compiled anew in every process; set TORCH_TILE_CACHE_DIR to a writable folder."
    if not _C.cache_directory():
        raise RuntimeError(f"there is no home folder. {remedy}")
    folder = Path(_C.cache_directory())
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
        sizes = [entry.stat().st_size for entry in folder.iterdir()]
    except OSError as error:
        raise RuntimeError(f"cannot write to {folder} ({error.strerror}). {remedy}") from error
    return f"{folder}, {len(sizes)} entries, {sum(sizes) / 1e6:.1f} MB"


def main() -> int:
    checks: dict[str, Callable[[], str]] = {
        "torch_tile": lambda: str(Path(__file__).parent),
        "PyTorch": lambda: torch.__version__,
        "GPU driver": describe_driver,
        "cpu": describe_cpu,
        **{f"cuda:{ordinal}": partial(describe_gpu, ordinal) for ordinal in range(torch.cuda.device_count())},
        "cache": describe_cache,
    }
    status = 0
    for name, check in checks.items():
        try:
            print(f"{name:<12}{check()}")
        except RuntimeError as error:
            print(f"{name:<12}PROBLEM: {error}")
            status = 1
    return status


if __name__ == "__main__":
    sys.exit(main())
