"""torch.ops.tile.gemm under autograd, autocast, vmap and tracing."""

import itertools

import pytest
import torch
from gemm_reference import ACTIVATIONS, assert_accurate, eager_gemm, integers, operands
from torch.export import Dim

gemm = torch.ops.tile.gemm

SHAPES = [
    ((3, 4), (4, 2), (2,)),
    ((4,), (4,), ()),
    ((4,), (2, 4, 3), (3,)),
    ((2, 3, 4), (4,), (2, 1)),
    ((2, 3, 4), (4, 2), (3, 1)),
    ((2, 1, 3, 4), (2, 4, 2), (2,)),
]


def leaves(shapes, device, dtype=torch.float64):
    return tuple(torch.randn(sizes, dtype=dtype, device=device, requires_grad=True) for sizes in shapes)


@pytest.mark.parametrize("shapes", SHAPES, ids=str)
def test_gradients_of_every_rank(real_device, shapes):
    assert torch.autograd.gradcheck(gemm, leaves(shapes, real_device), check_forward_ad=True)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_first_and_second_derivatives_of_activations(real_device, activation):
    def function(a, b, bias):
        return gemm(a, b.t(), bias, activation)

    inputs = leaves([(3, 4), (2, 4), (2,)], real_device)
    assert torch.autograd.gradcheck(function, inputs, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(function, inputs, check_fwd_over_rev=True)


@pytest.mark.parametrize("out_dtype", [None, torch.float32], ids=str)
def test_gradients_of_a_linear_layer(device, out_dtype):
    def gradients(function, inputs, out_dtype):
        x, weight, bias = (tensor.detach().requires_grad_() for tensor in inputs)
        out = function(x, weight.t(), bias, "gelu", out_dtype)
        return torch.autograd.grad(out, (x, weight, bias), upstream.to(out.dtype))

    x, weight = operands(48, 40, 64, torch.bfloat16, device, "nt")
    inputs = x.view(2, 24, 64), weight.t(), torch.randn(40, dtype=torch.bfloat16, device=device)
    upstream = torch.randn(2, 24, 40, dtype=torch.bfloat16, device=device)
    ours = gradients(gemm, inputs, out_dtype)
    eager = gradients(eager_gemm, inputs, None)
    exact = gradients(eager_gemm, [tensor.double() for tensor in inputs], None)
    for results in zip(ours, eager, exact, strict=True):
        assert_accurate(*results)
    assert ours[1].is_contiguous()


@pytest.mark.parametrize("wanted", range(3))
@pytest.mark.parametrize("activation", ["none", "relu", "silu"])
@pytest.mark.parametrize("shapes", SHAPES[:2], ids=str)
def test_one_gradient_alone(shapes, activation, wanted):
    inputs = [tensor.requires_grad_(i == wanted) for i, tensor in enumerate(leaves(shapes, "cpu"))]
    ours, eager = (torch.autograd.grad(f(*inputs, activation).sum(), inputs[wanted]) for f in (gemm, eager_gemm))
    torch.testing.assert_close(ours, eager)


@pytest.mark.parametrize("shapes", [((0, 4), (4, 2)), ((3, 0), (0, 2)), ((2, 3, 4), (4, 0))], ids=str)
def test_gradients_of_empty_products(shapes):
    inputs = leaves(shapes, "cpu")
    torch.testing.assert_close(*(torch.autograd.grad(f(*inputs).sum(), inputs) for f in (gemm, eager_gemm)))


def test_backward_notices_a_changed_input():
    a, b = torch.ones(3, 4, requires_grad=True), torch.ones(4, 2)
    out = gemm(a, b)
    b.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_autocast_follows_the_active_dtype(real_device, dtype):
    a, b, bias = leaves([(16, 32), (32, 8), (8,)], real_device, torch.float32)
    with torch.autocast(real_device.type, dtype):
        out = gemm(a, b, bias)
        wide = gemm(a, b, bias, out_dtype=torch.float32)
        assert gemm(a.double(), b.double()).dtype == torch.float64
    assert out.dtype == dtype
    assert torch.equal(out, gemm(a.to(dtype), b.to(dtype), bias.to(dtype)))
    assert torch.equal(wide, gemm(a.to(dtype), b.to(dtype), bias, out_dtype=torch.float32))
    out.sum().backward()
    assert torch.equal(bias.grad, torch.full_like(bias, 16))


@pytest.mark.filterwarnings("error")  # PyTorch warns when it has to loop
@pytest.mark.parametrize("shapes", SHAPES, ids=str)
def test_vmap_over_any_arguments(real_device, shapes):
    for dims in itertools.product([None, -1], [None, 0], [None, 0]):
        if dims == (None, None, None):
            continue
        sizes = [{None: s, 0: (5, *s), -1: (*s, 5)}[dim] for s, dim in zip(shapes, dims, strict=True)]
        inputs = [integers(*s, dtype=torch.float64, device=real_device) for s in sizes]
        assert torch.equal(torch.vmap(gemm, dims)(*inputs), torch.vmap(eager_gemm, dims)(*inputs))


def test_nested_vmap_and_per_sample_gradients():
    def transformed(function):
        gradient = torch.func.grad(lambda weight, x: function(x, weight, None, "silu").sum())
        return torch.vmap(torch.vmap(gradient, (None, 0)), (0, None))

    weights, samples = torch.randn(2, 4, 3, dtype=torch.float64), torch.randn(5, 4, dtype=torch.float64)
    torch.testing.assert_close(transformed(gemm)(weights, samples), transformed(eager_gemm)(weights, samples))


@pytest.mark.parametrize(("shapes", "activation"), list(zip(SHAPES[1:], ACTIVATIONS, strict=True)), ids=str)
def test_opcheck(real_device, shapes, activation):
    results = torch.library.opcheck(gemm.default, (*leaves(shapes, real_device), activation))
    assert set(results.values()) == {"SUCCESS"}


class Layer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(16, 8)

    def forward(self, x):
        return gemm(x, self.linear.weight.t(), self.linear.bias, "relu")


def test_export_keeps_sizes_symbolic(real_device):
    layer = Layer().to(real_device)
    example = torch.randn(2, 5, 16, device=real_device)
    exported = torch.export.export(layer, (example,), dynamic_shapes=[{0: Dim("batch"), 1: Dim("length")}])
    assert gemm.default in [node.target for node in exported.graph.nodes]
    x = torch.randn(3, 7, 16, device=real_device)
    assert torch.equal(exported.module()(x), layer(x))


def test_sizes_that_depend_on_data():
    def function(x, weight):
        return gemm(x[x[:, 0] > 0], weight)

    x, weight = integers(9, 4), integers(4, 3)
    assert torch.equal(torch.compile(function, backend="aot_eager", fullgraph=True)(x, weight), function(x, weight))


def test_inductor_calls_it(real_device):
    layer = Layer().to(real_device)
    x = torch.randn(2, 5, 16, device=real_device)
    with torch.no_grad():
        assert torch.equal(torch.compile(layer, fullgraph=True, dynamic=True)(x), layer(x))
