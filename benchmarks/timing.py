"""Device time of a function, from a CUDA graph of calls that rotate over more memory than the L2 cache holds."""

import itertools
import math
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

Product = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]
Operands = Sequence[tuple[torch.Tensor, ...]]

ROTATED_BYTES = 160 * 2**20
MOST_COPIES = 256
FEWEST_CALLS = 8
ROUNDS = 6
ROUND_MICROSECONDS = 20_000


def copies_to_rotate(size: int) -> int:
    return min(max(math.ceil(ROTATED_BYTES / size), 2), MOST_COPIES)


def alternate(*measures: Callable[[], float]) -> list[float]:
    """Medians over rounds that run forwards and backwards in turn, since a hot chip slows down."""
    times: dict[Callable[[], float], list[float]] = {measure: [] for measure in measures}
    for turn in range(ROUNDS):
        for measure in measures if turn % 2 else reversed(measures):
            times[measure].append(measure())
    return [statistics.median(taken) for taken in times.values()]


def host_microseconds(call: Callable[[], object], calls: int) -> float:
    """What a call costs the caller, who does not wait for the GPU."""
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(calls):
        call()
    return (time.perf_counter() - start) * 1e6 / calls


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
        copies = [self.operands() for _ in range(copies_to_rotate(size))]
        return copies * math.ceil(FEWEST_CALLS / len(copies))


class Replay:
    """One call of `function` on each set of operands, captured."""

    def __init__(self, function: Callable[..., object], operands: Operands) -> None:
        self.calls = len(operands)
        self.graph = torch.cuda.CUDAGraph()
        function(*operands[0])
        with torch.cuda.graph(self.graph):
            for arguments in operands:
                function(*arguments)

    def replays_in_a_round(self) -> int:
        return max(round(ROUND_MICROSECONDS / (self.microseconds(1) * self.calls)), 2)

    def microseconds(self, replays: int) -> float:
        """The median time of one call. Replays are queued back to back, so the host's speed does not count."""
        marks = [torch.cuda.Event(enable_timing=True) for _ in range(replays + 1)]
        for mark in marks:
            self.graph.replay()
            mark.record()
        torch.cuda.synchronize()
        times: list[float] = [start.elapsed_time(end) for start, end in itertools.pairwise(marks)]
        return statistics.median(times) * 1000 / self.calls
