"""Compiling traced functions and calling them. The package exports these names."""

from torch_tile._jit.compiling import compile, par_compile
from torch_tile._jit.decorator import JITFunction, jit
from torch_tile._jit.hooks import add_launch_hooks
from torch_tile._jit.kernel import JITKernel
from torch_tile._jit.settings import disable_cache, enable_cache, is_cache_enabled, set_log_level

__all__ = [
    "JITFunction",
    "JITKernel",
    "add_launch_hooks",
    "compile",
    "disable_cache",
    "enable_cache",
    "is_cache_enabled",
    "jit",
    "par_compile",
    "set_log_level",
]
