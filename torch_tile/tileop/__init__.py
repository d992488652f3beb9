"""TileLang's home for the options of tile operations."""

from torch_tile.tileop import base

__all__ = ["base"]
