"""Turns float weights, and other libraries' packed ones, into the tensors that torch.ops.tile.quantized_gemm takes."""

from typing import NamedTuple

import torch
import torch.nn.functional as F

Tensor = torch.Tensor


class Format(NamedTuple):
    number: int  # in a state_dict. Never reuse one
    codes: str  # as the operator names them
    group_size: int | None
    scales: torch.dtype | None = None  # otherwise the layer's own
    has_zeros: bool = False


FORMATS = {
    "int4": Format(0, "int4", 128, has_zeros=True),
    "int8": Format(1, "int8", None),
    "mxfp4": Format(2, "fp4", 32, torch.float8_e8m0fnu),
    "nvfp4": Format(3, "fp4", 16, torch.float8_e4m3fn),
    "nf4": Format(4, "nf4", 64),
}
_LARGEST_FP4 = 6
# Which of eight columns each nibble of an AWQ word holds.
_AWQ_ORDER = [0, 2, 4, 6, 1, 3, 5, 7]


def pack(codes: Tensor) -> Tensor:
    pairs = F.pad(codes.to(torch.uint8), (0, codes.size(1) % 2))
    return (pairs[:, ::2] | pairs[:, 1::2] << 4).contiguous()


def unpack_words(words: Tensor, dim: int) -> Tensor:
    """Each int32 becomes eight codes along `dim`, the lowest first."""
    nibbles = words.movedim(dim, -1)[..., None] >> torch.arange(0, 32, 4, dtype=torch.int32, device=words.device) & 15
    return nibbles.flatten(-2).movedim(-1, dim).to(torch.int8)


def unpack_awq(words: Tensor) -> Tensor:
    columns = [_AWQ_ORDER.index(column) for column in range(8)]
    return torch.unflatten(unpack_words(words, 1), 1, (-1, 8))[..., columns].flatten(1)


def _nearest_codes(values: Tensor, kind: str) -> Tensor:
    every_code = pack(torch.arange(16, device=values.device)[None])
    one = values.new_ones(1, 1)
    levels, codes = torch.ops.tile.dequantize(every_code, one, None, 16, torch.float32, kind)[0].sort()
    result: Tensor = codes[torch.bucketize(values, (levels[1:] + levels[:-1]) / 2)]
    return result


def quantize_weight(weight: Tensor, form: Format, scale_dtype: torch.dtype) -> dict[str, Tensor]:
    """Rounds each weight to the nearest that its group can hold. Scales are rounded first."""
    if not weight.isfinite().all():
        raise ValueError("a weight is infinite or NaN, so it cannot be quantised")
    inputs = weight.size(1)
    size = form.group_size or inputs
    groups = F.pad(weight.float(), (0, -inputs % size)).unflatten(1, (-1, size))
    largest = groups.abs().amax(2)
    tensors = {}
    if form.has_zeros:
        lowest = groups.amin(2).clamp(max=0)
        wanted = groups.amax(2).clamp(min=0) / 15 - lowest / 15
    elif form.scales == torch.float8_e8m0fnu:
        wanted = (largest / _LARGEST_FP4).log2().ceil().clamp(min=-126).exp2()
    elif form.scales == torch.float8_e4m3fn:
        whole = (largest.max() / (_LARGEST_FP4 * torch.finfo(form.scales).max)).clamp(min=torch.finfo().tiny)
        groups, wanted, tensors["tensor_scale"] = groups / whole, largest / whole / _LARGEST_FP4, whole
    else:
        wanted = largest / (127 if form.codes == "int8" else 1)
    tensors["scales"] = wanted.to(scale_dtype)
    scales = tensors["scales"].float()
    scales = scales.where(scales > 0, 1)
    values = groups / scales[..., None]
    if form.has_zeros:
        tensors["zeros"] = (-lowest / scales).round().clamp(0, 15).to(torch.int8)
        codes = (values.round() + tensors["zeros"][..., None]).clamp(0, 15)
    else:
        codes = values.round().clamp(-127, 127) if form.codes == "int8" else _nearest_codes(values, form.codes)
    codes = codes.flatten(1)[:, :inputs]
    return {"codes": codes.to(torch.int8) if form.codes == "int8" else pack(codes), **tensors}
