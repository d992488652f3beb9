"""Times torch.ops.tile.scaled_gemm beside torch._scaled_mm and torch._int_mm. Needs a GPU.

The method is in docs/performance.md.
"""

import argparse
import math
import sys
from dataclasses import dataclass

import torch
from timing import FEWEST_CALLS, Replay, alternate, copies_to_rotate

import torch_tile  # noqa: F401

Tensor = torch.Tensor
BLOCK = 128
CHECKED_ROWS = 64


@dataclass(frozen=True)
class Case:
    m: int
    n: int
    k: int
    scaling: str = "tensor"  # or "row" or "block"
    dtype: torch.dtype = torch.float8_e4m3fn

    def __str__(self) -> str:
        return f"{self.m} x {self.n} x {self.k} {str(self.dtype).removeprefix('torch.')} by {self.scaling}"

    def operands(self) -> tuple[Tensor, ...]:
        a, b = ((torch.randn(rows, self.k, device="cuda") * 20).to(self.dtype) for rows in (self.m, self.n))
        steps = self.k // BLOCK
        sizes = {"tensor": [(1, 1), (1, 1)], "row": [(1, self.m), (self.n, 1)]}
        scales = sizes.get(self.scaling, [(steps, self.m), (self.n // BLOCK, steps)])
        return a, b.t(), *((torch.rand(size, device="cuda") / 40 + 0.01).t() for size in scales)

    def peer(self, a: Tensor, b: Tensor, *scales: Tensor) -> Tensor:
        """The integer product is left unscaled, which favours it."""
        if self.dtype == torch.int8:
            return torch._int_mm(a, b)
        return torch._scaled_mm(a, b, *scales, out_dtype=torch.bfloat16)

    def check(self, a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor) -> None:
        """Against float64, we may err by 5% more than the peer, or than rounding to bfloat16 alone for integers."""

        def scaled(x: Tensor, scale: Tensor) -> Tensor:
            for dim, size in enumerate(x.shape):
                scale = scale.repeat_interleave(size // scale.size(dim), dim)
            return x.double() * scale

        exact = scaled(a, scale_a)[:CHECKED_ROWS] @ scaled(b, scale_b)
        peer = exact.bfloat16() if self.dtype == torch.int8 else self.peer(a, b, scale_a, scale_b)
        results = torch.ops.tile.scaled_gemm(a, b, scale_a, scale_b), peer
        ours, theirs = ((result[:CHECKED_ROWS] - exact).norm() / exact.norm() for result in results)
        if not ours <= 1.05 * theirs:
            sys.exit(f"wrong result for {self}: error {ours:.2e}, the peer's {theirs:.2e}")

    def times(self) -> list[float]:
        copies = [self.operands() for _ in range(copies_to_rotate((self.m + self.n) * self.k))]
        self.check(*copies[0])
        operands = copies * math.ceil(FEWEST_CALLS / len(copies))
        ours, peer = Replay(torch.ops.tile.scaled_gemm, operands), Replay(self.peer, operands)
        count = ours.replays_in_a_round()
        return alternate(lambda: ours.microseconds(count), lambda: peer.microseconds(count))


CASES = [
    *(Case(size, size, size, "row", torch.int8) for size in (4096, 8192)),
    *(Case(size, size, size, scaling) for scaling in ("tensor", "row", "block") for size in (4096, 8192)),
    Case(16, 4096, 4096),
    Case(512, 14336, 4096, "row"),
]


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    torch.manual_seed(0)
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}")
    print(f"{'':<48}{'ours, us':>10}{'peer':>10}{'TOP/s':>9}{'speed':>8}")
    for case in CASES:
        ours, peer = case.times()
        rate = 2 * case.m * case.n * case.k / ours / 1e6
        print(f"{case!s:<48}{ours:>10.1f}{peer:>10.1f}{rate:>9.0f}{peer / ours:>7.2f}x", flush=True)


if __name__ == "__main__":
    main()
