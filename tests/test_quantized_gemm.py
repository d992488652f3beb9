"""torch.ops.tile.quantized_gemm against dequantising and then multiplying in float64."""

import re

import pytest
import torch
import torch.nn.functional as F
from gemm_reference import assert_accurate

import torch_tile  # noqa: F401

quantized_gemm = torch.ops.tile.quantized_gemm
E4M3, E8M0 = torch.float8_e4m3fn, torch.float8_e8m0fnu
FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])


def normal_levels():
    """Quantiles of the normal distribution, as the QLoRA paper defines them."""
    below, above = (torch.special.ndtri(torch.linspace(0.5, 0.9677083, count + 1)) for count in (7, 8))
    return torch.cat([-below[1:].flip(0), above]) / above[-1]


LEVELS = {"int4": torch.arange(16.0), "fp4": torch.cat([FP4, -FP4]), "nf4": normal_levels()}


class Weight:
    def __init__(self, n, k, device, format="int4", group_size=32, scales=torch.float16, zeros=False):
        groups = -(-k // group_size) if group_size else 1
        codes = torch.randint(-128, 128, (n, k)) if format == "int8" else torch.randint(16, (n, k))
        pairs = F.pad(codes, (0, k % 2), value=5)
        packed = codes.to(torch.int8) if format == "int8" else (pairs[:, ::2] + 16 * pairs[:, 1::2]).byte()
        scale = (torch.rand(n, groups) * 0.4 + 0.1).to(scales)
        zero = torch.randint(17, (n, groups)) if zeros else torch.full((n, groups), 8 * (format == "int4"))
        group = torch.arange(k) // (group_size or k or 1)
        levels = codes if format == "int8" else LEVELS[format][codes]
        self.values = ((levels - zero[:, group]) * scale.float()[:, group]).to(device)
        self.tensors = [packed.to(device), scale.to(device), zero.to(device, torch.int8) if zeros else None]
        self.options = {"format": format, "group_size": group_size}

    def dequantized(self, dtype):
        return torch.ops.tile.dequantize(*self.tensors, self.values.size(1), dtype, **self.options)

    def check(self, x, bias=None, tensor_scale=None):
        weights = self.dequantized(x.dtype)
        torch.testing.assert_close(weights, self.values.to(x.dtype))

        def results(function, dtype):
            leaves = [each if each is None else each.detach().to(dtype).requires_grad_() for each in (x, bias)]
            out = function(*leaves)
            upstream = torch.arange(out.numel(), device=out.device).view(out.shape).sin().to(x.dtype).to(dtype)
            return out, *torch.autograd.grad(out, leaves[: 1 + (bias is not None)], upstream)

        def ours(x, bias):
            return quantized_gemm(x, *self.tensors, bias, **self.options, tensor_scale=tensor_scale)

        def plain(x, bias):
            return F.linear(x, weights.to(x.dtype) * (1 if tensor_scale is None else tensor_scale), bias)

        for each in zip(results(ours, x.dtype), results(plain, x.dtype), results(plain, torch.float64), strict=True):
            assert_accurate(*each)


KINDS = {
    "int4": {},
    "int4 with zeros": {"group_size": 128, "zeros": True, "scales": torch.bfloat16},
    "int8": {"format": "int8", "group_size": None, "zeros": True, "scales": torch.float32},
    "mxfp4": {"format": "fp4", "scales": E8M0},
    "nvfp4": {"format": "fp4", "group_size": 16, "scales": E4M3},
    "nf4": {"format": "nf4", "group_size": 64, "scales": torch.float32},
}


@pytest.mark.parametrize("kind", KINDS)
def test_each_format(device, kind):
    x = torch.randn(5, 320, device=device).bfloat16()
    factor = torch.tensor(0.25, device=device) if kind == "nvfp4" else None
    Weight(136, 320, device, **KINDS[kind]).check(x, torch.randn(136, device=device).bfloat16(), factor)


@pytest.mark.parametrize("kind", KINDS)
def test_every_code_is_multiplied_as_it_is_dequantised(real_device, kind):
    weight = Weight(64, 128, real_device, **KINDS[kind])
    out = quantized_gemm(torch.eye(128, device=real_device).half(), *weight.tensors, **weight.options)
    assert torch.equal(out.t(), weight.dequantized(torch.float16))
    assert torch.equal(out.t(), weight.values.half()) or kind == "nf4"


@pytest.mark.parametrize(("m", "n", "k"), [(1, 48, 1024), (70, 131, 77), (260, 64, 96)])
def test_ragged_sizes(device, m, n, k):
    Weight(n, k, device, group_size=48, zeros=True).check(torch.randn(m, k, device=device).half())


def test_float32_inputs_with_batches_and_strides(device):
    Weight(40, 64, device).check(torch.randn(2, 64, 9, device=device).mT, torch.randn(80, device=device)[::2])


def test_packed_tensors_of_any_dtype(real_device):
    weight, x = Weight(16, 64, real_device, **KINDS["mxfp4"]), torch.randn(64, device=real_device)
    codes, *rest = weight.tensors
    views = [codes.view(dtype) for dtype in (torch.uint8, torch.int8, torch.float4_e2m1fn_x2)]
    first, *others = (quantized_gemm(x, each, *rest, **weight.options) for each in [*views, codes.t().contiguous().t()])
    assert all(torch.equal(first, other) for other in others)


def test_every_power_of_two_as_a_scale(real_device):
    scales = torch.arange(256, dtype=torch.uint8, device=real_device).view(E8M0)[:, None]
    ones = torch.full((256, 16), 0x22, dtype=torch.uint8, device=real_device)
    weights = torch.ops.tile.dequantize(ones, scales, None, 32, torch.float32, "fp4", 32)
    torch.testing.assert_close(weights, scales.float().expand(256, 32), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(("m", "n", "k"), [(0, 8, 32), (3, 0, 32), (3, 8, 0)])
def test_empty_sizes(real_device, m, n, k):
    weight, bias = Weight(n, k, real_device), torch.randn(n, device=real_device)
    out = quantized_gemm(torch.ones(m, k, device=real_device), *weight.tensors, bias, **weight.options)
    assert torch.equal(out, bias.expand(m, n))


def test_opcheck_and_autocast():
    weight, x = Weight(8, 64, "cpu", zeros=True), torch.randn(3, 64, requires_grad=True)
    torch.library.opcheck(quantized_gemm, (x, *weight.tensors, torch.randn(8, requires_grad=True)), weight.options)
    with torch.autocast("cpu"):
        assert quantized_gemm(x, *weight.tensors, **weight.options).dtype == torch.bfloat16


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format": "int3"}, "format is 'int3', but must be"),
        ({"format": "int8"}, "weight is uint8, but must be int8"),
        ({"x": torch.ones(3, 32)}, "weight is [8, 32], but int4 weights for 32 inputs must be (outputs, 16)"),
        ({"group_size": 24}, "group_size is 24, but must be a multiple of 16"),
        ({"group_size": 16}, "scales is [8, 2], but must be [8, 4] for groups of 16"),
        ({"group_size": None}, "scales is [8, 2], but must be [8, 1] for groups of 64"),
        ({"zeros": torch.ones(8, 2)}, "zeros is float32, but must be int8"),
        ({"zeros": torch.ones(8, 2, dtype=torch.int8), "format": "nf4"}, "nf4 weights have no zeros"),
        ({"bias": torch.ones(7)}, "bias is [7], but must be [8]"),
        ({"scales": torch.ones(8, 2, requires_grad=True)}, "its scales have no gradient"),
    ],
)
def test_bad_arguments_are_explained(change, message):
    weight = Weight(8, 64, "cpu")
    arguments = {"x": torch.ones(3, 64), "weight": weight.tensors[0], "scales": weight.tensors[1], **weight.options}
    with pytest.raises(RuntimeError, match=f"tile::quantized_gemm: .*{re.escape(message)}"):
        quantized_gemm(**arguments | change)
