from torch_tile.carver.arch import driver

__all__ = ["driver"]
