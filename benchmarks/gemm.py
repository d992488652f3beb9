"""Times torch.ops.tile.gemm, with default settings, beside torch.mm. The method is in docs/performance.md.

On a machine with few cores, set OMP_PROC_BIND=true for the cpu section.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import shapes
import torch
from timing import Product, Replay, Shape, alternate, host_microseconds

import torch_tile  # noqa: F401

OURS: Product = torch.ops.tile.gemm
PEER: Product = torch.mm
CHECKED_ROWS = 64


def check(a: torch.Tensor, b: torch.Tensor) -> None:
    """Our error against float64 may be twice the peer's, plus one unit in the last place."""
    rows = torch.linspace(0, len(a) - 1, CHECKED_ROWS, device=a.device).long()
    exact = a[rows].double() @ b.double()
    ours, peer = ((product(a, b)[rows] - exact).norm() / exact.norm() for product in (OURS, PEER))
    floor = torch.finfo(a.dtype).eps * (a.shape[1] ** 0.5 if a.dtype == torch.float64 else 1)
    if not ours <= 2 * peer + floor:
        sys.exit(f"wrong result for {tuple(a.shape)} @ {tuple(b.shape)}: error {ours:.2e}, torch.mm's {peer:.2e}")


def device_times(shape: Shape) -> list[float]:
    operands = shape.rotating_operands()
    check(*operands[0])
    ours, peer = Replay(OURS, operands), Replay(PEER, operands)
    replays = ours.replays_in_a_round()
    return alternate(lambda: ours.microseconds(replays), lambda: peer.microseconds(replays))


def wall_times(shape: Shape, device: str, calls: int) -> list[float]:
    a, b = shape.operands(device)
    check(a, b)
    return alternate(*(partial(host_microseconds, partial(product, a, b), calls) for product in (OURS, PEER)))


def compare(title: str, cases: list[Shape], times: Callable[[Shape], list[float]] = device_times) -> None:
    print(f"\n{title:<40}{'ours, us':>10}{'torch.mm':>10}{'TFLOP/s':>9}{'speed':>8}")
    speeds = []
    for shape in cases:
        ours, peer = times(shape)
        speeds.append(peer / ours)
        print(f"{shape!s:<40}{ours:>10.1f}{peer:>10.1f}{shape.flops / ours / 1e6:>9.2f}{speeds[-1]:>7.2f}x", flush=True)
    geomean = statistics.geometric_mean(speeds)
    print(f"{title}: {len(speeds)} shapes, geomean {geomean:.3f}x, worst {min(speeds):.2f}x, best {max(speeds):.2f}x")


def first_calls() -> None:
    def milliseconds(compiler: str, shape: Shape, cache: str) -> float:
        command = [sys.executable, Path(__file__).with_name("first_call.py"), compiler]
        environment = {**os.environ, "TORCH_TILE_CACHE_DIR": cache, "TRITON_CACHE_DIR": cache}
        sizes = [str(size) for size in (shape.m, shape.n, shape.k)]
        return 1000 * float(subprocess.check_output([*command, *sizes], env=environment))

    print(f"\n{'First call in a process, ms':<40}{'cold':>10}{'from disk':>10}")
    cases = [("tile", shape) for shape in shapes.FIRST_CALLS] + [("triton", shapes.FIRST_CALLS[0])]
    for compiler, shape in cases:
        with tempfile.TemporaryDirectory() as cache:
            cold, warm = (milliseconds(compiler, shape, cache) for _ in range(2))
        print(f"{f'{compiler}: {shape}':<40}{cold:>10.1f}{warm:>10.1f}", flush=True)


def main() -> None:
    cpu_sizes = [(1024, 1024, 1024), (256, 256, 256), (128, 3072, 768), (1, 3072, 768)]
    cpu_shapes = [Shape(*sizes, layout, torch.float32) for sizes in cpu_sizes for layout in ("nn", "nt")]
    sections: dict[str, Callable[[], None]] = {
        "models": lambda: compare("Layers of real models", shapes.model_shapes()),
        "drawn": lambda: compare(f"Drawn with seed {options.seed}", shapes.drawn_shapes(options.seed, 60)),
        "squares": lambda: compare("Large squares", shapes.SQUARES),
        "unaligned": lambda: compare("Unaligned", shapes.UNALIGNED),
        "others": lambda: compare("Others", shapes.OTHERS),
        "host": lambda: compare("Host time per call", [Shape(64, 64, 64)], lambda s: wall_times(s, "cuda", 500)),
        "compile": first_calls,
        "cpu": lambda: compare(
            f"CPU, {torch.get_num_threads()} threads", cpu_shapes, lambda s: wall_times(s, "cpu", 20)
        ),
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=sections, help="by default, all that this machine can run")
    parser.add_argument("--seed", type=int, default=0, help="for the drawn shapes")
    options = parser.parse_args()
    has_gpu = torch.cuda.is_available()
    if not has_gpu and set(options.only or []) - {"cpu"}:
        parser.error("only the cpu section runs without a GPU")
    print(f"{torch.cuda.get_device_name() if has_gpu else 'No GPU'}, PyTorch {torch.__version__}")
    torch.manual_seed(0)
    for section in options.only or (sections if has_gpu else ["cpu"]):
        sections[section]()


if __name__ == "__main__":
    main()
