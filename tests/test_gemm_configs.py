"""The kernels that the cost model picks for real GPUs, assembled without one."""

import re

import pytest
import torch
from gemm_reference import check_gemm, operands

from torch_tile import _testing

CHIPS = ["sm_80", "sm_89", "sm_90a", "sm_100", "sm_120"]
PROBLEMS = [
    (4096, 4096, 4096, torch.bfloat16, "nn"),
    (4096, 4096, 4096, torch.float16, "tt"),
    (2304, 2304, 8192, torch.bfloat16, "tn"),
    (1024, 1024, 1024, torch.bfloat16, "nt"),
    (128, 128, 65536, torch.bfloat16, "nt"),
    (128, 4096, 4096, torch.bfloat16, "nt"),
    (1, 4096, 4096, torch.bfloat16, "nt"),
    (4095, 4097, 4093, torch.bfloat16, "nn"),
    (2048, 2048, 2048, torch.float32, "nt"),
    (2048, 2048, 2048, torch.float64, "nn"),
]


def meta_operands(m, n, k, dtype, layout):
    return operands(m, n, k, dtype, "meta", layout)


def assert_assembles_cleanly(plan, chip):
    for binary in _testing.assemble(plan.program, chip):
        report = f"{plan.config}\n{binary.log}"
        assert binary.image.startswith(b"\x7fELF")
        assert set(re.findall(r"(\d+) bytes spill", binary.log)) == {"0"}, report
        assert "serialized" not in binary.log, report


@pytest.mark.parametrize("chip", CHIPS)
@pytest.mark.parametrize("problem", PROBLEMS, ids=str)
def test_default_configurations_neither_spill_nor_serialise(chip, problem):
    assert_assembles_cleanly(_testing.plan_gemm(*meta_operands(*problem), chip=chip), chip)


@pytest.mark.parametrize("chip", ["sm_80", "sm_90a"])
def test_nor_does_a_fused_epilogue(chip):
    a, b = meta_operands(4096, 4096, 4096, torch.bfloat16, "nt")
    assert_assembles_cleanly(_testing.plan_gemm(a, b, b[:, 0], "gelu", chip=chip), chip)


@pytest.mark.parametrize("chip", ["sm_80", "sm_89", "sm_90a"])
@pytest.mark.parametrize("m", [16, 4096])
@pytest.mark.parametrize(("dtype", "steps"), [(torch.int8, 1), (torch.float8_e4m3fn, 1), (torch.float8_e4m3fn, 32)])
def test_nor_do_scaled_products(chip, m, dtype, steps):
    a, b = torch.empty(m, 4096, dtype=dtype, device="meta"), torch.empty(4096, 4096, dtype=dtype, device="meta").t()
    scales = torch.empty(m, steps, device="meta"), torch.empty(steps, 4096 if steps == 1 else 32, device="meta")
    assert_assembles_cleanly(_testing.plan_scaled_gemm(a, b, *scales, chip=chip), chip)


@pytest.mark.parametrize("chip", ["sm_80", "sm_90a"])
@pytest.mark.parametrize("m", [16, 64, 4096])
def test_nor_do_4_bit_products(chip, m):
    x, scales = (torch.empty(*sizes, dtype=torch.bfloat16, device="meta") for sizes in ((m, 8192), (8192, 64)))
    codes, zeros = (torch.empty(8192, size, dtype=torch.int8, device="meta") for size in (4096, 64))
    assert_assembles_cleanly(_testing.plan_quantized_gemm(x, codes, scales, zeros, "int4", 128, chip=chip), chip)


@pytest.mark.parametrize("chip", ["sm_80", "sm_90a", "gfx942"])
@pytest.mark.parametrize(("n", "k"), [(4096, 4096), (768, 3072)])
def test_one_weight_needs_a_dozen_kernels_at_most(chip, n, k):
    a, b = meta_operands(16384, n, k, torch.bfloat16, "nt")
    rows = [*range(1, 130), *range(130, 2048, 31), *range(2048, 16385, 256), *range(2049, 16385, 509)]
    plans = {plan.program: plan.config for plan in (_testing.plan_gemm(a[:m], b, chip=chip) for m in rows)}
    assert len(plans) <= 12, "\n".join(plans.values())


def test_batches_that_share_a_weight_become_rows():
    a, b = meta_operands(4096, 1024, 1024, torch.bfloat16, "nt")
    assert _testing.plan_gemm(a.view(8, 128, 4, 1024), b, chip="sm_90a") == _testing.plan_gemm(a, b, chip="sm_90a")


def test_a_forced_configuration_is_used_and_then_dropped(device):
    a, b = operands(136, 136, 256, torch.float16, device)
    chosen = _testing.plan_gemm(a, b).config
    forced = re.sub(r"tile_k=(\d+)", lambda match: f"tile_k={64 if match[1] == '32' else 32}", chosen)
    check_gemm(a, b)
    before = _testing.compile_counts()
    with _testing.force_gemm_config(forced):
        assert _testing.plan_gemm(a, b).config == forced
        check_gemm(a, b)
    assert _testing.compile_counts() != before
    assert _testing.plan_gemm(a, b).config == chosen
