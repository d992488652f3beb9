"""A tile-kernel compiler for PyTorch. Importing it registers `torch.ops.tile`."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from torch_tile import nn
from torch_tile._C import SimulationError
from torch_tile._explain import explain
from torch_tile._imports import after_import
from torch_tile._native import load_operators
from torch_tile._simulation import simulate
from torch_tile.nn._registration import register_with_transformers

if TYPE_CHECKING:
    from torch_tile._alias import alias_tilelang
    from torch_tile._jit import (
        JITKernel,
        add_launch_hooks,
        compile,
        disable_cache,
        enable_cache,
        is_cache_enabled,
        jit,
        par_compile,
        set_log_level,
    )
    from torch_tile.autotuner import autotune
    from torch_tile.layout import Fragment, Layout
    from torch_tile.math import cdiv, next_power_of_2
    from torch_tile.profiler import Profiler
    from torch_tile.transform import PassConfigKey
    from torch_tile.utils.tensor import TensorSupplyType

__all__ = [
    "Fragment",
    "JITKernel",
    "Layout",
    "PassConfigKey",
    "Profiler",
    "SimulationError",
    "TensorSupplyType",
    "add_launch_hooks",
    "alias_tilelang",
    "autotune",
    "cdiv",
    "compile",
    "disable_cache",
    "enable_cache",
    "explain",
    "is_cache_enabled",
    "jit",
    "next_power_of_2",
    "nn",
    "par_compile",
    "set_log_level",
    "simulate",
]

# The kernel language and its tools load on first use. Names that are not listed here live in `_jit`.
_HOMES = {
    "Fragment": "layout",
    "Layout": "layout",
    "PassConfigKey": "transform",
    "Profiler": "profiler",
    "TensorSupplyType": "utils.tensor",
    "alias_tilelang": "_alias",
    "autotune": "autotuner",
    "cdiv": "math",
    "next_power_of_2": "math",
}
_MODULES = (
    "autotuner",
    "carver",
    "contrib",
    "engine",
    "env",
    "language",
    "layout",
    "math",
    "profiler",
    "testing",
    "tileop",
    "transform",
    "utils",
)


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return import_module(f"{__name__}.{name}")
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = getattr(import_module(f"{__name__}.{_HOMES.get(name, '_jit')}"), name)
    return globals()[name]


load_operators()
register_with_transformers()
after_import("torch.distributed.tensor", lambda: import_module("torch_tile._sharding"))
