"""Reductions, scans and norms against eager, at the sizes where their kernels change shape."""

import math

import pytest
import torch
import torch.nn.functional as F
from backend_checks import check, check_accurate, check_fused, kernel_names, random

pytestmark = pytest.mark.usefixtures("fresh_dynamo")

SHAPES = {
    "short_rows": ((37, 5), 1),
    "resident_rows": ((9, 768), 1),
    "ragged_rows": ((3, 1001), 1),
    "cluster": ((2, 20_000), 1),
    "few_long_rows": ((1, 140_001), 1),
    "short_columns": ((6, 200), 0),
    "long_columns": ((700, 24), 0),
    "middle": ((3, 40, 17), 1),
    "outer_and_inner": ((5, 6, 49), (0, 2)),
}


@pytest.mark.parametrize("case", SHAPES)
def test_sums_and_moments(device, case):
    shape, dims = SHAPES[case]

    def fn(x):
        variance, mean = torch.var_mean(x, dims, keepdim=True)
        return x * variance.rsqrt() + mean, x.amax(dims), mean, variance

    report = check_accurate(fn, random(*shape, device=device) + 100)
    assert len(kernel_names(report)) == 1


def test_what_registers_cannot_hold_takes_one_pass_for_its_statistics(device):
    # Few enough steps that no reduction is split.
    x = random(80, 50, device=device) + 1000
    x[:, 0] = x[:70, 1] = -math.inf
    x[40, 2], x[41, 3] = math.inf, math.nan
    check_accurate(lambda x: x.log_softmax(0), x)
    y = random(4, 30, 70, device=device) + 1000
    for dims in [(0, 2), (0, 1)]:
        torch.testing.assert_close(torch.compile(torch.var, backend="tile")(y, dims), y.var(dims), rtol=2e-5, atol=0)


def test_extremes_keep_nan_and_take_the_first_place(device):
    def fn(x):
        return x.argmax(1), x.argmin(1), *x.max(0), x.amin(1), x.max(), x.argmin(), (x > 0).any(1), (x < 1).all(0)

    def make_args():
        x = torch.zeros(5, 300, device=device, dtype=torch.float16)
        x[0, 290] = x[0, 31] = 2
        x[1, 5], x[1, 200], x[1, 270] = math.inf, math.nan, math.nan
        x[2] = -math.inf
        x[3, 0] = -0.0
        return (x,)

    check_fused(fn, make_args, exact=True)


def test_integers_wrap_in_sums(device):
    def fn(u):
        return u.sum(1), u.sum(0, dtype=torch.int8), (u > 9).sum(), u.int().prod(0), u.amax(1), u.cumsum(1)

    check_fused(fn, lambda: (torch.randint(256, (7, 130), dtype=torch.uint8, device=device),), exact=True)


def test_scans(device):
    check_accurate(
        lambda x: (x.cumsum(1) * 2, (x[:, :9].t() / 3).cumprod(1), x.cumsum(0)), random(40, 2100, device=device)
    )


def test_topk_of_short_rows(device):
    def make_args():
        x = random(33, 24, device=device)
        x[0, 3] = math.nan
        return (x,)

    check_fused(lambda x: (*x.topk(3), *x.topk(2, 0, largest=False)), make_args, exact=True)
    report = check(lambda x: x.topk(20), make_args, exact=True)
    assert "only up to 8" in report.fallbacks["aten.topk.default"]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_norms_and_their_gradients(device, dtype):
    def fn(x, weight, bias):
        normed = F.layer_norm(x, (24,), weight, bias), F.rms_norm(x, (24,), weight), F.softmax(x, -1) * weight
        return *normed, F.group_norm(x.mT, 4, weight, bias), F.log_softmax(x, 1)

    args = [random(*shape, device=device, dtype=dtype).requires_grad_() for shape in [(3, 10, 24), (24,), (24,)]]
    check_accurate(fn, *args)


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last], ids=str)
def test_batch_norm_and_its_running_statistics(real_device, training, memory_format):
    def fn(x, mean, variance, weight):
        return F.batch_norm(x, mean, variance, weight, weight * 2, training).relu()

    def make_args():
        x = random(4, 8, 5, 5, device=real_device).contiguous(memory_format=memory_format)
        mean, variance, weight = random(3, 8, device=real_device).abs().add(1).div(4).unbind()
        return x.requires_grad_(), mean.clone(), variance.clone(), weight.clone()

    check_fused(fn, make_args)


@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
def test_cross_entropy(real_device, reduction):
    def fn(x, target, weight):
        return F.cross_entropy(x, target, weight, reduction=reduction, ignore_index=2)

    target = torch.tensor([0, 2, 49, 7, 2, 7], device=real_device)
    check_accurate(fn, random(6, 50, device=real_device).requires_grad_(), target, random(50, device=real_device).abs())


def test_a_residual_joins_the_norm_that_follows_it(device):
    def fn(x, y, weight):
        total = x + y
        wide = total.float()
        return total, weight * (wide * (wide.pow(2).mean(-1, keepdim=True) + 1e-6).rsqrt()).to(x.dtype)

    args = [random(*shape, device=device, dtype=torch.bfloat16) for shape in [(2, 5, 64), (2, 5, 64), (64,)]]
    assert len(kernel_names(check_fused(fn, lambda: args))) == 1


def test_the_gradients_of_an_activation_and_its_bias_are_one_kernel(real_device):
    def fn(x, up, bias, down):
        h = F.linear(x, up, bias)
        return F.linear(h * 0.5 * (1 + (0.8 * (h + 0.04 * h**3)).tanh()), down)

    shapes = [(80, 16), (64, 16), (64,), (16, 64)]
    args = [(random(*shape, device=real_device) / 8).bfloat16().requires_grad_() for shape in shapes]
    (kernel,) = [each for each in check_accurate(fn, *args).kernels if "aten.tanh_backward.default" in each.ops]
    assert "aten.sum.dim_IntList" in kernel.ops


def test_one_graph_reduces_rows_of_any_length(device):
    def fn(x):
        return x.softmax(-1), x.sum(0), x.var()

    compiled = torch.compile(fn, backend="tile", dynamic=True)
    for index, shape in enumerate([(3, 5), (40, 64), (2, 9000), (41, 72)]):
        x = random(*shape, device=device)
        with torch.compiler.set_stance("fail_on_recompile" if index else "default"):
            torch.testing.assert_close(compiled(x), fn(x))


def test_short_sorts_are_stable_and_put_nan_last(device):
    def fn(x, ids):
        ordered = *x.sort(stable=True), *x.sort(dim=0, descending=True, stable=True), *ids.sort(stable=True)
        return *ordered, ids.float().histc(8, 0, 7), x[1:].histc(5, -2, 4)

    def make_args():
        x = random(9, 40, device=device).round()
        x[0, 3] = x[0, 9] = math.nan
        return x, torch.randint(8, (200,), device=device)

    check_fused(fn, make_args, exact=True)


@pytest.mark.parametrize("returns_logits", [False, True])
def test_an_odd_vocabulary_is_padded_for_its_loss(real_device, returns_logits):
    def fn(x, weight, target):
        logits = F.linear(x, weight)
        loss = F.cross_entropy(logits.to(torch.promote_types(x.dtype, torch.float32)).view(-1, 1001), target)
        return (loss, logits) if returns_logits else loss

    x, weight = (random(*shape, device=real_device).div(6).bfloat16() for shape in [(2, 128, 16), (1001, 16)])
    target = torch.randint(1001, (256,), device=real_device)
    target[:2] = torch.tensor([-100, 1000])
    report = check_accurate(fn, x.requires_grad_(), weight.requires_grad_(), target)
    assert any("aten.constant_pad_nd.default" in kernel.ops for kernel in report.kernels)
    if real_device.type == "cpu":
        with pytest.raises(IndexError, match="out of bounds"):
            torch.compile(fn, backend="tile")(x, weight, target.clamp(min=1001))
