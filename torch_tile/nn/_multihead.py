from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_tile.nn.functional import scaled_dot_product_attention


def _do_nothing(module: torch.nn.Module, arguments: Any) -> None:
    pass


def _additive(mask: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.zeros_like(mask, dtype=dtype).masked_fill(mask, -torch.inf) if mask.dtype == torch.bool else mask


def _check_mask(name: str, mask: Tensor, *shapes: tuple[int, ...]) -> None:
    if mask.dtype != torch.bool and not mask.is_floating_point():
        raise TypeError(f"{name} is {mask.dtype}, but must be bool or floating-point")
    if tuple(mask.shape) not in shapes:
        raise ValueError(f"{name} is {tuple(mask.shape)}, but must be {' or '.join(map(str, shapes))}")


def _attend_with_weights(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, dropout: float) -> tuple[Tensor, Tensor]:
    bias = None if mask is None else _additive(mask, q.dtype).to(q.dtype)
    scores = torch.ops.tile.gemm(q * q.size(-1) ** -0.5, k.mT, bias)
    weights = F.dropout(torch.ops.aten._safe_softmax(scores, -1), dropout)
    return torch.ops.tile.gemm(weights, v), weights


class MultiheadAttention(torch.nn.MultiheadAttention):
    """`torch.nn.MultiheadAttention` on torch_tile's kernels. Only `need_weights=False` lets them be fused."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._insist_on_being_called()

    def _insist_on_being_called(self) -> None:
        # Unless it finds a hook, TransformerEncoderLayer may take the weights and run PyTorch's own kernels.
        self.register_forward_pre_hook(_do_nothing)

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        if query.is_nested or key.is_nested or value.is_nested:
            if not (query is key is value and self.batch_first and key_padding_mask is None and attn_mask is None):
                raise ValueError("nested tensors need self-attention, batch_first=True and no mask")
            return self._attend_nested(query, need_weights, average_attn_weights)
        if query.dim() not in (2, 3) or key.dim() != query.dim() or key.shape[:-1] != value.shape[:-1]:
            shapes = f"query is {tuple(query.shape)}, key {tuple(key.shape)} and value {tuple(value.shape)}"
            raise ValueError(f"{shapes}, but all must be 2-d or all 3-d, and key and value differ only in width")
        if is_causal and attn_mask is None:
            raise ValueError("is_causal is only a hint about attn_mask. Pass the mask too")

        is_batched = query.dim() == 3
        q, k, v = (self._split_heads(x) for x in self._project(query, key, value))
        if q.size(0) != k.size(0):
            raise ValueError(f"query has a batch of {q.size(0)} and key one of {k.size(0)}, but they must be equal")
        if key_padding_mask is not None:
            _check_mask("key_padding_mask", key_padding_mask, (k.size(0), k.size(2)) if is_batched else (k.size(2),))
        if attn_mask is not None:
            lengths = (q.size(2), k.size(2))
            _check_mask("attn_mask", attn_mask, lengths, (q.size(0) * self.num_heads, *lengths))
        own_keys = k.size(2)
        k, v = self._extended(k, self.bias_k), self._extended(v, self.bias_v)

        # PyTorch trusts the hint only without padding. With it, the two agree where the scores are square.
        is_causal = is_causal and not need_weights and (key_padding_mask is None or q.size(2) == own_keys == k.size(2))
        mask = self._merge_masks(None if is_causal else attn_mask, key_padding_mask, k)
        dropout = self.dropout if self.training else 0.0
        if need_weights:
            out, weights = _attend_with_weights(q, k, v, mask, dropout)
            weights = weights.mean(1) if average_attn_weights else weights
            return self._join_heads(out, is_batched), weights if is_batched else weights[0]
        if mask is not None and mask.dtype == torch.bool:
            mask = ~mask
        out = scaled_dot_product_attention(q, k, v, mask, dropout, bool(is_causal))
        return self._join_heads(out, is_batched), None

    def _project(self, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, ...]:
        if not self._qkv_same_embed_dim:
            weights: tuple[Tensor, ...] = (self.q_proj_weight, self.k_proj_weight, self.v_proj_weight)
        elif query is key is value:
            return F.linear(query, self.in_proj_weight, self.in_proj_bias).chunk(3, -1)
        else:
            weights = self.in_proj_weight.chunk(3)
        biases = (None,) * 3 if self.in_proj_bias is None else self.in_proj_bias.chunk(3)
        return tuple(F.linear(*each) for each in zip((query, key, value), weights, biases, strict=True))

    def _split_heads(self, x: Tensor) -> Tensor:
        """To (batch, head, length, width)."""
        by_batch = x[None] if x.dim() == 2 else x if self.batch_first else x.transpose(0, 1)
        return torch.unflatten(by_batch, 2, (self.num_heads, self.head_dim)).transpose(1, 2)

    def _join_heads(self, out: Tensor, is_batched: bool) -> Tensor:
        by_batch = out.transpose(1, 2)
        arranged = by_batch[0] if not is_batched else by_batch if self.batch_first else by_batch.transpose(0, 1)
        return F.linear(arranged.flatten(-2), self.out_proj.weight, self.out_proj.bias)

    def _extended(self, rows: Tensor, bias: Tensor | None) -> Tensor:
        if bias is not None:
            rows = torch.cat([rows, self._split_heads(bias.to(rows.dtype)).expand(rows.size(0), -1, -1, -1)], 2)
        return F.pad(rows, (0, 0, 0, 1)) if self.add_zero_attn else rows

    def _merge_masks(self, mask: Tensor | None, padding: Tensor | None, k: Tensor) -> Tensor | None:
        """One mask that broadcasts to the scores, and hides none of the added keys. True still means hidden."""
        if mask is not None and mask.dim() == 3:
            mask = mask.unflatten(0, (k.size(0), self.num_heads))
        if padding is not None:
            padding = padding[..., None, None, :]
            if mask is None:
                mask = padding
            elif mask.dtype == padding.dtype == torch.bool:
                mask = mask | padding
            else:
                mask = _additive(mask, k.dtype) + _additive(padding, k.dtype)
        return mask if mask is None or mask.size(-1) == k.size(2) else F.pad(mask, (0, k.size(2) - mask.size(-1)))

    def _attend_nested(self, x: Tensor, need_weights: bool, average: bool) -> tuple[Tensor, Tensor | None]:
        """TransformerEncoder nests a padded batch when it needs no gradients."""
        lengths = [len(sequence) for sequence in x.unbind()]
        dense = torch.nested.to_padded_tensor(x, 0.0)
        padding = (torch.arange(dense.size(1)) >= torch.tensor(lengths)[:, None]).to(x.device)
        out, weights = self.forward(dense, dense, dense, padding, need_weights, None, average)
        if weights is not None:
            weights = weights.masked_fill(padding[:, :, None] if average else padding[:, None, :, None], 0)
        sequences = [rows[:length] for rows, length in zip(out, lengths, strict=True)]
        return torch.nested.as_nested_tensor(sequences, layout=x.layout), weights
