"""In place of timings: what the machine code of the main GEMM and attention loops asks of an AMD GPU. Needs no GPU."""

import argparse
import sys
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from amd_code import LoopFigures, measure

from torch_tile import _testing

CHIPS = ["gfx942", "gfx90a", "gfx950"]


class Case(NamedTuple):
    plan: Callable[[str], str]  # the program for a chip
    kernel: int = -1
    least_share: float = 0


def gemm(m: int, n: int, k: int, layout: str, dtype: torch.dtype, chip: str) -> str:
    a, b = (
        torch.empty(shape, dtype=dtype, device="meta")
        if order == "n"
        else torch.empty(shape[::-1], dtype=dtype, device="meta").t()
        for shape, order in zip([(m, k), (k, n)], layout, strict=True)
    )
    return _testing.plan_gemm(a, b, chip=chip).program


def attention(width: int, dtype: torch.dtype, is_backward: bool, chip: str) -> str:
    q = torch.empty(4, 16, 4096, width, dtype=dtype, device="meta", requires_grad=True)
    programs = _testing.plan_attention(lambda: torch.ops.tile.attention(q, q, q, is_causal=True).sum().backward(), chip)
    return programs[is_backward]


def large_gemm(side: int, layout: str, dtype: torch.dtype = torch.bfloat16) -> Case:
    return Case(partial(gemm, side, side, side, layout, dtype), least_share=0.7)


CASES = {
    **{f"gemm 8192^3 bf16 {layout}": large_gemm(8192, layout) for layout in ("nt", "nn", "tn")},
    "gemm 4096^3 bf16 nt": large_gemm(4096, "nt"),
    "gemm 4096^3 f16 nn": large_gemm(4096, "nn", torch.float16),
    "gemm 4096^3 f32 nt": large_gemm(4096, "nt", torch.float32),
    "gemm 4096^3 f64 nt": large_gemm(4096, "nt", torch.float64),
    "gemm 1024^3 bf16 nt": Case(partial(gemm, 1024, 1024, 1024, "nt", torch.bfloat16)),
    "gemm 16x4096x4096 bf16 nt": Case(partial(gemm, 16, 4096, 4096, "nt", torch.bfloat16)),
    "attention 64 f16": Case(partial(attention, 64, torch.float16, False)),
    "attention 128 f16": Case(partial(attention, 128, torch.float16, False)),
    "attention 128 bf16": Case(partial(attention, 128, torch.bfloat16, False)),
    "attention 128 bf16, dq": Case(partial(attention, 128, torch.bfloat16, True), -2),
    "attention 128 bf16, dk and dv": Case(partial(attention, 128, torch.bfloat16, True)),
}


def figures_of(case: Case, chip: str) -> LoopFigures:
    binary = _testing.assemble(case.plan(chip), chip)[case.kernel]
    return measure(binary.image, binary.log, chip)


def shortfalls(case: Case, figures: LoopFigures) -> list[str]:
    demands = {
        "MFMA share": figures.mfma_share >= case.least_share,
        "bank conflicts": figures.bank_conflicts == 0,
        "load width": figures.load_bytes == {16},
        "scratch": figures.scratch_bytes == 0,
    }
    return [name for name, is_met in demands.items() if not is_met]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--chips", nargs="+", default=CHIPS, choices=CHIPS)
    parser.add_argument("--only", default="", help="a part of the cases' names")
    arguments = parser.parse_args()
    status = 0
    for chip in arguments.chips:
        print(f"{chip:<31}MFMA share  conflicts  load bytes  waves/SIMD  registers  LDS KiB")
        for name, case in CASES.items():
            if arguments.only not in name:
                continue
            figures = figures_of(case, chip)
            missed = shortfalls(case, figures)
            status |= bool(missed)
            print(
                f"{name:<31}{figures.mfma_share:>10.0%}{figures.bank_conflicts:>11}"
                f"{', '.join(map(str, sorted(figures.load_bytes))):>12}{figures.waves_per_simd:>12}"
                f"{figures.registers:>11}{figures.lds_bytes / 1024:>9.0f}"
                + (f"  MISSED: {', '.join(missed)}" if missed else ""),
                flush=True,
            )
    return status


if __name__ == "__main__":
    sys.exit(main())
