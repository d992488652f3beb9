"""RMS norm, with each block's rows held in registers. The width may be any number."""

import torch

import torch_tile
import torch_tile.language as T


@torch_tile.jit
def rms_norm(x, gain, eps: T.float32, tile_rows: int = 2):
    rows, width = T.dynamic("rows"), T.const("width")
    x: T.Tensor((rows, width), T.bfloat16)
    gain: T.Tensor((width,), T.bfloat16)
    y = T.empty((rows, width), T.bfloat16)

    with T.Kernel(T.ceildiv(rows, tile_rows)) as block:
        tile = T.alloc_fragment((tile_rows, width), T.float32)
        squares = T.alloc_fragment((tile_rows, width), T.float32)
        sums = T.alloc_fragment((tile_rows,), T.float32)

        T.copy(x[block * tile_rows, 0], tile)
        for i, j in T.Parallel(tile_rows, width):
            squares[i, j] = tile[i, j] * tile[i, j]
        T.reduce_sum(squares, sums, dim=1)
        for i, j in T.Parallel(tile_rows, width):
            y[block * tile_rows + i, j] = tile[i, j] * T.rsqrt(sums[i] / width + eps) * gain[j]
    return y


def main(device):
    x, gain = torch.randn(7, 576, device=device).bfloat16(), torch.randn(576, device=device).bfloat16()
    expected = torch.rms_norm(x.double(), (576,), gain.double(), 1e-6)
    torch.testing.assert_close(rms_norm(x, gain, 1e-6), expected.bfloat16())


if __name__ == "__main__":
    main("cuda" if torch.cuda.is_available() else "cpu")
    print("matches PyTorch")
