"""torch_tile.nn against torch.nn."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from attention_reference import counting_attention, qkv
from torch.nn.attention.bias import causal_lower_right, causal_upper_left

import torch_tile

OPTIONS = [
    {},
    {"batch_first": True, "bias": False},
    {"add_bias_kv": True, "add_zero_attn": True, "batch_first": True},
    {"kdim": 24, "vdim": 40, "add_bias_kv": True},
]


def module_pair(device, **options):
    theirs = torch.nn.MultiheadAttention(64, 2, **options, device=device)
    for parameter in theirs.parameters():
        torch.nn.init.normal_(parameter, std=0.1)
    ours = torch_tile.nn.MultiheadAttention(64, 2, **options, device=device)
    ours.load_state_dict(theirs.state_dict())
    return ours, theirs


def results_of(module, inputs, **options):
    results = [x for x in module(*inputs, **options) if x is not None]
    return results, torch.autograd.grad(sum(x.square().sum() for x in results), list(module.parameters()))


@pytest.mark.parametrize("bias", [causal_lower_right, causal_upper_left])
def test_the_function_takes_pytorchs_causal_biases(real_device, bias):
    q, k, v = qkv(real_device, torch.float32)
    out = torch_tile.nn.functional.scaled_dot_product_attention(query=q, key=k, value=v, attn_mask=bias(70, 90))
    torch.testing.assert_close(out, F.scaled_dot_product_attention(q, k, v, bias(70, 90)))


@pytest.mark.filterwarnings("ignore:Support for mismatched")
@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.parametrize("batch", [(3,), ()], ids=str)
@pytest.mark.parametrize("need_weights", [False, True])
def test_every_option_and_mask(real_device, options, batch, need_weights):
    ours, theirs = module_pair(real_device, **options)

    def rows(length, width):
        sizes = (*batch, length) if ours.batch_first else (length, *batch)
        return torch.randn(*sizes, width, device=real_device)

    inputs = rows(20, 64), rows(20, ours.kdim), rows(20, ours.vdim)
    future = torch.ones(20, 20, dtype=torch.bool, device=real_device).triu(1)
    padding = (torch.rand(*batch, 20, device=real_device) < 0.3).index_fill(
        -1, torch.tensor(0, device=real_device), False
    )
    bias = torch.randn(6 if batch else 2, 20, 20, device=real_device)
    for masks in [
        {},
        {"attn_mask": future, "key_padding_mask": padding},
        {"attn_mask": bias, "key_padding_mask": padding, "average_attn_weights": False},
        {"attn_mask": future, "is_causal": True},
        {"attn_mask": future, "is_causal": True, "key_padding_mask": padding * -3.0},
    ]:
        actual, expected = (results_of(m, inputs, need_weights=need_weights, **masks) for m in (ours, theirs))
        torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("need_weights", [False, True])
def test_a_wholly_padded_sequence_attends_to_nothing(need_weights):
    ours, _ = module_pair("cpu")
    x = torch.randn(20, 64)
    out, _ = ours(x, x, x, torch.ones(20, dtype=torch.bool), need_weights)
    assert torch.equal(out, ours.out_proj.bias.expand_as(out))


@pytest.mark.parametrize("need_weights", [False, True])
def test_dropout_only_in_training(need_weights):
    ours, _ = module_pair("cpu", dropout=0.5)
    x = torch.randn(20, 64)
    assert not torch.equal(*(ours(x, x, x, None, need_weights)[0] for _ in range(2)))
    ours.eval()
    assert torch.equal(*(ours(x, x, x, None, need_weights)[0] for _ in range(2)))


def test_autocast(real_device):
    modules = module_pair(real_device, add_bias_kv=True)
    x, mask = torch.randn(20, 2, 64, device=real_device), torch.randn(20, 20, device=real_device)
    for need_weights in (False, True):
        with torch.autocast(real_device.type, torch.bfloat16):
            ours, theirs = (m(x, x, x, attn_mask=mask, need_weights=need_weights)[0] for m in modules)
        torch.testing.assert_close(ours, theirs, rtol=0.02, atol=0.02)


def test_bad_arguments_are_explained():
    ours, _ = module_pair("cpu")
    x = torch.randn(5, 3, 64)
    for inputs, options, message in [
        ((x, x, x[:4]), {}, "key and value differ only in width"),
        ((x[:, :1], x, x), {}, "query has a batch of 1 and key one of 3"),
        ((x, x, x), {"is_causal": True}, "Pass the mask too"),
        (
            (x, x, x),
            {"attn_mask": torch.zeros(3, 5, 5)},
            r"attn_mask is \(3, 5, 5\), but must be \(5, 5\) or \(6, 5, 5\)",
        ),
        ((x, x, x), {"key_padding_mask": torch.zeros(3, 5).int()}, "must be bool or floating-point"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            ours(*inputs, **options)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("gradients", [False, True])
def test_a_patched_transformer_really_uses_it(real_device, gradients):
    theirs = torch.nn.Transformer(64, 2, 2, 1, 32, batch_first=True, device=real_device).eval()
    patched = copy.deepcopy(theirs)
    parameters = list(patched.parameters())
    assert torch_tile.nn.patch(patched) is patched
    assert all(a is b for a, b in zip(parameters, patched.parameters(), strict=True))
    ours = pickle.loads(pickle.dumps(patched))
    source, target = torch.randn(2, 3, 20, 64, device=real_device)
    padding = torch.arange(20, device=real_device) >= torch.tensor([[20], [7], [13]], device=real_device)
    masks = {"src_key_padding_mask": padding, "tgt_mask": theirs.generate_square_subsequent_mask(20, real_device)}
    with torch.set_grad_enabled(gradients):
        with counting_attention() as calls:
            out = ours(source, target, **masks)
        torch.testing.assert_close(out, theirs(source, target, **masks), rtol=1e-4, atol=1e-4)
    assert calls == [4]


def test_an_encoder_layer_takes_no_shortcut_past_it():
    layer = torch.nn.TransformerEncoderLayer(64, 2, 32, batch_first=True)
    layer.self_attn = torch_tile.nn.MultiheadAttention(64, 2, batch_first=True)
    with torch.no_grad(), counting_attention() as calls:
        layer.eval()(torch.randn(3, 20, 64))
    assert calls == [1]


@pytest.mark.usefixtures("fresh_dynamo")
def test_it_traces_as_one_graph():
    ours, _ = module_pair("cpu")
    x, padding = torch.randn(20, 3, 64), torch.rand(3, 20) < 0.3
    compiled = torch.compile(ours, backend="eager", fullgraph=True, dynamic=True)
    for need_weights in (False, True):
        torch.testing.assert_close(compiled(x, x, x, padding, need_weights), ours(x, x, x, padding, need_weights))


def test_patching_nothing_warns():
    with pytest.warns(UserWarning, match="Linear holds no torch.nn.MultiheadAttention"):
        torch_tile.nn.patch(torch.nn.Linear(2, 2))
