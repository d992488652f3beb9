"""Prints the seconds that this process's first product takes, once the GPU is awake. Run by gemm.py."""

import sys
import time

import torch
from timing import Product, Shape


def tile_product() -> Product:
    import torch_tile  # noqa: F401

    product: Product = torch.ops.tile.gemm
    return product


def triton_product() -> Product:
    from triton_gemm import product, warm_up

    warm_up()
    return product


def main() -> None:
    compiler, *sizes = sys.argv[1:]
    m, n, k = map(int, sizes)
    a, b = Shape(m, n, k).operands()
    torch.mm(a, b)
    product = {"tile": tile_product, "triton": triton_product}[compiler]()
    torch.cuda.synchronize()
    start = time.perf_counter()
    product(a, b)
    print(time.perf_counter() - start)


if __name__ == "__main__":
    main()
