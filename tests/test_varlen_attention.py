"""torch.ops.tile.varlen_attention against attention on each sequence, gradients included."""

import itertools
import re

import pytest
import torch
from attention_reference import check_varlen_attention

from torch_tile import _testing

varlen_attention = torch.ops.tile.varlen_attention


def packed(device, queries, keys, dtype=torch.float16, heads=2, key_heads=1, width=32, before=0, after=0):
    """The positional arguments. `before` and `after` count rows that belong to no sequence."""

    def rows(lengths, heads):
        return torch.randn(before + sum(lengths) + after, heads, width).to(device, dtype)

    offsets = (
        torch.tensor([*itertools.accumulate(x, initial=before)]).to(device, torch.int32) for x in (queries, keys)
    )
    tensors = rows(queries, heads), rows(keys, key_heads), rows(keys, key_heads)
    return [*tensors, *offsets, max(queries, default=0), max(keys, default=0)]


def test_sequences_of_different_lengths(device):
    lengths = [3, 150, 0, 64, 1]
    check_varlen_attention(*packed(device, lengths, lengths, torch.bfloat16), is_causal=True)


def test_variants_count_from_each_sequences_own_ends(device):
    check_varlen_attention(
        *packed(device, [5, 0, 140, 9], [150, 7, 40, 0], before=3, after=45),
        window=(60, 2),
        bottom_right=True,
        softcap=3.0,
        alibi_slopes=torch.rand(4, 2, device=device) / 8,
        sinks=torch.randn(2).to(device, torch.float16),
    )


def test_one_query_for_each_sequence(device):
    check_varlen_attention(*packed(device, [1, 1, 0, 1], [300, 1, 5, 0], heads=4, after=2))


def test_nan_stays_in_its_sequence(device):
    inputs = packed(device, [30, 50, 20], [30, 50, 20], torch.bfloat16)
    upstream = torch.randn_like(inputs[0])
    for tensor in (*inputs[:3], upstream):
        tensor[30:80] = torch.nan
    leaves = [x.requires_grad_() for x in inputs[:3]]
    out = varlen_attention(*inputs, is_causal=True)
    for result in (out, *torch.autograd.grad(out, leaves, upstream)):
        assert result.isnan().flatten(1).any(1).nonzero().flatten().tolist() == [*range(30, 80)]


def test_other_layouts_and_loose_limits(real_device):
    q, k, v, offsets, *_ = packed(real_device, [40, 9], [40, 9], key_heads=2, width=20)
    spaced = offsets.long().repeat_interleave(2)[::2]
    out, *_ = check_varlen_attention(
        q, k.transpose(0, 1).contiguous().transpose(0, 1), v[:, :1], spaced, offsets, 64, 2**40
    )
    assert out.is_contiguous()


@pytest.mark.parametrize(
    ("queries", "keys", "after"), [([], [], 0), ([], [], 4), ([0], [3], 0), ([3], [0], 0), ([1], [1], 0)]
)
def test_next_to_nothing(real_device, queries, keys, after):
    inputs = packed(real_device, queries, keys, after=after)
    check_varlen_attention(*inputs, gradients=bool(queries))


def test_dropout_is_that_of_a_padded_batch(real_device):
    inputs = packed(real_device, [70, 70], [70, 70], torch.float32, key_heads=2)
    leaves = [x.requires_grad_() for x in inputs[:3]]
    results = []
    for run in (
        lambda: varlen_attention(*inputs, 0.5),
        lambda: (
            torch.ops.tile.attention(*(x.view(2, 70, 2, 32).transpose(1, 2) for x in leaves), None, 0.5)
            .transpose(1, 2)
            .flatten(0, 1)
        ),
    ):
        torch.manual_seed(3)
        out = run()
        results.append((out, *torch.autograd.grad(out.square().sum(), leaves)))
    torch.testing.assert_close(*results)


def test_new_lengths_do_not_recompile(real_device):
    check_varlen_attention(*packed(real_device, [70, 3], [70, 3]))
    counts = _testing.compile_counts()
    check_varlen_attention(*packed(real_device, [5, 101, 8], [7, 90, 120]))
    assert _testing.compile_counts() == counts


@pytest.mark.parametrize(
    ("offsets", "message"),
    [
        ([0, 30, 51], "cu_seqlens_k gives sequence 1 the rows from 30 to 51, but must rise from 0 to at most 50"),
        ([-1, 20, 50], "cu_seqlens_k gives sequence 0 the rows from -1 to 20"),
        ([0, 30, 20], "cu_seqlens_k gives sequence 1 the rows from 30 to 20"),
        ([0, 2**32 + 20, 50], "cu_seqlens_k gives sequence [01] the rows from"),
        ([0, 10, 50], "cu_seqlens_k gives sequence 1 a length of 40, but max_seqlen_k is 30"),
    ],
)
def test_bad_offsets_are_reported(offsets, message):
    inputs = packed("cpu", [20, 30], [20, 30])
    inputs[4] = torch.tensor(offsets)
    with pytest.raises(RuntimeError, match=message):
        varlen_attention(*inputs)


@pytest.mark.parametrize(
    ("position", "value", "message"),
    [
        (0, torch.zeros(5, 32).half(), "each must be (tokens, heads, head size)"),
        (3, torch.zeros(3), "cu_seqlens_q is float32, but must be int32 or int64"),
        (3, torch.zeros(0).int(), "cu_seqlens_q is [0], but must be a vector with one entry more"),
        (4, torch.zeros(4).int(), "cu_seqlens_q has 3 entries and cu_seqlens_k has 4"),
        (5, -1, "max_seqlen_q is -1 and max_seqlen_k is 3, but neither may be negative"),
    ],
    ids=range(5),
)
def test_bad_arguments_are_explained(position, value, message):
    inputs = packed("cpu", [2, 3], [2, 3])
    inputs[position] = value
    with pytest.raises(RuntimeError, match=f"tile::varlen_attention: .*{re.escape(message)}"):
        varlen_attention(*inputs)


def test_hopper_loads_packed_rows_with_the_copy_engine():
    inputs = packed("meta", [300, 200], [300, 200], width=64)
    (program,) = _testing.plan_attention(lambda: varlen_attention(*inputs), "sm_90a")
    assembly = _testing.assemble(program, "sm_90a")[-1].assembly
    assert set(re.findall(r"cp\.async\.(c[ag]|bulk\.tensor\.\dd\.shared)", assembly)) == {"bulk.tensor.5d.shared"}
