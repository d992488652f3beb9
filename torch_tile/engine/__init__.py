from torch_tile.engine import callback

__all__ = ["callback"]
