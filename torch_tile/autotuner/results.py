"""The winners of earlier searches, kept in the kernel cache."""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from torch_tile import _C
from torch_tile._gpu import gpu_device
from torch_tile._jit import JITKernel
from torch_tile._jit.compiling import Outcome
from torch_tile.autotuner.trial import Settings

# Part of the key, so that an entry is read only by code that knows its format.
_FORMAT = "autotune 1"


class Winner(NamedTuple):
    position: int
    latency: float


def _machine(device: torch.device) -> tuple[Any, ...]:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device), gpu_device(device.index).units
    simulated = _C.current_simulation()
    place = _C.host_device(torch.get_num_threads()) if simulated is None else simulated
    return place.chip, place.units


def _described(argument: Any) -> Any:
    return (argument.dtype, argument.shape, argument.stride()) if isinstance(argument, torch.Tensor) else argument


def key_for(candidates: Sequence[Outcome], settings: Settings, inputs: list[Any] | None, device: torch.device) -> str:
    """Made of the traced programs, so it follows every closure, global and helper that shapes them."""
    programs = [candidate.fingerprint if isinstance(candidate, JITKernel) else "" for candidate in candidates]
    problem = (settings, _machine(device), [_described(argument) for argument in inputs or ()])
    return _C.cache_key([_FORMAT, repr(problem), *programs])


def load(key: str) -> Winner | None:
    entry = _C.read_cache_entry(key)
    return None if entry is None else Winner(**json.loads(entry[0]))


def save(key: str, winner: Winner) -> None:
    _C.write_cache_entry(key, [json.dumps(winner._asdict())])
