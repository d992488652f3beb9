"""What attention is held against: its definition, in plain PyTorch."""

from contextlib import contextmanager

import torch
from gemm_reference import assert_accurate

DTYPES = [torch.float16, torch.bfloat16, torch.float32]


def scores_of(q, k, attn_mask, is_causal, scale, window, bottom_right, softcap, alibi_slopes):
    queries, keys = q.size(-2), k.size(-2)
    scores = q @ k.mT * (max(q.size(-1), 1) ** -0.5 if scale is None else scale)
    if softcap is not None:
        scores = softcap * torch.tanh(scores / softcap)
    apart = torch.arange(keys, device=q.device) - torch.arange(queries, device=q.device)[:, None]
    apart -= keys - queries if bottom_right else 0
    if alibi_slopes is not None:
        scores = scores - alibi_slopes[..., None, None] * apart.abs()
    if attn_mask is not None:
        scores = scores.where(attn_mask, -torch.inf) if attn_mask.dtype == torch.bool else scores + attn_mask
    before, after = window or (-1, -1)
    after = 0 if is_causal else after
    return scores.masked_fill((apart < -before) & (before >= 0) | (apart > after) & (after >= 0), -torch.inf)


def plain_attention(
    q,
    k,
    v,
    attn_mask=None,
    dropout_p=0.0,
    is_causal=False,
    scale=None,
    enable_gqa=False,
    *,
    window=None,
    bottom_right=False,
    softcap=None,
    alibi_slopes=None,
    sinks=None,
    kept=None,
):
    """The output and the log-sum-exp. `kept` says which weights dropout leaves."""
    if enable_gqa:
        k, v = (x.repeat_interleave(q.size(-3) // x.size(-3), -3) for x in (k, v))
    scores = scores_of(q, k, attn_mask, is_causal, scale, window, bottom_right, softcap, alibi_slopes)
    scores = scores.to(torch.promote_types(scores.dtype, torch.float32))
    if sinks is not None:
        scores = torch.cat([scores, sinks[..., None, None].expand(*scores.shape[:-1], 1)], -1)
    is_empty = (scores == -torch.inf).all(-1, keepdim=True)
    scores = scores.masked_fill(is_empty, 0)
    weights = scores.softmax(-1).masked_fill(is_empty, 0)[..., : k.size(-2)]
    if kept is not None:
        weights = weights * kept / (1 - dropout_p)
    out = weights.to(v.dtype) @ v
    return out, scores.logsumexp(-1).masked_fill(is_empty[..., 0], -torch.inf).expand(out.shape[:-1])


def plain_varlen_attention(q, k, v, cu_seqlens_q, cu_seqlens_k, _max_q, _max_k, alibi_slopes=None, **options):
    out = v.new_zeros(*q.shape[:2], v.size(2))
    lse = torch.full((q.size(1), len(q)), -torch.inf, device=q.device).to(torch.promote_types(q.dtype, torch.float32))
    for i in range(len(cu_seqlens_q) - 1):
        queries, keys = (slice(*offsets[i : i + 2].tolist()) for offsets in (cu_seqlens_q, cu_seqlens_k))
        slopes = alibi_slopes[i] if alibi_slopes is not None and alibi_slopes.dim() == 2 else alibi_slopes
        rows = (x.transpose(0, 1) for x in (q[queries], k[keys], v[keys]))
        part, lse[:, queries] = plain_attention(*rows, enable_gqa=True, alibi_slopes=slopes, **options)
        out[queries] = part.transpose(0, 1)
    return out, lse


def results_of(function, inputs, options, upstream, gradients, dtype=None):
    """The output, the log-sum-exp and the gradients of all that has one."""

    def leaf(name, x):
        if not isinstance(x, torch.Tensor) or not x.is_floating_point():
            return x
        return x.detach().to(dtype or x.dtype).requires_grad_(gradients and name != "alibi_slopes")

    inputs = [leaf(None, x) for x in inputs]
    options = {name: leaf(name, x) for name, x in options.items()}
    out, lse = function(*inputs, **options)
    lse = lse.masked_fill(lse == -torch.inf, -1)
    if not gradients:
        return out, lse
    if not upstream:
        upstream += [torch.randn_like(out), torch.randn_like(lse)]
    leaves = [x for x in (*inputs, *options.values()) if isinstance(x, torch.Tensor) and x.requires_grad]
    loss = (out * upstream[0]).sum() + (lse * upstream[1]).sum()
    return out, lse, *torch.autograd.grad(loss, leaves, materialize_grads=True)


def actual_eager_and_exact(ours, plain, inputs, options, gradients):
    upstream = []
    runs = (ours, None), (plain, None), (plain, torch.float64)
    return [results_of(function, inputs, options, upstream, gradients, dtype) for function, dtype in runs]


def check_results(actual, eager, exact):
    for index, results in enumerate(zip(actual, eager, exact, strict=True)):
        assert results[0].shape == results[2].shape, f"result {index}"
        if results[0].numel() > 0:
            assert_accurate(*results)
    return actual


def check_against(ours, plain, inputs, options, gradients):
    return check_results(*actual_eager_and_exact(ours, plain, inputs, options, gradients))


def check_attention_over_draws(draw_inputs, **options):
    """For results with too few elements for one draw to tell their RMS error."""
    functions = torch.ops.tile.attention_with_lse, plain_attention
    draws = [actual_eager_and_exact(*functions, draw_inputs(), options, True) for _ in range(16)]
    check_results(*([torch.stack(same) for same in zip(*side, strict=True)] for side in zip(*draws, strict=True)))


def check_attention(*inputs, gradients=True, **options):
    return check_against(torch.ops.tile.attention_with_lse, plain_attention, inputs, options, gradients)


def check_varlen_attention(*inputs, gradients=True, **options):
    return check_against(torch.ops.tile.varlen_attention_with_lse, plain_varlen_attention, inputs, options, gradients)


def qkv(device, dtype=torch.float16, batch=(2,), heads=2, key_heads=None, queries=70, keys=90, width=32, values=None):
    sizes = [(heads, queries, width), (key_heads or heads, keys, width), (key_heads or heads, keys, values or width)]
    return [torch.randn(*batch, *size).to(device, dtype) for size in sizes]


@contextmanager
def counting_attention():
    """Gives a list, which afterwards holds the number of forward passes. A profiler changes no module's path."""
    calls = []
    with torch.autograd.profiler.profile() as profile:
        yield calls
    calls.append(sum(event.name == "tile::_attention_forward" for event in profile.function_events))
