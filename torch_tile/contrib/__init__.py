from torch_tile.contrib import nvcc

__all__ = ["nvcc"]
