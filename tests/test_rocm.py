"""The code that real AMD GPUs would get, linked and read without one."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from backend_checks import check, check_fused
from gemm_reference import operands
from ir_programs import TYPES, assert_equal, integers, program, run

import torch_tile
from torch_tile import _testing

sys.path.append(str(Path(__file__).parents[1] / "benchmarks"))
import amd
import amd_code

ops = torch.ops.tile
LDS_BYTES = {"gfx90a": 65536, "gfx942": 65536, "gfx950": 163840}
every_chip = pytest.mark.parametrize("chip", LDS_BYTES)


def assert_fits(text, chip):
    for binary in _testing.assemble(text, chip):
        used = amd_code.resources(binary.log)
        waves_per_simd = -(-used["max_flat_workgroup_size"] // 256)
        assert binary.image.startswith(b"\x7fELF")
        assert used["wavefront_size"] == 64
        assert used["group_segment_fixed_size"] <= LDS_BYTES[chip]
        assert used["vgpr_count"] * waves_per_simd <= 512, binary.log
        assert used["private_segment_fixed_size"] == 0, binary.log


def meta(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


@every_chip
@pytest.mark.parametrize(
    "problem",
    [
        (4095, 4097, 4093, torch.float16, "tt"),
        (1024, 1024, 1024, torch.bfloat16, "nn"),
        (128, 128, 65536, torch.bfloat16, "nt"),
        (1, 4096, 4096, torch.bfloat16, "nt"),
        (2048, 2048, 2048, torch.float32, "nt"),
        (2048, 2048, 2048, torch.float64, "nn"),
    ],
    ids=str,
)
def test_products_fit(chip, problem):
    m, n, k, dtype, layout = problem
    a, b = operands(m, n, k, dtype, "meta", layout)
    assert_fits(_testing.plan_gemm(a, b, meta(n, dtype=dtype), "gelu", chip=chip).program, chip)


@every_chip
@pytest.mark.parametrize(("dtype", "steps"), [(torch.int8, 1), (torch.float8_e4m3fnuz, 32)], ids=str)
def test_scaled_products_fit(chip, dtype, steps):
    a = meta(4096, 4096, dtype=dtype)
    scales = meta(4096, steps, dtype=torch.float32), meta(steps, 4096 if steps == 1 else 32, dtype=torch.float32)
    assert_fits(_testing.plan_scaled_gemm(a, a.t(), *scales, chip=chip).program, chip)


def training(width, dtype=torch.bfloat16, **options):
    q = meta(4, 16, 2048, width, dtype=dtype).requires_grad_()
    ops.attention(q, q, q, **options).sum().backward()


def packed():
    q, offsets = meta(5000, 8, 64), meta(5, dtype=torch.int32)
    ops.varlen_attention(q, q, q, offsets, offsets, 2000, 2000, is_causal=True)


def paged(cache=torch.bfloat16):
    pages = meta(512, 16, 8, 128, dtype=cache)
    ops.paged_attention(meta(8, 1, 32, 128), pages, pages, meta(8, 64, dtype=torch.int32), meta(8, dtype=torch.int32))


def latent():
    table, lengths = meta(8, 64, dtype=torch.int32), meta(8, dtype=torch.int32)
    ops.mla_decode(meta(8, 1, 128, 576), meta(512, 64, 1, 576), table, lengths, scale=0.1)


ATTENTION = {
    "64 with a mask and dropout": lambda: training(64, attn_mask=meta(2048, 2048), dropout_p=0.1),
    "128 causal": lambda: training(128, torch.float16, is_causal=True),
    "256": lambda: training(256),
    "float32": lambda: training(64, torch.float32),
    "packed": packed,
    "decoding": lambda: ops.attention(
        meta(8, 32, 1, 128), meta(8, 8, 4096, 128), meta(8, 8, 4096, 128), enable_gqa=True
    ),
    "paged": paged,
    "paged in 8 bits": lambda: paged(torch.float8_e4m3fn),
    "latent": latent,
}


@every_chip
@pytest.mark.parametrize("name", ATTENTION)
def test_attention_fits(chip, name):
    programs = _testing.plan_attention(ATTENTION[name], chip)
    assert programs
    for text in programs:
        assert_fits(text, chip)


@pytest.fixture
def simulated_and_linked(chip, tmp_path, monkeypatch, fresh_dynamo):
    """Simulates the test, and then checks the real code of each program that it compiled."""
    monkeypatch.setenv("TORCH_TILE_DUMP", str(tmp_path))
    with torch_tile.simulate(chip, units=5):
        yield
    monkeypatch.delenv("TORCH_TILE_DUMP")
    programs = list(tmp_path.glob("*/00-input.tile"))
    assert programs
    for path in programs:
        assert_fits(path.read_text(), chip)


@every_chip
def test_a_compiled_graphs_kernels_fit(simulated_and_linked):
    def block(tokens, table, weight):
        x = torch.nn.functional.layer_norm(table[tokens], (72,))
        return torch.nn.functional.gelu(x @ weight).log_softmax(1).sum(0)

    def make_args():
        return torch.randint(50, (24,)), torch.randn(50, 72).requires_grad_(), torch.randn(72, 136) / 8

    assert check(block, make_args).kernels


@every_chip
def test_gated_and_grouped_products_fit_in_the_largest_tiles(chip, simulated_and_linked):
    x, gate, up = (integers(*shape, dtype=torch.half, limit=1) for shape in [(200, 128), (136, 128), (136, 128)])
    large = meta(8192, 8192 + 64)
    with _testing.force_gemm_config(_testing.plan_gemm(large, large.t(), chip=chip).config):
        report = check_fused(lambda x, a, b: (x @ a.t()).relu() * (x @ b.t()), lambda: (x, gate, up), exact=True)
        grouped = ops.grouped_gemm(x, torch.stack([gate, up]).mT, torch.tensor([90, 200], dtype=torch.int32))
    assert len(report.kernels) == 1
    assert_equal(grouped, torch.cat([x[:90] @ gate.t(), x[90:] @ up.t()]))


@every_chip
@pytest.mark.parametrize("rows", [1, 4096])
def test_quantized_products_fit(chip, rows):
    operands = meta(rows, 4096), meta(4096, 2048, dtype=torch.uint8), meta(4096, 32)
    assert_fits(_testing.plan_quantized_gemm(*operands, None, "int4", 128, chip=chip).program, chip)


@pytest.mark.parametrize(("shift", "gfx942", "gfx950"), [(2, 0, 0), (3, 2, 1), (7, 62, 31)])
def test_the_reader_of_machine_code_sees_bank_conflicts(shift, gfx942, gfx950):
    registers = amd_code.Registers(threads=64)
    registers.run(amd_code.parse(f"v_lshlrev_b32_e32 v1, {shift}, v0"))
    read = amd_code.parse("ds_read_b32 v2, v1 offset:512")
    assert [amd_code.extra_passes(read, registers, chip) for chip in ("gfx942", "gfx950")] == [gfx942, gfx950]


@pytest.mark.parametrize(
    ("chip", "name"),
    [
        *[(chip, "gemm 8192^3 bf16 nt") for chip in LDS_BYTES],
        ("gfx942", "gemm 4096^3 f16 nn"),
        ("gfx942", "gemm 8192^3 bf16 tn"),
        ("gfx950", "gemm 8192^3 bf16 tn"),
        ("gfx942", "attention 128 bf16"),
        ("gfx950", "attention 64 f16"),
    ],
)
def test_main_loops_keep_the_matrix_units_fed(chip, name):
    figures = amd.figures_of(amd.CASES[name], chip)
    assert amd.shortfalls(amd.CASES[name], figures) == [], figures


def product(operand, result):
    body = f"""
      shared a_tile: {TYPES[operand]}[64, 128]
      shared b_tile: {TYPES[operand]}[64, 128]
      fragment sums: {TYPES[result]}[64, 64]
      copy a -> a_tile
      copy b -> b_tile
      gemm a_tile, b_tile -> sums transpose_b accumulate false
      copy sums -> c"""
    tile = meta(64, 128, dtype=operand)
    return program(body, {"a": tile, "b": tile, "c": meta(64, 64, dtype=result)}, threads=256)


@pytest.mark.parametrize(
    ("chip", "operand", "result", "instruction"),
    [
        ("gfx90a", torch.int8, torch.int32, "i32_16x16x16i8"),
        ("gfx90a", torch.float8_e4m3fnuz, torch.float32, "f32_16x16x16bf16_1k"),
        ("gfx942", torch.int8, torch.int32, "i32_16x16x32_i8"),
        ("gfx942", torch.float8_e4m3fnuz, torch.float32, "f32_16x16x32_fp8_fp8"),
        ("gfx942", torch.float8_e5m2fnuz, torch.float32, "f32_16x16x32_bf8_bf8"),
        ("gfx942", torch.float8_e4m3fn, torch.float32, "f32_16x16x16_bf16"),
        ("gfx950", torch.int8, torch.int32, "i32_16x16x64_i8"),
        ("gfx950", torch.float16, torch.float32, "f32_16x16x32_f16"),
        ("gfx950", torch.float8_e4m3fn, torch.float32, "f32_16x16x32_fp8_fp8"),
        ("gfx950", torch.float8_e5m2fnuz, torch.float32, "f32_16x16x32_bf16"),
    ],
)
def test_products_use_the_matrix_units(chip, operand, result, instruction):
    [binary] = _testing.assemble(product(operand, result), chip)
    assert set(re.findall(r"v_mfma_(\w+)", amd_code.disassemble(binary.image))) == {instruction}


@every_chip
@pytest.mark.parametrize("scope", ["shared", "global"])
def test_accumulators_are_stored_to_tiles_of_any_rank(chip, scope):
    a, b = integers(32, 64, dtype=torch.float16), integers(48, 64, dtype=torch.float16)
    destination = "c[1, 0 +: 32, 2, 0 +: 48]"
    stores = {
        "global": f"copy sums -> {destination}",
        "shared": f"copy sums -> staged[1, 0 +: 32, 1, 0 +: 48]\n copy staged[1, 0 +: 32, 1, 0 +: 48] -> {destination}",
    }
    body = f"""
      shared a_tile: f16[32, 64]
      shared b_tile: f16[48, 64]
      shared staged: f32[2, 32, 2, 48]
      fragment sums: f32[32, 48]
      copy a -> a_tile
      copy b -> b_tile
      gemm a_tile, b_tile -> sums transpose_b accumulate false
      {stores[scope]}"""
    expected = torch.zeros(2, 32, 3, 48)
    expected[1, :, 2] = a.float() @ b.float().T
    with torch_tile.simulate(chip):
        assert_equal(run(body, torch.device("cpu"), a=a, b=b, c=torch.zeros(2, 32, 3, 48)), expected)


def test_missing_ocml_is_explained(tmp_path):
    text = program("parallel (i) over [128] { y[i] = tanh(y[i]) }", {"y": torch.empty(128)})
    script = f"from torch_tile import _testing; _testing.assemble({text!r}, 'gfx942')"
    environment = {**os.environ, "HIP_DEVICE_LIB_PATH": str(tmp_path)}
    result = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True)
    assert re.search("gfx942 has no tanhf without ROCm's ocml.bc.*HIP_DEVICE_LIB_PATH", result.stderr), result.stderr
