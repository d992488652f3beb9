"""Tunes the tiles of a matrix product, on a GPU if there is one and otherwise on the CPU."""

import torch

import torch_tile
import torch_tile.language as T

CONFIGS = [
    {"tile_m": tile_m, "tile_n": tile_n, "stages": stages}
    for tile_m in (64, 128)
    for tile_n in (64, 128)
    for stages in (2, 3)
]


def reference(a, b):
    return a.float() @ b.float()


@torch_tile.autotune(configs=CONFIGS, warmup=2, rep=5, ref_prog=reference, max_mismatched_ratio=0)
@torch_tile.jit
def matmul(a, b, tile_m: int = 64, tile_n: int = 64, tile_k: int = 64, stages: int = 2):
    m, n, k = T.const("m, n, k")
    a: T.Tensor((m, k), T.float16)
    b: T.Tensor((k, n), T.float16)
    c = T.empty((m, n), T.float32)
    with T.Kernel(T.ceildiv(n, tile_n), T.ceildiv(m, tile_m)) as (column, row):
        a_tile = T.alloc_shared((tile_m, tile_k), T.float16)
        b_tile = T.alloc_shared((tile_k, tile_n), T.float16)
        total = T.alloc_fragment((tile_m, tile_n), T.float32)
        T.clear(total)
        for step in T.Pipelined(T.ceildiv(k, tile_k), num_stages=stages):
            T.copy(a[row * tile_m, step * tile_k], a_tile)
            T.copy(b[step * tile_k, column * tile_n], b_tile)
            T.gemm(a_tile, b_tile, total)
        T.copy(total, c[row * tile_m, column * tile_n])
    return c


def main():
    device, size = ("cuda", 2048) if torch.cuda.is_available() else ("cpu", 256)
    a, b = (torch.randn(size, size, dtype=torch.float16, device=device) for _ in range(2))
    torch.testing.assert_close(matmul(a, b), reference(a, b), rtol=1e-3, atol=1e-2)
    kernel = matmul.compile(a, b)
    print(f"{kernel.config} takes {kernel.latency:.3f} ms on {device}")


if __name__ == "__main__":
    main()
