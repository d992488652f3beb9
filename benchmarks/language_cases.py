"""The problems that language.py times: sizes as in TileLang's examples, inputs and exact results."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch

Tensors = tuple[torch.Tensor, ...]


@dataclass(frozen=True)
class Case:
    sizes: tuple[int, ...]
    inputs: Callable[..., Tensors]
    reference: Callable[..., Tensors]
    is_batched: bool = True

    def error(self, inputs: Tensors, outputs: Sequence[torch.Tensor]) -> float:
        """The largest error against float64, in units of the output's rounding at its largest value.

        The unit is never under float16's, because products take their operands in that type.
        """
        errors = []
        for part in self._parts(len(inputs[0])):
            for output, exact in zip(outputs, self.reference(*(x[part].double() for x in inputs)), strict=True):
                unit = max(torch.finfo(output.dtype).eps, torch.finfo(torch.float16).eps) * exact.abs().max()
                errors.append((output[part].double() - exact).abs().max() / unit)
        return torch.stack(errors).max().item()

    def _parts(self, batch: int) -> Iterator[int | slice]:
        yield from range(batch) if self.is_batched else [slice(None)]


def _normal(*shape: int) -> torch.Tensor:
    return torch.randn(shape, dtype=torch.float16, device="cuda")


def _matrices(m: int, n: int, k: int) -> Tensors:
    return _normal(m, k), _normal(n, k)


def _fp8_matrices(*sizes: int) -> Tensors:
    return tuple((matrix / 2).to(torch.float8_e4m3fn) for matrix in _matrices(*sizes))


def _sequences(batch: int, heads: int, length: int, size: int) -> Tensors:
    return tuple(_normal(batch, length, heads, size) for _ in range(3))


def _scores(q: torch.Tensor, k: torch.Tensor) -> torch.Tensor:
    return torch.einsum("qhd,khd->hqk", q / math.sqrt(q.shape[-1]), k)


def _mix(weights: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
    return torch.einsum("hqk,khd->qhd", weights, v)


def _attention(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> Tensors:
    return (_mix(_scores(q, k).softmax(-1), v),)


def _after_forward(*sizes: int) -> Tensors:
    q, k, v = _sequences(*sizes)
    entries = list(zip(q.float(), k.float(), v.float(), strict=True))
    out = torch.stack([_attention(*entry)[0] for entry in entries])
    log_totals = torch.stack([_scores(*entry[:2]).logsumexp(-1) for entry in entries]) / math.log(2)
    return q, k, v, torch.randn_like(q), out.half().contiguous(), log_totals.contiguous()


def _attention_gradients(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, d_out: torch.Tensor, *_: object) -> Tensors:
    leaves = [x.requires_grad_() for x in (q, k, v)]
    return torch.autograd.grad(_attention(*leaves), leaves, d_out)


def _latents(batch: int, heads: int, length: int, *sizes: int) -> Tensors:
    return *(_normal(batch, heads, size) for size in sizes), *(_normal(batch, length, 1, size) for size in sizes)


def _latent_attention(q: torch.Tensor, q_rotary: torch.Tensor, cache: torch.Tensor, rotary: torch.Tensor) -> Tensors:
    return (_attention(torch.cat([q, q_rotary], -1)[:, None], torch.cat([cache, rotary], -1), cache)[0][:, 0],)


def _linear_attention(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> Tensors:
    return _mix(_scores(q, k).tril(), v), torch.einsum("thk,thv->hkv", k, v)


CASES = {
    "gemm": Case((4096, 4096, 4096), _matrices, lambda a, b: (a @ b.T,), is_batched=False),
    "fp8_gemm": Case((4096, 4096, 4096), _fp8_matrices, lambda a, b: (a @ b.T,), is_batched=False),
    "attention": Case((8, 32, 4096, 128), _sequences, _attention),
    "attention_backward": Case((8, 32, 1024, 64), _after_forward, _attention_gradients),
    "mla_decode": Case((132, 128, 8192, 512, 64), _latents, _latent_attention),
    "linear_attention": Case((8, 32, 1024, 128), _sequences, _linear_attention),
    "norm": Case(
        (8192, 8192),
        lambda *sizes: (_normal(*sizes).float(),),
        lambda x: (x * x.square().mean(-1, keepdim=True).rsqrt(),),
        is_batched=False,
    ),
}
