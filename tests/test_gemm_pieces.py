"""float32 products by way of 16-bit pieces, which Hopper uses for large ones."""

import pytest
import torch
from gemm_reference import check_gemm, eager_gemm, exact_gemm, operands, rms

from torch_tile import _testing

gemm = torch.ops.tile.gemm
WHOLE = "tile_m=128 tile_n=128 tile_k=32 stages=2 threads=256 in_pieces=1"
SHARED = "tile_m=64 tile_n=64 tile_k=32 stages=2 threads=128 sharers=7 in_pieces=1"


@pytest.fixture(params=[WHOLE, SHARED], ids=["whole", "shared"])
def in_pieces(request, hopper):
    with _testing.force_gemm_config(request.param):
        yield hopper


def test_only_large_products_are_cut_up():
    def is_cut(m):
        plan = _testing.plan_gemm(*operands(m, 2048, 2048, torch.float32, "meta"), chip="sm_90a")
        return "in_pieces=1" in plan.config

    assert is_cut(2048)
    assert not is_cut(4)


@pytest.mark.parametrize("layout", ["nn", "nt", "tn", "tt"])
def test_any_sizes_and_transposes(in_pieces, layout):
    check_gemm(*operands(136, 72, 104, torch.float32, in_pieces, layout))
    check_gemm(*operands(67, 133, 45, torch.float32, in_pieces, layout), torch.randn(133, device=in_pieces), "relu")


def test_batches_and_nothing_to_add_up(in_pieces):
    check_gemm(torch.randn(2, 20, 40, device=in_pieces), torch.randn(2, 40, 24, device=in_pieces))
    assert (gemm(torch.ones(8, 0, device=in_pieces), torch.ones(0, 8, device=in_pieces)) == 0).all()


@pytest.mark.parametrize("draw", [torch.randn, torch.rand], ids=["mixed signs", "positive"])
def test_long_sums_are_no_worse_than_eagers(in_pieces, draw):
    a, b = draw(64, 2048, device=in_pieces), draw(2048, 64, device=in_pieces)
    exact = exact_gemm(a, b)
    assert rms(gemm(a, b) - exact) <= max(rms(eager_gemm(a, b) - exact), torch.finfo().eps * rms(exact))


def test_every_bit_of_any_number_survives(in_pieces):
    numbers = torch.randint(-(2**31), 2**31, (64, 64), device=in_pieces).int().view(torch.float32).nan_to_num()
    identity = torch.eye(64, device=in_pieces)
    assert torch.equal(gemm(numbers, identity), numbers)
    assert torch.equal(gemm(identity, numbers), numbers)


@pytest.mark.parametrize(("left", "right"), [(1e-41, 1e30), (1e-20, 1e-15), (1e36, 1e-36), (1e17, 1e18), (1e12, 1e12)])
def test_very_large_and_very_small_numbers(in_pieces, left, right):
    a, b = operands(64, 64, 96, torch.float32, in_pieces)
    check_gemm(a * left, b * right)


def test_infinities_and_nans_are_eagers(in_pieces):
    a, b = operands(136, 136, 40, torch.float32, in_pieces)
    a[3, 5], a[4, 6], a[4, 7], a[130, 0] = torch.inf, torch.inf, -torch.inf, torch.nan
    b[5, :9], b[5, 9], b[8, 100] = 1, 0, -torch.inf
    a[9], b[:, 11] = 1e30, 1e30
    ours, eager = gemm(a, b), a @ b
    is_finite = eager.isfinite()
    torch.testing.assert_close(ours[~is_finite], eager[~is_finite], equal_nan=True)
    assert ((ours - eager).abs() <= 1e-5 * (a.abs() @ b.abs()))[is_finite].all()
