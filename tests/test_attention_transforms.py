"""Attention under autograd, autocast, vmap, tracing and graph capture."""

import itertools
from functools import partial

import pytest
import torch
from attention_reference import plain_attention, qkv
from torch.export import Dim
from torch.utils.checkpoint import checkpoint

attention = torch.ops.tile.attention
varlen_attention = torch.ops.tile.varlen_attention


def plain(*inputs, **options):
    return plain_attention(*inputs, **options)[0]


def leaves(device, **sizes):
    return [x.requires_grad_() for x in qkv(device, torch.float32, **{"queries": 20, "keys": 24, **sizes})]


def with_gradients(function, inputs):
    out = function(*inputs)
    return out, *torch.autograd.grad(out.square().sum(), [x for x in inputs if x.requires_grad])


def test_gradients_through_either_result_alone(real_device):
    inputs = leaves(real_device)
    for index in range(2):
        ours, expected = (
            torch.autograd.grad(function(*inputs)[index].sum(), inputs, materialize_grads=True)
            for function in (torch.ops.tile.attention_with_lse, plain_attention)
        )
        torch.testing.assert_close(ours, expected)


def test_what_has_no_derivative_says_so():
    q, k, v = leaves("cpu")
    (gradient,) = torch.autograd.grad(attention(q, k, v).sum(), q, create_graph=True)
    with pytest.raises(RuntimeError, match="derivative for tile::_attention_backward is not implemented"):
        gradient.sum().backward()
    with pytest.raises(NotImplementedError, match="tile::attention has no forward-mode derivative"):
        torch.func.jvp(attention, (q, k, v), (q, k, v))


def test_a_changed_output_is_noticed():
    out = attention(*leaves("cpu"))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.mul_(2).sum().backward()


def test_checkpointing_draws_the_same_dropout(real_device):
    inputs, dropped = leaves(real_device), partial(attention, dropout_p=0.5)
    torch.manual_seed(1)
    expected = with_gradients(dropped, inputs)
    torch.manual_seed(1)
    torch.testing.assert_close(with_gradients(partial(checkpoint, dropped, use_reentrant=False), inputs), expected)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_autocast_follows_the_active_dtype(real_device, dtype):
    inputs, mask = leaves(real_device), torch.randn(20, 24, device=real_device)
    with torch.autocast(real_device.type, dtype):
        out = attention(*inputs, mask)
    assert out.dtype == dtype
    assert torch.equal(out, attention(*(x.to(dtype) for x in inputs), mask))
    assert torch.autograd.grad(out.sum(), inputs)[0].dtype == torch.float32


@pytest.mark.filterwarnings("error")  # PyTorch warns when it has to loop
def test_vmap_and_per_sample_gradients(real_device):
    def transformed(function, dims):
        def loss(q, k, mask, sinks):
            return function(q, k, k, mask, is_causal=True, sinks=sinks).square().sum()

        return torch.vmap(torch.func.grad_and_value(loss, (0, 1, 2, 3)), dims)

    shapes = [(2, 2, 20, 32), (1, 2, 24, 32), (20, 24), (2,)]
    for dims in itertools.product([None, -1], [None, 0], [None, 0], [None, 0]):
        if dims != (None,) * 4:
            sizes = [{None: s, 0: (3, *s), -1: (*s, 3)}[dim] for s, dim in zip(shapes, dims, strict=True)]
            inputs = [torch.randn(s, device=real_device) for s in sizes]
            expected = transformed(plain, dims)(*inputs)
            torch.testing.assert_close(transformed(attention, dims)(*inputs), expected, rtol=1e-4, atol=1e-4)


def test_nested_vmap_and_jacobians():
    q, k, v = qkv("cpu", torch.float32, batch=(2, 3), queries=2, keys=3, width=4)
    for transform in (lambda f: torch.vmap(torch.vmap(f)), torch.func.jacrev):
        torch.testing.assert_close(transform(attention)(q, k, v), transform(plain)(q, k, v))


def test_vmap_obeys_its_rule_for_randomness():
    q = torch.randn(20, 32).expand(2, -1, -1)

    def mapped(randomness):
        return torch.vmap(lambda x: attention(x, x, x, dropout_p=0.5), randomness=randomness)(q)

    assert torch.equal(*mapped("same"))
    assert not torch.equal(*mapped("different"))
    with pytest.raises(RuntimeError, match="randomness error mode"):
        mapped("error")


def packed_inputs(device):
    offsets = torch.tensor([0, 3, 20], dtype=torch.int32, device=device)
    return *(x.requires_grad_() for x in torch.randn(3, 20, 2, 32, device=device).unbind()), offsets, offsets, 17, 17


def test_vmap_over_packed_sequences():
    q, *rest = packed_inputs("cpu")
    out = torch.vmap(lambda x: varlen_attention(x, *rest))(torch.stack([q, -q]))
    assert torch.equal(out[1], varlen_attention(-q, *rest))


def test_opcheck(real_device):
    q, k, v = leaves(real_device, heads=4, key_heads=2)
    q = q.detach().transpose(1, 2).contiguous().transpose(1, 2).requires_grad_()
    mask, sinks = (torch.randn(sizes, device=real_device, requires_grad=True) for sizes in ((20, 24), (4,)))
    for op, inputs, options in [
        (torch.ops.tile.attention_with_lse, (q, k, v, mask), {"enable_gqa": True, "sinks": sinks, "window": (5, 5)}),
        (varlen_attention, packed_inputs(real_device), {"is_causal": True}),
    ]:
        assert set(torch.library.opcheck(op.default, inputs, options).values()) == {"SUCCESS"}


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))), ids=str)
def test_fake_results_have_the_real_strides(order):
    def strides(device):
        q = torch.empty_permuted((2, 3, 20, 32), (*order, 3), device=device).normal_().requires_grad_()
        return [x.stride() for x in with_gradients(lambda x: attention(x, x, x), [q])], q.stride()

    assert strides("meta") == strides("cpu")
    results, own = strides("cpu")
    assert results == [own, own]


class Layer(torch.nn.Module):
    def forward(self, x, mask):
        q, k, v = x.unflatten(-1, (3, 2, 32)).permute(2, 0, 3, 1, 4)
        return attention(q, k, v, mask[:, None, None], is_causal=True).transpose(1, 2).flatten(2)


def layer_inputs(batch, length, device):
    x = torch.randn(batch, length, 192, device=device, requires_grad=True)
    return x, torch.rand(batch, length, device=device) < 0.8


def test_export_keeps_sizes_symbolic(real_device):
    sizes = {0: Dim("batch"), 1: Dim("length")}
    exported = torch.export.export(Layer(), layer_inputs(2, 20, real_device), dynamic_shapes=[sizes, sizes])
    assert attention.default in [node.target for node in exported.graph.nodes]
    inputs = layer_inputs(3, 27, real_device)
    for program in (exported, exported.run_decompositions()):
        assert torch.equal(program.module()(*inputs), Layer()(*inputs))


@pytest.mark.usefixtures("fresh_dynamo")
def test_one_traced_graph_serves_all_sizes(real_device):
    compiled = torch.compile(Layer(), backend="aot_eager", fullgraph=True, dynamic=True)
    with torch._dynamo.config.patch(recompile_limit=1):
        for sizes in [(5, 20), (3, 27)]:
            inputs = layer_inputs(*sizes, real_device)
            torch.testing.assert_close(with_gradients(compiled, inputs), with_gradients(Layer(), inputs))


@pytest.mark.usefixtures("fresh_dynamo")
def test_lengths_that_depend_on_data():
    def function(q, k):
        k = k[k[:, 0] > 0]
        return attention(k, q, q) + attention(q, k, k).sum()

    q, k = torch.randn(2, 40, 32)
    assert torch.equal(torch.compile(function, backend="aot_eager", fullgraph=True)(q, k), function(q, k))


@pytest.mark.usefixtures("fresh_dynamo")
def test_inductor_calls_it(real_device):
    inputs = layer_inputs(2, 20, real_device)
    with torch.no_grad():
        assert torch.equal(torch.compile(Layer(), fullgraph=True, dynamic=True)(*inputs), Layer()(*inputs))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_cuda_graph_draws_new_dropout_each_time():
    inputs = qkv("cuda")

    def step():
        return with_gradients(partial(attention, dropout_p=0.5), [x.detach().requires_grad_() for x in inputs])

    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = step()
    torch.manual_seed(7)
    graph.replay()
    first = results[0].clone()
    graph.replay()
    assert not torch.equal(results[0], first)
    torch.manual_seed(7)
    step()
    torch.testing.assert_close(results, step())
