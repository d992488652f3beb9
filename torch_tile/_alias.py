"""Answers `import tilelang` with this package."""

import sys
from importlib import import_module
from importlib.abc import MetaPathFinder
from importlib.machinery import PathFinder
from typing import Any

import torch_tile

_ALIAS = "tilelang"


class _Refusal(MetaPathFinder):
    """Names the modules that have no counterpart."""

    def find_spec(self, fullname: str, path: Any = None, target: Any = None) -> None:
        package, _, module = fullname.partition(".")
        # `from tilelang import x` looks for x under the package's own name.
        if module and (package == _ALIAS or (package == "torch_tile" and not PathFinder.find_spec(fullname, path))):
            raise ModuleNotFoundError(
                f"{_ALIAS} stands for torch_tile here, which has no {_ALIAS}.{module}. TVM, C source and "
                "TileLang's compiler internals are out of its scope."
            )


def alias_tilelang() -> None:
    """From now on, in this process, `import tilelang` and its submodules give torch_tile's."""
    present = sys.modules.get(_ALIAS)
    if present is torch_tile:
        return
    if present is not None:
        raise RuntimeError("TileLang itself has been imported already. Call torch_tile.alias_tilelang() before that.")
    for name in ("_jit", *torch_tile._MODULES):
        import_module(f"torch_tile.{name}")
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] == "torch_tile":
            sys.modules[name.replace("torch_tile._jit", "torch_tile.jit").replace("torch_tile", _ALIAS, 1)] = module
    sys.meta_path.insert(0, _Refusal())
