"""Helpers for tests of kernels. The decorators and `main` need pytest."""

import operator
import random
import sys
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import Any, NoReturn

import torch

from torch_tile.utils.tensor import torch_assert_close

__all__ = [
    "main",
    "requires_cdna",
    "requires_cuda",
    "requires_cuda_compute_version",
    "requires_cuda_compute_version_eq",
    "requires_cuda_compute_version_ge",
    "requires_cuda_compute_version_gt",
    "requires_cuda_compute_version_le",
    "requires_cuda_compute_version_lt",
    "requires_cuda_or_cdna",
    "requires_gfx950",
    "requires_llvm",
    "requires_metal",
    "requires_package",
    "requires_rocm",
    "set_random_seed",
    "torch_assert_close",
]


def main() -> NoReturn:
    """Runs pytest on the calling file, and exits with its status."""
    import pytest

    sys.exit(pytest.main([sys._getframe(1).f_code.co_filename, *sys.argv[1:]]))


def set_random_seed(seed: int = 42) -> None:
    """Seeds Python, PyTorch on every device, and NumPy if it is there."""
    random.seed(seed)
    torch.manual_seed(seed)
    if (numpy := sys.modules.get("numpy")) is not None:
        numpy.random.seed(seed)


def _skip_unless(holds: bool, need: str) -> Any:
    import pytest

    return pytest.mark.skipif(not holds, reason=f"needs {need}")


def _has_nvidia_gpu() -> bool:
    return torch.version.hip is None and torch.cuda.is_available()


def _has_amd_gpu(family: str = "gfx") -> bool:
    has_gpu = torch.version.hip is not None and torch.cuda.is_available()
    return has_gpu and torch.cuda.get_device_properties().gcnArchName.startswith(family)


def requires_cuda(test: Any) -> Any:
    return _skip_unless(_has_nvidia_gpu(), "an NVIDIA GPU")(test)


def requires_rocm(test: Any) -> Any:
    return _skip_unless(_has_amd_gpu(), "an AMD GPU")(test)


def requires_cdna(test: Any) -> Any:
    return _skip_unless(_has_amd_gpu("gfx9"), "an AMD CDNA GPU")(test)


def requires_gfx950(test: Any) -> Any:
    return _skip_unless(_has_amd_gpu("gfx950"), "a gfx950")(test)


def requires_cuda_or_cdna(test: Any) -> Any:
    return _skip_unless(_has_nvidia_gpu() or _has_amd_gpu("gfx9"), "an NVIDIA or AMD CDNA GPU")(test)


def requires_metal(test: Any) -> Any:
    return _skip_unless(False, "Metal, which is not a target")(test)


def requires_llvm(test: Any) -> Any:
    """The CPU target is always there."""
    return test


def requires_package(*names: str) -> Any:
    try:
        found = all(find_spec(name) is not None for name in names)
    except ModuleNotFoundError:
        found = False
    return _skip_unless(found, " and ".join(names))


def requires_cuda_compute_version(major_version: int, minor_version: int = 0, mode: str = "ge") -> Any:
    """`mode` compares the GPU's compute capability with the one given: "ge", "gt", "le", "lt" or "eq"."""
    if mode not in ("ge", "gt", "le", "lt", "eq"):
        raise ValueError(f"mode is {mode!r}, not ge, gt, le, lt or eq")
    compare: Callable[[Any, Any], bool] = getattr(operator, mode)
    holds = _has_nvidia_gpu() and compare(torch.cuda.get_device_capability(), (major_version, minor_version))
    return _skip_unless(holds, f"compute capability {mode} {major_version}.{minor_version}")


requires_cuda_compute_version_eq = partial(requires_cuda_compute_version, mode="eq")
requires_cuda_compute_version_ge = partial(requires_cuda_compute_version, mode="ge")
requires_cuda_compute_version_gt = partial(requires_cuda_compute_version, mode="gt")
requires_cuda_compute_version_le = partial(requires_cuda_compute_version, mode="le")
requires_cuda_compute_version_lt = partial(requires_cuda_compute_version, mode="lt")
