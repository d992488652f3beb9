from collections.abc import Iterator
from contextlib import contextmanager

from torch_tile import _C


@contextmanager
def simulate(target: str, *, units: int = 0) -> Iterator[None]:
    """Runs a GPU's code, checked, on the CPU tensors of this thread, backward passes included.

    `target` is a chip such as "sm_90a", "sm_80" or "gfx942". A fault raises `SimulationError`. `units` replaces the
    chip's multiprocessor count, so that small problems take the paths of large ones.
    """
    previous = _C.exchange_simulation(_C.simulated_device(target, units))
    try:
        yield
    finally:
        _C.exchange_simulation(previous)
