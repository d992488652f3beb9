"""What becomes of masks, of attention that is written out, and of flex_attention."""

import math

import pytest
import torch
import torch.nn.functional as F
from backend_checks import check, check_accurate, kernel_names, random
from torch.autograd import forward_ad
from torch.nn.attention import flex_attention as flex

import torch_tile

pytestmark = pytest.mark.usefixtures("fresh_dynamo")


def heads(device="cpu", dtype=torch.float32, queries=40, keys=40, key_heads=2, trains=False):
    shapes = [(2, 2, queries, 16), *[(2, key_heads, keys, 16)] * 2]
    return [(random(*shape, device=device, dtype=dtype) / 3).requires_grad_(trains) for shape in shapes]


def positions(q, k):
    return torch.arange(q.shape[2], device=q.device)[:, None], torch.arange(k.shape[2], device=q.device)


def segments(i):
    return (i[:, 0].diff(prepend=i[0] - 1) != 1).cumsum(0)


def square(q, value):
    return q.new_full((q.shape[2], q.shape[2]), value)


MASKS_WITHOUT_TENSORS = {
    "always true": lambda q, i, j: (i >= 0) & (j >= 0),
    "a window": lambda q, i, j: (j <= i) & (i - j < 9),
    "a triangle of ones": lambda q, i, j: square(q, 1).tril() != 0,
    "a triangle of infinities": lambda q, i, j: square(q, -math.inf).triu(1),
    "one segment": lambda q, i, j: (j <= i) & (segments(i)[:, None] == segments(i)),
    "stripes": lambda q, i, j: (i + j) % 3 != 1,
}


@pytest.mark.parametrize("name", MASKS_WITHOUT_TENSORS)
def test_a_mask_of_indices_is_never_stored(real_device, name):
    def fn(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, MASKS_WITHOUT_TENSORS[name](q, *positions(q, k)))

    assert kernel_names(check_accurate(fn, *heads(real_device, trains=True))) == ["attention", "attention_backward"]


def test_a_computed_mask_reads_tensors_in_both_passes(device):
    def fn(q, k, v, documents):
        i, j = positions(q, k)
        return F.scaled_dot_product_attention(
            q, k, v, (j <= i) & (documents[:, None, :, None] == documents[:, None, None])
        )

    documents = torch.arange(2 * 150, device=device).view(2, 150) // 70
    report = check_accurate(fn, *heads(device, torch.bfloat16, 150, 150, trains=True), documents)
    assert not any("aten.eq.Tensor" in kernel.ops for kernel in report.kernels)


def test_decoding_stops_at_the_last_key_that_a_given_mask_shows(device):
    q, k, v = heads(device, torch.bfloat16, 1, 2048, key_heads=1)
    keys = torch.arange(2048, device=device)
    mask = torch.stack([(keys < 300) & (keys != 5), keys < 0])[:, None, None]
    expected = F.scaled_dot_product_attention(*(x.double() for x in (q, k, v)), mask)
    v[:, :, 1024:] = math.nan

    def fn(q, k, v, mask):
        return [
            F.scaled_dot_product_attention(x, k.repeat_interleave(2, 1), v.repeat_interleave(2, 1), mask)
            for x in (q, -q)
        ]

    report = torch_tile.explain(fn, q, k, v, mask)
    torch.testing.assert_close(report.result[0], expected.bfloat16(), rtol=2e-2, atol=2e-3)
    assert len(kernel_names(report)) == 4


def in_place(q, k, v, hidden, bias):
    scores = q @ k.mT
    scores *= 0.25
    scores.masked_fill_(hidden, -math.inf)
    scores += bias
    return scores.softmax(3) @ v


WRITTEN = {
    "plain": lambda q, k, v, *_: torch.softmax(q @ k.transpose(2, 3) / 4, -1) @ v,
    "a bias": lambda q, k, v, _, bias: F.softmax((torch.matmul(q, k.mT) + bias) * 0.3, dim=-1).type(v.dtype) @ v,
    "a finite fill": lambda q, k, v, hidden, _: (q @ k.mT).masked_fill(hidden, -1e9).softmax(-1) @ v,
    "a mild fill": lambda q, k, v, hidden, _: torch.where(hidden[0], q[1] @ k[0, 0].mT, 0.5).softmax(-1) @ v[0],
    "a cap": lambda q, k, v, *_: (torch.tanh(q @ k.mT / 4 / 3) * 3).softmax(-1) @ v,
    "einsum": lambda q, k, v, *_: torch.einsum("bhij,bhjd->bhid", torch.einsum("bhid,bhjd->bhij", q, k).softmax(-1), v),
    "bmm": lambda q, k, v, *_: F.dropout(q[0].bmm(k[0].mT).softmax(2), 0.5, False).bmm(v[1]),
}


def masks(device, dtype):
    """The second query sees no key."""
    hidden = torch.rand(2, 1, 40, 56, device=device) < 0.3
    hidden[:, :, 1] = True
    return hidden, random(2, 40, 56, device=device, dtype=dtype)


@pytest.mark.parametrize("name", WRITTEN)
def test_written_attention_and_its_gradients(real_device, name):
    args = *heads(real_device, keys=56, trains=True), *masks(real_device, torch.float32)
    names = kernel_names(check_accurate(WRITTEN[name], *args))
    assert {"attention", "attention_backward"} <= set(names)
    assert not any("gemm" in each for each in names)


def test_written_attention_gives_nan_to_a_query_that_sees_nothing(device):
    report = check_accurate(in_place, *heads(device, torch.bfloat16, keys=56), *masks(device, torch.bfloat16))
    assert report.result[0][:, :, 1].isnan().all()
    assert "attention" in kernel_names(report)


@pytest.mark.parametrize("fill", [-1e4, torch.finfo(torch.bfloat16).min])
def test_a_finite_fill_competes_with_the_other_scores(device, fill):
    def fn(q, k, v, hidden):
        return (q @ k.mT).float().masked_fill(hidden, fill).softmax(-1).to(v.dtype) @ v

    q, k, v = heads(device, torch.bfloat16, keys=56)
    q[0, 0], k[0, 0] = -40, 40
    args = [each.requires_grad_() for each in (q, k, v)]
    hidden, _ = masks(device, torch.bfloat16)
    compiled = torch.compile(fn, backend="tile")
    report = torch_tile._explain.record(lambda: compiled(*args, hidden))
    assert "attention" in kernel_names(report)
    exact = fn(*(each.float() for each in args), hidden)
    for ours, truth in zip(
        *([y, *torch.autograd.grad(y, args, q.sign())] for y in (report.result, exact)), strict=True
    ):
        assert (ours - truth).norm() <= 0.03 * truth.norm()


@pytest.mark.parametrize("fill", [-math.inf, -1e9])
def test_written_dropout_drops_its_share(fill):
    q, k, _ = heads()
    report = torch_tile.explain(
        lambda v: F.dropout((q @ k.mT * 1e-9).masked_fill(q[..., :1] > 99, fill).softmax(-1), 0.25) @ v,
        torch.eye(40).expand(2, 2, -1, -1),
    )
    assert "attention" in kernel_names(report)
    assert 0.2 < (report.result == 0).float().mean() < 0.3
    torch.testing.assert_close(report.result.max(), torch.tensor(1 / 30))


def changes_its_queries(q, k, v):
    scores = q @ k.mT
    q.zero_()
    return scores.softmax(-1) @ v


NOT_ATTENTION = {
    "its weights are returned": lambda q, k, v: ((weights := (q @ k.mT).softmax(-1)) @ v, weights),
    "another dimension": lambda q, k, v: (q @ k.mT).softmax(-2) @ v,
    "a fill and then a bias": lambda q, k, v: (
        ((q @ k.mT).masked_fill(q[..., :1] > 0, -1) + k[..., :1].mT).softmax(-1) @ v
    ),
    "weights on the right": lambda q, k, v: v.mT @ (q @ k.mT).softmax(-1),
    "its queries change": changes_its_queries,
}


@pytest.mark.parametrize("name", NOT_ATTENTION)
def test_what_only_looks_like_attention(name):
    assert "attention" not in kernel_names(check(NOT_ATTENTION[name], heads))


def test_forward_mode_keeps_pytorchs_operators():
    def fn(q, k, v):
        with forward_ad.dual_level():
            out = (forward_ad.make_dual(q, k) @ k.mT).softmax(-1) @ v
            return forward_ad.unpack_dual(F.cross_entropy(out[0, 0, :4], torch.arange(4))).tangent

    check(fn, heads)


@pytest.fixture
def flex_trains_anywhere(monkeypatch):
    monkeypatch.setattr(flex, "_validate_device", lambda *_: None)


def dense(q, k, v, score_mod, mask_mod):
    """flex_attention for one head of keys, with the logarithm of the denominator."""
    index = [torch.arange(2, device=q.device).view(shape) for shape in [(2, 1, 1, 1), (2, 1, 1)]] + [*positions(q, k)]
    scores = score_mod((q @ k.mT).to(torch.promote_types(q.dtype, torch.float32)) / 4, *index)
    scores = scores.masked_fill(~mask_mod(*index), -math.inf)
    return scores.softmax(-1).to(v.dtype) @ v, scores.logsumexp(-1)


@pytest.mark.usefixtures("flex_trains_anywhere")
@pytest.mark.parametrize("trains_table", [False, True])
def test_flex_attention(device, trains_table):
    documents = torch.arange(150, device=device) // 70

    def mask_mod(b, h, i, j):
        return (j <= i + b) & (documents[i] == documents[j])

    blocks = flex.create_block_mask(mask_mod, 2, None, 150, 150, device=device)

    def fn(q, k, v, table):
        def score_mod(score, b, h, i, j):
            return torch.tanh(score) * 2 + table[h, (i - j).abs() // 16]

        if not torch.compiler.is_compiling():
            return dense(q, k, v, score_mod, mask_mod)
        out, aux = flex.flex_attention(
            q, k, v, score_mod, blocks, enable_gqa=True, return_aux=flex.AuxRequest(lse=True)
        )
        return out, aux.lse

    table = random(2, 10, device=device).requires_grad_(trains_table)
    names = kernel_names(check_accurate(fn, *heads(device, torch.bfloat16, 150, 150, 1, trains=True), table))
    assert {"attention", "attention_backward"} <= set(names)
    assert trains_table or not any("gemm" in each for each in names)


@pytest.mark.parametrize("queries", [1, 40])
def test_flex_attention_at_any_length(real_device, queries):
    def fn(q, k, v):
        return flex.flex_attention(q, k, v, lambda score, b, h, i, j: score + (j - i) / (h + 8))

    compiled = torch.compile(fn, backend="tile", fullgraph=True)
    for keys in (40, 24, 131):
        args = heads(real_device, queries=queries, keys=keys)
        report = torch_tile._explain.record(lambda args=args: compiled(*args))
        assert (kernel_names(report), report.fallbacks) == (["attention"], {})
        expected, _ = dense(*args, lambda score, b, h, i, j: score + (j - i) / (h + 8), lambda b, h, i, j: j >= 0)
        torch.testing.assert_close(report.result, expected)


@pytest.mark.usefixtures("flex_trains_anywhere")
def test_flex_attention_captures_sizes_and_shares_keys_between_batches():
    blocks = flex.create_block_mask(lambda b, h, i, j: j <= i, 2, None, 40, 40, device="cpu")

    def fn(q, k, v):
        def score_mod(score, b, h, i, j):
            return score + (j - i) / q.shape[2]

        if not torch.compiler.is_compiling():
            return dense(q, k[:1], v[:1], score_mod, blocks.mask_mod)[0]
        return flex.flex_attention(q, k[:1], v[:1], score_mod, blocks)

    with torch._dynamo.config.patch(assume_static_by_default=False):
        check_accurate(fn, *heads(trains=True))
