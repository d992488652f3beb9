"""TileLang's home for facts about the device."""

from torch_tile.carver import arch

__all__ = ["arch"]
