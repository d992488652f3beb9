"""torch.ops.tile.grouped_gemm and its gradients against a product for each group, in float64."""

import itertools
import re

import pytest
import torch
from gemm_reference import DTYPES, assert_accurate

import torch_tile

grouped_gemm = torch.ops.tile.grouped_gemm


def plain(a, b, offsets, gather=None, scatter=None):
    rows = a if gather is None else a[gather]
    *groups, rest = rows.tensor_split(offsets.tolist())
    out = torch.cat([*(x @ weight for x, weight in zip(groups, b, strict=True)), a.new_zeros(len(rest), b.size(2))])
    return out if scatter is None else torch.zeros_like(out).index_copy(0, scatter, out)


def operands(counts, k, n, dtype, device, rest=0):
    offsets = torch.tensor([*itertools.accumulate(counts)], dtype=torch.int32, device=device)
    a, b = torch.randn(sum(counts) + rest, k), torch.randn(len(counts), n, k)
    return a.to(device, dtype), b.to(device, dtype).mT, offsets


def check(a, b, *indices):
    def results(function, dtype):
        leaves = [x.detach().to(dtype).requires_grad_() for x in (a, b)]
        out = function(*leaves, *indices)
        upstream = torch.arange(out.numel(), device=out.device).view(out.shape).sin().to(a.dtype)
        return out, *torch.autograd.grad(out, leaves, upstream.to(dtype))

    ours, eager, exact = results(grouped_gemm, a.dtype), results(plain, a.dtype), results(plain, torch.float64)
    if a.dtype == torch.float64:
        return torch.testing.assert_close(ours, exact)
    for each in zip(ours, eager, exact, strict=True):
        assert_accurate(*each)


@pytest.mark.parametrize("counts", [(150, 0, 1, 270), (3, 0, 0, 9, 1, 0)], ids=["tall", "few rows"])
def test_uneven_and_empty_groups(device, counts):
    check(*operands(counts, 72, 136, torch.float16, device, rest=5))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_odd_sizes_and_strides(real_device, dtype):
    a, b, offsets = operands((17, 40), 33, 21, dtype, real_device)
    check(a.t().contiguous().t(), b.contiguous(), offsets)
    check(a[:, :1], b[:1, :1, :1].expand(2, 1, 1), offsets)


def test_tokens_are_gathered_and_scattered(device):
    a, b, offsets = operands((90, 0, 70), 64, 40, torch.float16, device)
    order = torch.randperm(160, device=device)
    check(a[:80], b, offsets, order // 2, order)


def test_nan_stays_in_its_group(device):
    a, b, offsets = operands((20, 30, 10), 16, 16, torch.float16, device, rest=4)
    a[20:50] = a[60:] = torch.nan
    out = grouped_gemm(a, b.requires_grad_(), offsets)
    out.backward(out.detach())
    assert out.isnan().any(1).nonzero().flatten().tolist() == [*range(20, 50)]
    assert b.grad.isnan().flatten(1).any(1).tolist() == [False, True, False]


@pytest.mark.parametrize(("counts", "k", "n"), [((0, 0), 8, 8), ((2, 3), 0, 8), ((2, 3), 8, 0)], ids=str)
def test_empty_sizes(real_device, counts, k, n):
    a, b, offsets = operands(counts, k, n, torch.float32, real_device)
    out = grouped_gemm(a.requires_grad_(), b.requires_grad_(), offsets)
    assert out.shape == (sum(counts), n)
    assert not any(x.any() for x in (out, *torch.autograd.grad(out.sum(), (a, b))))


def test_opcheck_and_autocast():
    a, b, offsets = operands((3, 5), 8, 8, torch.float32, "cpu")
    order = torch.randperm(8)
    torch.library.opcheck(grouped_gemm, (a.requires_grad_(), b.requires_grad_(), offsets, order, order))
    with torch.autocast("cpu"):
        assert torch.equal(grouped_gemm(a, b, offsets), grouped_gemm(a.bfloat16(), b.bfloat16(), offsets))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"offsets": torch.tensor([5, 3]).int()}, "offsets[1] is 3, but must be from 5 to 8"),
        ({"offsets": torch.tensor([5, 9]).int()}, "offsets[1] is 9, but must be from 5 to 8"),
        ({"offsets": torch.tensor([3, 8])}, "offsets is int64 [2], but must be int32 [2]"),
        ({"gather": torch.arange(8) - 1}, "gather[0] is -1, but there are 8 rows"),
        ({"scatter": torch.arange(8) + 1}, "scatter[7] is 8, but there are 8 rows"),
        ({"scatter": torch.arange(7)}, "scatter is int64 [7], but must be int64 [8]"),
        ({"b": torch.ones(2, 7, 8)}, "a is [8, 8] and b is [2, 7, 8], but they must be (rows, k) and (groups, k, n)"),
        ({"b": torch.ones(2, 8, 8).half()}, "a is float32 and b is float16"),
    ],
)
def test_bad_arguments_are_explained(change, message):
    arguments = dict(zip(("a", "b", "offsets"), operands((3, 5), 8, 8, torch.float32, "cpu"), strict=True)) | change
    with pytest.raises(RuntimeError, match=re.escape(message)):
        grouped_gemm(**arguments)
    with torch_tile.simulate("sm_90a"), pytest.raises(RuntimeError, match=re.escape(message)):
        grouped_gemm(**arguments)
