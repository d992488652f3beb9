"""torch.ops.tile.scaled_gemm against scaling and then multiplying in float64."""

import re

import pytest
import torch
from gemm_reference import rms

import torch_tile  # noqa: F401

scaled_gemm = torch.ops.tile.scaled_gemm
E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
FLOAT8 = [E4M3, E5M2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz]
WHOLE = 1 << 30
# How many of a's rows, of b's columns and along k share a scale.
SCALINGS = {"tensor": (WHOLE, WHOLE, WHOLE), "row": (1, 1, WHOLE), "block": (1, 128, 128), "strip": (128, 1, 128)}


def matrix(rows, columns, dtype, device):
    values = torch.randint(-128, 128, (rows, columns)) if dtype == torch.int8 else torch.randn(rows, columns) * 4
    return values.to(dtype).to(device)


def scaled(x, blocks):
    """A scale for each block of x, and what x stands for with them."""
    scale = torch.rand([-(-size // block) for size, block in zip(x.shape, blocks, strict=True)], device=x.device) + 0.5
    rows, columns = (torch.arange(size, device=x.device) // block for size, block in zip(x.shape, blocks, strict=True))
    return scale, x.double() * scale[rows][:, columns]


def check(a, b, scaling="row", bias=None, out_dtype=torch.float32, **options):
    rows, columns, depth = SCALINGS[scaling]
    (scale_a, left), (scale_b, right) = scaled(a, (rows, depth)), scaled(b, (depth, columns))
    exact = left @ right + (0 if bias is None else bias.double())
    out = scaled_gemm(a, b, scale_a, scale_b, bias, out_dtype, **options)
    assert (out.dtype, out.shape, out.is_contiguous()) == (out_dtype, exact.shape, True)
    # Hopper's matrix unit keeps about 14 bits of a sum of 8-bit floats.
    summing = 2**-12 if a.is_cuda and a.is_floating_point() else 2**-22
    assert rms(out - exact) <= (summing + torch.finfo(out_dtype).eps / 2) * rms(exact)


@pytest.mark.parametrize("dtype", [E4M3, torch.int8], ids=str)
@pytest.mark.parametrize("scaling", SCALINGS)
def test_each_scaling(device, dtype, scaling):
    check(matrix(150, 272, dtype, device), matrix(200, 272, dtype, device).t(), scaling)


@pytest.mark.parametrize(("m", "n"), [(1, 256), (9, 130), (256, 256)])
def test_few_rows_and_whole_blocks(device, m, n):
    check(matrix(m, 384, E4M3, device), matrix(n, 384, E4M3, device).t(), "block", out_dtype=torch.bfloat16)


@pytest.mark.parametrize("dtype", [E4M3, torch.int8], ids=str)
def test_any_strides_and_a_bias(device, dtype):
    a, b = matrix(139, 67, dtype, device).t(), matrix(139, 91, dtype, device)[:, 1::2]
    check(a, b, "block", torch.randn(45, device=device).half() * 100)
    check(matrix(144, 64, dtype, device).t(), matrix(144, 48, dtype, device))


@pytest.mark.parametrize(("left", "right"), [*((x, x) for x in FLOAT8), (E5M2, E4M3)], ids=str)
def test_every_number_of_each_format(device, left, right):
    a = torch.arange(256, dtype=torch.uint8, device=device).view(left)[:, None]
    one = torch.ones((), device=device)
    out = scaled_gemm(a, torch.full((1, 1), 2.0, device=device).to(right), one, one, None, torch.float32)
    torch.testing.assert_close(out, a.float() * 2, rtol=0, atol=0, equal_nan=True)


def test_long_sums_keep_their_accuracy(real_device):
    a, b = (matrix(64, 16384, torch.float32, real_device).abs().to(E4M3) for _ in range(2))
    check(a, b.t())
    lowest = torch.full((1, 1 << 18), -128, dtype=torch.int8, device=real_device)
    check(lowest, lowest.t())


def test_quick_sums(device):
    check(matrix(130, 128, E4M3, device), matrix(72, 128, E4M3, device).t(), use_fast_accum=True)


@pytest.mark.parametrize("sizes", [(0, 5, 7), (5, 0, 7), (5, 7, 0)], ids=str)
def test_empty_sizes(real_device, sizes):
    m, n, k = sizes
    a, b = matrix(m, k, E4M3, real_device), matrix(k, n, E4M3, real_device)
    one = torch.ones((), device=real_device)
    assert torch.equal(scaled_gemm(a, b, one, one, one), torch.ones(m, n, dtype=torch.bfloat16, device=real_device))


def test_opcheck():
    inputs = matrix(8, 256, torch.int8, "cpu"), matrix(256, 8, torch.int8, "cpu"), torch.rand(8, 2), torch.rand(1, 8)
    torch.library.opcheck(scaled_gemm, inputs)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"a": torch.ones(300, 200)}, "a is float32 and b is float8_e4m3fn, but they must both be int8"),
        ({"b": matrix(7, 9, E4M3, "cpu")}, "a is [300, 200] and b is [7, 9], but they must be (m, k) and (k, n)"),
        ({"scale_a": torch.ones(300)}, "whose dimension 0 is 1, 3 or 300, and whose dimension 1 is 1 or 2"),
        ({"scale_b": torch.ones(200, 9)}, "scale_b is [200, 9], but for an operand of [200, 9]"),
        ({"scale_b": torch.ones(()).half()}, "scale_b is float16, but must be float32"),
        ({"bias": torch.ones(8)}, "bias is [8], which does not broadcast to the product's [300, 9]"),
        ({"out_dtype": torch.int32}, "out_dtype is int32, but must be"),
        ({"scale_a": torch.ones((), device="meta")}, "a is on cpu and scale_a is on meta"),
    ],
)
def test_bad_arguments_are_explained(change, message):
    scales = {"scale_a": torch.ones(()), "scale_b": torch.ones(())}
    with pytest.raises(RuntimeError, match=f"tile::scaled_gemm: .*{re.escape(message)}"):
        scaled_gemm(**{"a": matrix(300, 200, E4M3, "cpu"), "b": matrix(200, 9, E4M3, "cpu"), **scales, **change})
