"""TileLang's `env`. Each variable that has a meaning here is an attribute, and assigning it sets the environment."""

import json
import os
import sys
from types import ModuleType
from typing import Any

from torch_tile import _C
from torch_tile._jit.settings import VARIABLES, disable_cache, enable_cache, is_cache_enabled, variable

__all__ = ["disable_cache", "enable_cache", "env", "is_cache_enabled"]


class _Environment(ModuleType):
    def __getattr__(self, name: str) -> str:
        if name not in VARIABLES:
            raise AttributeError(f"env has no {name}. The variables that have a meaning here: {', '.join(VARIABLES)}")
        return variable(name) or (_C.cache_directory() if name == "TILELANG_CACHE_DIR" else "")

    def __setattr__(self, name: str, value: Any) -> None:
        if name in VARIABLES:
            os.environ[name] = json.dumps(value) if isinstance(value, dict) else str(value)
        else:
            super().__setattr__(name, value)


# Programs write both `tilelang.env.X` and `from tilelang.env import env`.
env = sys.modules[__name__]
env.__class__ = _Environment
