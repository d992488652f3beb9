"""Times attention for one new token: over a dense cache beside cuDNN, and over paged and latent caches.

Results are checked against float64 first. Speed is the cache's bytes over the time. The method is in
docs/performance.md.
"""

import argparse
import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
import torch.nn.functional as F
from timing import FEWEST_CALLS, Operands, Replay, alternate, copies_to_rotate, host_microseconds
from torch.nn.attention import SDPBackend, sdpa_kernel

import torch_tile  # noqa: F401

Tensor = torch.Tensor
LATENT_WIDTH = 576
LATENT_VALUES = 512


@dataclass(frozen=True)
class Case:
    batch: int
    keys: int
    page: int | None = None  # without it, the cache is dense
    heads: int = 32
    key_heads: int = 8
    width: int = 128
    ragged: bool = False  # lengths are then spread evenly up to `keys`
    fp8: bool = False
    dtype: torch.dtype = torch.bfloat16

    def __str__(self) -> str:
        words = [f"{self.batch} x {self.keys}", f"{self.heads}/{self.key_heads} x {self.width}"]
        words += [f"pages of {self.page}"] * bool(self.page)
        return ", ".join(words + [name for name in ("ragged", "fp8") if getattr(self, name)])

    @property
    def widths(self) -> Sequence[int]:
        return [self.width] * (1 if self.width == LATENT_WIDTH else 2)

    @property
    def lengths(self) -> Sequence[int]:
        return [self.keys * (i + 1) // self.batch if self.ragged else self.keys for i in range(self.batch)]

    @property
    def bytes(self) -> int:
        return sum(self.lengths) * self.key_heads * sum(self.widths) * (1 if self.fp8 else self.dtype.itemsize)

    def operands(self, device: str) -> tuple[Tensor, ...]:
        random = partial(torch.randn, dtype=self.dtype, device=device)
        if self.page is None:
            caches = [random(self.batch, self.key_heads, self.keys, width) for width in self.widths]
            return random(self.batch, self.heads, 1, self.width), *caches
        pages = self.batch * math.ceil(self.keys / self.page)
        stored = torch.float8_e4m3fn if self.fp8 else self.dtype
        caches = [random(pages, self.page, self.key_heads, width).to(stored) for width in self.widths]
        table = torch.randperm(pages, dtype=torch.int32, device=device).view(self.batch, -1)
        lengths = torch.tensor(self.lengths, dtype=torch.int32, device=device)
        return random(self.batch, 1, self.heads, self.width), *caches, table, lengths

    def rotating_operands(self) -> Operands:
        copies = [self.operands("cuda") for _ in range(copies_to_rotate(self.bytes))]
        return copies * math.ceil(FEWEST_CALLS / len(copies))

    def ours(self, *operands: Tensor, scale: float | None = None) -> Tensor:
        ops = torch.ops.tile
        paged = ops.mla_decode if self.width == LATENT_WIDTH else ops.paged_attention
        out: Tensor = (paged if self.page else partial(ops.attention, enable_gqa=True))(*operands, scale=scale)
        return out

    def plain(self, operands: Sequence[Tensor], sequence: int, dtype: torch.dtype) -> Tensor:
        """The output of one sequence, as (heads, values)."""
        q, *caches = (x[sequence] for x in operands[:3]) if self.page is None else (operands[0][sequence],)
        for cache in operands[1:-2] if self.page else ():
            pages = cache.view(torch.uint8)[operands[-2][sequence].long()].view(cache.dtype)
            caches.append(pages.flatten(0, 1)[: self.lengths[sequence]].transpose(0, 1))
        scores = q.view(self.key_heads, -1, self.width).to(dtype) @ caches[0].to(dtype).mT / self.width**0.5
        out: Tensor = scores.softmax(-1) @ caches[-1][..., :LATENT_VALUES].to(dtype)
        return out.flatten(0, 1)

    def check(self, operands: Sequence[Tensor], out: Tensor) -> None:
        """Our error against float64 may be twice eager's, plus one unit in the last place."""
        for sequence in {0, self.batch // 2, self.batch - 1}:
            exact, eager = (self.plain(operands, sequence, dtype) for dtype in (torch.float64, self.dtype))
            ours, theirs = ((x.view_as(exact) - exact).norm() / exact.norm() for x in (out[sequence], eager))
            if not ours <= 2 * theirs + torch.finfo(self.dtype).eps:
                sys.exit(f"wrong result for {self}: error {ours:.2e}, eager's {theirs:.2e}")


def sdpa(*operands: Tensor) -> Tensor:
    return F.scaled_dot_product_attention(*operands, enable_gqa=True)


def device_times(case: Case) -> list[float]:
    """Ours, and cuDNN's where it has the case."""
    operands = case.rotating_operands()
    case.check(operands[0], case.ours(*operands[0]))
    replays = [Replay(case.ours, operands)]
    if case.page is None:
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            replays.append(Replay(sdpa, operands))
    count = replays[0].replays_in_a_round()
    return alternate(*(partial(replay.microseconds, count) for replay in replays))


def wall_times(case: Case, device: str, calls: int) -> list[float]:
    operands = case.operands(device)
    case.check(operands, case.ours(*operands))
    functions = [case.ours] if case.page else [case.ours, sdpa]
    return alternate(*(partial(host_microseconds, partial(f, *operands), calls) for f in functions))


def report(title: str, cases: Sequence[Case], times: Sequence[Sequence[float]]) -> None:
    print(f"\n{title:<56}{'ours, us':>10}{'TB/s':>8}{'SDPA, us':>10}{'speed':>8}")
    for case, (ours, *peers) in zip(cases, times, strict=True):
        beside = "".join(f"{peer:>10.1f}{peer / ours:>7.2f}x" for peer in peers)
        print(f"{case!s:<56}{ours:>10.1f}{case.bytes / ours / 1e6:>8.3f}{beside}", flush=True)


PAGED = Case(32, 4096, 16)
LATENT = Case(128, 4096, 64, 16, 1, LATENT_WIDTH)
ON_GPU = {
    "dense": [Case(1, 8192), Case(1, 1024), Case(32, 4096), Case(8, 2048, None, 12, 12, 64)],
    "paged": [
        *(replace(PAGED, page=page) for page in (16, 256, 1)),
        replace(PAGED, keys=8192, ragged=True),
        replace(PAGED, fp8=True),
        Case(1, 8192, 16),
    ],
    "latent": [LATENT, replace(LATENT, keys=8192, ragged=True), replace(LATENT, heads=128)],
}
ON_CPU = [
    Case(*sizes, dtype=torch.float32)
    for sizes in [(1, 128, None, 12, 12, 64), (4, 1024, None, 12, 12, 64), (1, 4096), (1, 4096, 16)]
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=[*ON_GPU, "host"], default=[*ON_GPU, "host"])
    parser.add_argument("--cpu", action="store_true", help="float32 on the CPU, in place of all the rest")
    options = parser.parse_args()
    if not options.cpu and not torch.cuda.is_available():
        parser.error("only --cpu runs without a GPU")
    torch.manual_seed(0)
    if options.cpu:
        return report(f"CPU, {torch.get_num_threads()} threads", ON_CPU, [wall_times(c, "cpu", 20) for c in ON_CPU])
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}")
    for name, cases in ON_GPU.items():
        if name in options.only:
            report(name.capitalize(), cases, [device_times(case) for case in cases])
    if "host" in options.only:
        small = [Case(1, 64), Case(1, 64, 16), Case(1, 512, 16)]
        report("Host time per call", small, [wall_times(case, "cuda", 300) for case in small])


if __name__ == "__main__":
    main()
