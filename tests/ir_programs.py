"""Runs short kernels that are written as tile IR."""

import torch

from torch_tile import _C, _testing
from torch_tile._gpu import gpu_device

TYPES = {
    torch.bool: "bool",
    torch.int8: "i8",
    torch.uint8: "u8",
    torch.int16: "i16",
    torch.int32: "i32",
    torch.int64: "i64",
    torch.float8_e4m3fn: "e4m3",
    torch.float8_e5m2: "e5m2",
    torch.float8_e4m3fnuz: "e4m3fnuz",
    torch.float8_e5m2fnuz: "e5m2fnuz",
    torch.float16: "f16",
    torch.bfloat16: "bf16",
    torch.float32: "f32",
    torch.float64: "f64",
}


def program(body, tensors, grid=1, threads=128):
    lines = [f"tensor {name}: {TYPES[tensor.dtype]}{list(tensor.shape)}" for name, tensor in tensors.items()]
    return "\n".join([*lines, f'kernel "k" grid [{grid}] threads {threads} {{', body, "}"])


def run(body, device, grid=1, threads=128, **tensors):
    """Gives the last tensor as the kernel leaves it. Under the simulator, the code is also compiled for the chip."""
    text = program(body, tensors, grid, threads)
    placed = [tensor.to(device, copy=True) for tensor in tensors.values()]
    _testing.run_program(text, placed)
    if chip := simulated_chip():
        _testing.assemble(text, chip)
    return placed[-1].cpu()


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def simulated_chip():
    simulation = _C.exchange_simulation(None)
    _C.exchange_simulation(simulation)
    return simulation.chip if simulation else None


def amd_chip(device):
    """The name of the AMD GPU, real or simulated, that runs the device's kernels. Empty for any other."""
    chip = gpu_device(0).chip if device.type == "cuda" else simulated_chip() or ""
    return chip if chip.startswith("gfx") else ""


def is_host(device):
    return device.type == "cpu" and not simulated_chip()


def integers(*shape, dtype=torch.float32, limit=4):
    """Small enough that sums and products of them are exact."""
    return torch.randint(0 if dtype == torch.uint8 else -limit, limit + 1, shape).to(dtype)
