"""Plain Triton kernels, as the peers for compile time and for the cost of a launch."""

import torch
import triton
import triton.language as tl

TILE_M, TILE_N, TILE_K = 128, 256, 64


@triton.jit
def _gemm(a, b, c, m, n, k, TM: tl.constexpr, TN: tl.constexpr, TK: tl.constexpr):
    rows = tl.program_id(0) * TM + tl.arange(0, TM)[:, None]
    columns = tl.program_id(1) * TN + tl.arange(0, TN)[None, :]
    sums = tl.zeros((TM, TN), tl.float32)
    for first in range(0, k, TK):
        depth = first + tl.arange(0, TK)
        left = tl.load(a + rows * k + depth[None, :], (rows < m) & (depth[None, :] < k), 0.0)
        right = tl.load(b + columns * k + depth[:, None], (columns < n) & (depth[:, None] < k), 0.0)
        sums = tl.dot(left, right, sums)
    tl.store(c + rows * n + columns, sums, (rows < m) & (columns < n))


@triton.jit
def _clear(x):
    tl.store(x, 0.0)


@triton.jit
def add(x, y, out, TILE: tl.constexpr):
    i = tl.program_id(0) * TILE + tl.arange(0, TILE)
    tl.store(out + i, tl.load(x + i) + tl.load(y + i))


def warm_up() -> None:
    """Leaves Triton's one-time start-up out of the comparison."""
    _clear[(1,)](torch.empty(1, device="cuda"))


def product(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """For the "nt" layout."""
    (m, k), n = a.shape, b.shape[1]
    c = a.new_empty(m, n)
    grid = (triton.cdiv(m, TILE_M), triton.cdiv(n, TILE_N))
    _gemm[grid](a, b, c, m, n, k, TILE_M, TILE_N, TILE_K, num_warps=8, num_stages=3)
    return c
