"""The norms, softmax and losses of torch.ops.tile against their namesakes and float64."""

import math

import pytest
import torch
import torch.nn.functional as F
from backend_checks import kernel_names, random

import torch_tile
from torch_tile import _testing

ops = torch.ops.tile


class Namesakes:
    rms_norm, layer_norm, group_norm = F.rms_norm, F.layer_norm, F.group_norm
    cross_entropy = F.cross_entropy

    def softmax(x, dim=-1, dtype=None):
        return F.softmax(x, dim, dtype=dtype)

    def linear_cross_entropy(x, weight, target, bias=None, **options):
        loss = F.cross_entropy(F.linear(x, weight, bias).flatten(0, -2), target.flatten(), **options)
        return loss.view(target.shape) if loss.dim() else loss


def classes(x, *shape, count):
    """Every fifth is ignored."""
    target = torch.arange(math.prod(shape), device=x.device)
    return torch.where(target % 5 == 3, -100, target * 37 % count).view(shape)


def ramp(x, *shape):
    return (torch.arange(math.prod(shape), device=x.device) % 7 / 8 + 0.5).to(x.dtype).view(shape)


# A function of the operators and some tensors, and their shapes.
CASES = {
    "rms_norm": (lambda o, x, w: o.rms_norm(x, [136], w, 1e-3), [(3, 5, 136), (136,)]),
    "layer_norm": (lambda o, x, w, b: o.layer_norm(x, [5, 27], w, b), [(7, 5, 27), (5, 27), (5, 27)]),
    "group_norm": (lambda o, x, w, b: o.group_norm(x, 3, w, b), [(2, 12, 5, 8), (12,), (12,)]),
    "softmax": (lambda o, x: o.softmax(x), [(6, 200)]),
    "cross_entropy": (lambda o, x: o.cross_entropy(x, classes(x, 9, count=150)), [(9, 150)]),
    "linear_cross_entropy": (
        lambda o, x, w, b: o.linear_cross_entropy(x / 8, w / 8, classes(x, 2, 6, count=50), b),
        [(2, 6, 16), (50, 16), (50,)],
    ),
}
VARIANTS = {
    "rms_norm without a weight": (lambda o, x: o.rms_norm(x, [40]), [(40,)]),
    "layer_norm with only a bias": (lambda o, x, b: o.layer_norm(x + 100, [4], None, b), [(4, 4), (4,)]),
    "layer_norm of one element": (lambda o, x, w, b: o.layer_norm(x, [1], w, b, 1.0), [(3, 1), (1,), (1,)]),
    "layer_norm of a slice": (lambda o, x, w: o.layer_norm(x[1:, 3:-2], [11], w[::2]), [(5, 16), (22,)]),
    "group_norm of vectors": (lambda o, x: o.group_norm(x, 2), [(3, 8)]),
    "group_norm, channels last": (lambda o, x, w: o.group_norm(x.movedim(3, 1), 6, w), [(1, 3, 5, 6), (6,)]),
    "softmax down columns": (lambda o, x: o.softmax(x, 1), [(2, 9, 5)]),
    "softmax of a transpose": (lambda o, x: o.softmax(x.t()), [(9, 5)]),
    "softmax of a broadcast": (lambda o, x: o.softmax(x.expand(3, 7), 1), [(7,)]),
    "softmax of a number": (lambda o, x: o.softmax(x, 0), [()]),
    "softmax of a long row": (lambda o, x: o.softmax(x), [(2, 40000)]),
    "softmax into float64": (lambda o, x: o.softmax(x, 0, torch.float64), [(9,)]),
    "cross_entropy of one row": (lambda o, x: o.cross_entropy(x, classes(x, count=5), reduction="none"), [(5,)]),
    "cross_entropy far from zero": (lambda o, x: o.cross_entropy(x + 1e4, classes(x, 4, count=5)), [(4, 5)]),
    "cross_entropy of images": (
        lambda o, x: o.cross_entropy(x, classes(x, 2, 3, 4, count=6), ramp(x, 6), reduction="none"),
        [(2, 6, 3, 4)],
    ),
    "cross_entropy, smoothed": (
        lambda o, x: o.cross_entropy(x, classes(x, 3, count=9), ignore_index=1, label_smoothing=0.2, reduction="sum"),
        [(3, 9)],
    ),
    "cross_entropy, smoothed and weighted": (
        lambda o, x: o.cross_entropy(x, classes(x, 7, count=9), ramp(x, 9), label_smoothing=0.2),
        [(7, 9)],
    ),
    "cross_entropy with probabilities": (
        lambda o, x: o.cross_entropy(x, ramp(x, 4, 9) / 8, ramp(x, 9), label_smoothing=0.1),
        [(4, 9)],
    ),
    "linear_cross_entropy in slices": (
        lambda o, x, w, b: o.linear_cross_entropy(
            x / 4, w / 4, classes(x, 1100, count=4001), b, reduction="none", label_smoothing=0.1
        ),
        [(1100, 8), (4001, 8), (4001,)],
    ),
}


def inputs(shapes, **options):
    return [random(*shape, **options).requires_grad_() for shape in shapes]


def with_gradients(fn, args):
    result = fn(*args)
    return [result, *torch.autograd.grad(result, args, ramp(result, *result.shape))]


def assert_accurate(case, **options):
    """Within twice eager's RMS error, plus one unit in the last place."""
    fn, shapes = case
    args = inputs(shapes, **options)
    ours = with_gradients(lambda *x: fn(ops, *x), args)
    eager = with_gradients(lambda *x: fn(Namesakes, *x), args)
    exact = with_gradients(lambda *x: fn(Namesakes, *x), [x.double() for x in args])
    for own, theirs, truth in zip(ours, eager, exact, strict=True):
        assert (own.dtype, own.shape) == (theirs.dtype, theirs.shape)
        unit = max(torch.finfo(own.dtype).eps, 1e-14)
        assert (own - truth).norm() <= 2 * (theirs - truth).norm() + unit * truth.norm()


@pytest.mark.parametrize("name", CASES)
def test_each_operator_on_each_target(device, name):
    assert_accurate(CASES[name], device=device, dtype=torch.bfloat16)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("name", CASES)
def test_wider_dtypes(real_device, name, dtype):
    assert_accurate(CASES[name], device=real_device, dtype=dtype)


@pytest.mark.parametrize("name", VARIANTS)
def test_variants(real_device, name):
    assert_accurate(VARIANTS[name], device=real_device)


def test_other_sizes_compile_nothing():
    ops.layer_norm(random(5, 1000), [1000], random(1000))
    before = _testing.compile_counts()
    for rows, columns in [(2, 1008), (300, 1024)]:
        x, weight = random(rows, columns), random(columns)
        torch.testing.assert_close(ops.layer_norm(x, [columns], weight), F.layer_norm(x, [columns], weight))
    assert _testing.compile_counts() == before


def test_special_values(device):
    x = torch.tensor([[0, -math.inf, 1], [-math.inf] * 3, [math.inf, 0, 1], [math.nan, 0, 1]], device=device)
    target = torch.tensor([1, 0, 1, -100], device=device)
    torch.testing.assert_close(ops.softmax(x), x.softmax(-1), equal_nan=True)
    losses = [
        with_gradients(lambda x, o=o: o.cross_entropy(x, target, reduction="none"), [x.requires_grad_()])
        for o in (ops, Namesakes)
    ]
    torch.testing.assert_close(*losses, equal_nan=True)


@pytest.mark.parametrize("name", ["rms_norm", "group_norm", "softmax", "cross_entropy"])
def test_no_rows(name):
    fn, shapes = CASES[name]
    if name == "cross_entropy":
        fn = lambda o, x: o.cross_entropy(x, classes(x, 0, count=1))  # noqa: E731
    args = inputs([(0, *shapes[0][1:]), *shapes[1:]])
    results = [with_gradients(lambda *x, o=o: fn(o, *x), args) for o in (ops, Namesakes)]
    torch.testing.assert_close(*results, equal_nan=True)


def test_the_logits_are_never_held_together():
    x, weight = inputs([(2048, 8), (8192, 8)])
    with torch.profiler.profile(profile_memory=True) as profile:
        ops.linear_cross_entropy(x, weight, classes(x, 2048, count=8192)).backward()
    largest = max(event.nbytes() for event in profile.profiler.kineto_results.events() if event.name() == "[memory]")
    assert 0 < largest <= 2048 * 8192 * 4 // 4


CALLS = {
    "rms_norm": lambda: (*inputs([(3, 8)]), [8], *inputs([(8,)])),
    "layer_norm": lambda: (*inputs([(3, 8)]), [8], *inputs([(8,), (8,)])),
    "group_norm": lambda: (*inputs([(3, 8, 5)]), 2, *inputs([(8,), (8,)])),
    "softmax": lambda: (*inputs([(3, 8)]), 0),
    "cross_entropy": lambda: (*inputs([(3, 8)]), torch.tensor([1, 7, 0])),
    "linear_cross_entropy": lambda: (*inputs([(3, 8), (5, 8)]), torch.tensor([1, 4, 0])),
}


@pytest.mark.parametrize("name", CALLS)
def test_opcheck(name):
    torch.library.opcheck(getattr(ops, name).default, CALLS[name]())


@pytest.mark.parametrize("name", CASES)
def test_per_sample_gradients(name):
    fn, shapes = CASES[name]
    first, *rest = [random(2, *shapes[0]), *(random(*shape) for shape in shapes[1:])]

    def gradients(o):
        gradient = torch.func.grad_and_value(lambda *x: fn(o, *x).sin().sum(), tuple(range(len(shapes))))
        return torch.vmap(lambda x: gradient(x, *rest))(first)

    torch.testing.assert_close(gradients(ops), gradients(Namesakes), rtol=1e-3, atol=1e-4)


def test_vmap_over_weights_alone():
    x, weights = random(4, 8), random(8, 3)
    results = [torch.vmap(lambda w, o=o: o.layer_norm(x, [8], w), 1)(weights) for o in (ops, Namesakes)]
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("name", CASES)
def test_autocast_gives_the_namesakes_dtypes(real_device, name):
    fn, shapes = CASES[name]
    args = inputs(shapes, device=real_device, dtype=torch.float32 if "linear" in name else torch.bfloat16)
    with torch.autocast(real_device.type, torch.bfloat16):
        ours, eager = (fn(o, *args) for o in (ops, Namesakes))
    assert ours.dtype == eager.dtype
    torch.testing.assert_close(ours, eager, rtol=2e-2, atol=5e-2)


def test_the_backend_fuses_them(fresh_dynamo):
    def fn(x, y, weight, target):
        return ops.cross_entropy(ops.softmax(ops.rms_norm(x + y, [24], weight)), target, reduction="none")

    args = *inputs([(5, 24), (5, 24), (24,)]), torch.arange(5)
    report = torch_tile.explain(fn, *args)
    assert report.fallbacks == {}
    assert len(kernel_names(report)) <= 2
    results = [torch.autograd.grad(each.sum(), args[:3]) for each in (report.result, fn(*args))]
    torch.testing.assert_close(*results)


def test_the_backend_saves_only_the_narrow_logits(fresh_dynamo):
    def fn(x, target):
        return F.cross_entropy((x * 2).float().view(-1, 500), target)

    x, target = random(2, 6, 500, dtype=torch.bfloat16).requires_grad_(), torch.arange(12)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda each: saved.append(each.nbytes) or each, lambda each: each):
        loss = torch.compile(fn, backend="tile")(x, target)
    assert x.nbytes <= sum(saved) < 1.1 * x.nbytes
    torch.testing.assert_close(*(torch.autograd.grad(each, x) for each in (loss, fn(x, target))))


def test_many_long_rows_of_logits_are_read_in_one_pass():
    x, target = random(264, 16392, dtype=torch.bfloat16), torch.arange(264) * 61
    x[0, :9000] = -math.inf
    x[0, 0] = 1
    with torch_tile.simulate("sm_90a"):
        losses = ops.cross_entropy(x, target, reduction="none")
    torch.testing.assert_close(losses, F.cross_entropy(x.double(), target, reduction="none").bfloat16())


@pytest.mark.parametrize(("name", "rows", "length"), [("layer_norm", 528, 8200), ("softmax", 264, 16392)])
def test_long_rows_wait_in_shared_memory(name, rows, length):
    x, weight = (random(*shape, dtype=torch.bfloat16) for shape in [(rows, length), (length,)])
    call = {"layer_norm": lambda o, x, w: o.layer_norm(x, [length], w, w), "softmax": lambda o, x, _: o.softmax(x)}[
        name
    ]
    with torch_tile.simulate("sm_90a"):
        ours = call(ops, x, weight)
    torch.testing.assert_close(ours, call(Namesakes, x.double(), weight.double()).bfloat16())


X = torch.zeros(3, 8)
TARGET = torch.tensor([0, 1, 2])
MISTAKES = {
    r"normalized_shape is \[3\]": lambda: ops.layer_norm(X, [3]),
    r"weight is \[4\], but must be \[8\]": lambda: ops.rms_norm(X, [8], X[0, :4]),
    "input is int64": lambda: ops.rms_norm(X.long(), [8]),
    "bias is on meta": lambda: ops.layer_norm(X, [8], None, X[0].to("meta")),
    "num_groups is 3": lambda: ops.group_norm(X, 3),
    "Dimension out of range": lambda: ops.softmax(X, 2),
    "reduction is 'max'": lambda: ops.cross_entropy(X, TARGET, reduction="max"),
    "label_smoothing is 2": lambda: ops.cross_entropy(X, TARGET, label_smoothing=2),
    r"target is \[2\], but must be \[3\]": lambda: ops.cross_entropy(X, TARGET[:2]),
    "one entry for each of 8 classes": lambda: ops.cross_entropy(X, TARGET, X[0, :3]),
    "index 8 is out of bounds": lambda: ops.cross_entropy(X, TARGET + 6),
    "target has no gradient": lambda: ops.cross_entropy(X, X.clone().requires_grad_()),
    r"must be \(classes, 8\)": lambda: ops.linear_cross_entropy(X, X.t(), TARGET),
    "index 3 is out of bounds": lambda: ops.linear_cross_entropy(X, X, TARGET + 1),
    "forward-mode": lambda: torch.func.jvp(ops.softmax, (X,), (X,)),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_mistakes_are_named(message):
    with pytest.raises((RuntimeError, IndexError), match=message):
        MISTAKES[message]()
