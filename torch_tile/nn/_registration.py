"""Registers our attention with Hugging Face transformers once that loads."""

from contextlib import suppress
from importlib import import_module

from torch_tile._imports import after_import


def _register() -> None:
    # A release that is too old to take registrations must still load. It will refuse the name itself.
    with suppress(ImportError):
        import_module("torch_tile.nn._transformers")


def register_with_transformers() -> None:
    after_import("transformers.modeling_utils", _register)
