import sys
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from torch_tile.nn._formats import FORMATS, pack, quantize_weight, unpack_awq, unpack_words

Tensor = torch.Tensor
Model = TypeVar("Model", bound=torch.nn.Module)

_STATE_VERSION = 1


class QuantizedLinear(torch.nn.Module):
    """`nn.Linear` with a frozen weight of 4 or 8 bits. docs/quantization.md describes its `state_dict`."""

    layout: Tensor
    codes: Tensor
    scales: Tensor
    zeros: Tensor | None
    tensor_scale: Tensor | None
    input_order: Tensor | None

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        format: str = "int4",
        group_size: int | None = None,
    ) -> None:
        super().__init__()
        if format not in FORMATS:
            raise ValueError(f"format is {format!r}, but must be one of {', '.join(FORMATS)}")
        form = FORMATS[format]
        if group_size is not None and form.scales is not None and group_size != form.group_size:
            raise ValueError(f"group_size is {group_size}, but {format} has groups of {form.group_size}")
        if group_size is not None and group_size != -1 and (group_size <= 0 or group_size % 16):
            raise ValueError(f"group_size is {group_size}, but must be a multiple of 16, or -1 for whole rows")
        self.in_features, self.out_features, self.format = in_features, out_features, format
        self._form = form._replace(group_size=None if group_size == -1 else group_size or form.group_size)
        self.group_size = self._form.group_size
        self._scale_dtype = form.scales or dtype or torch.get_default_dtype()

        def zeros(*sizes: int, dtype: torch.dtype | None) -> Tensor:
            return torch.zeros(sizes, dtype=dtype, device=device)

        groups = -(-in_features // self.group_size) if self.group_size else 1
        is_packed = form.codes != "int8"
        width = -(-in_features // 2) if is_packed else in_features
        self.register_buffer("layout", torch.tensor(self._layout(), dtype=torch.int32, device=device))
        self.register_buffer("codes", zeros(out_features, width, dtype=torch.uint8 if is_packed else torch.int8))
        # As bytes where Module.to() must not convert them.
        self.register_buffer("scales", zeros(out_features, groups, dtype=torch.uint8 if form.scales else dtype))
        self.register_buffer("zeros", zeros(out_features, groups, dtype=torch.int8) if form.has_zeros else None)
        self.register_buffer("tensor_scale", zeros(4, dtype=torch.uint8) if format == "nvfp4" else None)
        self.register_buffer("input_order", None)
        self.bias = torch.nn.Parameter(zeros(out_features, dtype=dtype)) if bias else None

    @classmethod
    def from_float(
        cls, weight: Tensor, bias: Tensor | None = None, *, format: str = "int4", group_size: int | None = None
    ) -> "QuantizedLinear":
        """`weight` is (outputs, inputs), as in `nn.Linear`."""
        outputs, inputs = weight.shape
        layer = cls(inputs, outputs, False, weight.device, weight.dtype, format=format, group_size=group_size)
        return layer._holding(quantize_weight(weight.detach(), layer._form, layer._scale_dtype), bias)

    @classmethod
    def from_gptq(
        cls,
        qweight: Tensor,
        qzeros: Tensor,
        scales: Tensor,
        g_idx: Tensor | None = None,
        bias: Tensor | None = None,
        *,
        group_size: int,
        checkpoint_format: str = "gptq",
    ) -> "QuantizedLinear":
        """Takes a 4-bit checkpoint's tensors. Those in the format "gptq", unlike "gptq_v2", hold each zero less one."""
        if checkpoint_format not in ("gptq", "gptq_v2"):
            raise ValueError(f"checkpoint_format is {checkpoint_format!r}, but must be 'gptq' or 'gptq_v2'")
        _check_words(qweight=qweight, qzeros=qzeros)
        codes = unpack_words(qweight, 0)
        zeros = (unpack_words(qzeros, 1) + (checkpoint_format == "gptq")) & 15
        if g_idx is None:
            return cls._from_columns(codes, zeros, scales, bias, group_size)
        groups, order = g_idx.sort(stable=True)
        place = torch.arange(len(codes), device=g_idx.device)
        if not torch.equal(groups.long(), place // (group_size if group_size > 0 else len(codes))):
            raise ValueError(f"g_idx must put the {len(codes)} inputs in groups of {group_size}")
        layer = cls._from_columns(codes[order], zeros, scales, bias, group_size)
        layer.input_order = None if torch.equal(order, place) else order
        return layer

    @classmethod
    def from_awq(
        cls, qweight: Tensor, qzeros: Tensor, scales: Tensor, bias: Tensor | None = None, *, group_size: int
    ) -> "QuantizedLinear":
        """Takes the tensors of a 4-bit checkpoint in AWQ's "gemm" layout."""
        _check_words(qweight=qweight, qzeros=qzeros)
        return cls._from_columns(unpack_awq(qweight), unpack_awq(qzeros), scales, bias, group_size)

    @classmethod
    def _from_columns(
        cls, codes: Tensor, zeros: Tensor, scales: Tensor, bias: Tensor | None, group_size: int
    ) -> "QuantizedLinear":
        layer = cls(codes.size(0), codes.size(1), False, codes.device, scales.dtype, group_size=group_size)
        for name, tensor in (("scales", scales), ("qzeros", zeros)):
            if tensor.shape != layer.scales.t().shape:
                raise ValueError(
                    f"{name} holds {list(tensor.shape)} numbers, but a 4-bit weight of {list(codes.shape)} in groups "
                    f"of {group_size} needs {list(layer.scales.t().shape)}"
                )
        return layer._holding({"codes": pack(codes.t()), "scales": scales.t(), "zeros": zeros.t()}, bias)

    def _holding(self, tensors: dict[str, Tensor], bias: Tensor | None) -> "QuantizedLinear":
        for name, tensor in tensors.items():
            buffer = getattr(self, name)
            buffer.copy_(torch.atleast_1d(tensor.detach()).view(buffer.dtype))
        if bias is not None:
            self.bias = bias if isinstance(bias, torch.nn.Parameter) else torch.nn.Parameter(bias)
        return self

    def _weight_arguments(self) -> tuple[Tensor, Tensor, Tensor | None]:
        return self.codes, self.scales.view(self._form.scales) if self._form.scales else self.scales, self.zeros

    def _factor(self) -> Tensor | None:
        return None if self.tensor_scale is None else self.tensor_scale.view(torch.float32)[0]

    def forward(self, input: Tensor) -> Tensor:
        if self.input_order is not None:
            input = input.index_select(-1, self.input_order)
        options = self._form.codes, self.group_size, self._factor()
        out: Tensor = torch.ops.tile.quantized_gemm(input, *self._weight_arguments(), self.bias, *options)
        return out

    def dequantized(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """The weight that the layer multiplies by, as (outputs, inputs)."""
        options = self.in_features, dtype, self._form.codes, self.group_size
        weight: Tensor = torch.ops.tile.dequantize(*self._weight_arguments(), *options)
        if (factor := self._factor()) is not None:
            weight = weight * factor
        return weight if self.input_order is None else weight[:, self.input_order.argsort()]

    def _layout(self) -> list[int]:
        return [_STATE_VERSION, self._form.number, self.group_size or 0, self.in_features]

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        saved = state_dict.get(prefix + "layout")
        if saved is not None and saved.tolist() != self._layout():
            *_, errors = rest
            errors.append(
                f"{prefix}layout is {saved.tolist()}, but this {self.format} layer has {self._layout()}: the version, "
                "the format's number, the group size and the inputs. Quantise the model as it was when it was saved."
            )
            return
        if prefix + "codes" in state_dict:
            order = state_dict.get(prefix + "input_order")
            self.input_order = None if order is None else torch.empty_like(order, device=self.codes.device)
        super()._load_from_state_dict(state_dict, prefix, *rest)

    def extra_repr(self) -> str:
        names = "in_features", "out_features", "format", "group_size"
        return ", ".join([*(f"{name}={getattr(self, name)}" for name in names), f"bias={self.bias is not None}"])


def _check_words(**tensors: Tensor) -> None:
    for name, words in tensors.items():
        if words.dtype != torch.int32 or words.dim() != 2:
            raise ValueError(f"{name} is {words.dtype} {list(words.shape)}, but must be a matrix of int32")


def _float_weight(module: torch.nn.Module) -> Tensor | None:
    """As (outputs, inputs). A subclass may compute something else, or have its weight read by its parent."""
    if type(module) is torch.nn.Linear:
        return module.weight
    if type(module) is getattr(sys.modules.get("transformers.pytorch_utils"), "Conv1D", None):
        return module.get_parameter("weight").t()
    return None


def quantize(
    model: Model,
    format: str = "int4",
    group_size: int | None = None,
    *,
    skip: Callable[[str, torch.nn.Module], bool] | None = None,
) -> Model:
    """Replaces linear layers in place, other than those whose weight another kind of module uses too."""
    modules = dict(model.named_modules(remove_duplicate=False))
    linear = {name: module for name, module in modules.items() if name and _float_weight(module) is not None}
    others = [module for module in modules.values() if _float_weight(module) is None]
    tied = {id(parameter) for module in others for parameter in module.parameters(recurse=False)}
    # Its quick path reads its layers' weights.
    tied |= {id(p) for each in others if isinstance(each, torch.nn.TransformerEncoderLayer) for p in each.parameters()}
    chosen = {n: m for n, m in linear.items() if id(m.weight) not in tied and not (skip is not None and skip(n, m))}
    if not chosen:
        raise ValueError(f"{type(model).__name__} holds no layer to quantise. For one layer, use QuantizedLinear")

    def quantized(layer: Any) -> QuantizedLinear:
        weight = _float_weight(layer)
        assert weight is not None
        return QuantizedLinear.from_float(weight, layer.bias, format=format, group_size=group_size).train(
            layer.training
        )

    # All are made first, so that a failure leaves the model as it was.
    replacements = {module: quantized(module) for module in dict.fromkeys(chosen.values())}
    for name, module in chosen.items():
        model.set_submodule(name, replacements[module])
    return model
