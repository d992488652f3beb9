"""A product with 4-bit weights, which have a scale for each group of 64 along a row."""

import torch

import torch_tile
import torch_tile.language as T

GROUP = 64


@torch_tile.jit
def int4_linear(x, weight, scales, tile_m: int = 64, tile_n: int = 64):
    m, n, k = T.const("m, n, k")
    x: T.Tensor((m, k), T.float16)
    weight: T.Tensor((n, k), T.int4)  # passed as (n, k / 2) bytes, the even elements in the low bits
    scales: T.Tensor((n, k // GROUP), T.float16)
    y = T.empty((m, n), T.float16)

    with T.Kernel(T.ceildiv(n, tile_n), T.ceildiv(m, tile_m)) as (column, row):
        x_tile = T.alloc_shared((tile_m, GROUP), T.float16)
        packed = T.alloc_shared((tile_n, GROUP), T.int4)
        weight_tile = T.alloc_shared((tile_n, GROUP), T.float16)
        sums = T.alloc_fragment((tile_m, tile_n), T.float32)

        T.clear(sums)
        for group in T.Pipelined(k // GROUP, num_stages=2):
            T.copy(x[row * tile_m, group * GROUP], x_tile)
            T.copy(weight[column * tile_n, group * GROUP], packed)
            for i, j in T.Parallel(tile_n, GROUP):
                weight_tile[i, j] = packed[i, j] * scales[column * tile_n + i, group]
            T.gemm(x_tile, weight_tile, sums, transpose_B=True)
        T.copy(sums, y[row * tile_m, column * tile_n])
    return y


def main(device):
    x, scales = torch.randn(40, 192, device=device).half(), torch.rand(72, 3, device=device).half()
    levels = torch.randint(-8, 8, (72, 192), dtype=torch.int8, device=device)
    packed = levels[:, ::2] & 15 | levels[:, 1::2] << 4
    weight = levels * scales.repeat_interleave(GROUP, dim=1)
    expected = x.double() @ weight.double().T
    torch.testing.assert_close(int4_linear(x, packed, scales), expected.half(), rtol=1e-3, atol=1e-3)


if __name__ == "__main__":
    main("cuda" if torch.cuda.is_available() else "cpu")
    print("matches PyTorch")
