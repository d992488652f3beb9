"""Element types, math functions and products in tile IR."""

import pytest
import torch
from ir_programs import TYPES, assert_equal, integers, program, run

from torch_tile import _testing

FLOAT8 = [torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz]


def every_value(dtype):
    return torch.arange(256, dtype=torch.uint8).view(dtype)


@pytest.mark.parametrize("dtype", FLOAT8)
@pytest.mark.parametrize("copies", [1, 8])
def test_every_float8_widens_exactly(device, dtype, copies):
    x = every_value(dtype).repeat(copies)
    y = run("copy x -> y", device, threads=256, x=x, y=torch.empty(x.shape))
    assert_equal(y, x.float())
    assert_equal(y.signbit()[~y.isnan()], x.float().signbit()[~y.isnan()])


@pytest.mark.parametrize("dtype", FLOAT8)
@pytest.mark.parametrize("odd", [0, 1])
def test_float8_rounds_to_even_and_saturates(device, dtype, odd):
    values = every_value(dtype).float()
    values = values[values.isfinite()].sort().values
    ties = (values[1:] + values[:-1]) / 2
    special = torch.tensor([float("inf"), -float("inf"), float("nan"), 1e30, -1e5, 1e-40, -1e-40, -0.0])
    x = torch.cat([values, ties, ties.nextafter(ties * 2), ties.nextafter(ties * 0), special])
    x = torch.cat([x, torch.randn(2048 + odd - len(x))])
    y = run("copy x -> y", device, x=x, y=torch.empty(x.shape, dtype=dtype))
    expected = x.clamp(values[0], values[-1]).to(dtype)
    assert_equal(y.float(), expected.float())
    assert_equal(y.view(torch.uint8)[~x.isnan()], expected.view(torch.uint8)[~x.isnan()])


def test_float8_in_tiles_and_arithmetic(device):
    x = integers(32, 64, dtype=torch.float8_e4m3fn)
    body = """
      shared s: e4m3[32, 64]
      fragment f: e4m3[32, 64]
      fragment top: e4m3[32]
      copy x -> s
      parallel (i, j) over [32, 64] { f[i, j] = e4m3(f32(s[i, j]) * f32(0.5'e4m3)) }
      reduce max f dim 1 -> top
      parallel (i, j) over [32, 64] { y[i, j] = f32(f[i, j]) - f32(top[i]) }"""
    halves = x.float() / 2
    assert_equal(run(body, device, x=x, y=torch.empty(32, 64)), halves - halves.amax(1, keepdim=True))


UNARY = ["tan", "asin", "acos", "atan", "sinh", "cosh", "asinh", "atanh", "erfc"]
FUNCTIONS = {
    **{f"{name}(a)": getattr(torch, name) for name in UNARY},
    "acosh(abs(b))": lambda a, b: b.abs().acosh(),
    "atan2(a, b)": torch.atan2,
    "fmod(b, a)": lambda a, b: b.fmod(a),
}
NATIVE_ON_AMD = {
    "exp10(a)": lambda a: 10**a,
    "log10(abs(b))": lambda a, b: b.abs().log10(),
    "copy_sign(a, b)": torch.copysign,
    "fast_log2(abs(b))": lambda a, b: b.abs().log2(),
    "fast_div(a, b)": torch.div,
}


def test_fast_tanh(device):
    x = torch.cat(
        [torch.randn(250) * torch.logspace(-6, 2, 250), torch.tensor([0, 1e38, -1e38, 1, torch.inf, torch.nan])]
    )
    y = run("parallel (i) over [256] { y[i] = fast_tanh(x[i]) }", device, x=x, y=torch.empty(256))
    torch.testing.assert_close(y.double(), x.double().tanh(), rtol=2**-11, atol=2**-22, equal_nan=True)


@pytest.mark.parametrize("calls", [FUNCTIONS, NATIVE_ON_AMD], ids=["library", "native"])
def test_math_functions(device, calls):
    x = torch.rand(2, 256) * 1.8 - 0.9
    x[1] += 2 * x[1].sign()
    stores = "\n".join(f"y[{row}, i] = {call}" for row, call in enumerate(calls))
    body = f"parallel (i) over [256] {{\n let a = x[0, i]\n let b = x[1, i]\n {stores} }}"
    y = torch.empty(len(calls), 256)
    a, b = x.double()
    expected = torch.stack(
        [function(a, b) if "b)" in call or "b," in call else function(a) for call, function in calls.items()]
    )
    torch.testing.assert_close(run(body, device, x=x, y=y), expected.float(), rtol=1e-6, atol=0)


@pytest.mark.parametrize("dtype", [torch.int8, torch.int32, torch.int64])
def test_counting_bits(device, dtype):
    info = torch.iinfo(dtype)
    x = torch.randint(info.min, info.max, (128,), dtype=dtype) >> torch.randint(info.bits, (128,), dtype=dtype)
    x[0] = 0
    body = "parallel (i) over [128] {\n y[i, 0] = pop_count(x[i])\n y[i, 1] = leading_zeros(x[i]) }"
    words = [value % 2**info.bits for value in x.tolist()]
    y = run(body, device, x=x, y=torch.empty(128, 2, dtype=dtype))
    assert y.tolist() == [[word.bit_count(), info.bits - word.bit_length()] for word in words]


def product(operand, result, columns=96, transpose_b=True, a_scope="shared"):
    b_tile = f"{columns}, 64" if transpose_b else f"64, {columns}"
    b_region = f"0 +: {columns}, k +: 64" if transpose_b else f"k +: 64, 0 +: {columns}"
    return f"""
      {a_scope} a_tile: {TYPES[operand]}[64, 64]
      shared b_tile: {TYPES[operand]}[{b_tile}]
      fragment sums: {TYPES[result]}[64, {columns}]
      for k = 0 to 128 step 64 pipelined stages {1 if operand == torch.float32 else 2} {{
        copy a[0 +: 64, k +: 64] -> a_tile
        copy b[{b_region}] -> b_tile
        gemm a_tile, b_tile -> sums accumulate 0 < k tf32 {"transpose_b" if transpose_b else ""}
      }}
      copy sums -> c"""


PRODUCTS = [
    *[(dtype, torch.float32) for dtype in FLOAT8],
    (torch.int8, torch.int32),
    (torch.uint8, torch.int32),
    (torch.float32, torch.float32),
    (torch.float16, torch.float16),
]


@pytest.mark.parametrize(("operand", "result"), PRODUCTS, ids=TYPES.get)
@pytest.mark.parametrize(("transpose_b", "a_scope"), [(True, "shared"), (False, "shared"), (True, "fragment")])
def test_products(device, operand, result, transpose_b, a_scope):
    a, b = integers(64, 128, dtype=operand, limit=3), integers(128, 48, dtype=operand, limit=3)
    body = product(operand, result, 48, transpose_b, a_scope)
    c = run(body, device, a=a, b=b.T.contiguous() if transpose_b else b, c=torch.empty(64, 48, dtype=result))
    assert_equal(c, (a.double() @ b.double()).to(result))


@pytest.mark.parametrize(
    ("chip", "operand", "result", "instruction"),
    [
        ("sm_90a", torch.float8_e4m3fn, torch.float32, "m64n96k32.f32.e4m3.e4m3"),
        ("sm_90a", torch.int8, torch.int32, "m64n96k32.s32.s8.s8"),
        ("sm_90a", torch.float32, torch.float32, "m64n96k8.f32.tf32.tf32"),
        ("sm_90a", torch.float16, torch.float16, "m64n96k16.f16.f16.f16"),
        ("sm_89", torch.float8_e5m2, torch.float32, "m16n8k32.row.col.f32.e5m2.e5m2.f32"),
        ("sm_120", torch.float8_e4m3fn, torch.float32, "m16n8k32.row.col.f32.e4m3.e4m3.f32"),
        ("sm_80", torch.int8, torch.int32, "m16n8k32.row.col.s32.s8.s8.s32"),
        ("sm_80", torch.float32, torch.float32, "m16n8k8.row.col.f32.tf32.tf32.f32"),
    ],
)
def test_products_use_the_matrix_units(chip, operand, result, instruction):
    shapes = {"a": ((64, 128), operand), "b": ((96, 128), operand), "c": ((64, 96), result)}
    tensors = {name: torch.empty(shape, dtype=dtype) for name, (shape, dtype) in shapes.items()}
    [binary] = _testing.assemble(program(product(operand, result), tensors), chip)
    assert instruction in binary.assembly
    assert "(C75" not in binary.log


@pytest.mark.parametrize(("operand", "result"), [(torch.int8, torch.int32), (torch.float32, torch.float32)])
def test_an_accumulator_as_the_next_transposed_operand(device, operand, result):
    a = integers(64, 64, dtype=operand, limit=1)
    body = f"""
      shared s: {TYPES[operand]}[64, 64]
      fragment f: {TYPES[operand]}[64, 64]
      fragment sums: {TYPES[result]}[64, 64]
      copy a -> s
      gemm s, s -> sums transpose_b accumulate false tf32
      copy sums -> f
      gemm f, s -> sums transpose_a transpose_b tf32
      copy sums -> c"""
    square = a.float() @ a.float().T
    c = run(body, device, a=a, c=torch.empty(64, 64, dtype=result))
    assert_equal(c, (square + square.T @ a.float().T).to(result))


def test_float32_products_keep_their_precision_unless_allowed(device):
    a, b = torch.randn(64, 128), torch.randn(96, 128)
    body = product(torch.float32, torch.float32)
    expected = (a.double() @ b.double().T).float()
    exact = run(body.replace("tf32", ""), device, a=a, b=b, c=torch.empty(64, 96))
    torch.testing.assert_close(exact, expected, rtol=0, atol=1e-4)
    error = (run(body, device, a=a, b=b, c=torch.empty(64, 96)) - expected).abs()
    assert (error <= 2**-9 * (a.abs() @ b.abs().T)).all()


@pytest.mark.parametrize(("threads", "columns"), [(128, 256), (128, 208), (384, 256), (512, 160)])
def test_wide_products_compile_for_any_thread_count(device, threads, columns):
    rows = threads // 2
    a, b = integers(rows, 64, dtype=torch.float16), integers(64, columns, dtype=torch.float16)
    body = f"""
        shared a_tile: f16[{rows}, 32]
        shared b_tile: f16[32, {columns}]
        fragment sums: f32[{rows}, {columns}]
        for step = 0 to 2 pipelined stages 2 {{
          copy a[0 +: {rows}, step * 32 +: 32] -> a_tile
          copy b[step * 32 +: 32, 0 +: {columns}] -> b_tile
          gemm a_tile, b_tile -> sums accumulate 0 < step
        }}
        copy sums -> c"""
    c = run(body, device, threads=threads, a=a, b=b, c=torch.empty(rows, columns))
    assert_equal(c, a.float() @ b.float())
