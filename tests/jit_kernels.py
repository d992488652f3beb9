"""Small kernels for the tests of calling, compiling and tuning."""

import torch_tile
import torch_tile.language as T


def scale(n, factor=2, tile=64, dtype="float32", out_dtype=None):
    @T.prim_func
    def scaled(x: T.Tensor((n,), dtype), y: T.Tensor((n,), out_dtype or dtype)):
        with T.Kernel(T.ceildiv(n, tile), threads=64) as b:
            for i in T.Parallel(tile):
                y[b * tile + i] = x[b * tile + i] * factor

    return scaled


def accumulate(n, tile=64):
    @T.prim_func
    def accumulated(total: T.Tensor((n,), "float32"), x: T.Tensor((n,), "float32"), weight: T.float32):
        with T.Kernel(T.ceildiv(n, tile), threads=64) as b:
            for i in T.Parallel(tile):
                total[b * tile + i] += x[b * tile + i] * weight

    return accumulated


def copy_through_shared(rows, columns, strides=None):
    source = T.Tensor((rows, columns), "float16")
    if strides is not None:
        source = T.StridedTensor((rows, columns), strides, "float16")

    @T.prim_func
    def copied(x: source, y: T.Tensor((rows, columns), "float16")):
        with T.Kernel(T.ceildiv(rows, 16)) as b:
            tile = T.alloc_shared((16, 64), "float16")
            for k in T.Pipelined(T.ceildiv(columns, 64), num_stages=2):
                T.copy(x[b * 16, k * 64], tile)
                T.copy(tile, y[b * 16, k * 64])

    return copied


def eager_add():
    @torch_tile.jit
    def add(x, y, alpha: T.float32 = 1.0, tile: int = 32):
        m = T.dynamic("m")
        n = T.const("n")
        x: T.Tensor((m, n), T.float32)
        y: T.Tensor((m, n), T.float32)
        out = T.empty((m, n), T.float32)
        with T.Kernel(m, T.ceildiv(n, tile), threads=64) as (row, b):
            for i in T.Parallel(tile):
                out[row, b * tile + i] = x[row, b * tile + i] + alpha * y[row, b * tile + i]
        return out

    return add
