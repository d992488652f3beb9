"""The values of torch.ops.tile.gemm, on every target."""

import re
from contextlib import nullcontext

import pytest
import torch
from gemm_reference import ACTIVATIONS, DTYPES, check_gemm, check_gemm_exactly, eager_gemm, integers, operands
from hypothesis import given, settings
from hypothesis import strategies as st

import torch_tile
from torch_tile import _testing

gemm = torch.ops.tile.gemm
half = torch.float16


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("sizes", [(136, 72, 200), (67, 45, 93)], ids=["aligned", "odd"])
def test_dtypes(device, dtype, sizes):
    check_gemm(*operands(*sizes, dtype, device))


@pytest.mark.parametrize("layout", ["nn", "nt", "tn", "tt"])
@pytest.mark.parametrize("m", [1, 8, 144])
def test_transposes(device, layout, m):
    check_gemm(*operands(m, 136, 192, torch.bfloat16, device, layout))


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("dtype", [half, torch.float32], ids=str)
def test_bias_and_activation(device, dtype, activation):
    a, b = operands(72, 40, 64, dtype, device, "nt")
    check_gemm(a, b, torch.randn(40, dtype=dtype, device=device), activation)


@pytest.mark.parametrize("shape", [(), (24, 1), (24, 40), (3, 1, 40), (3, 24, 40)], ids=str)
def test_bias_broadcasts(device, shape):
    a, b, bias = (integers(*sizes, dtype=half, device=device) for sizes in [(3, 24, 32), (32, 40), shape])
    check_gemm_exactly(a, b, bias)


@pytest.mark.parametrize(
    ("dtype", "bias_dtype", "out_dtype"),
    [
        (torch.bfloat16, torch.float32, torch.float32),
        (half, half, torch.float32),
        (torch.float32, torch.float32, torch.bfloat16),
        (torch.float64, torch.float32, torch.float32),
    ],
    ids=str,
)
def test_out_dtype(device, dtype, bias_dtype, out_dtype):
    a, b = operands(72, 40, 64, dtype, device)
    check_gemm(a, b, torch.randn(40, dtype=bias_dtype, device=device), "relu", out_dtype)


def test_rounds_once(device):
    # The product is 2049, which float16 cannot hold.
    a = torch.tensor([[2048, 1]], dtype=half, device=device)
    assert gemm(a, torch.ones_like(a).t(), -a[:, :1]).item() == 1


@pytest.mark.parametrize(
    ("a", "b", "bias"),
    [
        ((16,), (16,), ()),
        ((16,), (16, 8), (8,)),
        ((8, 16), (16,), (8,)),
        ((16,), (3, 16, 8), (3, 1)),
        ((3, 8, 16), (16,), (3, 8)),
        ((8, 16), (3, 16, 8), (8,)),
        ((2, 3, 8, 16), (16, 8), (8,)),
        ((2, 3, 1, 16), (16, 8), (3, 1, 8)),
        ((2, 3, 8, 16), (2, 3, 16, 8), (8,)),
        ((2, 1, 8, 16), (3, 16, 8), (2, 1, 1, 8)),
    ],
    ids=str,
)
def test_broadcasts_as_matmul(device, a, b, bias):
    check_gemm_exactly(*(integers(*sizes, dtype=half, device=device) for sizes in (a, b, bias)))


def test_heads_split_from_one_projection(device):
    q, k = (integers(2, 24, 3, 16, dtype=half, device=device).transpose(1, 2) for _ in range(2))
    check_gemm_exactly(q, k.mT)


@pytest.mark.parametrize(
    ("a", "b"), [((0, 8), (8, 8)), ((8, 8), (8, 0)), ((0, 8, 8), (8, 8)), ((8, 0), (0, 8)), ((0,), (0,))], ids=str
)
def test_empty_sizes(device, a, b):
    a, b = (integers(*sizes, dtype=half, device=device) for sizes in (a, b))
    check_gemm_exactly(a, b)
    check_gemm_exactly(a, b, torch.tensor(2, dtype=half, device=device))


@st.composite
def strided(draw, sizes, dtype, device):
    """Small integers with any order of dimensions, padding and offset. All memory around them is NaN."""
    strides, extent = [0] * len(sizes), draw(st.sampled_from([1, 1, 1, 2]))
    for dim in draw(st.permutations(range(len(sizes)))):
        strides[dim] = extent
        extent = extent * sizes[dim] + draw(st.sampled_from([0, 0, 1, 8]))
    offset = draw(st.sampled_from([0, 0, 1, 4, 8]))
    storage = torch.full((offset + extent + 64,), torch.nan, dtype=dtype, device=device)
    tensor = storage.as_strided(sizes, strides, offset).copy_(integers(*sizes))
    repeated = draw(st.sampled_from([None] * 6 + list(range(len(sizes)))))
    return tensor if repeated is None else tensor.narrow(repeated, 0, 1).expand(sizes)


@settings(max_examples=25)
@given(data=st.data())
def test_any_sizes_strides_and_offsets(device, data):
    m, n, k = (data.draw(st.integers(1, 150)) for _ in range(3))
    dtype = data.draw(st.sampled_from(DTYPES))
    a_batch, b_batch = data.draw(st.sampled_from([((), ()), ((2,), ()), ((), (2,)), ((2,), (2,))]))
    a = data.draw(strided((*a_batch, m, k), dtype, device))
    b = data.draw(strided((*b_batch, k, n), dtype, device))
    bias = data.draw(st.none() | strided((n,), dtype, device) | strided((m, n), dtype, device))
    check_gemm_exactly(a, b, bias)


@pytest.mark.parametrize("activation", ["none", "relu"])
def test_nan_and_infinity_stay_in_their_rows(device, activation):
    a, b = integers(24, 40, dtype=half, device=device), integers(40, 24, dtype=half, device=device)
    a[3, 39], a[5, 0] = torch.nan, torch.inf
    expected = eager_gemm(a.double(), b.double(), None, activation).half()
    torch.testing.assert_close(gemm(a, b, None, activation), expected, rtol=0, atol=0, equal_nan=True)


def test_long_sums_are_accurate_and_repeat_bit_for_bit(device):
    a, b = operands(16, 64, 4096, torch.bfloat16, device, "nt")
    assert torch.equal(check_gemm(a, b), gemm(a, b))


@pytest.mark.parametrize("chip", ["sm_90a", "sm_80", "gfx942"])
@pytest.mark.parametrize("units", [2, 6])
def test_more_tiles_than_multiprocessors(chip, units):
    with torch_tile.simulate(chip, units=units):
        check_gemm_exactly(integers(520, 256, dtype=half), integers(392, 256, dtype=half).t())


SCHEDULES = [
    "tile_m=128 tile_n=256 stages=4 threads=256 cluster_m=2",
    "tile_m=192 tile_n=128 stages=4 threads=384 cluster_n=2",
    "tile_m=128 tile_n=32 stages=11 threads=256 cluster_n=2",
    "tile_m=128 tile_n=160 stages=5 threads=256 cluster_m=2 sharers=3",
    "tile_m=64 tile_n=64 tile_k=128 stages=6 sharers=5",
    "tile_m=64 tile_n=16 tile_k=128 stages=5 swapped=1 sharers=6",
]


@pytest.mark.parametrize("where", ["simulated", *["cuda"] * torch.cuda.is_available()])
@pytest.mark.parametrize("layout", ["nt", "tn"])
@pytest.mark.parametrize("config", SCHEDULES)
def test_clusters_shared_tiles_and_edge_tiles(config, layout, where):
    device = "cuda" if where == "cuda" else "cpu"
    a, b = (x.random_(-3, 4) for x in operands(264, 328, 520, half, device, layout))
    with (
        _testing.force_gemm_config(config),
        nullcontext() if where == "cuda" else torch_tile.simulate("sm_90a", units=6),
    ):
        check_gemm_exactly(a, b, integers(328, dtype=half, device=device))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="too large to simulate")
@pytest.mark.parametrize("lowering", ["", "sm_80"])
@pytest.mark.parametrize("layout", ["nn", "nt", "tn", "tt"])
@pytest.mark.parametrize(
    "sizes",
    [(1, 4096, 4096), (48, 11008, 4096), (128, 128, 32768), (2304, 2304, 2048), (4096, 4096, 1024), (2047, 2049, 1021)],
    ids=str,
)
def test_large_products(sizes, layout, lowering):
    with _testing.force_lowering(lowering):
        a, b = operands(*sizes, torch.bfloat16, "cuda", layout)
        assert torch.equal(check_gemm(a, b), gemm(a, b))


def test_lazy_negation_and_zero_tensors(real_device):
    a, b, bias = (integers(*sizes, device=real_device) for sizes in [(8, 16), (16, 8), (8,)])
    check_gemm_exactly(torch._neg_view(a), torch.complex(b, b).conj().imag, torch._neg_view(bias))
    zeros = torch._efficientzerotensor(a.shape, device=real_device)
    assert torch.equal(gemm(zeros, b, bias), bias.expand(8, 8))


def test_changed_weights_are_seen_and_results_are_kept(real_device):
    a, b = integers(8, 16, device=real_device), integers(16, 8, device=real_device)
    first = gemm(a, b)
    b.mul_(2)
    assert torch.equal(gemm(a, b), a @ b)
    assert torch.equal(first * 2, a @ b)


def zeros(*sizes, dtype=torch.float32, device="cpu"):
    return torch.zeros(sizes, dtype=dtype, device=device)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((zeros(2, 3), zeros(4, 5)), "a is [2, 3] and b is [4, 5], so the inner sizes 3 and 4 differ"),
        ((zeros(3), zeros(4)), "the inner sizes 3 and 4 differ"),
        ((zeros(), zeros(4)), "a is [] and b is [4], but both need at least one dimension"),
        ((zeros(2, 1, 3), zeros(5, 3, 1)), "the batch sizes 2 and 5 do not broadcast"),
        ((zeros(2, 3), zeros(3, 2, dtype=half)), "a is float32 and b is float16"),
        ((zeros(2, dtype=torch.int32),) * 2, "a and b are int32, but must be float16, bfloat16, float32 or float64"),
        ((zeros(2, dtype=torch.complex64),) * 2, "a and b are complex64, but must be"),
        ((zeros(2, 3), zeros(3, 2, device="meta")), "a is on cpu and b is on meta"),
        ((zeros(2, 3), zeros(3, 2), zeros(2, device="meta")), "a is on cpu and bias is on meta"),
        ((zeros(2, 3), zeros(3, 2), zeros(3)), "bias is [3], which does not broadcast to the product's [2, 2]"),
        ((zeros(2, 3), zeros(3, 2), zeros(1, 2, 2)), "bias is [1, 2, 2], which does not broadcast"),
        ((zeros(2, 3), zeros(3, 2), zeros(2, dtype=half)), "bias is float16, but must have the inputs' dtype"),
        ((zeros(2, 3), zeros(3, 2), None, "tanh"), "activation is 'tanh', but must be 'none', 'relu'"),
        ((zeros(2, 3), zeros(3, 2), None, "none", torch.int8), "out_dtype is int8, but must be"),
        ((zeros(2, 3), None), "b is None, but must be a tensor"),
        ((zeros(2, 3).to_sparse(), zeros(3, 2)), "a has the layout Sparse, but must be dense"),
        ((zeros(2, 3), zeros(3, 2), zeros(2).to_sparse()), "bias has the layout Sparse, but must be dense"),
        ((zeros(1).expand(2**31),) * 2, "is [1, 1, 2147483648] by [1, 2147483648, 1], but no size may exceed"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_arguments_are_explained(arguments, message):
    with pytest.raises(RuntimeError, match=re.escape(message)):
        gemm(*arguments)


@pytest.mark.parametrize("name", ["a", "b", "bias"])
@pytest.mark.parametrize("bytes_left", [0, 63])
def test_storage_that_was_freed_or_shrunk_is_refused(real_device, name, bytes_left):
    arguments = {each: zeros(4, 4, device=real_device) for each in ["a", "b", "bias"]}
    arguments[name].untyped_storage().resize_(bytes_left)
    with pytest.raises(RuntimeError, match=rf"{name} is \[4, 4\] and needs 64 bytes, but its storage has {bytes_left}"):
        gemm(**arguments)
