"""torch_tile.nn.QuantizedLinear and quantize."""

import copy
import io

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torch_tile
from torch_tile.nn import QuantizedLinear, quantize

# The relative error of normally distributed weights.
ERRORS = {"int4": 0.11, "int8": 0.01, "mxfp4": 0.13, "nvfp4": 0.11, "nf4": 0.1}


def small_model():
    return nn.Sequential(nn.Linear(200, 64), nn.ReLU(), nn.Linear(64, 8, bias=False))


def saved(model):
    file = io.BytesIO()
    torch.save(model.state_dict(), file)
    return torch.load(io.BytesIO(file.getvalue()))


@pytest.mark.parametrize("format", ERRORS)
def test_each_format_is_close_and_passes_gradients(real_device, format):
    weight, bias = torch.randn(48, 201, device=real_device) * 0.02, torch.randn(48, device=real_device)
    weight[3] = 0
    layer = QuantizedLinear.from_float(weight, bias, format=format)
    assert (layer.dequantized() - weight).norm() <= ERRORS[format] * weight.norm()
    assert not layer.dequantized()[3].any()
    x = torch.randn(2, 5, 201, device=real_device, requires_grad=True)
    outs = layer(x), F.linear(x, layer.dequantized(), layer.bias)
    torch.testing.assert_close(*((out, *torch.autograd.grad(out.square().sum(), (x, layer.bias))) for out in outs))


@pytest.mark.parametrize("format", ERRORS)
def test_it_saves_loads_and_changes_dtype(format):
    model, other, x = quantize(small_model(), format), quantize(small_model(), format), torch.randn(3, 200)
    other.load_state_dict(saved(model))
    assert torch.equal(other(x), model(x))
    torch.testing.assert_close(other.half()(x.half()).float(), model(x), rtol=0, atol=2e-3)


def test_the_stored_format():
    state = {
        "layout": torch.tensor([1, 0, 16, 3], dtype=torch.int32),
        "codes": torch.tensor([[0xF1, 0x03]], dtype=torch.uint8),
        "scales": torch.tensor([[0.5]]),
        "zeros": torch.tensor([[2]], dtype=torch.int8),
        "input_order": torch.tensor([2, 0, 1]),
    }
    layer = QuantizedLinear(3, 1, False, group_size=16)
    layer.load_state_dict(state)
    assert layer.dequantized().tolist() == [[6.5, 0.5, -0.5]]
    assert layer(torch.eye(3)).t().tolist() == [[6.5, 0.5, -0.5]]


def test_another_formats_state_is_refused():
    model = quantize(small_model(), "nf4", 128)
    before = saved(model)
    with pytest.raises(
        RuntimeError, match=r"0.layout is \[1, 0, 128, 200\], but this nf4 layer has \[1, 4, 128, 200\]"
    ):
        model.load_state_dict(saved(quantize(small_model())))
    torch.testing.assert_close(saved(model), before)


def words(codes, order=range(8)):
    """Packs eight columns into each int32."""
    return sum(codes[:, column::8].long() << 4 * nibble for nibble, column in enumerate(order)).int()


@pytest.mark.parametrize("layout", ["awq", "gptq", "gptq_v2", "gptq in order of activation"])
def test_other_libraries_layouts(layout):
    codes, zeros, scales = torch.randint(16, (96, 24)), torch.randint(16, (3, 24)), torch.rand(3, 24).half()
    group = (torch.randperm(96) if "activation" in layout else torch.arange(96)).int() // 32
    if layout == "awq":
        order = [0, 2, 4, 6, 1, 3, 5, 7]
        layer = QuantizedLinear.from_awq(words(codes, order), words(zeros, order), scales, group_size=32)
    else:
        stored = zeros if layout == "gptq_v2" else (zeros - 1) % 16
        options = {"group_size": 32, "checkpoint_format": layout.split()[0]}
        layer = QuantizedLinear.from_gptq(words(codes.t()).t(), words(stored), scales, group, **options)
    expected = (codes - zeros[group]) * scales[group].float()
    assert torch.equal(layer.dequantized(), expected.t())
    assert torch.equal(layer(torch.eye(96)), expected)


def test_bad_input_changes_nothing():
    model = small_model()
    model[2].weight.data[0, 0] = torch.nan
    with pytest.raises(ValueError, match="infinite or NaN"):
        quantize(model)
    assert type(model[0]) is nn.Linear
    with pytest.raises(ValueError, match="mxfp4 has groups of 32"):
        quantize(model, "mxfp4", 64)
    with pytest.raises(ValueError, match="holds no layer to quantise"):
        quantize(model, skip=lambda name, module: True)
    empty = torch.zeros(64, 2, dtype=torch.int32)
    with pytest.raises(ValueError, match=r"scales holds \[1, 16\] numbers, .* needs \[2, 16\]"):
        QuantizedLinear.from_awq(empty, empty[:1], torch.ones(1, 16), group_size=32)


@pytest.mark.usefixtures("fresh_dynamo")
@pytest.mark.parametrize("format", ["int4", "nvfp4"])
def test_it_compiles(format):
    model, x = quantize(small_model(), format), torch.randn(3, 200)
    torch.testing.assert_close(torch.compile(model, backend="tile", fullgraph=True)(x), model(x))


def test_pretrained_gpt2_gives_its_twins_logits():
    from transformers import AutoModelForCausalLM

    try:
        twin = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2", dtype=torch.float32)
    except OSError as error:
        pytest.skip(f"cannot download distilgpt2: {error}")
    model = torch_tile.nn.quantize(copy.deepcopy(twin))
    layers = {name: each for name, each in model.named_modules() if isinstance(each, QuantizedLinear)}
    assert len(layers) == 4 * twin.config.n_layer
    for name, layer in layers.items():
        twin.get_submodule(name).weight.data = layer.dequantized().t()
    tokens = torch.randint(50000, (1, 12))
    with torch.no_grad():
        logits = model(tokens).logits
        torch.testing.assert_close(logits, twin(tokens).logits, rtol=1e-4, atol=1e-3)
        state = saved(model)
        for layer in layers.values():
            layer.codes.zero_()
        model.load_state_dict(state)
        assert torch.equal(model(tokens).logits, logits)
