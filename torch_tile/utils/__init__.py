from torch_tile.utils import tensor
from torch_tile.utils.tensor import TensorSupplyType, torch_assert_close

__all__ = ["TensorSupplyType", "tensor", "torch_assert_close"]
