"""torch.ops.tile.attention against its definition in float64. Every check includes the gradients."""

import re

import pytest
import torch
import torch.nn.functional as F
from attention_reference import DTYPES, check_against, check_attention, check_attention_over_draws, plain_attention, qkv
from torch.nn.attention import SDPBackend, sdpa_kernel

from torch_tile import _testing

attention = torch.ops.tile.attention


def without_lse(function):
    return lambda *inputs, **options: (out := function(*inputs, **options), out.new_zeros(1, dtype=torch.float32))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_plain_attention(device, dtype):
    check_attention(*qkv(device, dtype, queries=150, keys=140))


@pytest.mark.parametrize(("queries", "keys"), [(1, 1), (1, 300), (3, 129), (128, 128), (129, 1), (257, 263)])
def test_causal_attention_of_any_length(device, queries, keys):
    check_attention(*qkv(device, batch=(1,), key_heads=1, queries=queries, keys=keys), None, 0.0, True, None, True)


@pytest.mark.parametrize(("width", "values"), [(20, 3), (72, 128), (256, 256), (512, 512)])
def test_any_head_size(device, width, values):
    check_attention(*qkv(device, torch.bfloat16, batch=(1,), heads=1, width=width, values=values))


@pytest.mark.parametrize(("queries", "keys"), [(200, 330), (330, 200), (2, 330)])
def test_windows_from_the_bottom_right(device, queries, keys):
    inputs = qkv(device, batch=(1,), heads=1, queries=queries, keys=keys)
    check_attention(*inputs, window=(70, 9), bottom_right=True)


@pytest.mark.parametrize("window", [(0, 0), (5, -1), (-1, 5), (2**40, 2**40)], ids=str)
def test_each_side_of_a_window(real_device, window):
    check_attention(*qkv(real_device), window=window)


def test_every_variant_at_once(device):
    inputs = qkv(device, heads=4, key_heads=2)
    check_attention(
        *inputs,
        torch.randn(4, 70, 90).to(inputs[0]),
        is_causal=True,
        enable_gqa=True,
        window=(30, -1),
        bottom_right=True,
        softcap=2.0,
        alibi_slopes=torch.rand(2, 4, device=device) / 8,
        sinks=torch.randn(4).to(inputs[0]),
    )


@pytest.mark.parametrize(("dtype", "softcap"), [(torch.float16, 200.0), (torch.float16, 5e3), (torch.float32, 1.5)])
def test_soft_cap(real_device, dtype, softcap):
    check_attention(*qkv(real_device, dtype), softcap=softcap)


def test_scores_that_reach_the_soft_cap(device):
    q, k, v = qkv(device)
    check_attention(q * 16, k, v, softcap=30.0)


def test_alibi_and_sinks(real_device):
    slopes, sinks = torch.tensor([0.5, 0.01], device=real_device), torch.tensor([4, -torch.inf], device=real_device)
    check_attention(*qkv(real_device, torch.float32), alibi_slopes=slopes, sinks=sinks)


@pytest.mark.parametrize("scale", [0.0, -0.3, 1e-50])
def test_any_scale(real_device, scale):
    check_attention(*qkv(real_device, torch.float32), is_causal=True, scale=scale)


def test_large_float32_scores_are_as_accurate_as_in_pytorchs_fused_kernel(real_device):
    # Both rebuild the weights from a rounded log-sum-exp, which the plain definition does not.
    inputs = qkv(real_device, torch.float32)
    check_against(without_lse(attention), without_lse(F.scaled_dot_product_attention), inputs, {"scale": 30.0}, True)


def test_scores_that_would_overflow(device):
    q, k, v = qkv(device, torch.bfloat16)
    check_attention(q * 64, k, v)
    check_attention(q.abs() * 8, -k.abs() * 8, v)


def test_boolean_mask_with_rows_that_see_nothing(device):
    mask = torch.rand(2, 1, 200, 300, device=device) < 0.7
    mask[0, :, :, 128:256] = False
    mask[0, :, :, :128] = True
    mask[1, :, 60:] = False
    out, *_ = check_attention(*qkv(device, queries=200, keys=300), mask)
    assert (out[1, :, 60:] == 0).all()


def test_a_mask_of_keys_alone_skips_tiles_anywhere(device):
    mask = torch.rand(3, 1, 1, 2200, device=device) < 0.7
    mask[0, ..., :128] = True
    mask[0, ..., 128:2100] = False
    mask[1, ..., 200:] = False
    mask[2] = False
    check_attention(*qkv(device, batch=(3,), heads=1, queries=20, keys=2200), mask)


@pytest.mark.parametrize("dtype", [torch.bool, torch.float16], ids=str)
def test_long_aligned_mask(device, dtype):
    mask = (torch.randn(1, 1, 256, 144) * 2).floor().to(device, dtype)
    check_attention(*qkv(device, batch=(1,), heads=1, queries=256, keys=144), mask)


@pytest.mark.parametrize("shape", [(), (90,), (70, 1), (2, 70, 90), (2, 1, 1, 90), (2, 2, 70, 90)], ids=str)
def test_additive_masks_broadcast_and_have_gradients(real_device, shape):
    def draw():
        mask = torch.randn(shape, device=real_device)
        return *qkv(real_device, torch.float32), mask.masked_fill(mask > 1, -torch.inf)

    check_attention_over_draws(draw)


def test_masks_with_any_strides(real_device):
    inputs = qkv(real_device)
    check_attention(*inputs, torch.randn(91, 70, device=real_device)[1:].t())
    check_attention(*inputs, torch.randn(90, device=real_device).expand(2, 2, 70, 90))
    check_attention(*inputs, (torch.rand(2, 1, 1, 180, device=real_device) < 0.5)[..., ::2].expand(2, 2, 70, 90))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_a_row_of_the_lowest_number_gives_the_mean(device, dtype):
    mask = torch.zeros(70, 200, dtype=dtype, device=device)
    mask[:, :150] = mask[5] = torch.finfo(dtype).min
    mask[9, :150] = -1e9
    q, k, v = qkv(device, dtype, keys=200)

    plain = without_lse(lambda *inputs: plain_attention(*inputs)[0])
    out, *_ = check_against(without_lse(attention), plain, (q, k, v, mask), {}, gradients=True)
    torch.testing.assert_close(out[:, :, 5], v.mean(2))


def test_nan_reaches_only_the_rows_that_see_it(device):
    q, k, v = qkv(device, batch=(1,), heads=1)
    q[..., 3, 0] = k[..., 60, 0] = torch.nan
    rows = attention(q, k, v, is_causal=True).isnan().any(-1).flatten()
    assert rows.nonzero().flatten().tolist() == [3, *range(60, 70)]


@pytest.mark.parametrize(
    ("shapes", "enable_gqa"),
    [
        (((5, 32), (7, 32), (7, 32)), False),
        (((3, 5, 32), (7, 32), (3, 7, 32)), False),
        (((1, 1, 5, 32), (2, 3, 7, 32), (1, 3, 7, 32)), False),
        (((2, 3, 5, 32), (2, 1, 7, 32), (3, 7, 32)), False),
        (((2, 3, 2, 5, 32), (2, 1, 2, 7, 32), (1, 3, 1, 7, 32)), False),
        (((2, 12, 5, 32), (2, 2, 7, 32), (2, 3, 7, 32)), True),
        (((6, 5, 32), (2, 7, 32), (1, 7, 32)), True),
        (((2, 1, 2, 4, 5, 32), (2, 1, 2, 2, 7, 32), (2, 1, 2, 2, 7, 32)), True),
    ],
    ids=str,
)
def test_ranks_and_broadcasting_mean_what_they_do_in_pytorch(real_device, shapes, enable_gqa):
    def draw():
        mask = torch.randn(*shapes[0][:-1], 7, device=real_device)[:1]
        return *(torch.randn(shape, device=real_device) for shape in shapes), mask

    check_attention_over_draws(draw, enable_gqa=enable_gqa)
    inputs = draw()
    with sdpa_kernel(SDPBackend.MATH):
        expected = F.scaled_dot_product_attention(*inputs, enable_gqa=enable_gqa)
    torch.testing.assert_close(attention(*inputs, enable_gqa=enable_gqa), expected)


def test_long_float32_sums_are_as_accurate_as_in_eager(device):
    check_attention(*qkv(device, torch.float32, queries=1, keys=70, width=512))


def test_any_strides(device):
    q, k, v = qkv(device)
    fused = torch.randn(2, 70, 3, 2, 32).to(q).permute(2, 0, 3, 1, 4)
    out, _, grad_q, *_ = check_attention(*fused)
    assert out.transpose(1, 2).is_contiguous()
    assert grad_q.transpose(1, 2).is_contiguous()
    shifted = torch.randn(q.numel() + 1).to(q)[1:].view_as(q)
    check_attention(shifted, k.mT.contiguous().mT, v[:1, :1].expand_as(v))
    check_attention(q[:, :, :1].expand_as(q), k[..., :1].expand_as(k), torch._neg_view(v))


@pytest.mark.parametrize("empty", [{"batch": (0,)}, {"heads": 0}, {"queries": 0}, {"keys": 0}, {"width": 0}], ids=str)
def test_empty_sizes(real_device, empty):
    check_attention(*qkv(real_device, **empty))


def test_no_keys_or_no_width_still_gives_a_result(real_device):
    q, k, v = qkv(real_device)
    check_attention(q, k[:, :, :0], v[:, :, :0], sinks=torch.randn(2, device=real_device))
    check_attention(q[..., :0], k[..., :0], v)


@pytest.mark.parametrize("sizes", [{"batch": (66000,), "heads": 1}, {"batch": (1,), "heads": 66000}], ids=str)
def test_more_than_65535_sequences_or_heads(real_device, sizes):
    check_attention(*qkv(real_device, queries=2, keys=3, width=8, **sizes), gradients=real_device.type == "cuda")


def test_offsets_past_2_to_the_31(real_device):
    # Pages that are never touched cost the host nothing.
    memory = torch.empty(2**31 + 2**16, dtype=torch.float16, device=real_device)
    inputs = [memory.as_strided(x.shape, (2**31, *x.stride()[1:]), 2**13 * i) for i, x in enumerate(qkv(real_device))]
    mask = memory.as_strided((2, 1, 70, 90), (2**31, 0, 90, 1), 2**15)
    check_attention(*(x.normal_() for x in (*inputs, mask)))


def kept_weights(q, k, dropout_p, seed):
    """Which weights dropout keeps, read off an output whose values are the identity."""
    torch.manual_seed(seed)
    identity = torch.eye(k.size(-2)).to(k).expand(*k.shape[:-1], -1)
    return attention(torch.zeros_like(q), k, identity, dropout_p=dropout_p) > 0


def test_dropout_drops_the_same_weights_in_both_passes(device):
    q, k, v = qkv(device, keys=32, queries=150)
    kept = kept_weights(q, k, 0.3, seed=5)

    def ours(*inputs):
        torch.manual_seed(5)
        return torch.ops.tile.attention_with_lse(*inputs, dropout_p=0.3)

    check_against(ours, lambda *inputs: plain_attention(*inputs, dropout_p=0.3, kept=kept), (q, k, v), {}, True)


def test_dropout_is_random(real_device):
    q, k, v = qkv(real_device, queries=256, keys=256)
    kept = torch.stack([kept_weights(q, k, 0.25, seed) for seed in range(2)]).double()
    scores = (kept - 0.75) / (0.25 * 0.75) ** 0.5
    limit = 4 / (scores.numel() / 2) ** 0.5
    assert scores.mean().abs() < limit
    for dim in range(scores.dim()):
        assert (scores * scores.roll(1, dim)).mean().abs() < limit
    rows = scores[0, 0, 0]
    assert (rows @ rows.t() / 256).fill_diagonal_(0).abs().max() < 6 / 256**0.5
    assert not torch.equal(attention(q, k, v, dropout_p=0.25), attention(q, k, v, dropout_p=0.25))
    assert (attention(q, k, v, dropout_p=1.0) == 0).all()


@pytest.fixture
def deterministic():
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.mark.usefixtures("deterministic")
def test_deterministic_gradients(device):
    inputs = *qkv(device, heads=4, key_heads=2, keys=300), torch.randn(70, 300, device=device)
    runs = []
    for _ in range(2):
        torch.manual_seed(0)
        runs.append(check_attention(*inputs, enable_gqa=True))
    assert all(map(torch.equal, *runs))


def test_growing_lengths_do_not_recompile(real_device):
    def run(length):
        q, k, v = (x.requires_grad_() for x in qkv(real_device, queries=length, keys=length + 3))
        mask = torch.ones(2, 1, 1, length + 3, dtype=torch.bool, device=real_device)
        attention(q, k, v, mask, scale=1 / length, window=(length // 2, length)).sum().backward()

    run(70)
    counts = _testing.compile_counts()
    for length in (71, 77, 96, 125):
        run(length)
    assert _testing.compile_counts() == counts


def bad_calls():
    q, k, v = qkv("cpu", heads=4, key_heads=2, queries=5, keys=7, width=8)
    wide = torch.zeros(1, 513)
    yield (q, k, v), {}, "the sizes 4 and 2 do not broadcast. They must be equal, or one be 1; for heads in groups"
    yield (q[:, :3], k, v), {"enable_gqa": True}, "the 2 heads of k and the 2 of v must each divide the 3 of q"
    yield (q[0, 0, 0], k, v), {}, "each needs at least two dimensions"
    yield (k, k[..., :4], v), {}, "q and k must have the same last size"
    yield (k, k, v[:, :, :6]), {}, "k and v must have the same length"
    yield (k, k.float(), v), {}, "q is float16, k is float32 and v is float16"
    yield (k.double(),) * 3, {}, "q, k and v are float64, but must be float16, bfloat16 or float32"
    yield (wide,) * 3, {}, "a head's size may be at most 512"
    yield (k, k.to("meta"), v), {}, "q is on cpu and k is on meta"
    yield (k, k.to_sparse(), v), {}, "k has the layout Sparse"
    yield (k, None, v), {}, "k is None"
    for options, message in [
        ({"attn_mask": torch.ones(7, 7, dtype=torch.long)}, "attn_mask is int64, but must be bool, float32 or q's"),
        ({"attn_mask": torch.ones(3, 2, 2, 7, 7)}, "which does not broadcast to the scores' [2, 2, 7, 7]"),
        ({"dropout_p": 1.5}, "dropout_p is 1.5, but must be from 0 to 1"),
        ({"window": (3,)}, "window is [3], but must be (before, after)"),
        ({"window": (3, -2)}, "window is [3, -2]"),
        ({"softcap": 0.0}, "softcap is 0, but must be positive"),
        ({"sinks": torch.ones(3)}, "sinks is [3], but must have a value for each head"),
        ({"alibi_slopes": torch.ones(2, requires_grad=True)}, "alibi_slopes has no gradient"),
    ]:
        yield (k, k, v), options, message


def test_bad_arguments_are_explained():
    for inputs, options, message in bad_calls():
        with pytest.raises(RuntimeError, match=f"tile::attention: .*{re.escape(message)}"):
            attention(*inputs, **options)


@pytest.mark.parametrize("chip", ["sm_90a", "sm_80", "sm_120"])
def test_both_passes_assemble(chip):
    q = torch.empty(4, 16, 4096, 128, dtype=torch.bfloat16, device="meta", requires_grad=True)
    programs = _testing.plan_attention(lambda: attention(q, q, q, is_causal=True).sum().backward(), chip)
    forward, backward = (_testing.assemble(program, chip) for program in programs)
    assert all(binary.image.startswith(b"\x7fELF") for binary in (*forward, *backward))
    if chip == "sm_90a":
        for binary in (*forward, *backward):
            assert set(re.findall(r"(\d+) bytes spill", binary.log)) == {"0"}, binary.log
            assert "(C75" not in binary.log
        assert "cp.async.bulk.tensor" in forward[-1].assembly


def test_a_heads_slope_is_not_loaded_for_each_score():
    q = torch.empty(1, 2, 300, 64, dtype=torch.bfloat16, device="meta")
    (program,) = _testing.plan_attention(lambda: attention(q, q, q, alibi_slopes=q[0, :, 0, 0]), "sm_80")
    assert 1 <= len(re.findall(r"ld\.global\S*16 ", _testing.assemble(program, "sm_80")[-1].assembly)) <= 2
