from torch_tile.language.products import GemmWarpPolicy

__all__ = ["GemmWarpPolicy"]
