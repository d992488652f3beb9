"""Attention in which a mask replaces scores with a number. That is not hiding a key: other scores may be lower still.

The two passes exist only in compiled graphs, where the core lowers them.
"""

from typing import Any

import torch
from torch import Tensor

from torch_tile.backend.attention import rows_like

_CALL = "Tensor q, Tensor k, Tensor v, Tensor kept, float dropout, float scale, float fill"
_SAVED = "Tensor out, Tensor lse, Tensor lse_remainder"
torch.library.define("tile::_filled_attention", f"({_CALL}) -> (Tensor, Tensor)")
torch.library.define("tile::_filled_forward", f"({_CALL}, Tensor? seed) -> ({_SAVED})")
torch.library.define(
    "tile::_filled_backward", f"({_CALL}, Tensor? seed, {_SAVED}, Tensor grad_out) -> (Tensor, Tensor, Tensor)"
)


def _attention(q: Tensor, k: Tensor, v: Tensor, kept: Tensor, dropout: float, *numbers: float) -> tuple[Tensor, ...]:
    """Takes up to four dimensions, which broadcast."""
    batch = torch.broadcast_shapes(*(x.shape[:-2] for x in (q, k, v)))
    missing = 2 - len(batch)
    heads = [x.expand(*[1] * missing, *batch, -1, -1) for x in (q, k, v)]
    seed = torch.randint(2**63 - 1, (), device=q.device) if dropout else None
    out, lse, _ = torch.ops.tile._filled_forward(*heads, kept, dropout, *numbers, seed)
    return out[(0,) * missing], lse[(0,) * missing].detach()


def _fake_forward(q: Tensor, k: Tensor, v: Tensor, *_: Any) -> tuple[Tensor, ...]:
    return rows_like(q, v.shape[3]), *(q.new_empty(q.shape[:3], dtype=torch.float32) for _ in range(2))


def _save(ctx: Any, inputs: Any, output: Any) -> None:
    ctx.numbers = inputs[4:7]
    ctx.save_for_backward(*inputs[:4], inputs[7], *output)


def _backward(ctx: Any, grad_out: Tensor, *_: Any) -> tuple[Any, ...]:
    saved = ctx.saved_tensors
    return *torch.ops.tile._filled_backward(*saved[:4], *ctx.numbers, *saved[4:], grad_out), *[None] * 5


torch.library.impl("tile::_filled_attention", "CompositeImplicitAutograd", _attention)
torch.library.register_fake("tile::_filled_forward", _fake_forward)
torch.library.register_fake("tile::_filled_backward", lambda *args: tuple(rows_like(x, x.shape[3]) for x in args[:3]))
torch.library.register_autograd("tile::_filled_forward", _backward, setup_context=_save)
