"""Times torch.ops.tile.grouped_gemm beside torch._grouped_mm, on uneven groups. Needs a GPU.

The method is in docs/performance.md.
"""

import argparse
import sys
from collections.abc import Callable
from functools import partial

import torch
from timing import Replay, alternate

import torch_tile  # noqa: F401

Tensor = torch.Tensor
Product = Callable[[Tensor, Tensor, Tensor], Tensor]

# Groups, the mean of their rows, n and k.
CASES = [(64, 4, 1536, 2048), (64, 256, 1536, 2048), (8, 512, 7168, 1024), (8, 2048, 4096, 4096), (128, 64, 768, 2048)]
# The peer's gradient needs it.
ROW_UNIT = 8


def operands(groups: int, mean: int, n: int, k: int) -> tuple[Tensor, Tensor, Tensor]:
    shares = torch.rand(groups, device="cuda").cumsum(0)
    offsets = (shares / shares[-1] * groups * mean / ROW_UNIT).round().int() * ROW_UNIT
    random = partial(torch.randn, dtype=torch.bfloat16, device="cuda")
    return random(groups * mean, k), random(groups, n, k).mT, offsets


def with_gradients(product: Product, a: Tensor, b: Tensor, offsets: Tensor) -> tuple[Tensor, ...]:
    leaves = [x.detach().requires_grad_() for x in (a, b)]
    out = product(leaves[0], leaves[1], offsets)
    return out.detach(), *torch.autograd.grad(out, leaves, out.detach())


def exact(a: Tensor, b: Tensor, offsets: Tensor) -> Tensor:
    return torch.cat([x @ weight for x, weight in zip(a.tensor_split(offsets.tolist()[:-1]), b, strict=True)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0, help="for the groups' sizes")
    torch.manual_seed(parser.parse_args().seed)
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}")
    print(f"{'Groups, rows, n, k':<28}{'forward, us':>12}{'speed':>8}{'with gradients':>16}{'speed':>8}")
    products: list[Product] = [torch.ops.tile.grouped_gemm, torch._grouped_mm]
    for case in CASES:
        a, b, offsets = operands(*case)
        expected = with_gradients(exact, a.double(), b.double(), offsets)
        for ours, wanted in zip(with_gradients(products[0], a, b, offsets), expected, strict=True):
            if not (ours - wanted).norm() <= torch.finfo(ours.dtype).eps * wanted.norm():
                sys.exit(f"wrong result for {case}")
        row = f"{case!s:<28}"
        for width, functions in ((12, products), (16, [partial(with_gradients, each) for each in products])):
            replays = [Replay(function, [(a, b, offsets)] * 2) for function in functions]
            count = replays[0].replays_in_a_round()
            ours_time, peer_time = alternate(*(partial(replay.microseconds, count) for replay in replays))
            row += f"{ours_time:>{width}.1f}{peer_time / ours_time:>7.2f}x"
        print(row, flush=True)


if __name__ == "__main__":
    main()
