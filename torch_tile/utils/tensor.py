"""Making, copying and comparing the tensors that kernels are tried on."""

from collections.abc import Callable, Sequence
from enum import Enum
from typing import Any

import torch

from torch_tile import _C
from torch_tile.language.dtypes import DType


class TensorSupplyType(Enum):
    Integer = 1  # -2 to 2; unsigned, 0 to 2
    Uniform = 2  # -1 to 1
    Normal = 3  # mean -1, deviation 1
    Randn = 4
    Zero = 5
    One = 6
    Auto = 7  # Uniform for 16- and 32-bit floats, otherwise Integer


# The 4-bit floats 0, 0.5, 1, 1.5, 2, 3, 4 and 6 are coded 0 to 7. These are the points halfway between them.
_FLOAT4_STEPS = (0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0)


def default_device() -> torch.device:
    """The GPU, unless there is none or one is being simulated."""
    return torch.device("cuda" if _C.current_simulation() is None and torch.cuda.is_available() else "cpu")


def _draw(supply_type: TensorSupplyType, dtype: DType, count: int, device: torch.device) -> torch.Tensor:
    if supply_type is TensorSupplyType.Auto:
        uniform = dtype.is_float and dtype.bits in (16, 32)
        supply_type = TensorSupplyType.Uniform if uniform else TensorSupplyType.Integer
    values = torch.empty(count, device=device)
    match supply_type:
        case TensorSupplyType.Integer:
            values.random_(-2 if dtype.is_float or dtype.is_signed else 0, 2 if dtype == "bool" else 3)
        case TensorSupplyType.Uniform:
            values.uniform_(-1, 1)
        case TensorSupplyType.Normal | TensorSupplyType.Randn:
            values.normal_(-1 if supply_type is TensorSupplyType.Normal else 0)
        case _:
            values.fill_(supply_type is TensorSupplyType.One)
    return values if dtype.is_float or dtype.is_signed else values.abs_()


def _pack_nibbles(values: torch.Tensor, dtype: DType) -> torch.Tensor:
    if dtype.is_float:
        codes = torch.bucketize(values.abs(), values.new_tensor(_FLOAT4_STEPS)) + 8 * (values < 0)
    else:
        codes = values.long() & 15
    return (codes[0::2] | codes[1::2] << 4).to(torch.uint8).view(dtype.as_torch())


def _span(sizes: Sequence[int], strides: Sequence[int]) -> int:
    return 0 if 0 in sizes else 1 + sum((size - 1) * stride for size, stride in zip(sizes, strides, strict=True))


def supply(
    supply_type: TensorSupplyType, dtype: DType, sizes: Sequence[int], strides: Sequence[int], device: torch.device
) -> torch.Tensor:
    """A tensor of these sizes and strides, as PyTorch counts them."""
    values = _draw(TensorSupplyType(supply_type), dtype, _span(sizes, strides) * dtype.packing, device)
    stored = values.to(dtype.as_torch()) if dtype.packing == 1 else _pack_nibbles(values, dtype)
    return stored.as_strided(sizes, strides)


def get_tensor_supply(supply_type: TensorSupplyType = TensorSupplyType.Integer) -> Callable[[Any], torch.Tensor]:
    """Gives a function that makes a dense tensor for anything with a constant `shape` and a `dtype`."""

    def make(param: Any) -> torch.Tensor:
        dtype, sizes = DType(param.dtype), [int(size) for size in param.shape]
        sizes[-1:] = [size // dtype.packing for size in sizes[-1:]]
        return supply(supply_type, dtype, sizes, torch.empty(sizes, device="meta").stride(), default_device())

    return make


def _copy_of(tensor: torch.Tensor) -> torch.Tensor:
    memory = tensor.detach().as_strided((_span(tensor.shape, tensor.stride()),), (1,))
    return memory.view(torch.uint8).clone().view(tensor.dtype).as_strided(tensor.shape, tensor.stride())


def copies_of(arguments: Sequence[Any]) -> list[Any]:
    """The arguments, with each tensor copied at the same strides."""
    return [_copy_of(argument) if isinstance(argument, torch.Tensor) else argument for argument in arguments]


def torch_assert_close(
    tensor_a: torch.Tensor,
    tensor_b: torch.Tensor,
    rtol: float = 1e-2,
    atol: float = 1e-3,
    max_mismatched_ratio: float = 0.001,
    verbose: bool = False,
    equal_nan: bool = True,
    check_device: bool = True,
    check_dtype: bool = True,
    check_layout: bool = True,
    check_stride: bool = False,
    base_name: str = "LHS",
    ref_name: str = "RHS",
) -> None:
    """Raises AssertionError if more than that share of the elements has |a - b| > atol + rtol * |b|."""
    for attribute, checked in {
        "shape": True,
        "device": check_device,
        "dtype": check_dtype,
        "layout": check_layout,
    }.items():
        mine, theirs = getattr(tensor_a, attribute), getattr(tensor_b, attribute)
        if checked and mine != theirs:
            raise AssertionError(f"{base_name} has {attribute} {mine}, but {ref_name} has {theirs}")
    if check_stride and tensor_a.stride() != tensor_b.stride():
        raise AssertionError(f"{base_name} has strides {tensor_a.stride()}, but {ref_name} has {tensor_b.stride()}")
    wide = max(tensor_a.itemsize, tensor_b.itemsize) == 8 or not tensor_a.is_floating_point()
    common = torch.float64 if wide else torch.float32
    a, b = (tensor.detach().to_dense().to(tensor_a.device, common) for tensor in (tensor_a, tensor_b))
    mismatched = ~torch.isclose(a, b, rtol=rtol, atol=atol, equal_nan=equal_nan)
    count, allowed = int(mismatched.sum()), int(a.numel() * max_mismatched_ratio)
    summary = f"{count} of {a.numel()} elements differ (rtol={rtol}, atol={atol}), and {allowed} may"
    if verbose:
        print(summary)
    if count > allowed:
        first = tuple(int(i) for i in torch.unravel_index(mismatched.byte().argmax(), a.shape)) if a.dim() else ()
        raise AssertionError(
            f"{summary}. At {first}, {base_name} is {a[first].item()} and {ref_name} {b[first].item()}"
        )
