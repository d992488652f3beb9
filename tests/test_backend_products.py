"""What shares a launch with a matrix product, or with other small kernels."""

import pytest
import torch
import torch.nn.functional as F
from backend_checks import check, check_accurate, check_fused, kernel_names, random

import torch_tile
from torch_tile import _testing

pytestmark = pytest.mark.usefixtures("fresh_dynamo")


def whole(*shape, device="cpu", dtype=torch.bfloat16):
    """Products of these are exact, so the order of a sum cannot show."""
    return torch.randint(-2, 3, shape, device=device).to(dtype)


def launches(fn, make_args, **options):
    return len(kernel_names(check_fused(fn, make_args, **options)))


def rotated(x, cos, sin):
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat([-second, first], -1) * sin


@pytest.mark.parametrize("rows", [3, 150])
@pytest.mark.parametrize("is_transposed", [False, True])
def test_products_of_one_input_share_a_launch(device, rows, is_transposed):
    def fn(x, a, b, c, bias):
        a, b, c = (each if is_transposed else each.t() for each in (a, b, c))
        return torch.addmm(bias, x, a), (x @ b).relu(), x @ c

    def make_args():
        weights = [whole(*((72, n) if is_transposed else (n, 72)), device=device) for n in (136, 40, 64)]
        return whole(rows, 72, device=device), *weights, whole(136, device=device)

    assert launches(fn, make_args, exact=True) == 1


@pytest.mark.parametrize("rows", [1, 20, 150])
@pytest.mark.parametrize("is_transposed", [False, True])
def test_a_gate_and_what_it_gates_are_one_kernel(device, rows, is_transposed):
    def fn(x, gate, up, bias):
        gate, up = (each if is_transposed else each.t() for each in (gate, up))
        return (x @ gate).relu() * torch.addmm(bias, x, up)

    def make_args():
        weights = [whole(*((72, 200) if is_transposed else (200, 72)), device=device) for _ in range(2)]
        return whole(rows, 72, device=device), *weights, whole(200, device=device)

    assert launches(fn, make_args, exact=True) == 1


@pytest.mark.parametrize(
    "config",
    [
        "tile_m=128 tile_n=256 tile_k=64 stages=4 threads=256 cluster_m=2",
        "tile_m=128 tile_n=128 tile_k=64 stages=4 threads=256 cluster_n=2 sharers=9",
        "tile_m=64 tile_n=16 tile_k=128 stages=4 threads=128 swapped=1 sharers=20",
        "tile_m=64 tile_n=48 tile_k=128 stages=4 threads=128",
    ],
)
def test_fused_products_in_clusters_and_with_shared_tiles(config):
    def fn(x, y, a, b):
        return F.linear(x, a) * F.linear(x, b), F.linear(y, a), F.linear(y, b[:72]).neg()

    with torch_tile.simulate("sm_90a"), _testing.force_gemm_config(config):
        shapes = [(40, 384), (40, 384), (264, 384), (264, 384)]
        assert launches(fn, lambda: [whole(*shape) for shape in shapes], exact=True) == 2


def test_siblings_take_turns_in_the_strips_that_their_results_pass_through():
    def fn(x, a, b, c):
        return F.linear(x, a), F.linear(x, b).relu(), F.linear(x, c)

    # More tiles than blocks, so a block goes from one product to another.
    config = "tile_m=64 tile_n=128 tile_k=64 stages=8 threads=128"
    with torch_tile.simulate("sm_90a"), _testing.force_gemm_config(config):
        shapes = [(3200, 8), *[(128, 8)] * 3]
        assert launches(fn, lambda: [whole(*shape) for shape in shapes], exact=True) == 1


def test_gating_trains(device):
    shapes = [(2, 20, 64), (96, 64), (96, 64)]
    args = [random(*shape, device=device, dtype=torch.bfloat16).div(8).requires_grad_() for shape in shapes]
    check_accurate(lambda x, gate, up: F.silu(F.linear(x, gate)) * F.linear(x, up), *args)


@pytest.mark.parametrize(("batch", "width"), [(1, 64), (3, 128), (2, 16)])
def test_a_decoding_step_up_to_attention_is_one_kernel(device, batch, width):
    def fn(x, residual, scale, wq, wk, wv, bias, cos, sin, keys, values, position):
        total = x + residual
        normed = (total * scale * (total.float().abs().amax(-1, keepdim=True) / 4).to(x.dtype)).sign()
        q, k, v = (
            F.linear(normed, w, b).view(batch, 1, -1, width).transpose(1, 2)
            for w, b in [(wq, bias), (wk, None), (wv, None)]
        )
        keys.index_copy_(2, position, rotated(k, cos, sin))
        values.index_copy_(2, position, v)
        return total, rotated(q, cos, sin)

    def make_args():
        shapes = [(batch, 1, 200), (batch, 1, 200), (200,), (4 * width, 200), (2 * width, 200), (2 * width, 200)]
        shapes += [(4 * width,), (batch, 1, 1, width), (batch, 1, 1, width), *[(batch, 2, 9, width)] * 2]
        return *(whole(*shape, device=device) for shape in shapes), torch.tensor([5], device=device)

    assert launches(fn, make_args, exact=True) == 1


def test_a_cache_write_in_an_epilogue_checks_its_position():
    def fn(x, w, cache, position):
        cache.index_copy_(0, position, F.linear(x, w))

    cache = torch.zeros(4, 16)
    with pytest.raises(IndexError, match="index 4 is out of bounds"):
        torch.compile(fn, backend="tile")(random(1, 8), random(16, 8), cache, torch.tensor([4]))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("norm", [F.layer_norm, F.rms_norm])
def test_a_norm_joins_the_few_row_product_after_it(device, norm, dtype):
    def fn(x, scale, gate, up):
        normed = norm(x, x.shape[-1:], scale)
        return F.silu(F.linear(normed, gate)) * F.linear(normed, up)

    args = [random(*shape, device=device, dtype=dtype) / 8 for shape in [(2, 1100), (1100,), (72, 1100), (72, 1100)]]
    assert len(kernel_names(check_accurate(fn, *args))) == 1


def test_a_norm_of_rows_in_pieces_joins_too(device):
    def fn(x, scale, w):
        y = (x.view(1, 3, 8) * scale).flatten(1)
        return F.linear((y - y.amax(1, keepdim=True)).clamp(-2), w)

    assert launches(fn, lambda: [whole(*shape, device=device) for shape in [(1, 24), (8,), (16, 24)]], exact=True) == 1


def test_an_epilogue_does_not_reach_beyond_its_tile(device):
    def fn(x, w):
        y = F.linear(x, w)
        return y + y.flip(-1)

    assert launches(fn, lambda: (whole(1, 32, device=device), whole(384, 32, device=device)), exact=True) == 2


EXPERTS = {
    "weights on the left": lambda x, w, ids: torch.bmm(w[ids], x.unsqueeze(-1)),
    "weights on the right": lambda x, w, ids: x.unsqueeze(1) @ w.index_select(0, ids.abs()).mT,
    "a matrix of indices": lambda x, w, ids: x.view(2, 2, 1, -1) @ w[ids.view(2, 2)].mT,
}


@pytest.mark.parametrize("form", EXPERTS)
def test_gathered_experts_are_read_where_they_lie(device, form):
    def make_args():
        return whole(4, 72, device=device), whole(5, 80, 72, device=device), torch.tensor([4, 0, -2, 4], device=device)

    report = check_fused(EXPERTS[form], make_args, exact=True)
    assert len(kernel_names(report)) == 2
    assert not any(op.startswith("aten.index") for kernel in report.kernels for op in kernel.ops)


def test_an_expert_that_does_not_exist_is_reported():
    fn = torch.compile(EXPERTS["weights on the left"], backend="tile")
    with pytest.raises(IndexError, match="index 5 is out of bounds"):
        fn(random(2, 8), random(5, 16, 8), torch.tensor([0, 5]))


def test_a_computed_operand_with_odd_rows_is_stored_once_with_padding(device):
    def fn(x, right, left):
        odd = x * 2
        return odd @ right, odd.t() @ left

    def make_args():
        return [whole(*shape, device=device) for shape in [(40, 75), (75, 16), (40, 24)]]

    assert launches(fn, make_args, exact=True) == 3


def test_a_product_reads_past_copies_that_undo_each_other(device):
    def fn(x, w):
        return x.transpose(1, 2).contiguous().transpose(1, 2).contiguous().flatten(2) @ w

    assert launches(fn, lambda: (whole(2, 9, 3, 8, device=device), whole(24, 16, device=device)), exact=True) == 1


def test_small_kernels_share_a_launch(device):
    def fn(a, b, cache, position, count):
        cache.index_copy_(0, position, b)
        count.add_(1)
        return a.t() * 2, b.neg()[:, 1:].clone()

    def make_args():
        tensors = [whole(*shape, device=device) for shape in [(70, 33), (2, 40), (6, 40)]]
        return *tensors, torch.tensor([4, 1], device=device), torch.tensor(7, device=device)

    assert launches(fn, make_args, exact=True) == 1


def test_kernels_that_depend_on_each_other_do_not(device):
    def fn(x, cache, position):
        before = cache[:3] + 1
        cache.index_copy_(0, position, x)
        return before, cache[1:] * 2

    def make_args():
        return whole(2, 40, device=device), whole(6, 40, device=device), torch.tensor([2, 1], device=device)

    check(fn, make_args, exact=True)


def test_fused_products_under_dynamic_shapes(device):
    def fn(x, a, b, c):
        return F.linear(x, a) * F.linear(x, b), F.linear(x.neg(), a), F.linear(x.neg(), c)

    compiled = torch.compile(fn, backend="tile", dynamic=True)
    for rows, columns in [(5, 24), (140, 136), (2, 7)]:
        args = [whole(*shape, device=device) for shape in [(rows, 32), (columns, 32), (columns, 32), (48, 32)]]
        torch.testing.assert_close(compiled(*args), fn(*args), rtol=0, atol=0)
