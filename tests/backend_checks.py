"""Compares a function under the backend with the same function in eager."""

import math

import torch
from torch.utils._pytree import tree_leaves

import torch_tile
from torch_tile._explain import record


def random(*shape, device="cpu", dtype=torch.float32):
    return (torch.randn(shape, dtype=torch.float64) * 3).to(device, dtype)


def with_special_values(x):
    """Overwrites the first elements, so that the last, which eager's CPU kernels treat apart, stay ordinary."""
    x[:9] = x.new_tensor([math.nan, math.inf, -math.inf, 0.0, -0.0, 0.5, -2.5, 100.0, -100.0])[torch.randperm(9)]
    return x


def _tensors(values):
    return [value for value in tree_leaves(values) if isinstance(value, torch.Tensor)]


def _sharing(tensors):
    """For each tensor, the first that has the same memory."""
    addresses = [tensor.untyped_storage().data_ptr() for tensor in tensors if tensor.numel()]
    return [addresses.index(address) for address in addresses]


def taken_strides(values):
    return [[step for size, step in zip(x.shape, x.stride(), strict=True) if size > 1] for x in _tensors(values)]


def _backward(outputs):
    losses = [
        (y * torch.arange(y.numel(), device=y.device).view(y.shape).cos()).sum() for y in outputs if y.requires_grad
    ]
    if losses:
        sum(losses).backward()


def check(fn, make_args, *, exact=False, graphs=1, any_unit_strides=False):
    """Values, dtypes, strides, aliasing, mutation and gradients. Returns the report of the forward pass."""
    torch.manual_seed(0)
    eager_args = make_args()
    expected = fn(*eager_args)
    torch.manual_seed(0)
    our_args = make_args()
    with torch._dynamo.error_on_graph_break(True):
        report = torch_tile.explain(fn, *our_args)
    assert report.graphs == graphs

    compare = {"equal_nan": True, "check_stride": not any_unit_strides, **({"rtol": 0, "atol": 0} if exact else {})}
    torch.testing.assert_close(report.result, expected, **compare)
    assert taken_strides(report.result) == taken_strides(expected)
    ours, eager = _tensors(our_args), _tensors(eager_args)
    torch.testing.assert_close(ours, eager, **compare)
    assert _sharing(ours + _tensors(report.result)) == _sharing(eager + _tensors(expected))
    _backward(_tensors(report.result))
    _backward(_tensors(expected))
    torch.testing.assert_close([x.grad for x in ours], [x.grad for x in eager], equal_nan=True)
    return report


def check_fused(fn, make_args, **options):
    """The same, and nothing is left to ATen."""
    report = check(fn, make_args, **options)
    assert report.fallbacks == {}, report
    assert report.kernels
    return report


def check_accurate(fn, *args):
    """Results and gradients are within twice eager's RMS error against float64, plus one unit in the last place."""

    def observe(run, widen=lambda x: x):
        inputs = [widen(x.detach()).requires_grad_(x.requires_grad) if x.is_floating_point() else x for x in args]
        outputs = _tensors(run(*inputs))
        _backward(outputs)
        return [x.detach() for x in outputs] + [x.grad for x in inputs if x.requires_grad]

    # Eager's CPU kernels keep some sums in float64, which a GPU's do not.
    last_places = 1 if torch_tile._C.current_simulation() is None else 2
    report = record(lambda: observe(torch.compile(fn, backend="tile", fullgraph=True)))
    for ours, eager, exact in zip(report.result, observe(fn), observe(fn, torch.Tensor.double), strict=True):
        assert (ours.dtype, ours.shape) == (eager.dtype, eager.shape)
        is_finite = exact.isfinite()
        torch.testing.assert_close(ours[~is_finite], eager[~is_finite], equal_nan=True)
        our_error, eager_error, size = (x[is_finite].norm() for x in (ours - exact, eager - exact, exact))
        assert our_error <= 2 * eager_error + last_places * torch.finfo(ours.dtype).eps * size, (
            f"{ours.shape}: our error is {our_error / size:.2e}, and eager's {eager_error / size:.2e}"
        )
    assert report.fallbacks == {}, report
    return report


def kernel_names(report):
    return [kernel.name for kernel in report.kernels for _ in range(kernel.calls)]
