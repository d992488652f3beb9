"""Registers our attention with Hugging Face transformers once that loads, since importing it takes seconds."""

import sys
from collections.abc import Sequence
from contextlib import suppress
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType

_AWAITED = "transformers.modeling_utils"


def _register() -> None:
    # A release that is too old to take registrations must still load. It will refuse the name itself.
    with suppress(ImportError):
        import_module("torch_tile.nn._transformers")


class _Finder:
    @staticmethod
    def find_spec(name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path, target) if name == _AWAITED else None
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def execute_and_register(module: ModuleType) -> None:
                execute(module)
                _register()

            spec.loader.exec_module = execute_and_register  # type: ignore[method-assign]
        return spec


def register_with_transformers() -> None:
    if _AWAITED in sys.modules:
        _register()
    else:
        sys.meta_path.insert(0, _Finder)
