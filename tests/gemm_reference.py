"""What torch.ops.tile.gemm is held against."""

from functools import partial

import numpy as np
import torch
import torch.nn.functional as F

DTYPES = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
ACTIVATIONS = {
    "none": lambda x: x,
    "relu": F.relu,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "silu": F.silu,
}


def eager_gemm(a, b, bias=None, activation="none", out_dtype=None):
    dtype = torch.promote_types(a.dtype, out_dtype or a.dtype)
    product = a.to(dtype) @ b.to(dtype)
    return ACTIVATIONS[activation](product if bias is None else product + bias).to(out_dtype or a.dtype)


def exact_gemm(a, b, bias=None, activation="none"):
    """In float64, with the sums of float64 inputs taken in extended precision."""
    if a.dtype == torch.float64:
        left, right = (x.detach().cpu().numpy().astype(np.longdouble) for x in (a, b))
        product = torch.from_numpy(np.asarray(left @ right).astype(np.float64)).to(a.device)
    else:
        product = a.double() @ b.double()
    return ACTIVATIONS[activation](product if bias is None else product + bias.double())


def rms(tensor):
    return tensor.double().square().mean().sqrt().item()


def assert_accurate(actual, eager, exact):
    """The promise: RMS error at most twice eager's, plus one unit in the last place."""
    assert (actual.shape, actual.dtype, actual.device) == (eager.shape, eager.dtype, eager.device)
    assert rms(actual - exact) <= 2 * rms(eager - exact) + torch.finfo(actual.dtype).eps * rms(exact)


def check_gemm(a, b, bias=None, activation="none", out_dtype=None):
    out = torch.ops.tile.gemm(a, b, bias, activation, out_dtype)
    assert_accurate(out, eager_gemm(a, b, bias, activation, out_dtype), exact_gemm(a, b, bias, activation))
    assert out.is_contiguous()
    return out


def check_gemm_exactly(a, b, bias=None):
    """For small integers, whose sums are the same in any order."""
    expected = eager_gemm(a.double(), b.double(), bias).to(a.dtype)
    torch.testing.assert_close(torch.ops.tile.gemm(a, b, bias), expected, rtol=0, atol=0)


def integers(*sizes, dtype=torch.float32, device="cpu"):
    return torch.randint(-3, 4, sizes, device=device).to(dtype)


def operands(m, n, k, dtype, device, layout="nn"):
    """A product whose elements are near 1 in size. Each letter of `layout` is "t" for a transposed operand."""
    a = torch.randn((k, m) if layout[0] == "t" else (m, k), dtype=dtype, device=device)
    b = torch.randn((n, k) if layout[1] == "t" else (k, n), dtype=dtype, device=device) / k**0.5
    return a.t() if layout[0] == "t" else a, b.t() if layout[1] == "t" else b
