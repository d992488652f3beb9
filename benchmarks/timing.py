"""Device time of a product, from a CUDA graph of calls that rotate over more memory than the L2 cache holds."""

import itertools
import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

Product = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]
Operands = Sequence[tuple[torch.Tensor, torch.Tensor]]

ROTATED_BYTES = 160 * 2**20
MOST_COPIES = 256
FEWEST_CALLS = 8


@dataclass(frozen=True)
class Shape:
    m: int
    n: int
    k: int
    layout: str = "nt"  # a and b: "n" is row-major, "t" the transpose of a row-major matrix
    dtype: torch.dtype = torch.bfloat16

    def __str__(self) -> str:
        return f"{self.m} x {self.n} x {self.k} {self.layout} {str(self.dtype).removeprefix('torch.')}"

    @property
    def flops(self) -> int:
        return 2 * self.m * self.n * self.k

    def operands(self, device: str = "cuda") -> tuple[torch.Tensor, torch.Tensor]:
        def matrix(rows: int, columns: int, order: str) -> torch.Tensor:
            if order == "t":
                return matrix(columns, rows, "n").t()
            return torch.randn(rows, columns, dtype=self.dtype, device=device)

        return matrix(self.m, self.k, self.layout[0]), matrix(self.k, self.n, self.layout[1])

    def rotating_operands(self) -> Operands:
        size = (self.m + self.n) * self.k * self.dtype.itemsize
        copies = [self.operands() for _ in range(min(max(math.ceil(ROTATED_BYTES / size), 2), MOST_COPIES))]
        return copies * math.ceil(FEWEST_CALLS / len(copies))


class Replay:
    """One call of `product` on each pair of operands, captured."""

    def __init__(self, product: Product, operands: Operands) -> None:
        self.calls = len(operands)
        self.graph = torch.cuda.CUDAGraph()
        product(*operands[0])
        with torch.cuda.graph(self.graph):
            for a, b in operands:
                product(a, b)

    def microseconds(self, replays: int) -> float:
        """The median time of one call. Replays are queued back to back, so the host's speed does not count."""
        marks = [torch.cuda.Event(enable_timing=True) for _ in range(replays + 1)]
        for mark in marks:
            self.graph.replay()
            mark.record()
        torch.cuda.synchronize()
        times: list[float] = [start.elapsed_time(end) for start, end in itertools.pairwise(marks)]
        return statistics.median(times) * 1000 / self.calls
