import torch

from torch_tile import _C
from torch_tile._gpu import gpu_device


def get_num_sms(device_id: int = 0) -> int:
    """The multiprocessors of the simulated chip, or else of the GPU. Without either, PyTorch's CPU threads."""
    if (simulated := _C.current_simulation()) is not None:
        return simulated.units
    return gpu_device(device_id).units if torch.cuda.is_available() else torch.get_num_threads()
