"""Sizes, values and layouts at the edges, where compilers tend to part from eager."""

import math

import pytest
import torch
import torch.nn.functional as F
from backend_checks import check, check_fused, random
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

from torch_tile.backend.translate import translate

pytestmark = pytest.mark.usefixtures("fresh_dynamo")


def test_positions_times_a_large_step_do_not_wrap(device):
    def fn(x):
        places = torch.arange(len(x), device=x.device)
        return x + places * 900_000_011, (places + 2**31 - 4) // 3, places.int() * 2**30

    check_fused(fn, lambda: (torch.arange(-20, 0, device=device),), exact=True)


def test_quotients_and_casts_near_whole_numbers(device):
    def fn(a, b):
        return a // b, a % b, a.fmod(b), (a * b).long(), (a / 2).round(), (a.half().float() - a) * 1024

    def make_args():
        return torch.tensor([1, -1, 5, 9, 0.3, -7], device=device), torch.tensor([0.1, 0.1, -0.5, 0.9, 0.1, 7]).to(
            device
        )

    check_fused(fn, make_args, exact=True)


def test_float64_keeps_every_digit_of_a_number(device):
    check_fused(lambda x: (x + 1e-13) * (1 + 2**-40) - x, lambda: (random(9, device=device).double(),), exact=True)


def test_rows_that_are_all_or_mostly_masked(device):
    def make_args():
        x = random(4, 1300, device=device) - 700
        x[0] = x[1, 2:] = x[2, :-1] = -math.inf
        return (x,)

    check_fused(lambda x: (x.softmax(1), x.logsumexp(1), x.amax(1), x.argmax(1)), make_args)


def test_tensors_without_elements_or_dimensions(real_device):
    def fn(none, one):
        reduced = none.sum(0), none.mean(0), (none < 1).any(0), none.t() @ none, torch.cat([none, one.expand(2, 5)])
        return none * one, *reduced, one.cumprod(0), one.log_softmax(-1), one.argmin(), one.flip(0)

    check(fn, lambda: (random(0, 5, device=real_device), random(device=real_device)))


def test_a_changing_size_that_is_one_broadcasts(real_device):
    def fn(x):
        return x.view(6, -1)[..., None] * x, x[5:, None] + x.view(-1, 6)[0]

    compiled = torch.compile(fn, backend="tile", dynamic=True)
    for size in (6, 12, 6):
        x = random(size, device=real_device).round()
        torch.testing.assert_close(compiled(x), fn(x))


def test_kernels_read_what_aten_leaves_in_columns(real_device):
    def fn(x):
        return torch.linalg.cholesky(x @ x.t() + 9 * torch.eye(5, device=x.device)).reshape(-1)[3:] + 1

    check(fn, lambda: (random(5, 5, device=real_device) / 4,))


def test_sizes_that_tracing_only_guesses_are_not_relied_on(real_device):
    def make_args():
        x, value = (random(*shape, device=real_device).requires_grad_() for shape in [(5, 6), ()])
        return x, torch.tensor([0, 4, 4, 1], device=real_device), value

    check(lambda x, at, value: x.index_fill(1, at, value * 2), make_args)


def test_more_batches_than_a_grid_has_rows(real_device):
    check_fused(lambda x: (x @ x.mT).sum(1), lambda: (random(70_000, 3, 2, device=real_device).round(),), exact=True)


def test_a_view_follows_its_input_to_another_offset(real_device):
    compiled = torch.compile(lambda x: (x[2:9], x.exp()[1:]), backend="tile")
    base = random(40, device=real_device)
    for start in (0, 5, 16):
        view, computed = compiled(base[start : start + 20])
        assert view.data_ptr() == base[start + 2 :].data_ptr()
        torch.testing.assert_close(computed, base[start + 1 : start + 20].exp())


def test_a_view_of_a_changed_input_keeps_its_place_under_dynamic_shapes(real_device):
    def fn(x):
        x.unflatten(0, (2, -1))[:, ::2] = 1
        x.copy_(x.flip(0))
        return x.chunk(2, 1)[1].t()

    with torch._dynamo.config.patch(assume_static_by_default=False):
        check(fn, lambda: (random(9, 6, device=real_device)[1:],), exact=True)


def test_a_changing_bound_is_never_kept(real_device):
    x = random(30, device=real_device)
    for _ in range(2):  # the second time from the cache
        torch._dynamo.reset()
        compiled = torch.compile(lambda x, bound: x.clamp(-bound, bound) * bound, backend="tile")
        for bound in (0.5, 1.5, 2.5, 0.25):
            torch.testing.assert_close(compiled(x, bound), x.clamp(-bound, bound) * bound)


def test_a_row_with_no_key_gives_zeros(real_device):
    def make_args():
        mask = torch.ones(6, 7, dtype=torch.bool, device=real_device).tril(-1)
        return *((random(1, 2, rows, 16, device=real_device) / 4).requires_grad_() for rows in (6, 7, 7)), mask

    assert not check_fused(lambda *x: F.scaled_dot_product_attention(*x), make_args).result[:, :, 0].any()


def test_numbers_assigned_on_a_gpu_need_no_work_on_the_host():
    def fn(x):
        number = torch.ops.aten.lift_fresh_copy.default(x[1])
        return x[0].select(0, 1).clone().fill_(number), x[0].index_put((x[0] > 0,), number)

    with FakeTensorMode():
        args = [torch.empty(4, 8, device="cuda"), torch.empty(())]
        module = make_fx(torch.func.functionalize(fn))(args)
    module.graph.set_codegen(torch.fx.graph.CodeGen())
    steps = translate(module, args, None).build().describe()
    assert all(kernel is not None or is_view for kernel, _, _, is_view in steps), steps
    assert not any("aten.lift_fresh_copy.default" in ops for _, ops, _, _ in steps), steps
