"""Views, joins, gathers, scatters, pooling and random numbers against eager."""

import pytest
import torch
import torch.nn.functional as F
from backend_checks import check, check_fused, kernel_names, random

import torch_tile

pytestmark = pytest.mark.usefixtures("fresh_dynamo")


def test_views_of_computed_values_need_no_memory(device):
    def fn(x):
        y = (x + 1).view(4, 3, 10).transpose(0, 1)[1:, :, 2::3]
        return y * (x * 2).view(6, 20).t()[3:7, :3].flip(0) + x.neg().unfold(1, 3, 2).diagonal(0, 0, 1)[:, 1]

    assert len(kernel_names(check_fused(fn, lambda: (random(12, 10, device=device),), exact=True))) == 1


def test_rotary_embedding_is_one_kernel(device):
    def fn(q, cos, sin):
        q = q.view(2, 7, 3, 16).transpose(1, 2)
        return q * cos + torch.cat([-q[..., 8:], q[..., :8]], -1) * sin

    def make_args():
        return [random(*shape, device=device, dtype=torch.bfloat16) for shape in [(2, 7, 48), (7, 16), (7, 16)]]

    assert len(kernel_names(check_fused(fn, make_args, exact=True))) == 1


def test_joins_and_pads(device):
    def fn(x, i):
        padded = [F.pad(x[None], (2, 1, 1, 3), mode) for mode in ("reflect", "replicate")]
        joined = torch.cat([x, i, x[:0], x[1:2].exp2().floor()]), torch.stack([x, -x], 1), x.repeat(2, 1, 3)
        return *joined, *padded, F.pad(x, (3, -2, 0, 1), value=7), x.roll((1, -2), (0, 1)), x.tril(1), x.triu(-1)

    check_fused(fn, lambda: (random(4, 6, device=device), torch.arange(12, device=device).view(2, 6)), exact=True)


def test_gathers(device):
    def fn(x, at):
        picked = x[at], x[:, at], x[at[:, None], :, at], x[1, at, at]
        return *picked, F.embedding(at.abs(), x[0]), x.index_select(2, at.abs()), x.gather(1, at.abs().expand(2, 1, 3))

    check_fused(fn, lambda: (random(5, 6, 8, device=device), torch.tensor([4, -1, 0], device=device)), exact=True)


def test_scatters(device):
    def fn(x, at, twice):
        placed = x.index_put((at,), x[:3] * 2), x.index_copy(1, at, x[:, :3]), x.index_fill(0, at, 5)
        added = x.index_add(0, twice, x[:3], alpha=2), x.index_put((twice, twice), x[0, :3], accumulate=True)
        return *placed, *added, x.scatter(1, at.expand(5, 3), 9), x.scatter_add(0, twice[:, None].expand(3, 8), x)

    def make_args():
        indices = [torch.tensor(each, device=device) for each in ([4, 0, 2], [1, 3, 1])]
        return random(5, 8, device=device).round(), *indices

    check_fused(fn, make_args, exact=True)


def test_scatters_into_a_view_with_places_known_while_compiling(real_device):
    def fn(x):
        whole = x + torch.arange(4, device=x.device)
        for dim, (last, step) in enumerate([(2, -2), (3, -1)]):
            part, at = whole[1::2], torch.arange(last, -1, step, device=x.device)
            part.index_copy_(dim, at, part.index_select(dim, at).flip(dim) + 1)
        return whole

    check_fused(fn, lambda: (random(6, 4, device=real_device),), exact=True)


def test_every_second_row_is_updated_and_read_again(device):
    def fn(x):
        y = x * 2
        y[::2] += 1
        return y + x, y[::2] * 3, y[::4] - 1

    check_fused(fn, lambda: (random(9, 12, device=device),), exact=True)


def test_a_scan_may_give_the_places_of_a_gather(device):
    check_fused(lambda x: x.gather(1, (x > 0).cumsum(1) % 7) + 1, lambda: (random(3, 7, device=device),), exact=True)


def test_gradients_of_indexing(real_device):
    def fn(table, ids):
        rows = F.embedding(ids, table, padding_idx=1)
        return rows[:, 1:, ::2] * table[2, :4], table[ids[0]].flip(0), torch.cat([rows, rows * 2], 1)

    ids = torch.tensor([[3, 1, 3], [0, 3, 4]], device=real_device)
    check_fused(fn, lambda: (random(5, 8, device=real_device).requires_grad_(), ids))


@pytest.mark.parametrize(
    ("fn", "error"),
    [
        (lambda x, at: x[at] + 1, IndexError),
        (lambda x, at: F.embedding(at, x), IndexError),
        (lambda x, at: x.index_put((at,), x[0]), IndexError),
        (lambda x, at: F.cross_entropy(x[:2], at), IndexError),
        (lambda x, at: x.gather(0, at[None]), RuntimeError),
    ],
)
def test_an_index_out_of_range_is_reported(fn, error):
    args = torch.ones(3, 3), torch.tensor([0, 7])
    with pytest.raises(error, match=r"index 7 is out of bounds .* with size 3"):
        torch.compile(fn, backend="tile")(*args)
    with torch_tile.simulate("sm_90a"), pytest.raises(torch_tile.SimulationError, match="index 7 is out of bounds"):
        torch.compile(fn, backend="tile")(*args)


@pytest.mark.parametrize("dynamic", [False, True])
def test_caches_are_updated_in_place(device, dynamic):
    def fn(keys, values, position, new):
        keys.index_copy_(2, position, new * 2)
        values[:, :, 3:4] = new
        values[:, :, 0] = 1
        return (keys * values).sum(2)

    def make_args():
        caches = [random(2, 3, 9, 16, device=device).round() for _ in range(2)]
        return *caches, torch.tensor([5], device=device), random(2, 3, 1, 16, device=device).round()

    with torch._dynamo.config.patch(assume_static_by_default=not dynamic):
        report = check_fused(fn, make_args, exact=True)
    assert len(kernel_names(report)) == 3


def test_each_element_is_updated_once(device):
    def fn(count, total, a):
        count += 1
        total += a @ a.t()

    def make_args():
        total, a = (torch.randint(-3, 4, shape, device=device).half() for shape in [(200, 200), (200, 16)])
        return torch.tensor(5, device=device), total, a

    check_fused(fn, make_args, exact=True)


def test_an_update_waits_for_those_who_read_the_old_values(real_device):
    def fn(a, b, at):
        before = a.flip(0) @ b
        swapped = a.clone()
        a.copy_(b)
        b.copy_(swapped.t())
        a[at] = a[at + 1]
        return before, swapped, a[1]

    def make_args():
        return *(random(8, 8, device=real_device).round() for _ in range(2)), torch.arange(7, device=real_device)

    check_fused(fn, make_args, exact=True)


def test_an_optimisers_step_is_one_kernel_for_small_parameters(real_device):
    def steps(wrap):
        torch.manual_seed(0)
        parameters = [random(*shape, device=real_device).requires_grad_() for shape in [(5, 8), (7,)]]
        optimizer = torch.optim.AdamW(parameters, 0.1, foreach=True, capturable=real_device.type == "cuda")
        for _ in range(3):
            for each in parameters:
                each.grad = each.detach().cos()
            report = wrap(lambda: optimizer.step())
        return parameters, report

    ours, report = steps(torch_tile.explain)
    torch.testing.assert_close(ours, steps(lambda step: step())[0])
    assert report.fallbacks == {}
    assert sum("addcdiv" in " ".join(kernel.ops) for kernel in report.kernels for _ in range(kernel.calls)) == 1
    assert len(kernel_names(report)) <= 4


def test_pooling_and_upsampling(real_device):
    def fn(x):
        pooled = F.max_pool2d(x, 3, 2, 1, return_indices=True), F.avg_pool2d(x, 3, 2, 1, True, False)
        scaled = [F.interpolate(x, scale_factor=1.5, mode=mode) for mode in ("nearest", "bilinear")]
        return *pooled, F.adaptive_avg_pool2d(x, (2, 5)), *scaled

    check_fused(fn, lambda: ((random(2, 3, 8, 10, device=real_device) / 4).requires_grad_(),))


def test_random_numbers_follow_the_seed_and_their_distributions(device):
    def fn(x):
        return torch.rand_like(x), torch.rand_like(x), torch.randn_like(x), torch.randint_like(x.long(), 3, 9)

    compiled = torch.compile(fn, backend="tile")
    x = torch.zeros(20_000, device=device)
    torch.manual_seed(1)
    first, second, normal, whole = drawn = compiled(x)
    assert not torch.equal(compiled(x)[0], first)
    torch.manual_seed(1)
    torch.testing.assert_close(compiled(x), drawn, rtol=0, atol=0)
    assert 0 <= first.min() <= first.max() < 1
    assert whole.unique().tolist() == [3, 4, 5, 6, 7, 8]
    moments = torch.stack([first.mean(), first.var(), normal.mean(), normal.var()]).tolist()
    assert moments == pytest.approx([1 / 2, 1 / 12, 0, 1], abs=0.03)
    assert torch.corrcoef(torch.stack([first[1:], first[:-1], second[1:]])).triu(1).abs().max() < 0.03


def test_dropouts_gradient_has_its_mask(device):
    x = torch.ones(100, 64, device=device, requires_grad=True)
    y = torch.compile(lambda x: F.dropout(x.t(), 0.25), backend="tile")(x)
    y.sum().backward()
    assert torch.equal(x.grad, y.t())
    assert y.unique().tolist() == pytest.approx([0, 4 / 3])
    assert y.mean().item() == pytest.approx(1, abs=0.03)


def test_deterministic_mode_leaves_atomic_sums_to_aten(real_device):
    def make_args():
        return random(4, device=real_device), torch.tensor([1, 1, 0, 1], device=real_device)

    torch.use_deterministic_algorithms(True)
    try:
        report = check(lambda x, at: x.index_add(0, at, x), make_args)
    finally:
        torch.use_deterministic_algorithms(False)
    assert bool(report.fallbacks) == (real_device.type == "cuda")


CONVOLUTIONS = {
    "patches": ((2, 3, 16, 12), (24, 3, 4, 4), {"stride": 4}),
    "pointwise": ((2, 16, 5, 8), (24, 16, 1, 1), {}),
    "strided": ((3, 16, 7, 7), (8, 16, 1, 1), {"stride": 2, "padding": (1, 0)}),
    "sequence": ((2, 8, 21), (16, 8, 3), {"stride": 2, "padding": 2, "dilation": 2}),
}


@pytest.mark.parametrize("case", CONVOLUTIONS)
@pytest.mark.parametrize("channels_last", [False, True])
def test_convolutions_without_much_overlap_are_products(real_device, case, channels_last):
    *shapes, options = CONVOLUTIONS[case]
    convolve = F.conv2d if len(shapes[0]) == 4 else F.conv1d

    def make_args():
        args = [torch.randint(-3, 4, shape, device=real_device).half() for shape in [*shapes, shapes[1][:1]]]
        if channels_last and convolve is F.conv2d:
            args[:2] = [each.to(memory_format=torch.channels_last) for each in args[:2]]
        return args

    report = check_fused(lambda *args: convolve(*args, **options).relu(), make_args, exact=True)
    if case == "pointwise":
        assert kernel_names(report) == ["gemm_relu"]


def test_counters_share_one_kernel_at_the_end(real_device):
    def fn(x, w, lengths):
        for length in lengths:
            x = (x @ w + length).softmax(1)
            length += 1
        return x

    def make_args():
        lengths = [torch.tensor(length, device=real_device) for length in range(5)]
        return random(1, 8, device=real_device), random(8, 8, device=real_device) / 9, lengths

    names = kernel_names(check_fused(fn, make_args))
    assert (len(names), names[-1]) == (7, "add")
