"""Attention for few queries: through the usual operators, from a paged cache, and latent."""

import pytest
import torch
from attention_reference import DTYPES, check_attention, check_varlen_attention, plain_attention, qkv
from gemm_reference import assert_accurate

import torch_tile
from torch_tile import _testing

ops = torch.ops.tile
FP8 = torch.float8_e4m3fn


class Paged:
    """Sequences of the given lengths in shuffled pages. All else in the cache is NaN, and the table's rest is -1."""

    def __init__(self, device, lengths, page=16, tokens=1, heads=(4, 2), widths=(32, 32), dtype=torch.float16, **more):
        columns = more.get("columns") or -(-(max(lengths) + tokens) // page)
        pages = len(lengths) * columns + 1
        self.q = torch.randn(len(lengths), tokens, heads[0], widths[0]).to(device, dtype)
        self.fresh = [torch.randn(len(lengths), tokens, heads[1], width).to(device, dtype) for width in widths]
        self.lengths = torch.tensor(lengths, dtype=torch.int32, device=device)
        table = torch.randperm(pages)[1:].view(len(lengths), columns).int()
        caches = [torch.full((pages, page, heads[1], width), torch.nan) for width in widths]
        for row, length in zip(table, lengths, strict=True):
            row[-(-(length + tokens) // page) :] = -1
            at = torch.arange(length)
            for cache in caches:
                cache[row[at // page], at % page] = torch.randn(length, *cache.shape[2:])
        self.table = table.to(device)
        self.caches = [cache.to(device, more.get("stored", dtype)) for cache in caches]

    @property
    def arguments(self):
        return self.q, *self.caches, self.table, self.lengths

    def places(self, sequence, begin, end):
        at = torch.arange(begin, end, device=self.q.device)
        return self.table[sequence, at // self.caches[0].size(1)].long(), at % self.caches[0].size(1)

    def appended(self, scales):
        """The caches as they should be afterwards, in float32."""
        caches = [cache.float().clone() for cache in self.caches]
        for cache, fresh, scale in zip(caches, self.fresh, scales, strict=True):
            largest = torch.finfo(self.caches[0].dtype).max
            stored = (fresh.float() / scale).clamp(-largest, largest).to(self.caches[0].dtype).float()
            for i, length in enumerate(self.lengths.tolist()):
                cache[self.places(i, length, length + self.q.size(1))] = stored[i]
        return caches

    def plain(self, caches, lengths, dtype, value_size=None, alibi_slopes=None, **options):
        results = []
        for i, length in enumerate(lengths):
            rows = [cache[self.places(i, 0, length)].nan_to_num().transpose(0, 1).to(dtype) for cache in caches]
            slopes = None if alibi_slopes is None else alibi_slopes.expand(len(lengths), -1)[i]
            inputs = self.q[i].transpose(0, 1).to(dtype), rows[0], rows[-1][..., :value_size]
            results.append(plain_attention(*inputs, enable_gqa=True, bottom_right=True, alibi_slopes=slopes, **options))
        outs, lses = zip(*results, strict=True)
        return torch.stack(outs).transpose(1, 2), torch.stack(lses)

    def check(self, append=False, is_causal=True, **options):
        is_latent = len(self.caches) == 1
        names = ["kv_scale"] if is_latent else ["k_scale", "v_scale"]
        scales = [options[name][..., None] if name in options else 1 for name in names]
        expected = self.appended(scales) if append else [cache.float().clone() for cache in self.caches]
        op = ops.mla_decode_with_lse if is_latent else ops.paged_attention_with_lse
        actual = op(*self.arguments, *(self.fresh if append else ()), is_causal=is_causal, **options)
        torch.testing.assert_close([cache.float() for cache in self.caches], expected, rtol=0, atol=0, equal_nan=True)

        scaled = [cache.double() * scale for cache, scale in zip(expected, scales, strict=True)]
        lengths = (self.lengths + append * self.q.size(1)).tolist()
        rest = {name: value for name, value in options.items() if name not in names}
        plain = (self.plain(scaled, lengths, x, is_causal=is_causal, **rest) for x in (self.q.dtype, torch.float64))
        for results in zip(actual, *plain, strict=True):
            assert_accurate(*(x.masked_fill(x == -torch.inf, -1) for x in results))
        return actual[0]


def kernel_names(program):
    return [line.split('"')[1] for line in program.splitlines() if line.startswith("kernel")]


@pytest.mark.parametrize("dtype", DTYPES)
def test_short_queries_over_long_keys(device, dtype):
    inputs = qkv(device, dtype, (1,), heads=6, key_heads=2, queries=1, keys=1100, width=40, values=24)
    check_attention(*inputs, gradients=False, enable_gqa=True)


def test_short_queries_take_the_decode_kernel():
    def kernels(queries):
        inputs = qkv("meta", queries=queries)
        return kernel_names(_testing.plan_attention(lambda: ops.attention(*inputs), "sm_90a")[0])

    assert kernels(16) == ["attention_decode_f16_32", "attention_merge_pieces"]
    assert kernels(17) == ["attention_f16_32"]


def test_short_queries_with_every_option(device):
    q, k, v = qkv(device, batch=(1,), heads=14, key_heads=2, queries=11, keys=1030)
    options = {"alibi_slopes": torch.rand(14, device=device) / 100, "sinks": torch.randn(14, device=device) + 5}
    options |= {"is_causal": True, "bottom_right": True, "window": (600, -1), "softcap": 3.0, "enable_gqa": True}
    mask = torch.rand(14, 11, 1030, device=device) < 0.5
    mask[3] = False
    check_attention(q, k, v, mask, gradients=False, **options)


def test_pieces_that_see_nothing_weigh_nothing(device):
    q, k, v = qkv(device, batch=(1,), heads=1, queries=3, keys=1100)
    mask = torch.zeros(3, 1100, device=device)
    mask[0] = -torch.inf
    mask[1, :1000] = -torch.inf
    mask[2] = torch.finfo(torch.float32).min
    out, lse = ops.attention_with_lse(q, k, v, mask)
    assert not out[0, 0, 0].any() and lse[0, 0, 0] == -torch.inf
    torch.testing.assert_close(out[:, :, 1:2], ops.attention(q[:, :, 1:2], k[:, :, 1000:], v[:, :, 1000:]))
    torch.testing.assert_close(out[:, :, 2], v.mean(2), rtol=1e-2, atol=1e-3)


def test_gradients_of_short_queries(real_device):
    q, k, v = qkv(real_device, torch.float32, (1,), heads=2, key_heads=1, queries=3, keys=1100)
    check_attention(q, k, v, torch.randn(3, 1100, device=real_device), enable_gqa=True)


def test_dropout_of_short_queries_is_that_of_long_ones(device):
    q, k, v = qkv(device, batch=(1,), heads=2, key_heads=1, queries=20, keys=300)
    outs = []
    for queries in (5, 20):
        torch.manual_seed(1)
        outs.append(ops.attention(q[:, :, :queries], k, v, dropout_p=0.5, enable_gqa=True)[:, :, :5])
    torch.testing.assert_close(*outs, rtol=1e-2, atol=1e-3)


def test_short_packed_queries(device):
    offsets = [torch.tensor(x, device=device) for x in ([0, 1, 1, 5, 7], [0, 600, 610, 610, 640])]
    q, k, v = (torch.randn(*size, 32).to(device, torch.float16) for size in ((7, 4), (640, 2), (640, 2)))
    check_varlen_attention(q, k, v, *offsets, 4, 600, gradients=False, is_causal=True, bottom_right=True)


@pytest.mark.parametrize("page", [1, 7, 16, 24, 256])
def test_page_sizes(device, page):
    Paged(device, [0, 1, 16, 83, 530], page).check()


@pytest.mark.parametrize("dtype", DTYPES)
def test_appending_several_tokens(device, dtype):
    Paged(device, [0, 14, 300], tokens=5, heads=(18, 9), widths=(40, 24), dtype=dtype).check(append=True)


def test_more_tokens_than_a_tile_has_rows(device):
    Paged(device, [2, 270], tokens=37).check(append=True)


def test_tokens_that_see_nothing_give_zeros(device):
    assert not Paged(device, [2, 70], tokens=4).check()[0, :2].any()


def test_not_causal(real_device):
    Paged(real_device, [2, 70], tokens=4).check(is_causal=False, scale=-0.3)


@pytest.mark.parametrize("page", [3, 16])
def test_options(device, page):
    paged = Paged(device, [5, 421], page, tokens=3)
    # Pages that have left the window may have been given away.
    paged.caches[1][paged.places(1, 0, 96)] = torch.nan
    paged.table[1, : 48 // page] = 10**6 if page == 3 else -1
    paged.places = lambda i, *span, places=paged.places: tuple(
        x.clamp(0, len(paged.caches[0]) - 1) for x in places(i, *span)
    )
    slopes, sinks = torch.rand(2, 4, device=device) / 10, torch.randn(4, device=device)
    paged.check(append=True, window=(310, -1), softcap=2.0, alibi_slopes=slopes, sinks=sinks)


@pytest.mark.parametrize(("stored", "page"), [(FP8, 16), (torch.float8_e5m2, 5)])
def test_fp8_cache(device, stored, page):
    paged = Paged(device, [9, 290], page, tokens=2, dtype=torch.bfloat16, stored=stored)
    paged.fresh[1][0, 0, 0, 0] = 1e6 if stored == FP8 else 1
    k_scale, v_scale = torch.tensor([0.7, 1.9], device=device), torch.tensor(0.3, device=device)
    paged.check(append=True, k_scale=k_scale, v_scale=v_scale)


@pytest.mark.parametrize(("widths", "dtype"), [((128, 128), torch.bfloat16), ((512, 512), torch.float32)])
def test_wide_heads(device, widths, dtype):
    Paged(device, [70], heads=(2, 1), widths=widths, dtype=dtype).check()


@pytest.mark.parametrize(("heads", "tokens"), [(16, 1), (20, 2)])
def test_latent_attention(device, heads, tokens):
    paged = Paged(device, [30, 260], 64, tokens, (heads, 1), (576,), torch.bfloat16)
    assert paged.check(append=True, value_size=512).shape == (2, tokens, heads, 512)


def test_latent_attention_in_other_sizes(device):
    paged = Paged(device, [100], heads=(3, 1), widths=(96,), stored=FP8)
    paged.check(value_size=64, kv_scale=torch.tensor(0.5, device=device))


def test_any_strides(real_device):
    paged = Paged(real_device, [20, 300], tokens=2)
    both = torch.stack(paged.caches, 1).transpose(2, 3).contiguous().transpose(2, 3)
    paged.caches = list(both.unbind(1))
    paged.q, paged.table = (x.mT.contiguous().mT for x in (paged.q, paged.table.long()))
    paged.fresh[0] = torch.cat([paged.fresh[0]] * 2, -1)[..., 1:33]
    paged.lengths = paged.lengths.long().repeat_interleave(2)[::2]
    paged.check(append=True)


def test_one_long_sequence_among_many_is_right_and_repeats(real_device):
    paged = Paged(real_device, [3000, *range(20)], 64, heads=(2, 1))
    assert torch.equal(paged.check(), paged.check())


def test_more_sequences_than_a_grid_has_rows(real_device):
    count = 66000
    v = torch.randn(count, 1, 1, 8, device=real_device)
    table = torch.arange(count, device=real_device)[:, None]
    out = ops.paged_attention(v, v.new_empty(v.shape), v.new_empty(v.shape), table, table[:, 0] * 0, v, v)
    torch.testing.assert_close(out, v)


def test_pages_past_two_to_the_31_elements(real_device):
    paged = Paged(real_device, [40], dtype=torch.bfloat16, stored=FP8)
    expected = paged.check()
    far = 2**31 // paged.caches[0][0].numel()
    storage = torch.empty(far + 2 * len(paged.caches[0]), 16, 2, 32, dtype=FP8, device=real_device)
    storage[far:] = torch.cat(paged.caches)
    caches = storage[: -len(paged.caches[0])], storage[len(paged.caches[0]) :]
    assert torch.equal(ops.paged_attention(paged.q, *caches, paged.table + far, paged.lengths), expected)


def test_empty_queries(real_device):
    paged = Paged(real_device, [5])
    out, lse = ops.paged_attention_with_lse(paged.q[:, :0], *paged.arguments[1:])
    assert (out.shape, lse.shape) == ((1, 0, 4, 32), (1, 4, 0))


def test_growing_does_not_recompile(real_device):
    def decode(lengths):
        Paged(real_device, lengths).check(append=True)
        inputs = qkv(real_device, batch=(len(lengths),), queries=1, keys=lengths[0])
        check_attention(*inputs, gradients=False)

    decode([1])
    counts = _testing.compile_counts()
    for lengths in ([2], [17, 3], [2100]):
        decode(lengths)
    assert _testing.compile_counts() == counts


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_cuda_graph_follows_the_lengths():
    paged = Paged("cuda", [900, 900])
    ops.paged_attention(*paged.arguments)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = ops.paged_attention(*paged.arguments)
    for lengths in ([0, 900], [513, 7]):
        paged.lengths.copy_(torch.tensor(lengths))
        graph.replay()
        assert torch.equal(out, paged.check())


@pytest.mark.parametrize("chip", [None, "sm_90a"])
@pytest.mark.parametrize(
    ("name", "at", "value", "message"),
    [
        ("lengths", 1, -1, "cache_seqlens gives sequence 1 a length of -1, but block_table has room for 0 to 47"),
        ("lengths", 1, 48, "a length of 48, but block_table has room for 0 to 47 tokens beside the 1 new ones"),
        ("lengths", 1, 2**32 + 3, "a length of 4294967299"),
        ("table", (1, 2), 7, r"block_table\[1, 2\] is 7, but the cache has 7 pages"),
        ("table", (0, 0), -1, r"block_table\[0, 0\] is -1"),
        ("table", (1, 0), 2**32, r"block_table\[1, 0\] is 4294967296"),
    ],
)
def test_bad_indices_are_reported(chip, name, at, value, message):
    paged = Paged("cpu", [3, 32])
    setattr(paged, name, getattr(paged, name).long())
    getattr(paged, name)[at] = value
    with pytest.raises(RuntimeError, match=message), torch_tile.simulate(chip) if chip else torch.no_grad():
        ops.paged_attention(*paged.arguments, *paged.fresh)


def test_bad_scales_are_reported():
    paged = Paged("cpu", [3], stored=FP8)
    with pytest.raises(RuntimeError, match=r"v_scale is -2\S* for head 1, but must be positive and finite"):
        ops.paged_attention(*paged.arguments, v_scale=torch.tensor([1.0, -2.0]))


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("q", lambda x: x[0], r"q is \[1, 4, 32\], but must be \(batch, tokens, heads, head size\)"),
        ("q", lambda x: x.double(), "q is float64, but must be float16"),
        ("q", lambda x: x[:, :, :3], "the 2 heads of k_cache must divide the 3 of q"),
        ("q", lambda x: x[..., :8], "must have the same last size"),
        ("k_cache", lambda x: x.float(), r"k_cache is float32, but must have q's dtype \(float16\) or be an 8-bit"),
        ("k_cache", lambda x: x[:0], r"k_cache is \[0, 16, 2, 32\], but must be .* not empty"),
        ("k_cache", lambda x: x.mT.contiguous().mT, "k_cache is .* each head's row must be contiguous"),
        ("k_cache", lambda x: x[:1].expand_as(x), "more than one element of the written-to tensor"),
        ("v_cache", lambda x: x[1:], "may differ only in their last size"),
        ("v_cache", lambda x: x.to(FP8), "must have one dtype"),
        ("block_table", lambda x: x.float(), "block_table is float32, but must be int32 or int64"),
        ("block_table", lambda x: x[:1], "a row of pages for each of q's 2 sequences"),
        ("block_table", lambda x: x[:, :0], "needs at least one column"),
        ("cache_seqlens", lambda x: x[:1], "a length for each of q's 2 sequences"),
        ("cache_seqlens", lambda x: x.to("meta"), "q is on cpu and cache_seqlens is on meta"),
        ("k", lambda x: None, "pass both k and v, or neither"),
        ("v", lambda x: x[:, :, :1], r"v is float16 \[2, 1, 1, 32\], but must be float16 \[2, 1, 2, 32\]"),
        ("k_scale", lambda x: torch.ones(()), "k_scale is for a cache of 8-bit floats, but k_cache is float16"),
        ("window", lambda x: (1,), r"window is \[1\], but must be \(before, after\)"),
    ],
)
def test_bad_arguments(name, change, message):
    paged = Paged("cpu", [3, 20])
    names = ["q", "k_cache", "v_cache", "block_table", "cache_seqlens", "k", "v"]
    arguments = dict(zip(names, [*paged.arguments, *paged.fresh], strict=True))
    with pytest.raises(RuntimeError, match=message):
        ops.paged_attention(**arguments | {name: change(arguments.get(name))})


def test_bad_latent_sizes():
    with pytest.raises(RuntimeError, match="value_size is 512, but must be a multiple of 8 up to the keys' size of 64"):
        ops.mla_decode(*Paged("cpu", [3], widths=(64,)).arguments)
    with pytest.raises(NotImplementedError, match="may be at most 576 and 512"):
        ops.mla_decode(*Paged("cpu", [3], widths=(640,)).arguments)


def test_there_is_no_gradient():
    paged = Paged("cpu", [3])
    out = ops.paged_attention(paged.q.requires_grad_(), *paged.arguments[1:])
    with pytest.raises(RuntimeError, match="derivative for tile::paged_attention is not implemented"):
        out.sum().backward()


def test_only_appending_counts_as_a_change():
    paged = Paged("cpu", [3])
    before = paged.caches[1]._version
    ops.paged_attention(*paged.arguments)
    assert paged.caches[1]._version == before
    ops.paged_attention(*paged.arguments, *paged.fresh)
    assert paged.caches[1]._version > before


def test_opcheck(real_device):
    for op, widths, options in [
        (ops.paged_attention, (32, 32), {}),
        (ops.mla_decode_with_lse, (32,), {"value_size": 16}),
    ]:
        paged = Paged(real_device, [3, 20], widths=widths)
        paged.caches = [cache.nan_to_num() for cache in paged.caches]
        torch.library.opcheck(op.default, (*paged.arguments, *paged.fresh), options)


@pytest.mark.parametrize("how", ["export", "inductor"])
def test_compiled_steps_append(real_device, fresh_dynamo, how):
    class Step(torch.nn.Module):
        def forward(self, *arguments):
            return ops.paged_attention(*arguments)

    paged = Paged(real_device, [3, 20])
    arguments = [x.clone() for x in (*paged.arguments, *paged.fresh)]
    if how == "export":
        step = torch.export.export(Step(), tuple(x.clone() for x in arguments)).run_decompositions().module()
    else:
        step = torch.compile(Step(), backend=how, fullgraph=True, dynamic=True)
    assert torch.equal(step(*arguments), paged.check(append=True))
    torch.testing.assert_close(arguments[1:3], paged.caches, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(("page", "loads"), [(16, "cp.async.bulk.tensor"), (7, "cp.async.cg")])
def test_pages_stream_in_ahead_of_their_use(page, loads):
    paged = Paged("cpu", [3], page, widths=(128, 128))
    arguments = [x.to("meta") for x in paged.arguments]
    (program,) = _testing.plan_attention(lambda: ops.paged_attention(*arguments), "sm_90a")
    _, attend, _ = _testing.assemble(program, "sm_90a")
    assert loads in attend.assembly
    assert " 0 bytes spill stores" in attend.log
