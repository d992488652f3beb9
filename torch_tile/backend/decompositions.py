"""Rare operators that PyTorch's own definitions turn into ones that the core lowers."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch._decomp import get_decompositions

aten = torch.ops.aten

_NAMES = """
    addr binary_cross_entropy binary_cross_entropy_backward binary_cross_entropy_with_logits celu channel_shuffle
    count_nonzero cudnn_batch_norm cudnn_batch_norm_backward deg2rad diag_embed
    elu_backward glu glu_backward hardshrink hardsigmoid hardsigmoid_backward hardswish hardswish_backward
    hardtanh_backward heaviside huber_loss huber_loss_backward isneginf isposinf linalg_cross log_sigmoid_backward
    log_sigmoid_forward logaddexp logaddexp2 logit logit_backward mish mish_backward mse_loss mse_loss_backward
    nan_to_num nansum pixel_shuffle pixel_unshuffle _prelu_kernel _prelu_kernel_backward rad2deg renorm rot90 sinc
    smooth_l1_loss smooth_l1_loss_backward soft_margin_loss soft_margin_loss_backward softplus_backward softshrink
    special_entr special_xlog1py threshold trace unfold_backward unsafe_split unsafe_split_with_sizes xlogy
    alias_copy diagonal_copy expand_copy permute_copy squeeze_copy t_copy transpose_copy unsqueeze_copy view_copy
    narrow_copy split_with_sizes_copy unbind_copy unfold_copy take mvlgamma
    _batch_norm_no_update _batch_norm_with_update_functional batch_norm_backward
"""


@functools.cache
def decompositions() -> dict[Any, Callable[..., Any]]:
    table: dict[Any, Callable[..., Any]] = get_decompositions([getattr(aten, name) for name in _NAMES.split()])
    # The partitioner recomputes an activation through an alias, but would save one that autograd has detached.
    return {**table, aten.detach.default: aten.alias.default}
