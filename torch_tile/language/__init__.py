"""The kernel language, by convention imported as `T`."""

from torch_tile.language.program import PrimFunc

__all__ = ["PrimFunc"]
