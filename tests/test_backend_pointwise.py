"""Fused pointwise operators against eager."""

import functools

import pytest
import torch
import torch.nn.functional as F
from backend_checks import check, check_fused, kernel_names, random, with_special_values

import torch_tile

pytestmark = pytest.mark.usefixtures("fresh_dynamo")
aten = torch.ops.aten
each_float = pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.float16, torch.bfloat16], ids=str)


def special_pair(device, dtype):
    return lambda: tuple(with_special_values(random(512, device=device, dtype=dtype)) for _ in range(2))


@each_float
def test_arithmetic_has_eagers_bits(real_device, dtype):
    def fn(a, b):
        with_numbers = (a + 0.1, 0.3 - a, a * 0.7, a / 0.3, a**2, a**3, a * 0, (-a).reciprocal())
        return (a * b + a) / b - a, *with_numbers, a.abs().sign(), a.floor() + b.ceil(), a.round() - b.trunc()

    check_fused(fn, special_pair(real_device, dtype), exact=True)


@each_float
def test_comparisons_and_choices_keep_nan(real_device, dtype):
    def fn(a, b):
        comparisons = (a < b, a >= 0.1, a == b, a != a, a.isnan() | (b <= 0.5), torch.logical_xor(a, b > a))
        extremes = (a.maximum(b), a.minimum(b), a.fmax(b), a.fmin(b), a.clamp(-1, 0.3), a.clamp(max=b), a.relu())
        return *comparisons, *extremes, torch.where(a > 0, a, b), a.masked_fill(b < 0, -torch.inf), F.hardtanh(a)

    check_fused(fn, special_pair(real_device, dtype), exact=True)


@each_float
def test_elementary_functions_and_activations(real_device, dtype):
    def fn(a, _):
        names = [
            "exp",
            "exp2",
            "expm1",
            "log",
            "log2",
            "log1p",
            "sin",
            "cos",
            "tanh",
            "erf",
            "sqrt",
            "rsqrt",
            "sigmoid",
        ]
        finite = a.clamp(-1e4, 1e4)
        activations = (F.silu(a), F.gelu(finite), F.gelu(a, approximate="tanh"), F.softplus(a, 2), F.elu(a, 0.5))
        return *(getattr(a, name)() for name in names), *activations, F.leaky_relu(a, 0.1)

    check_fused(fn, special_pair(real_device, dtype))


@each_float
def test_gradients_of_activations(real_device, dtype):
    def fn(grad, x):
        return (
            aten.threshold_backward(grad, x, 0),
            aten.leaky_relu_backward(grad, x, 0.1, False),
            aten.sigmoid_backward(grad, x),
            aten.tanh_backward(grad, x),
            aten.gelu_backward(grad, x),
            aten.gelu_backward(grad, x, approximate="tanh"),
            aten.native_dropout_backward(grad, x > 0, 1.25),
        )

    check_fused(
        fn, lambda: (random(512, device=real_device, dtype=dtype), random(512, device=real_device, dtype=dtype))
    )


def test_powers_and_alpha(real_device):
    def fn(a, b):
        return *(a**p for p in (0, 1, 0.5, -0.5, -1, -2, 1.7, 5)), a.add(b, alpha=0.3), a.sub(b, alpha=3)

    check_fused(fn, special_pair(real_device, torch.float32))


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.int32, torch.int64], ids=str)
def test_integers_wrap_and_divide_as_eager(real_device, dtype):
    def fn(a, b):
        wrapped = ((a * b + 100).long(), (a + 1) > a, (-a).double(), a.abs(), a**3, (a * 4) // 4, a.sub(b, alpha=3))
        divided = (a // 7, a % 7, a.fmod(7), a.div(7, rounding_mode="trunc"), a / 3)
        return *wrapped, *divided, ~a & b ^ 5, a.sign(), a.clamp(3, 90), a.maximum(b), a.to(torch.int16), a.bool()

    def make_args():
        limits = torch.iinfo(dtype)
        a, b = torch.randint(limits.min, limits.max, (2, 100), dtype=dtype)
        a[0], a[1] = limits.min, limits.max
        return a.to(real_device), b.to(real_device)

    check_fused(fn, make_args, exact=True)


def test_negative_divisors_and_bool_arithmetic(device):
    def fn(i, p, q):
        return i // -4, i % -4, p + q, p * q, p > q, ~p, p + 1, p * 2.5, torch.where(p, q, ~q)

    def make_args():
        return torch.arange(-9, 9, device=device), random(18, device=device) > 0, random(18, device=device) > 0

    check_fused(fn, make_args, exact=True)


def test_type_promotion(device):
    def fn(h, b, i, single):
        round_trips = (h.float().bfloat16().double(), (i * 1001).half(), (single * h).half())
        return h + b, h * i, h * single, h + single, h > single, i > 2.5, i == h, i.exp(), i + 0.5, *round_trips

    def make_args():
        h, b = (random(64, device=device, dtype=dtype) for dtype in (torch.float16, torch.bfloat16))
        return h, b, torch.arange(-32, 32, device=device), torch.tensor(0.1, dtype=torch.float64, device=device)

    check_fused(fn, make_args)


def test_constant_tensors_join_their_readers(real_device):
    def fn(x):
        filled = torch.full((3, 1), 0.1, device=x.device) * torch.where(x > 0, 1.0, -2.0)
        return torch.where(x > 1, x, 0.0) + filled + torch.ones_like(x), torch.zeros_like(x), torch.full_like(x, 7)

    check_fused(fn, lambda: (random(3, 20, device=real_device),), exact=True)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@each_float
def test_cpu_scalars_beside_gpu_tensors(dtype):
    def fn(x, real, whole):
        return x * real, real * x, x + real, x / real, real / x, x - whole, x > real

    for value in (0.1, 7.3):
        args = (random(64, device="cuda", dtype=dtype), torch.tensor(value, dtype=torch.float64), torch.tensor(3))
        check_fused(fn, lambda args=args: args, exact=True)


LAYOUTS = {
    "broadcast": lambda r: (r(5, 1, 33), r(7, 1)),
    "transposed": lambda r: (r(70, 50).t(), r(50, 70)),
    "permuted": lambda r: (r(3, 4, 5, 6).permute(2, 0, 3, 1), r(5, 3, 6, 4)),
    "channels_last": lambda r: (r(2, 8, 5, 3).contiguous(memory_format=torch.channels_last), r(8, 1, 1)),
    "sliced": lambda r: (r(9, 80)[1:, 3:67], r(8, 128)[:, ::2]),
    "expanded": lambda r: (r(1, 16).expand(40, 16), r(40, 1).expand(40, 16)),
    "no_dimensions": lambda r: (r(), r()),
    "many_blocks": lambda r: (r(40_001), r(1)),
}


def two_results(a, b):
    product = a * b
    return product, product.relu() - a


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(device, layout):
    make_tensor = functools.partial(random, device=device, dtype=torch.float16)
    report = check_fused(two_results, lambda: LAYOUTS[layout](make_tensor), exact=True)
    assert kernel_names(report) == ["mul_relu_sub"]


def test_alignment_may_change_between_calls(device):
    compiled = torch.compile(lambda x: x * x + 1, backend="tile")
    base = random(100, device=device, dtype=torch.float16)
    for offset in (0, 1, 4, 8):
        x = base[offset : offset + 64]
        assert torch.equal(compiled(x), x * x + 1)


def test_offsets_beyond_32_bits(real_device):
    # On the CPU, only the pages that are touched take memory.
    rows = torch.empty(2**32 + 64, dtype=torch.uint8, device=real_device).as_strided((3, 16), (2**31 + 16, 1))
    rows.copy_(torch.arange(48).view(3, 16))
    check_fused(lambda x: x * 3, lambda: (rows,), exact=True)


def test_sizes_and_numbers_that_change_are_operands(real_device):
    def fn(x, scale):
        return x * x.shape[0] + scale

    for rows, scale in [(3, 0.5), (9, 0.25), (200, 7.0)]:
        check(fn, lambda n=rows, s=scale: (random(n, 5, device=real_device), s))


@pytest.mark.parametrize(
    ("fn", "op", "reason"),
    [
        (lambda x: x[:0] + 1, "aten.add.Tensor", "its result is empty"),
        (lambda x: x.half() // 0.3, "aten.floor_divide.default", "rounds this quotient unevenly"),
        (lambda x: (x > 0).byte() < 300, "aten.lt.Scalar", "300 overflows u8"),
        (lambda x: x * 2j, "aten.mul.Tensor", "runs in Python"),
        (lambda x: x.cfloat().neg(), "aten.neg.default", "lack one of its dtypes"),
    ],
)
def test_what_cannot_match_eager_is_left_to_aten(fn, op, reason):
    assert reason in check(fn, lambda: (random(20),), exact=True).fallbacks[op]


@pytest.mark.parametrize(
    ("fn", "message"),
    [
        (lambda x: x // x, "ZeroDivisionError"),
        (lambda x: x - (x > 0), "Subtraction.*with a bool tensor"),
        (lambda x: x.half().masked_fill(x > 0, -1e9), "without overflow"),
    ],
)
def test_what_eager_refuses_is_refused(fn, message):
    with pytest.raises(RuntimeError, match=message):
        torch.compile(fn, backend="tile")(torch.tensor([1, 0]))


SPECIAL = """
    gammaln digamma erfinv ndtri log_ndtr erfcx i0 i0e i1 i1e bessel_j0 bessel_j1 bessel_y0 bessel_y1 modified_bessel_k0
    modified_bessel_k1 scaled_modified_bessel_k0 scaled_modified_bessel_k1 spherical_bessel_j0
"""


def test_special_functions_against_float64(real_device):
    functions = {name: getattr(torch.special, name) for name in SPECIAL.split()}
    functions |= {f"polygamma {n}": functools.partial(torch.polygamma, n) for n in (1, 2, 5)}
    sizes = torch.cat([torch.logspace(-20, 1.7, 300), torch.rand(300) * 20, 1 - torch.logspace(-7, 0, 50)])
    x = torch.cat([sizes, -sizes[sizes != sizes.round()], torch.tensor([1, 2, torch.nan])]).to(real_device)
    report = torch_tile.explain(lambda x: [function(x) for function in functions.values()], x)
    assert report.fallbacks == {}
    for (name, function), ours in zip(functions.items(), report.result, strict=True):
        # PyTorch's own float64 J and Y are only good to about 1e-6.
        limits = {"rtol": 3e-7, "atol": 2e-6 if name.startswith("bessel") else 1e-12}
        expected = function(x.double()).float()
        torch.testing.assert_close(ours, expected, **limits, equal_nan=True, msg=lambda text, n=name: f"{n}: {text}")


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_activations_of_every_16_bit_number(device, dtype):
    def fn(x):
        return F.gelu(x), F.gelu(x, approximate="tanh"), F.silu(x)

    x = torch.arange(-(2**15), 2**15, device=device).short().view(dtype)
    for ours, exact in zip(torch.compile(fn, backend="tile")(x), fn(x.double()), strict=True):
        torch.testing.assert_close(ours, exact.to(dtype), rtol=torch.finfo(dtype).eps, atol=1e-6, equal_nan=True)


def test_neighbouring_and_decimal_numbers(real_device):
    def fn(a, b):
        return a.nextafter(b), (a * 0).nextafter(b), a.round(decimals=2), a.round(decimals=-1), a.angle(), a.hypot(b)

    check_fused(lambda a, b: fn(a, b)[:-1], special_pair(real_device, torch.float32), exact=True)
    check_fused(fn, special_pair(real_device, torch.float32))
