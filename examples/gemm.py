"""A matrix product with a bias and a ReLU, in the eager style."""

import torch

import torch_tile
import torch_tile.language as T


@torch_tile.jit
def linear_relu(x, weight, bias, tile_m: int = 128, tile_n: int = 128, tile_k: int = 64, stages: int = 2):
    n, k = T.const("n, k")
    m = T.dynamic("m")
    x: T.Tensor((m, k), T.float16)
    weight: T.Tensor((n, k), T.float16)
    bias: T.Tensor((n,), T.float16)
    y = T.empty((m, n), T.float16)

    with T.Kernel(T.ceildiv(n, tile_n), T.ceildiv(m, tile_m), threads=256) as (column, row):
        x_tile = T.alloc_shared((tile_m, tile_k), T.float16)
        weight_tile = T.alloc_shared((tile_n, tile_k), T.float16)
        sums = T.alloc_fragment((tile_m, tile_n), T.float32)

        T.clear(sums)
        for step in T.Pipelined(T.ceildiv(k, tile_k), num_stages=stages):
            T.copy(x[row * tile_m, step * tile_k], x_tile)
            T.copy(weight[column * tile_n, step * tile_k], weight_tile)
            T.gemm(x_tile, weight_tile, sums, transpose_B=True)
        for i, j in T.Parallel(tile_m, tile_n):
            sums[i, j] = T.max(sums[i, j] + bias[column * tile_n + j], 0)
        T.copy(sums, y[row * tile_m, column * tile_n])
    return y


def main(device):
    x, weight, bias = (torch.randn(shape, device=device).half() for shape in ((150, 200), (136, 200), (136,)))
    expected = torch.addmm(bias.double(), x.double(), weight.double().T).relu()
    torch.testing.assert_close(linear_relu(x, weight, bias), expected.half(), rtol=1e-3, atol=1e-3)


if __name__ == "__main__":
    main("cuda" if torch.cuda.is_available() else "cpu")
    print("matches PyTorch")
